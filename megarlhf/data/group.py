"""The unit of data."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Group:
    """One prompt and its responses, as token ids."""

    prompt: Sequence[int]
    responses: Sequence[Sequence[int]]


def response_lengths(groups: Sequence[Group]) -> list[list[int]]:
    return [[len(response) for response in group.responses] for group in groups]
