"""Which tokens of a packed micro-batch attend to which.

A micro-batch holds each prompt once, followed by its responses. If all prompts start with the same tokens, such as a
system prompt, it holds those once too, at its start. Each of these parts is a segment. For example:

    tokens    segment               attends, besides itself, to
    0-3       the shared start      nothing
    4-6       rest of prompt A      the shared start            Segment(3, shared_length=4)
    7-8       response A1           that, and prompt A          Segment(2, range(4, 7), shared_length=4)
    9-11      response A2           that, and prompt A          Segment(3, range(4, 7), shared_length=4)
    12-13     rest of prompt B      the shared start            Segment(2, shared_length=4)
    14-15     response B1           that, and prompt B          Segment(2, range(12, 14), shared_length=4)
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np


class Segment(NamedTuple):
    """The next `length` tokens of a micro-batch, which attend causally to each other."""

    length: int
    prefix: range = range(0)  # earlier tokens that all of them attend to: a response's prompt
    shared_length: int = 0  # all of them also attend to so many tokens at the micro-batch's start
    trunk: range = range(0)  # a branch of a response also attends to these tokens, the start of the response's trunk

    @property
    def context(self) -> list[range]:
        """The earlier tokens that all of them attend to, in the order of their sequence."""
        return [span for span in (range(self.shared_length), self.prefix, self.trunk) if span]

    @property
    def context_length(self) -> int:
        """The number of tokens that come before the segment in its sequence."""
        return self.shared_length + len(self.prefix) + len(self.trunk)

    @property
    def context_stop(self) -> int:
        """The index after the token that the segment follows, or 0 if it follows none."""
        return self.context[-1].stop if self.context else 0


def last_tokens(spans: Sequence[range], count: int) -> list[range]:
    """Return the last `count` tokens of some spans, or all if there are fewer."""
    kept: list[range] = []
    for span in reversed(spans):
        if count > 0:
            kept.insert(0, span[-count:])
        count -= len(span)
    return kept


def with_spans(segments: Sequence[Segment]) -> Iterator[tuple[Segment, range]]:
    """Yield each segment with the indices of its own tokens in the micro-batch."""
    start = 0
    for segment in segments:
        yield segment, range(start, start + segment.length)
        start += segment.length


def indices_of(spans: Iterable[range]) -> np.ndarray:
    """Return the indices in some spans, one span after the other."""
    return np.concatenate([np.zeros(0, np.int64), *(np.arange(span.start, span.stop) for span in spans)])
