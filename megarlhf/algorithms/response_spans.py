"""Sums, means and maxima over each response of a micro-batch, on the device and with no host sync."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from megarlhf.algorithms.ragged import Ragged


@dataclass(frozen=True)
class ResponseSpans:
    """Says where each token's response begins and ends, in a flat tensor of whole responses.

    Each reduction gives every token the result of its response. It is a parallel scan, whose order of additions
    depends on the response alone. `index_add` on a GPU adds in no fixed order, so the TP ranks that compute one loss
    could round differently, and then disagree on a clip or a mask.
    """

    lengths: Tensor  # for each token, the number of trained tokens in its response
    tokens_left: Tensor  # and the number of those that follow it
    max_length: int  # no response is longer
    is_kept: Tensor | None = None  # the tokens that the reductions count; None is all

    @classmethod
    def of(cls, ragged: Ragged, to_device: Callable[[Tensor], Tensor] = torch.as_tensor) -> "ResponseSpans":
        """Return the spans of all responses of a batch."""
        ragged = ragged.moved(to_device)
        return cls(ragged.to_tokens(ragged.lengths), ragged.tokens_left(), ragged.max_length)

    def select(self, index: Tensor) -> "ResponseSpans":
        """Return the spans of some whole responses, from the indices of their tokens."""
        is_kept = None if self.is_kept is None else self.is_kept[index]
        return ResponseSpans(self.lengths[index], self.tokens_left[index], self.max_length, is_kept)

    def keeping(self, is_kept: Tensor | None) -> "ResponseSpans":
        """Return the same spans, with reductions that count only the tokens that a rejection mask has kept."""
        return replace(self, is_kept=is_kept)

    def count(self) -> Tensor:
        """Return the number of kept tokens in each token's response."""
        return self.lengths if self.is_kept is None else self.sum(torch.ones_like(self.lengths))

    def sum(self, per_token: Tensor) -> Tensor:
        """Return the sum over each token's response."""
        return self._reduce(per_token, torch.add, identity=0)

    def mean(self, per_token: Tensor) -> Tensor:
        """Return the mean over each token's response, which is 0 where none of its tokens is kept."""
        return self.sum(per_token) / self.count().clamp(min=1)

    def max(self, per_token: Tensor) -> Tensor:
        """Return the largest value in each token's response."""
        return self._reduce(per_token, torch.maximum, identity=-torch.inf)

    def _reduce(self, terms: Tensor, combine: Callable[[Tensor, Tensor], Tensor], identity: float) -> Tensor:
        """Reduce from each token to the end of its response, and give all of its tokens the first one's result."""
        if self.is_kept is not None:
            terms = terms.masked_fill(~self.is_kept, identity)
        for power in range((self.max_length - 1).bit_length()):
            distance = 2**power
            terms = combine(terms, terms.roll(-distance).masked_fill(self.tokens_left < distance, identity))
        tokens_before = self.lengths - 1 - self.tokens_left
        return terms[torch.arange(len(terms), device=terms.device) - tokens_before]
