"""The lines of `rollouts/step_N.jsonl` and `val_rollouts/step_N.jsonl`."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

from torch import Tensor

from megarlhf.data.episode import Episode, conversation_of, text_of
from megarlhf.data.examples import Example
from megarlhf.data.image_tokens import plain_ids
from megarlhf.data.response import Response


def rollout_records(examples: Sequence[Example], scores: Tensor | None) -> Iterator[dict[str, Any]]:
    """Yield a record of each response, with its score if the responses were scored."""
    remaining_scores = repeat(None) if scores is None else iter(scores.tolist())
    for number, example in enumerate(examples):
        prompt_ids = plain_ids(example.group.prompt)
        for written, ids, truncated in zip(example.written, example.group.responses, example.truncated, strict=True):
            response = Response.of(ids)
            mask = response.loss_mask
            record = {
                "group": number,
                "prompt": example.prompt.text,
                "response": text_of(written),
                "prompt_ids": prompt_ids,
                "response_ids": response.tokens,
                "score": next(remaining_scores),
                "truncated": truncated,
                "response_mask": [1] * len(response) if mask is None else mask.astype(int).tolist(),
                "messages": conversation_of(example.prompt.content, written),
            }
            if isinstance(written, Episode):
                record |= {"num_turns": written.num_turns, "turn_rewards": written.turn_rewards}
                record |= {"ending": written.ending.value, "tools": example.prompt.template_variables.get("tools")}
            elif mask is not None:  # a logged response of several turns, of which only the tokens are kept
                record["messages"] = None
            yield record


def best_and_worst_records(examples: Sequence[Example], scores: Tensor | None) -> Iterator[dict[str, Any]]:
    """Yield the records of the first of the best responses and the last of the worst; without scores, of the first."""
    responses = [(example, index) for example in examples for index in range(len(example.truncated))]
    numbers = [0] if responses else []
    if scores is not None:
        numbers = sorted({int(scores.argmax()), len(scores) - 1 - int(scores.flip(0).argmin())})
    chosen = [example.only([index]) for example, index in (responses[number] for number in numbers)]
    return rollout_records(chosen, None if scores is None else scores[numbers])
