"""Continuous batching: which responses run, and which pages of the cache they have. No tensors here."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from megarlhf.data.image_tokens import next_position

PAGE = 16  # tokens


def pages_for(tokens: int) -> int:
    return math.ceil(tokens / PAGE)


@dataclass(eq=False)
class Request:
    """A prompt. All but its last token is prefilled, and all of its samples read those pages."""

    index: int  # in the whole batch
    prompt: Sequence[int]
    pages: list[int] = field(default_factory=list)

    @property
    def prefilled(self) -> int:
        return len(self.prompt) - 1

    @cached_property
    def start(self) -> int:
        """The position of its last token."""
        return next_position(self.prompt) - 1


@dataclass(eq=False)
class Sample:
    """One response. It starts with the prompt's last token, on a page of its own, so no page is ever copied."""

    request: Request
    number: int
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    routes: Any = None


class Scheduler:
    """Samples take pages as they grow. When none is left, the newest gives its own up, and is prefilled again later."""

    def __init__(self, samples: list[Sample], pages: int, max_tokens: int, max_running: int, burst: int) -> None:
        self.waiting = deque(samples)
        self.running: list[Sample] = []
        self.preemptions = 0
        self._pages, self._free = pages, list(range(pages))
        self._cached: dict[Request, None] = {}  # ordered, so that TP ranks free the same pages
        self._max_tokens, self._max_running, self._burst = max_tokens, max_running, burst

    def admit(self, max_prefill: int) -> dict[Request, list[Sample]]:
        """Start waiting samples, in order. Returns the prompts to prefill, each with its samples that had begun.

        There must be room for all to reach half of the longest length, which is their mean once they are staggered.
        """

        def claim(sample: Sample) -> int:
            return max(self._needs(sample), pages_for(self._max_tokens // 2))

        room = self._pages - sum(len(request.pages) for request in self._cached) - sum(map(claim, self.running))
        work: dict[Request, list[Sample]] = {}
        while self.waiting and len(self.running) < self._max_running:
            sample, request = self.waiting[0], self.waiting[0].request
            new_pages = 0 if request in self._cached else pages_for(request.prefilled)
            prefills = bool(new_pages or sample.tokens)
            room -= new_pages + claim(sample)
            max_prefill -= prefills * (len(sample.tokens) + request.prefilled * (request not in work))
            if room < 0 or (work and max_prefill < 0):
                break
            self._cached[request] = None
            request.pages += self._take(new_pages)
            sample.pages = self._take(self._needs(sample))
            self.running.append(self.waiting.popleft())
            if prefills:
                work.setdefault(request, []).extend([sample] * bool(sample.tokens))
        return work

    def grow(self) -> None:
        """Give every running sample room for a burst of tokens."""
        while sum(self._needs(sample) - len(sample.pages) for sample in self.running) > len(self._free):
            self.waiting.appendleft(self.running[-1])
            self.release(self.running[-1:])
            self.preemptions += 1
        for sample in self.running:
            sample.pages += self._take(self._needs(sample) - len(sample.pages))

    def release(self, samples: list[Sample]) -> None:
        """A prompt's pages go too, unless a running sample or the next in line reads them."""
        gone = set(samples)
        self.running = [sample for sample in self.running if sample not in gone]
        wanted = {sample.request for sample in self.running} | ({self.waiting[0].request} if self.waiting else set())
        owners: list[Sample | Request] = [*samples, *(request for request in self._cached if request not in wanted)]
        self._cached = {request: None for request in self._cached if request in wanted}
        for owner in owners:
            self._free += owner.pages
            owner.pages = []

    def _needs(self, sample: Sample) -> int:
        return pages_for(min(len(sample.tokens) + self._burst, self._max_tokens))

    def _take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]
