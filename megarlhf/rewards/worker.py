"""The process in which a reward function runs. It imports little besides that, and so starts quickly."""

import asyncio
import ctypes
import inspect
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection
from typing import Any

from megarlhf.data.images import Decoded, Picture
from megarlhf.errors import UserError
from megarlhf.rewards.built_in import BUILT_IN, by_source
from megarlhf.rewards.user_code import Result, as_result, load

_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")

Job = tuple[str, tuple[Any, str, Any, Any], Sequence[Picture]]  # a row's origin, the keywords' values, and its images


def load_function(name: str | None, more: dict[str, Any]) -> Callable[[Job], Result | str]:
    """What scores a job, or says why it could not. `more` are the user's further keywords."""
    function: Any = (BUILT_IN.get(name) or load("reward.function", name)) if name else by_source
    signature = inspect.signature(function)
    sees = "images" in signature.parameters and "images" not in more
    try:
        signature.bind(**dict.fromkeys([*_KEYWORDS, *["images"] * sees]), **more)
    except TypeError as error:
        keywords = ", ".join([*_KEYWORDS, *more])
        raise UserError(f"reward.function={name} must take the keywords {keywords} ({error}).") from None
    loop = cache(asyncio.new_event_loop)  # one for all calls, since a client that the function keeps is bound to it

    def score(job: Job) -> Result | str:
        origin, values, pictures = job
        try:
            images = {"images": list(Decoded(pictures))} if sees else {}
            returned = function(**dict(zip(_KEYWORDS, values, strict=True)), **images, **more)
            if inspect.isawaitable(returned):
                returned = loop().run_until_complete(returned)
        except Exception:
            return f"{traceback.format_exc()}{describe_job(job)}"
        try:
            return as_result(returned, f"reward.function={name}", origin, values[1])
        except UserError as error:
            return str(error)

    return score


def describe_job(job: Job) -> str:
    return f"While scoring {job[0]}, with the response {job[1][1][:500]!r}"


def _serve(pipe: Connection) -> None:
    """The first answer is None, or why the function cannot be loaded. Each later one is to a job."""
    try:
        score = load_function(*pipe.recv())
    except UserError as error:
        pipe.send(str(error))
        return
    pipe.send(None)
    while True:
        job = pipe.recv()
        pipe.send(score(job))
        signal.alarm(0)  # one that the function left running is not to hit the next response


if __name__ == "__main__":
    # A scheduler sends SIGTERM to all of a job's processes, and the rank then needs this one to finish its step.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG: die with the rank, even in an endless loop
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
