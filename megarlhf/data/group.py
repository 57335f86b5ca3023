"""The unit of data: one prompt with all of its responses, so that the prompt is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix

import numpy as np

from megarlhf.data.response import Response


@dataclass(frozen=True)
class Group:
    """One prompt and its responses, as token ids.

    Each response is a `Response` or a plain list of ids, which stands for a response with every token trained.
    """

    prompt: Sequence[int]
    responses: Sequence[Sequence[int]]


def responses_of(groups: Sequence[Group]) -> list[Response]:
    """Return all responses of some groups, in order."""
    return [Response.of(response) for group in groups for response in group.responses]


def trained_lengths(groups: Sequence[Group]) -> list[list[int]]:
    """Return, for each group, the number of trained tokens in each of its responses."""
    return [[response.num_trained for response in responses_of([group])] for group in groups]


def stored_log_probs(groups: Sequence[Group]) -> np.ndarray:
    """Return the log-prob of each trained token under the policy that wrote it, and NaN where that is unknown."""
    return np.concatenate([response.trained_log_probs() for response in responses_of(groups)])


def share_prefix(sequences: Sequence[list[int]], within: list[int] | None = None) -> Group:
    """Split whole sequences into a group. Its prompt is the longest prefix that all of them, and `within`, share."""
    prompt = commonprefix([*sequences, *([] if within is None else [within])])  # type: ignore[type-var]
    return Group(prompt, [ids[len(prompt) :] for ids in sequences])  # type: ignore[arg-type]
