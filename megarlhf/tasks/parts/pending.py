"""Work that a step starts in one line and waits for in a later one."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Generic, TypeVar

import torch
from torch import Tensor

from megarlhf.engine.base_role import Head, Role
from megarlhf.monitoring.speed import timed
from megarlhf.parallel.activity import activity
from megarlhf.parallel.world import world
from megarlhf.tasks.batch import Batch, Metrics

T = TypeVar("T")
U = TypeVar("U")


class Pending(Generic[T]):
    """The result of work that has been started. Every rank must call `wait`, at the same point of the step."""

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish = cache(finish)

    @staticmethod
    def ready(result: U) -> "Pending[U]":
        """Return a result that needed no work."""
        return Pending(lambda: result)

    def wait(self) -> T:
        """Finish the work, and return its result on every rank. A second call returns the same result at once."""
        return self._finish()

    def then(self, function: Callable[[T], U]) -> "Pending[U]":
        """Return the pending result of `function`, which every rank applies to this result when it waits."""
        return Pending(lambda: function(self.wait()))


def start_on_role(role: Role, phase: str, metrics: Metrics, work: Callable[[], T]) -> Pending[T]:
    """Start work on the ranks that hold a role, and log its duration there as `timing_s/<phase>`.

    No thread is involved. If the role has a subset of the job's ranks, those do the work now, while the others go on
    to the next line. If it has all ranks, the work is put off until `wait`, so that it holds up no smaller role.
    """

    def timed_work() -> tuple[T, Metrics]:
        timing: Metrics = {}
        with timed(timing, phase):
            return work(), timing

    finish_on_all_ranks = role.rank_group.start(timed_work)
    has_all_ranks = len(role.rank_group.ranks) == world().size

    def finish() -> T:
        # Ranks that only wait for the role tell the watchdog what they wait for.
        with nullcontext() if has_all_ranks else activity.during(phase):
            result, timing = finish_on_all_ranks()
        metrics.update(timing)
        return result

    return Pending(finish)


def start_forward(role: Role, head: Head, phase: str, batch: Batch, is_needed: bool = True) -> Pending[Tensor | None]:
    """Start a role's forward pass over a batch, if it `is_needed`. The result is a per-token field of the batch."""
    reported: list[Tensor] = []  # it stays on each of the role's ranks, where the work's result would be broadcast

    def work() -> None:
        if is_needed:
            reported.append(role.forward_own(batch.groups, head).values)

    def collect(_: None) -> Tensor | None:
        if not is_needed:
            return None
        return batch.collect(
            reported.pop() if reported else torch.zeros(0), role.computing_ranks(batch.groups).of_outputs
        )

    return start_on_role(role, phase, batch.metrics, work).then(collect)
