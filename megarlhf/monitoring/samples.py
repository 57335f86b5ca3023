"""The few responses of each step that are kept for people to read."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

Sample = dict[str, Any]  # a line of `samples.jsonl`

_VALIDATED = 4  # prompts
_LONGEST = 4000  # characters


def of_training(step: int, records: Iterable[dict[str, Any]]) -> list[Sample]:
    """The best and the worst, from lines as `rollouts/` has them."""
    ranked = sorted(records, key=lambda record: -record["score"])
    return [
        _sample(step, kind, record)
        for kind, record in zip(("best", "worst"), ranked[:1] + ranked[1:][-1:], strict=False)
    ]


def of_validation(step: int, records: Iterable[dict[str, Any]]) -> list[Sample]:
    """The same prompts every time, with a response each."""
    firsts: dict[int, dict[str, Any]] = {}
    for record in records:
        firsts.setdefault(record["group"], record)
    return [_sample(step, "validation", record) for record in islice(firsts.values(), _VALIDATED)]


def as_markdown(samples: Sequence[Sample]) -> str:
    """Every line of a text is indented, so that all of it is a code block, whatever it holds."""

    def block(text: str) -> str:
        return "".join(f"    {line}\n" for line in text.splitlines())

    def shown(sample: Sample) -> str:
        score = "" if sample["score"] is None else f", score {sample['score']:.3g}"
        return f"**{sample['kind']}**{score}\n\n{block(sample['prompt'])}\nResponse:\n\n{block(sample['response'])}"

    return "\n".join(map(shown, samples))


def _sample(step: int, kind: str, record: dict[str, Any]) -> Sample:
    texts = {part: _shortened(record[part]) for part in ("prompt", "response")}
    return {"step": step, "kind": kind, **texts, "score": record["score"]}


def _shortened(text: str) -> str:
    half = _LONGEST // 2
    return (
        text if len(text) <= _LONGEST else f"{text[:half]} [{len(text) - _LONGEST} characters left out] {text[-half:]}"
    )
