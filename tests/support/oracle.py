"""What Transformers makes of the same models: one unpacked sequence at a time, on one process."""

import json
import random
import re
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.utils import cached_file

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
    """The whole model, with any tower. Kimi-K2 is read as the DeepSeek-V3 that it is, and never with its own code."""
    raw = json.loads(Path(cached_file(str(path), "config.json")).read_text())
    options = {}
    if raw["model_type"] == "kimi_k2":
        raw = {key: value for key, value in raw.items() if key not in ("model_type", "auto_map")}
        options["config"] = AutoConfig.for_model("deepseek_v3", **raw)
    elif raw["model_type"] in ("gpt_oss", "gemma2"):  # SDPA has no sinks and no soft cap
        options["attn_implementation"] = "eager"
    if auto is AutoModelForCausalLM and "vision_config" in raw:
        auto = AutoModelForImageTextToText
    model, report = auto.from_pretrained(
        path, dtype=torch.float32, output_loading_info=True, experts_implementation="eager", **options
    )
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model.eval()


def stored_tensors(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def internal_name(name):
    """Our name for a module or tensor of Transformers' model, or None for one of a vision tower."""
    if re.match(r"model\.(visual|vision_model|vision_tower|connector|multi_modal_projector)\.", name):
        return None
    return re.sub(r"^model\.(language_model|text_model)\.", "model.", name)


def as_stored(tensors):
    """Copies under the weight map's names, without any tower. In memory, Transformers stacks a layer's experts."""
    stored = {}
    for key, tensor in tensors.items():
        if not (name := internal_name(key)):
            continue
        layer, _, stack = name.partition(".experts.")
        if not stack:
            stored[name] = tensor.detach().clone()
            continue
        projections = stack.partition("_proj")[0].split("_")
        leaf = "bias" if stack.endswith("bias") else "weight"
        is_gpt_oss = f"{key.rpartition('.')[0]}.down_proj_bias" in tensors  # transposed, and gate and up alternate
        for number, expert in enumerate(tensor.detach()):
            for index, projection in enumerate(projections):
                part = expert.t()[index :: len(projections)] if is_gpt_oss else expert.chunk(len(projections))[index]
                stored[f"{layer}.experts.{number}.{projection}_proj.{leaf}"] = part.contiguous().clone()
    return stored


def sequences(groups):
    return [(list(group.prompt), list(response)) for group in groups for response in group.responses]


def vocab_of(folder):
    file = folder / "tokenizer.json"
    return Tokenizer.from_file(str(file)).get_vocab_size() if file.exists() else None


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
