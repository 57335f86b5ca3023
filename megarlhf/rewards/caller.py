"""Call a reward function or a judge on a whole batch, over all ranks; and stop the run if too many calls fail."""

import logging
import math
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from megarlhf.config.schema import DEFAULTS
from megarlhf.config.sections.reward import RewardConfig
from megarlhf.errors import SharedError
from megarlhf.parallel.activity import activity
from megarlhf.parallel.world import world
from megarlhf.rewards.calls import Call, Callee, CallOutcome, Failed, TimedOut
from megarlhf.rewards.dispatch import Dispatcher
from megarlhf.rewards.in_rank import InRank
from megarlhf.rewards.pool import WorkerPool
from megarlhf.rewards.results import CheckedScore, LeftOutExtras, ScoreDict
from megarlhf.rewards.slots import CallSlots

log = logging.getLogger(__name__)

_MAX_DEFAULT_WORKERS = 4


@dataclass(frozen=True)
class FallbackScore:
    """The score of a call that failed or timed out."""

    score: float
    description: str  # for a warning, after "which", such as "count as ties"


def count_workers(settings: RewardConfig) -> int:
    """Return the number of worker processes that each rank has."""
    if settings.workers is not None:
        return settings.workers
    cores_per_rank = len(os.sched_getaffinity(0)) // world().local_size
    return min(max(cores_per_rank, 1), _MAX_DEFAULT_WORKERS)


