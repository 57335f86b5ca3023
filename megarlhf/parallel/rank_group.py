"""The ranks that hold a role. Rank groups that have no rank in common work at the same time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from megarlhf.errors import SharedError
from megarlhf.parallel.world import World, narrowed_to, new_host_group, world

T = TypeVar("T")


class _WorkResult(NamedTuple):
    """What a rank group's work returned, or the error that all of its members raised."""

    value: Any = None
    error: Exception | None = None


class RankGroup:
    """Some of the job's ranks, or by default all.

    Every rank of the job builds every rank group, and starts and waits for all of its work, in the same order.
    """

    def __init__(self, ranks: Sequence[int] | None = None) -> None:
        self._job = world()
        self.ranks = tuple(range(self._job.size) if ranks is None else ranks)
        self.is_member = self._job.rank in self.ranks
        self._world = self._job if len(self.ranks) == self._job.size else _sub_world(self._job, self.ranks)

    def start(
        self, work: Callable[[], T], shared_errors: tuple[type[Exception], ...] = (SharedError,)
    ) -> Callable[[], T]:
        """Start `work` on the members, and return a function that waits for it.

        The members do the work now, with `world()` narrowed to them, and the other ranks go on. When they wait, all
        ranks get the work's result, or raise its error if that is one of `shared_errors`: the types that all members
        raise together.

        Work for all of the current world's ranks runs only when it is waited for, so it holds up no smaller group.
        """
        if world() is self._world:
            return work
        local_result = self._run_as_member(work, shared_errors) if self.is_member else _WorkResult()

        def wait() -> T:
            broadcast = [local_result]
            dist.broadcast_object_list(broadcast, src=self.ranks[0], group=self._job.host_group)
            result = local_result if self.is_member else broadcast[0]
            if result.error:
                raise result.error
            return result.value

        return wait

    def run(self, work: Callable[[], T]) -> T:
        """Do `work` on the members, and return its result on every rank."""
        return self.start(work)()

    def is_disjoint_from(self, other: "RankGroup") -> bool:
        """Return whether two rank groups have no rank in common, and so can work at the same time."""
        return set(self.ranks).isdisjoint(other.ranks)

    def _run_as_member(self, work: Callable[[], T], shared_errors: tuple[type[Exception], ...]) -> _WorkResult:
        with narrowed_to(self._world):
            try:
                return _WorkResult(value=work())
            except shared_errors as error:
                return _WorkResult(error=error)


@cache
def _sub_world(job: World, ranks: tuple[int, ...]) -> World:
    """Return the world of some of the job's ranks, numbered from 0. Outside it, a process has rank -1."""
    rank = ranks.index(job.rank) if job.rank in ranks else -1
    return replace(job, rank=rank, size=len(ranks), host_group=new_host_group(job.device, ranks))
