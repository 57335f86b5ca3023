"""The shape of a batch's flat per-token tensors, which have no padding."""

from collections.abc import Callable, Sequence
from copy import copy

import torch
from torch import Tensor


class Ragged:
    """Says where each response lies in a flat tensor that holds a value for each trained token of a batch.

    The tensor runs through the groups in order, and through each group's responses in order.
    """

    def __init__(self, lengths: Sequence[Sequence[int]]) -> None:
        """`lengths[g][r]` is the number of trained tokens in response r of group g."""
        self.lengths = torch.tensor([length for group in lengths for length in group], dtype=torch.long)
        self.group_sizes = [len(group) for group in lengths]
        self._max_length = max((length for group in lengths for length in group), default=0)
        self._tokens_per_group = [sum(group) for group in lengths]

    @property
    def num_tokens(self) -> int:
        """The length of a flat tensor."""
        return sum(self._tokens_per_group)

    @property
    def max_length(self) -> int:
        """The most trained tokens in one response."""
        return self._max_length

    @property
    def starts(self) -> Tensor:
        """The index of each response's first token."""
        return self.lengths.cumsum(0) - self.lengths

    def moved(self, to_device: Callable[[Tensor], Tensor]) -> "Ragged":
        """Return a copy whose `to_tokens` and `tokens_left` work on a device, and never wait for it."""
        moved = copy(self)
        moved.lengths = to_device(self.lengths)
        return moved

    def select(self, responses: Tensor) -> "Ragged":
        """Return the shape of some of the responses, whose numbers rise. A group that has none of them is left out."""
        group_of_response = torch.repeat_interleave(torch.tensor(self.group_sizes, dtype=torch.long))
        _, group_sizes = group_of_response[responses].unique_consecutive(return_counts=True)
        return Ragged([lengths.tolist() for lengths in self.lengths[responses].split(group_sizes.tolist())])

    def responses_of(self, groups: Sequence[int]) -> Tensor:
        """Return the numbers of some groups' responses, in the order of `groups`."""
        by_group = torch.arange(len(self.lengths)).split(self.group_sizes)
        return torch.cat([by_group[group] for group in groups])

    def to_tokens(self, per_response: Tensor) -> Tensor:
        """Repeat each response's value for every one of its tokens."""
        return per_response.repeat_interleave(self.lengths, output_size=self.num_tokens)

    def sum_by_response(self, per_token: Tensor) -> Tensor:
        """Return the sum over each response's tokens."""
        response_of_token = self.to_tokens(torch.arange(len(self.lengths)))
        return per_token.new_zeros(len(self.lengths)).index_add(0, response_of_token, per_token)

    def tokens_left(self) -> Tensor:
        """Return, for each token, how many tokens follow it in its response."""
        return self.to_tokens(self.lengths.cumsum(0) - 1) - torch.arange(self.num_tokens, device=self.lengths.device)

    def token_indices(self, groups: Sequence[int]) -> Tensor:
        """Return the indices of some groups' tokens in a flat tensor, in the order of `groups`."""
        by_group = torch.arange(self.num_tokens).split(self._tokens_per_group)
        return torch.cat([by_group[group] for group in groups])
