"""Check a model's family on its real weights: python examples/compare_with_transformers.py MODEL [FAMILY_FILE]

It holds the model twice, in fp32. To check a sliding window, make `NUM_TOKENS` longer than that.
"""

import runpy
import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from megarlhf import Group, build_actor
from megarlhf.families import register_family

NUM_TOKENS = 48


@torch.no_grad()
def largest_difference(path: str) -> float:
    """Return the most by which megarlhf's log-prob of a token differs from Transformers', among random tokens."""
    actor = build_actor(path, dtype="float32")
    has_tower = hasattr(AutoConfig.from_pretrained(path), "vision_config")
    model_class = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
    # Transformers' default attention leaves soft caps out.
    model = model_class.from_pretrained(path, dtype=torch.float32, attn_implementation="eager")
    vocab_size = len(actor.tokenizer) if actor.tokenizer else model.get_input_embeddings().num_embeddings
    # Special tokens, such as an image's, lie at either end of a vocabulary.
    tokens = torch.randint(vocab_size // 4, vocab_size // 2, (NUM_TOKENS,), generator=torch.Generator().manual_seed(0))

    (ours,) = actor.log_probs([Group(prompt=tokens[:1].tolist(), responses=[tokens[1:].tolist()])])
    logits = model(input_ids=tokens[None]).logits[0, :-1, :vocab_size]
    theirs = logits.log_softmax(1).gather(1, tokens[1:, None])[:, 0]
    return float((ours - theirs).abs().max())


if __name__ == "__main__":
    model_path, *family_files = sys.argv[1:]
    for file in family_files:
        for family in runpy.run_path(file)["FAMILIES"]:
            register_family(family)
    print(f"The largest difference in a log-prob is {largest_difference(model_path):.1e}")
