"""What Transformers makes of the same models: one unpacked sequence at a time, on one process."""

import random

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from megarlhf import Group
from tests.support.models import VOCAB


def _tokens(count, draw=random.Random(1)):  # noqa: B008
    return [draw.randrange(VOCAB) for _ in range(count)]


# Uneven lengths, positions past the scaled ropes' original 16, and EOS (which is also the pad) in prompt and response.
GROUPS = [
    Group([1, 2, *_tokens(19)], [[*_tokens(11), 2], _tokens(1), _tokens(7), _tokens(17)]),
    Group(_tokens(1), [_tokens(3)]),
    Group(_tokens(6), [_tokens(2), _tokens(9)]),
]


def load(path, auto=AutoModelForCausalLM):
    model, report = auto.from_pretrained(
        path, dtype=torch.float32, output_loading_info=True, experts_implementation="eager"
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model.eval()


def stored_tensors(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def as_stored(tensors):
    """Copies under the files' keys. In memory, Transformers has all of a layer's experts in two tensors."""
    stored = {}
    for key, tensor in tensors.items():
        layer, _, fused = key.partition(".experts.")
        if not fused:
            stored[key] = tensor.detach().clone()
            continue
        names = fused.split("_")[:-1]
        for number, expert in enumerate(tensor.detach().clone()):
            parts = zip(names, expert.chunk(len(names)), strict=True)
            stored |= {f"{layer}.experts.{number}.{name}_proj.weight": part for name, part in parts}
    return stored


def sequences(groups):
    return [(list(group.prompt), list(response)) for group in groups for response in group.responses]


def vocab_of(folder):
    return VOCAB if (folder / "tokenizer.json").exists() else None


def log_softmax(model, prompt, response, temperature=1.0, vocab=VOCAB):
    logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1, :vocab]
    return (logits / temperature).log_softmax(-1)


def log_probs_and_entropy(model, groups, temperature=1.0, vocab=VOCAB):
    tables = [(log_softmax(model, *pair, temperature, vocab), pair[1]) for pair in sequences(groups)]
    log_probs = torch.cat([table[range(len(response)), response] for table, response in tables])
    return log_probs, torch.cat([-(table.exp() * table).sum(-1) for table, _ in tables])


def values(classifier, groups):
    """The head's output before each response token."""
    hidden = [
        classifier.model(torch.tensor([p + r])).last_hidden_state[0, len(p) - 1 : -1] for p, r in sequences(groups)
    ]
    return classifier.score(torch.cat(hidden))[:, 0]
