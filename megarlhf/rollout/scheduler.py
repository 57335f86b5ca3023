"""Continuous batching: which responses run, and which pages of the cache they have. No tensors here."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

PAGE = 16  # tokens


def pages_for(tokens: int) -> int:
    return math.ceil(tokens / PAGE)


@dataclass(eq=False)
class Request:
    """A prompt. It is prefilled once, and all of its samples read its pages."""

    index: int  # in the whole batch
    prompt: Sequence[int]
    unfinished: int
    pages: list[int] = field(default_factory=list)


@dataclass(eq=False)
class Sample:
    """One response. It starts on a page of its own, so no page is ever copied."""

    request: Request
    number: int
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    table: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # the prompt's pages, then its own


class Scheduler:
    """A sample starts once there is room for it at full length, so a running one never has to give way."""

    def __init__(self, samples: list[Sample], pages: int, max_tokens: int, max_running: int, max_prefill: int) -> None:
        self.waiting = deque(samples)
        self.running: list[Sample] = []
        self._free = list(range(pages))
        self._own_pages = pages_for(max_tokens - 1)  # a response's last token is never fed back
        self._max_running, self._max_prefill = max_running, max_prefill

    def admit(self) -> tuple[list[Request], list[Sample]]:
        """Start waiting samples, in order. Returns the prompts that now need a prefill, and the samples."""
        prompts: list[Request] = []
        started: list[Sample] = []
        prefill = 0
        while self.waiting and len(self.running) < self._max_running:
            request = self.waiting[0].request
            new_tokens = 0 if request.pages else len(request.prompt)
            if pages_for(new_tokens) + self._own_pages > len(self._free):
                break
            if prompts and prefill + new_tokens > self._max_prefill:
                break
            if new_tokens:
                request.pages = self._take(pages_for(new_tokens))
                prompts.append(request)
                prefill += new_tokens
            sample = self.waiting.popleft()
            sample.table = np.array(request.pages + self._take(self._own_pages))
            started.append(sample)
            self.running.append(sample)
        return prompts, started

    def finish(self, samples: list[Sample]) -> None:
        for sample in samples:
            request = sample.request
            self._free += sample.table[len(request.pages) :].tolist()
            request.unfinished -= 1
            if not request.unfinished:
                self._free += request.pages
        finished = set(samples)
        self.running = [sample for sample in self.running if sample not in finished]

    def _take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]
