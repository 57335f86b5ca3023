"""Scores from a function, a built-in one or the user's; and what becomes of the responses that it cannot score."""

import logging
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from megarlhf.config.schema import RewardConfig
from megarlhf.data.examples import Prompt
from megarlhf.errors import SharedError, UserError
from megarlhf.parallel.activity import activity
from megarlhf.parallel.world import world
from megarlhf.rewards import built_in
from megarlhf.rewards.built_in import BUILT_IN
from megarlhf.rewards.pool import Outcome, Pool
from megarlhf.rewards.user_code import Result
from megarlhf.rewards.worker import Job, load_function

log = logging.getLogger(__name__)


class FunctionScorer:
    def __init__(self, settings: RewardConfig) -> None:
        self._settings, name = settings, settings.function
        if name and name not in BUILT_IN and ".py:" not in name:
            raise UserError(
                f"reward.function={name} is not valid. Choose from: {', '.join(BUILT_IN)}, or file.py:name."
            )
        function = name, settings.function_kwargs or {}
        cores = len(os.sched_getaffinity(0)) // world().local_size
        size = min(max(cores, 1), 4) if settings.workers is None else settings.workers
        self._pool = Pool(function, size, settings.timeout) if size else None
        if not self._pool:
            self._score_here = load_function(*function)
        self.counts: dict[str, float] = {}  # of the last batch
        self._thread = ThreadPoolExecutor(1)  # it is kept, since a worker dies with the thread that started it
        self._begun: Future[list[Outcome]] | None = None

    def check(self, prompt: Prompt) -> None:
        """Refuse a row that cannot be scored. This runs before the first step."""
        built_in.check(self._settings.function or built_in.name_for(prompt.data_source), prompt.ground_truth)

    def begin(self, samples: Sequence[tuple[Prompt, str]]) -> None:
        """Have the workers start on the samples of the next call, while this rank does other work."""
        if self._pool:
            jobs, allowed = self._jobs(samples)
            self._begun = self._thread.submit(self._score, jobs[world().rank :: world().size], allowed)

    def __call__(self, samples: Sequence[tuple[Prompt, str]]) -> list[Result]:
        settings, (jobs, allowed) = self._settings, self._jobs(samples)
        begun, self._begun = self._begun, None
        outcomes = world().deal(lambda mine: begun.result() if begun else self._score(mine, allowed), jobs)
        failed = [index for index, outcome in enumerate(outcomes) if isinstance(outcome, str)]
        late = [index for index, outcome in enumerate(outcomes) if outcome is None]
        if failed:
            first = f"The first, on rank {failed[0] % world().size}:\n{outcomes[failed[0]]}"
            if len(failed) > allowed:
                if self._pool:
                    self._pool.close()
                raise SharedError(
                    f"reward.function={settings.function or 'null'} failed on more of the {len(jobs)} responses than "
                    f"reward.max_failure_share={settings.max_failure_share:g} allows. Mend it, or raise that. {first}"
                )
            log.warning(
                "The reward function failed on %d of %d responses, which get reward.failure_score=%g. %s",
                *(len(failed), len(jobs), settings.failure_score, first),
            )
        if late:
            log.warning(
                "%d of %d responses timed out after reward.timeout=%g s, and get reward.timeout_score=%g. "
                "The first: %s, with the response %r",
                *(len(late), len(jobs), settings.timeout, settings.timeout_score),
                *(jobs[late[0]][0], samples[late[0]][1][:200]),
            )
        self.counts = {"timeouts": len(late), "failures": len(failed)}
        stand_ins = {type(None): settings.timeout_score, str: settings.failure_score}
        return [outcome if isinstance(outcome, dict) else {"score": stand_ins[type(outcome)]} for outcome in outcomes]

    def _jobs(self, samples: Sequence[tuple[Prompt, str]]) -> tuple[list[Job], int]:
        """And how many of them may fail."""
        jobs = [
            (row.origin, (row.data_source, text, row.ground_truth, row.extra_info), row.images) for row, text in samples
        ]
        return jobs, int(self._settings.max_failure_share * len(jobs) + 1e-9)

    def _score(self, jobs: Sequence[Job], allowed: int) -> list[Outcome]:
        """This rank's share. It gives up once its own failures are enough to stop the run."""
        outcomes: list[Outcome] = []
        for outcome in self._pool.run(jobs) if self._pool else map(self._score_here, jobs):
            activity.tick()
            outcomes.append(outcome)
            if (allowed := allowed - isinstance(outcome, str)) < 0:
                break
        return outcomes + [None] * (len(jobs) - len(outcomes))