class BatchCaller:
    """Makes a batch of calls. Every rank passes the same ones, makes every n-th of them, and gets all the scores."""

    def __init__(
        self,
        callee: Callee,
        settings: RewardConfig,
        *,
        num_workers: int,
        subjects: str,
        on_timeout: FallbackScore,
        on_failure: FallbackScore,
        times_plain_calls: bool = True,
    ) -> None:
        """Load the function in `num_workers` worker processes or, with 0, in the rank itself.

        `subjects` is what messages count the calls as, such as "responses". Without `times_plain_calls`,
        `reward.timeout` applies only to async calls.
        """
        self._settings = settings
        self._who = f"{callee.key}={callee.name or 'null'}"
        self._subjects = subjects
        self._on_timeout = on_timeout
        self._on_failure = on_failure
        timeout = settings.timeout or math.inf
        workers: WorkerPool | InRank
        with activity.without_timeout():
            if num_workers:
                workers = WorkerPool(callee, num_workers, timeout)
            else:
                workers = InRank(callee, timeout, times_plain_calls)
        self._dispatcher = Dispatcher(workers, CallSlots(settings.max_concurrent))
        self._background_thread = ThreadPoolExecutor(1) if num_workers else None
        self._pending: Future[list[CallOutcome]] | None = None  # set by `begin`
        self._left_out = LeftOutExtras(self._who)
        self._async_only_keys = _changed_async_only_keys(settings, times_plain_calls)
        self.counts: dict[str, float] = {}  # the last batch's "timeouts" and "failures"
        # Partial rollouts score a few groups at a time, and set this to the number of responses in a whole batch.
        # Failures and timeouts are measured against that, so that one bad group does not stop the run.
        self.full_batch_size = 0
        self._num_unscored_in_a_row = 0  # the calls of the last batches in which none gave a score

    def begin(self, calls: Sequence[Call]) -> None:
        """Start the workers on the next `run`'s calls, and return at once. Without workers, `run` makes them."""
        if self._background_thread:
            self._pending = self._background_thread.submit(self._dispatcher.run, *self._own_work(calls))

    def run(self, calls: Sequence[Call]) -> list[ScoreDict]:
        """Return each call's score, or its fallback. Raise a `SharedError` if too many calls gave none."""
        outcomes = self._gather_outcomes(calls)
        failures = {index: outcome for index, outcome in outcomes.items() if isinstance(outcome, Failed)}
        timed_out = [index for index, outcome in outcomes.items() if isinstance(outcome, TimedOut)]
        is_unscored = len(failures) + len(timed_out) == len(calls)
        self._num_unscored_in_a_row = self._num_unscored_in_a_row + len(calls) if is_unscored else 0
        try:
            self._check_failures(failures, len(calls))
            self._check_timeouts(timed_out, calls, len(failures))
        except SharedError:
            self._dispatcher.workers.close()
            raise
        self.counts = {"timeouts": len(timed_out), "failures": len(failures)}
        self._left_out.report(outcome for outcome in outcomes.values() if isinstance(outcome, CheckedScore))
        if calls:
            self._warn_if_not_async()
        return [self._score_of(outcome) for outcome in outcomes.values()]

    def _gather_outcomes(self, calls: Sequence[Call]) -> dict[int, CallOutcome]:
        """Return all ranks' outcomes by the calls' indices, in order. Any are missing only after too many failures."""
        pending = self._pending
        self._pending = None
        own_outcomes = world().sync_errors(
            lambda: pending.result() if pending else self._dispatcher.run(*self._own_work(calls))
        )
        outcomes = {}
        for rank, outcomes_of_rank in enumerate(world().all_gather(own_outcomes)):
            for position, outcome in enumerate(outcomes_of_rank):
                outcomes[rank + position * world().size] = outcome
        return {index: outcomes[index] for index in sorted(outcomes)}

    def _own_work(self, calls: Sequence[Call]) -> tuple[Sequence[Call], int]:
        """Return those of a batch's calls that fall to this rank, and how many of the batch's may fail."""
        return calls[world().rank :: world().size], self._allowed_failures(len(calls))

    def _allowed_failures(self, num_calls: int) -> int:
        whole_batch_is_unscored = self._num_unscored_in_a_row >= self.full_batch_size
        judged_calls = num_calls if whole_batch_is_unscored else max(num_calls, self.full_batch_size)
        return int(self._settings.max_failure_share * judged_calls + 1e-9)

    def _check_failures(self, failures: dict[int, Failed], num_calls: int) -> None:
        """Warn of failed calls, or stop the run if they are more than `reward.max_failure_share` allows."""
        if not failures:
            return
        index = min(failures)
        first = f"The first, on rank {index % world().size}:\n{failures[index].reason}"
        if len(failures) > self._allowed_failures(num_calls):
            raise SharedError(
                f"{self._who} failed on more of the {num_calls} {self._subjects} than reward.max_failure_share="
                f"{self._settings.max_failure_share:g} allows. Mend it, or raise that. {first}"
            )
        how_many = f"{len(failures)} of {num_calls} {self._subjects}"
        log.warning("%s failed on %s, which %s. %s", self._who, how_many, self._on_failure.description, first)

    def _check_timeouts(self, timed_out: list[int], calls: Sequence[Call], num_failures: int) -> None:
        """Warn of calls that timed out, or stop the run if no call gave a score."""
        if not timed_out:
            return
        num_calls = len(calls)
        limit = f"reward.timeout={self._settings.timeout:g} s"
        first = f"The first: {calls[timed_out[0]].describe()}"
        if len(timed_out) + num_failures == num_calls and self._num_unscored_in_a_row >= self.full_batch_size:
            but_failures = f", but for {num_failures} on which it failed" if num_failures else ""
            raise SharedError(
                f"{self._who} timed out on all {num_calls} {self._subjects}{but_failures}, so there is no score to go "
                f"by. Check that it can finish and that what it waits for is up, or raise {limit}. {first}"
            )
        how_many = f"{len(timed_out)} of {num_calls} {self._subjects}"
        fallback = self._on_timeout.description
        log.warning("%s: %s timed out after %s, and %s. %s", self._who, how_many, limit, fallback, first)

    def _warn_if_not_async(self) -> None:
        """After the first batch, name the settings that the user has changed and that only an async function needs."""
        keys = self._async_only_keys
        self._async_only_keys = []
        if keys and not any(world().all_gather(self._dispatcher.is_async)):
            log.warning("%s has made no async call, so %s had no effect on it.", self._who, " and ".join(keys))

    def _score_of(self, outcome: CallOutcome) -> ScoreDict:
        if isinstance(outcome, TimedOut):
            return {"score": self._on_timeout.score}
        if isinstance(outcome, Failed):
            return {"score": self._on_failure.score}
        return outcome.values


def _changed_async_only_keys(settings: RewardConfig, times_plain_calls: bool) -> list[str]:
    """Return the keys of the settings that are not at their defaults, and have an effect only on async calls."""
    values: dict[str, float | None] = {"reward.max_concurrent": settings.max_concurrent}
    if not times_plain_calls:
        values["reward.timeout"] = settings.timeout
    return [key for key, value in values.items() if value not in (None, DEFAULTS[key])]
