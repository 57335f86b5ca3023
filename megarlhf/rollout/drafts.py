"""A prompt's group as a rollout finds it: not yet begun, or as an earlier partial rollout has left it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megarlhf.data.response import Response
from megarlhf.rollout.sampling import SamplingParams


@dataclass(frozen=True)
class Draft:
    """What there is of one prompt's responses. The last three fields have an entry for each, or none at first.

    `step` and `number` are the training step that began the group, and the prompt's place among those that it began.
    They select the sampling noise, so cutting a response into several rollouts changes none of it.
    """

    step: int
    number: int
    max_new_tokens: int | None = None  # that the next rollout samples for each response; None is to its end
    responses: Sequence[Response] = ()
    truncated: Sequence[bool] = ()
    is_unfinished: Sequence[bool] = ()

    def samples_to_extend(self, n: int) -> list[int]:
        """Return the indices of the responses that a rollout has to sample for, given the `n` of a new group."""
        if not self.responses:
            return list(range(n))
        return [index for index, is_unfinished in enumerate(self.is_unfinished) if is_unfinished]


def new_drafts(num_prompts: int, sampling: SamplingParams) -> list[Draft]:
    """Return the drafts of a batch whose groups are all begun and finished in one rollout."""
    return [Draft(sampling.step, sampling.first_prompt + index) for index in range(num_prompts)]


def last_turn_start(response: Response) -> int:
    """Return the index of the first token after an episode's last reply, which is 0 if there has been none."""
    return 0 if response.loss_mask is None else int(np.flatnonzero(~response.loss_mask)[-1]) + 1
