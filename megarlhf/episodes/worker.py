"""An episode's worker: the process that runs the file's tools, or the environment, one request at a time."""

import asyncio
import inspect
import os
import pickle
import random
import signal
import socket
import sys
from typing import Any

from megarlhf.episodes.environment import EnvClass, read_step
from megarlhf.episodes.tool_results import cut_middle, exception_result, format_traceback, returned_result
from megarlhf.episodes.tools import Tool, load_file_tools
from megarlhf.episodes.worker_protocol import (
    INTERRUPT,
    CallTool,
    CloseEnv,
    Done,
    Failed,
    Interrupted,
    Load,
    MakeEnv,
    MakeSchemas,
    Ready,
    Reply,
    Request,
    Save,
    Saved,
    Schemas,
    Setup,
    Started,
    StepEnv,
    ToolParameters,
    describe_env_request,
    receive,
    send,
)
from megarlhf.errors import UserError
from megarlhf.user_code.imports import unpickle

_MAX_MISTAKE_CHARACTERS = 10_000


class UserFiles:
    """The imported files of `rollout.tools` and `rollout.env`. The fork server holds them, and workers inherit them."""

    def __init__(self, settings: Load) -> None:
        self.settings = settings
        self.tools = load_file_tools(settings.tools, settings.not_tools) if settings.tools else {}
        self.env_class = EnvClass(settings.env, self.tools) if settings.env else None


class _OutOfTime(BaseException):
    """Raised inside the user's code when the rank interrupts it. `except Exception` does not catch it."""


