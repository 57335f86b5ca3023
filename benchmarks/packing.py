"""An update on packed rows, beside the same engine on padded batches. The method is in docs/performance.md."""

import argparse
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from harness import GSM8K, MODEL, gsm8k_rows, measure  # isort: skip
import numpy as np
import torch
from transformers import AutoTokenizer

from megarlhf import Group, Layout
from megarlhf.config.sections.roles import TrainedConfig
from megarlhf.engine.packing import MicroBatch, Packer, ResponseOutputs
from megarlhf.engine.roles import Actor
from megarlhf.models.pretrained import Pretrained
from megarlhf.monitoring.speed import forward_flops, peak_flops


@dataclass(frozen=True)
class Padder(Packer):
    """So many sequences a micro-batch, each padded to the longest among them. The head skips the padding."""

    size: int = 1

    def micro_batches(self, groups: Sequence[Group], dp_rank: int) -> list[MicroBatch]:
        firsts, rows = list(accumulate((len(group.responses[0]) for group in groups), initial=0)), []
        for at in range(0, len(groups), self.size):
            sequences = [(group.prompt, group.responses[0]) for group in groups[at : at + self.size]]
            row, longest = MicroBatch(), max(len(prompt) + len(response) for prompt, response in sequences)
            for (prompt, response), first in zip(sequences, firsts[at:], strict=False):
                places = row.append([*prompt, *response, *[0] * longest][: longest - 1])
                logit_indices = np.array(places[len(prompt) - 1 :][: len(response)])
                row.outputs.append(ResponseOutputs(first, logit_indices, np.array(response)))
            rows.append(row)
        return rows


def update(groups: list[Group], max_tokens: int, size: int | None) -> dict[str, Any]:
    actor = Actor(Pretrained(MODEL), Layout(), torch.float32, max_tokens, training=TrainedConfig())
    if size:
        actor.packer = Padder(Layout(), 1, max_tokens, size=size)
    for some in (groups[:1], groups):  # the first makes the optimizer's state
        start = time.perf_counter()
        result = actor.optimizer_step(some, actor.head(1.0), lambda outputs, index: (-outputs[:, 0].sum(), {}), lr=0)
    return {
        "seconds": [time.perf_counter() - start],
        "norm": result["grad_norm"],
        "tokens": sum(len(row.tokens) for row in actor.packer.micro_batches(groups, 0)),
        "limit": 3 * forward_flops(actor.model.weight_map, groups) / peak_flops(torch.float32),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=GSM8K, help="GSM8K, or rankings, of which each first response counts")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--max-tokens", type=int, default=2048, help="of a packed micro-batch")
    parser.add_argument("--padded", type=int, nargs="+", default=[4, 8], help="sequences in a padded micro-batch")
    arguments, tokenizer, groups = parser.parse_args(), AutoTokenizer.from_pretrained(MODEL), []
    for row in gsm8k_rows(arguments.data, arguments.rows):
        chat, answer = (row["question"], row["answer"]) if "question" in row else (row["prompt"], row["responses"][0])
        chat = [{"role": "user", "content": chat}] if isinstance(chat, str) else chat
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        groups.append(Group(prompt, [tokenizer.encode(answer)]))
    lengths = [len(group.prompt) + len(group.responses[0]) for group in groups]
    packed = measure("Packed", update, groups, arguments.max_tokens, None)
    print(f"  {packed.tokens} tokens, of sequences of {min(lengths)} to {max(lengths)}. Limit: {packed.limit:.1f} s")
    for size in arguments.padded:
        padded = measure(f"Padded, {size} at a time", update, groups, arguments.max_tokens, size)
        assert abs(padded.norm / packed.norm - 1) < 1e-4, "the gradients differ"
        print(f"  {padded.tokens} tokens computed. Packed rows run at {padded.mean / packed.mean:.2f} x its speed")


if __name__ == "__main__":
    main()
