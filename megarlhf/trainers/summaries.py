"""What is recorded of a scored rollout."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from megarlhf.data.prompts import Prompt
from megarlhf.rewards.scoring import Scored
from megarlhf.rollout.engine import Rollout


def describe_rollout(rollout: Rollout, scored: Scored) -> dict[str, float]:
    return {
        "critic/score/mean": float(scored.scores.mean()),
        "critic/score/min": float(scored.scores.min()),
        "critic/score/max": float(scored.scores.max()),
        **{f"reward/{name}": value for name, value in scored.extras.items()},
        "prompt_length/mean": fmean(len(group.prompt) for group in rollout.groups),
        "response_length/mean": len(rollout.log_probs) / len(scored.scores),
        "response_length/clip_ratio": fmean(rollout.truncated),
        "reshard/bytes": rollout.reshard_bytes,
        "reshard/full_gather_bytes": rollout.full_gather_bytes,
    }


def response_records(prompts: list[Prompt], rollout: Rollout, scored: Scored) -> Iterator[dict[str, Any]]:
    results = zip(scored.texts, scored.scores.tolist(), rollout.truncated, strict=True)
    for number, (prompt, group) in enumerate(zip(prompts, rollout.groups, strict=True)):
        for ids, (text, score, truncated) in zip(group.responses, results, strict=False):
            tokens = {"prompt_ids": prompt.ids, "response_ids": ids}
            yield {
                "group": number,
                "prompt": prompt.text,
                "response": text,
                **tokens,
                "score": score,
                "truncated": truncated,
            }
