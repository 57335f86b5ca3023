"""A model without weights and prompts of random letters, for the GPU benchmarks, which need no network."""

import json
import random
from collections.abc import Sequence
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from transformers import Qwen2Tokenizer


def write_model(folder: Path, config: dict[str, Any], tokenizer_size: int) -> None:
    """Write a model's config, and a tokenizer in which each letter is a token. Token 0 ends a response."""
    (folder / "config.json").write_text(json.dumps(config))
    words = ["<|endoftext|>", *ascii_lowercase, *(f"w{token}" for token in range(27, tokenizer_size))]
    Qwen2Tokenizer(vocab={word: token for token, word in enumerate(words)}, merges=[]).save_pretrained(folder)


def write_prompts(folder: Path, lengths: Sequence[int]) -> list[list[int]]:
    """Write prompts of the given lengths and a reward function. Return the prompts' token ids."""
    draw = random.Random(0)
    prompts = [draw.choices(range(1, 27), k=length) for length in lengths]
    rows = [{"prompt": "".join(ascii_lowercase[token - 1] for token in prompt)} for prompt in prompts]
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text("def score(solution_str, **rest):\n    return len(solution_str) % 2\n")
    return prompts


def input_overrides(folder: Path) -> list[str]:
    """Return the settings that train on what the other two functions wrote."""
    return [
        *(f"model.path={folder}", "model.random_weights=true", f"reward.function={folder}/reward.py:score"),
        *(f"data.train_files={folder}/prompts.jsonl", "data.apply_chat_template=false"),
    ]