def seed_generators(seed: str) -> None:
    """Seed the global random generators of Python and, if the user's files have imported them, NumPy and PyTorch."""
    library_seed = random.Random(f"libraries {seed}").getrandbits(32)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(library_seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(library_seed)


def generator_states() -> bytes:
    """Return the states of the generators that `seed_generators` seeds."""
    states = {"random": random.getstate()}
    if numpy := sys.modules.get("numpy"):
        states["numpy"] = numpy.random.get_state()
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state()
    return pickle.dumps(states)


def restore_generators(saved: bytes) -> None:
    """Go on from what `generator_states` returned."""
    states = pickle.loads(saved)
    random.setstate(states["random"])
    if "numpy" in states:
        sys.modules["numpy"].random.set_state(states["numpy"])
    if "torch" in states:
        sys.modules["torch"].set_rng_state(states["torch"])


class Worker:
    """Answers the rank's requests for one episode."""

    def __init__(self, files: UserFiles, connection: socket.socket) -> None:
        self._files = files
        self._connection = connection
        self._setup: Setup = receive(connection)
        self._pid = os.getpid()
        self._env: Any = None
        self._env_tools: dict[str, Tool] = files.env_class.class_tools if files.env_class else {}
        self._loop = asyncio.new_event_loop()  # one for all calls, since a client that the user keeps is bound to it
        self._task: asyncio.Future[Any] | None = None  # of the async call that is running
        self._is_interruptible = False
        self._was_interrupted = False

    def serve(self) -> None:
        """Answer requests until the rank hangs up, which raises `EOFError` or `ConnectionError`."""
        seed_generators(self._setup.seed)
        if self._setup.random_state:
            restore_generators(self._setup.random_state)
        signal.signal(INTERRUPT, self._interrupt)
        send(self._connection, Ready(self._pid))
        while True:
            request = receive(self._connection)
            reply = self._answer(request)
            signal.alarm(0)  # one that this call left running is not to hit the next
            send(self._connection, reply)

    def _answer(self, request: Request) -> Reply:
        """Carry out a request, and return its reply however the user's code ends."""
        self._was_interrupted = False
        asyncio.set_event_loop(self._loop)  # an earlier call's `asyncio.run` has perhaps unset it
        try:
            try:
                self._is_interruptible = True
                send(self._connection, Started())
                reply = self._carry_out(request)
            finally:
                self._is_interruptible = False
        except BaseException as error:  # `sys.exit()` too: it ends the call, and not the worker
            self._exit_if_forked(error)
            if self._was_interrupted:
                return Interrupted(format_traceback(error))
            return self._reply_to_error(request, error)
        self._exit_if_forked(None)
        return Interrupted("") if self._was_interrupted else reply

    def _carry_out(self, request: Request) -> Reply:
        match request:
            case CallTool(name, arguments):
                tool = self._files.tools.get(name) or self._env_tools[name]
                returned = self._wait_for(tool.call(arguments, self._setup.extra_info))
                return returned_result(returned, self._files.settings.max_tool_response_length)
            case MakeEnv(expected_tools, pickled):
                self._make_env(expected_tools, pickled)
                return Done()
            case StepEnv(message):
                return read_step(self._wait_for(self._env.step(message)), self._env_class.origin)
            case CloseEnv():
                if callable(getattr(self._env, "close", None)):
                    self._wait_for(self._env.close())
                return Done()
            case Save():
                return Saved(generator_states(), None if self._env is None else pickle.dumps(self._env))
            case MakeSchemas():
                return Schemas([tool.schema() for tool in (*self._files.tools.values(), *self._env_tools.values())])

    @property
    def _env_class(self) -> EnvClass:
        assert self._files.env_class
        return self._files.env_class

    def _make_env(self, expected_tools: dict[str, ToolParameters] | None, pickled: bytes | None) -> None:
        if pickled:
            self._env = unpickle(pickled)
        else:
            self._env = self._env_class.make(self._setup.ground_truth, self._setup.extra_info)
        self._env_tools = self._env_class.tools_of(self._env)
        offered = {name: tool.parameters for name, tool in self._env_tools.items()}
        if expected_tools is not None and offered != expected_tools:
            raise UserError(
                f"{self._env_class.origin}: this instance has the tools {_list_tools(offered)}, but the prompts list "
                f"{_list_tools(expected_tools)}. Every instance must offer the same tools."
            )

    def _reply_to_error(self, request: Request, error: BaseException) -> Reply:
        if isinstance(request, CallTool):
            return exception_result(error, self._files.settings.max_tool_response_length)
        if isinstance(error, UserError):
            return Failed(cut_middle(str(error), _MAX_MISTAKE_CHARACTERS))
        if isinstance(request, MakeSchemas):
            who = "rollout.tools or rollout.env: making the tools' schemas"
        else:
            who = f"{self._env_class.origin}: {describe_env_request(request)}"
        return Failed(f"{who} raised {type(error).__name__}:\n{format_traceback(error)}")

    def _wait_for(self, returned: Any) -> Any:
        """Return what a call returned or, if the call is async, run the event loop until it has a result."""
        while inspect.isawaitable(returned):  # an async decorator may pass its function's coroutine on
            task = asyncio.ensure_future(returned, loop=self._loop)
            self._task = task
            try:
                returned = self._loop.run_until_complete(task)
            finally:
                self._task = None
                task.cancel()  # it is still pending if a subtask has stopped the loop
        return returned

    def _interrupt(self, *_: Any) -> None:
        """Get out of the running call: cancel it if it awaits something, and raise within it if it blocks."""
        if not self._is_interruptible:
            return
        self._is_interruptible = False
        self._was_interrupted = True
        if self._task is None:
            raise _OutOfTime
        blocking_task = asyncio.current_task(self._loop)
        if blocking_task is not self._task:
            self._loop.call_soon_threadsafe(self._task.cancel)
        if blocking_task is not None:
            raise _OutOfTime

    def _exit_if_forked(self, error: BaseException | None) -> None:
        """End a child that the user's code has forked, and that has come back out of the call."""
        if os.getpid() == self._pid:
            return
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            os._exit(error.code or 0)
        os._exit(0 if error is None else 1)


def _list_tools(tools: dict[str, ToolParameters]) -> str:
    return "[" + ", ".join(f"{name}({', '.join(parameters.names)})" for name, parameters in tools.items()) + "]"
