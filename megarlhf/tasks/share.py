"""Which of a batch's responses a rank holds per-token values for, and how such values go from rank to rank.

A step of 100 million tokens has several numbers for each, which is too much for every rank to hold. So each rank keeps
them for a *share* of the responses, and only what is known of a whole response, such as its score, is on all ranks.
"""

from collections.abc import Mapping
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from megarlhf.algorithms.ragged import Ragged
from megarlhf.parallel.device import to_device
from megarlhf.parallel.world import world

# For each rank that has any: the numbers of some responses in a batch, in rising order.
ResponsesByRank = Mapping[int, np.ndarray]
NO_RESPONSES = np.zeros(0, np.int64)


class Share:
    """This rank's responses of a batch. A per-token tensor has their tokens, in order, and may be empty.

    A method that returns something of the whole batch is a collective. Its result does not depend on how the batch is
    shared out, since it adds up whole responses, in their order.
    """

    def __init__(self, whole: Ragged, responses: np.ndarray, is_first_copy: bool = True) -> None:
        """Where several ranks have the same `responses`, only one of them has the first copy."""
        self.responses = torch.from_numpy(responses)
        self.ragged = whole.select(self.responses)
        self._whole = whole
        self._is_first_copy = is_first_copy

    def of_responses(self, per_response: Tensor) -> Tensor:
        """Return this share's entries of a tensor that has one for each response of the whole batch."""
        return per_response[self.responses]

    def of_tokens(self, per_token: Tensor) -> Tensor:
        """Return this share's entries of a tensor that has one for each token of the whole batch."""
        return per_token[self.token_indices()]

    def token_indices(self) -> Tensor:
        """Return the index of each of this share's tokens among those of the whole batch."""
        return torch.arange(self.ragged.num_tokens) + self.ragged.to_tokens(self._shifts)

    def own_indices(self, token_indices: Tensor) -> Tensor:
        """Return where some tokens of the whole batch lie in this share. Both tensors are on the device."""
        ends, shifts = self._ends_and_shifts_on_device
        return token_indices - shifts[torch.searchsorted(ends, token_indices, right=True)]

    def gather_responses(self, per_response: Tensor) -> Tensor:
        """From a value for each of this share's responses, return one for each of the whole batch's."""
        return self._gather(per_response, self.responses, len(self._whole.lengths))

    def gather_tokens(self, per_token: Tensor) -> Tensor:
        """From a value for each of this share's tokens, return one for each of the whole batch's."""
        return self._gather(per_token, self.token_indices(), self._whole.num_tokens)

    def sum(self, per_token: Tensor) -> float:
        """Return the sum of a per-token tensor over the whole batch."""
        return float(self.gather_responses(self.ragged.sum_by_response(per_token.double())).sum())

    def mean(self, per_token: Tensor) -> float:
        """Return the mean of a per-token tensor over the whole batch."""
        return self.sum(per_token) / self._whole.num_tokens

    def _gather(self, values: Tensor, places: Tensor, size: int) -> Tensor:
        gathered = values.new_zeros(size)
        if self._is_first_copy:
            gathered[places] = values
        return world().sum(gathered)  # each entry is zero on all ranks but one, so the sum is exact

    @property
    def _shifts(self) -> Tensor:
        """For each of this share's responses, how much later it starts in the whole batch."""
        return self.of_responses(self._whole.starts) - self.ragged.starts

    @cached_property
    def _ends_and_shifts_on_device(self) -> Tensor:
        return to_device(torch.stack([self.of_responses(self._whole.starts) + self.ragged.lengths, self._shifts]))


def even_shares(ragged: Ragged) -> ResponsesByRank:
    """Deal a batch out to all ranks, in whole groups, of which each rank gets equally many, give or take one."""
    first_of_group = np.cumsum([0, *ragged.group_sizes])
    bounds = first_of_group[np.arange(world().size + 1) * len(ragged.group_sizes) // world().size]
    return {rank: np.arange(start, stop) for rank, (start, stop) in enumerate(pairwise(bounds))}


def move_tokens(per_token: Tensor, ragged: Ragged, sources: ResponsesByRank, targets: ResponsesByRank) -> Tensor:
    """Send per-token values from the ranks that have them to the ranks that want them. Every rank calls this.

    `per_token` is of this rank's responses in `sources`, where no response stands twice. The result is
    of its responses in `targets`, with NaN for those that no rank has.
    """
    lengths = ragged.lengths.numpy()
    held, wanted = (by_rank.get(world().rank, NO_RESPONSES) for by_rank in (sources, targets))
    to_send = _overlaps(held, targets, len(lengths))
    to_receive = _overlaps(wanted, sources, len(lengths))

    def by_response(values: Tensor, responses: np.ndarray) -> dict[int, Tensor]:
        return dict(zip(responses.tolist(), values.split(lengths[responses].tolist()), strict=True))

    own_values = by_response(per_token, held)
    outgoing = torch.cat([per_token[:0], *(own_values[number] for number in np.concatenate(to_send).tolist())])
    sizes_sent, sizes_received = ([int(lengths[some].sum()) for some in side] for side in (to_send, to_receive))
    incoming = world().all_to_all(outgoing, sizes_sent, sizes_received)
    if np.array_equal(np.concatenate(to_receive), wanted):
        return incoming

    received = by_response(incoming, np.concatenate(to_receive))
    moved = per_token.new_empty(int(lengths[wanted].sum()))
    for number, place in by_response(moved, wanted).items():
        place[:] = received.get(number, torch.nan)
    return moved


def _overlaps(own: np.ndarray, others: ResponsesByRank, num_responses: int) -> list[np.ndarray]:
    """Return, for each rank of the world, those of its responses in `others` that are also among `own`."""
    is_own = np.zeros(num_responses, bool)
    is_own[own] = True
    by_rank = (others.get(rank, NO_RESPONSES) for rank in range(world().size))
    return [responses[is_own[responses]] for responses in by_rank]
