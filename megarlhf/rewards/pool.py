"""A rank's reward workers. One that runs out of time is killed, and one that is gone is replaced."""

import math
import os
import signal
import subprocess
import sys
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from typing import Any

from megarlhf.errors import UserError
from megarlhf.rewards.user_code import Result
from megarlhf.rewards.worker import Job, describe_job

# A result; why there is none; or None, if the time ran out.
Outcome = Result | str | None
Function = tuple[str | None, dict[str, Any]]  # its name, and its further keywords


class _Worker:
    """A new interpreter: a fork could not use CUDA, and would share the rank's sockets and threads' locks."""

    def __init__(self, function: Function) -> None:
        self.pipe, theirs = Pipe()
        python = [sys.executable, "-u", "-X", "faulthandler"]
        with theirs:
            self.process = subprocess.Popen(
                [*python, "-m", "megarlhf.rewards.worker", str(theirs.fileno())],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self.pipe.send(function)
        self.ready = False
        self.job: int | None = None
        self.deadline = math.inf

    def greet(self) -> None:
        """Wait until it has loaded the function."""
        try:
            refusal = self.pipe.recv()
        except (EOFError, ConnectionError):
            refusal = f"reward.function: its worker {self.end()} while loading it. Run the file alone to see why."
        if refusal:
            raise UserError(refusal)
        self.ready = True

    def end(self, patience: float = 2) -> str:
        """With all that it has started. Returns how it ended."""
        self.pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        status = self.process.wait()
        return (
            f"died of signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        )


class Pool:
    def __init__(self, function: Function, size: int, timeout: float | None) -> None:
        self._function, self._timeout = function, timeout or math.inf
        self._workers = [_Worker(function) for _ in range(size)]
        self.close = weakref.finalize(self, _end_all, self._workers)
        for worker in self._workers:
            worker.greet()

    def run(self, jobs: Sequence[Job]) -> Iterator[Outcome]:
        """Each job's outcome, in order. A job's time counts from when a ready worker gets it."""
        waiting, outcomes = deque(range(len(jobs))), dict[int, Outcome]()
        for number in range(len(jobs)):
            while number not in outcomes:
                self._hand_out(jobs, waiting)
                self._collect(jobs, outcomes)
            yield outcomes.pop(number)

    def _hand_out(self, jobs: Sequence[Job], waiting: deque[int]) -> None:
        for place, worker in enumerate(self._workers):
            if worker.ready and worker.job is None and waiting:
                try:
                    worker.pipe.send(jobs[waiting[0]])
                except ConnectionError:  # it died between jobs, which is no response's fault
                    self._replace(place)
                else:
                    worker.job, worker.deadline = waiting.popleft(), time.monotonic() + self._timeout

    def _collect(self, jobs: Sequence[Job], outcomes: dict[int, Outcome]) -> None:
        busy = [worker for worker in self._workers if not worker.ready or worker.job is not None]
        left = min(worker.deadline for worker in busy) - time.monotonic()
        answered = wait([worker.pipe for worker in busy], min(max(left, 0), 60))
        for place, worker in enumerate(self._workers):
            if worker.job is None:
                if worker.pipe in answered:
                    worker.greet()
            elif worker.pipe in answered:
                try:
                    outcomes[worker.job] = worker.pipe.recv()
                    worker.job, worker.deadline = None, math.inf
                except (EOFError, ConnectionError):
                    assert worker.job is not None
                    outcomes[worker.job] = f"Its worker {self._replace(place)}.\n{describe_job(jobs[worker.job])}"
            elif time.monotonic() >= worker.deadline:
                outcomes[worker.job] = None
                self._replace(place, patience=0)

    def _replace(self, place: int, patience: float = 2) -> str:
        ending = self._workers[place].end(patience)
        self._workers[place] = _Worker(self._function)
        return ending


def _end_all(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.pipe.close()
    for worker in workers:
        worker.end()
