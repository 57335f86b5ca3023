"""Scoring a batch of responses, with the work shared out over the ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from megarlhf.data.group import Group
from megarlhf.data.prompts import Prompt
from megarlhf.models.pretrained import Pretrained
from megarlhf.parallel.world import world

# For each prompt and response text: its `score`, and any other numbers to log.
Scorer = Callable[[Sequence[tuple[Prompt, str]]], list[dict[str, float]]]


@dataclass(frozen=True)
class Scored:
    texts: list[str]
    scores: Tensor
    extras: dict[str, float]  # means, over the responses that have them


def score_responses(scorer: Scorer, policy: Pretrained, prompts: Sequence[Prompt], groups: Sequence[Group]) -> Scored:
    """Each response is scored once, on one rank. Every rank gets all the results, in order."""
    rank, size = world().rank, world().size
    pairs = [(prompt, ids) for prompt, group in zip(prompts, groups, strict=True) for ids in group.responses]
    samples = [(prompt, _decode(policy, ids)) for prompt, ids in pairs[rank::size]]
    mine = world().together(lambda: scorer(samples))
    everyones = world().gather([(text, result) for (_, text), result in zip(samples, mine, strict=True)])
    texts, results = zip(*(everyones[index % size][index // size] for index in range(len(pairs))), strict=True)
    names = sorted({name for result in results for name in result} - {"score"})
    extras = {name: fmean(result[name] for result in results if name in result) for name in names}
    return Scored(list(texts), torch.tensor([result["score"] for result in results], dtype=torch.float64), extras)


def _decode(policy: Pretrained, ids: Sequence[int]) -> str:
    words = ids[:-1] if ids[-1] in policy.eos_ids else ids
    return policy.tokenizer.decode(words, skip_special_tokens=True, clean_up_tokenization_spaces=False)
