"""Run the tools and environments of a rank's episodes, each in a worker process that can be killed alone.

An episode has up to two workers, forked on first need (fork_server.py): one for the tools of `rollout.tools`, and one
for its environment. A call that hangs or crashes in the first costs that call only, and is never retried.
"""

import asyncio
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from megarlhf.config.sections.rollout import RolloutConfig
from megarlhf.data.tool_calls import ToolSchema
from megarlhf.episodes.tool_results import ToolError, ToolResult, error_result
from megarlhf.episodes.worker_handles import GRACE_SECONDS, ForkServer, WorkerHandle, WorkerLost
from megarlhf.episodes.worker_protocol import (
    CallTool,
    CloseEnv,
    EnvRequest,
    Failed,
    Interrupted,
    Load,
    MakeEnv,
    MakeSchemas,
    Reply,
    Save,
    Saved,
    Schemas,
    Setup,
    Step,
    StepEnv,
    ToolParameters,
    describe_env_request,
    encode,
)
from megarlhf.errors import UserError
from megarlhf.user_code.values import short_repr

T = TypeVar("T")

PICKLING_ADVICE = (
    "With rollout.tokens_per_step, an environment is pickled between steps. Give the class `__getstate__` and "
    "`__setstate__`, or leave that setting out."
)


class EnvFailed(Exception):
    """An episode's environment has failed. The message says what happened, with the traceback."""


class EnvNotPicklable(Exception):
    """An environment has to go on in another process, and has refused to be pickled."""


@dataclass(frozen=True)
class SavedWorkers:
    """What an episode's workers leave for those that take their place in the next partial rollout."""

    tools: Saved | None = None  # None if there has been no such worker
    env: Saved | None = None
    env_failure: str | None = None  # why the environment is lost, if it is


class Workers:
    """A rank's source of workers. The constructor imports the user's files, and raises a `UserError` for a mistake.

    Its methods are for the main thread. Those of each `EpisodeWorkers` are for one event loop, in any thread.
    """

    def __init__(self, settings: RolloutConfig, not_tools: tuple[str, ...] = ()) -> None:
        """`not_tools` has each `file.py:name` that another setting names, and that is no tool even in their file."""
        self._settings = settings
        self._server = ForkServer(Load(settings.tools, settings.env, settings.max_tool_response_length, not_tools))
        self._close_server = weakref.finalize(self, self._server.close)
        self._slots = asyncio.Semaphore(settings.max_concurrent_calls)
        self._loop_of_slots: asyncio.AbstractEventLoop | None = None

    def tool_schemas(self, ground_truth: Any, extra_info: Any) -> list[ToolSchema]:
        """Return the schemas of the file's tools, and then of the environment's. Raise a `UserError` for a mistake.

        If only an instance of the environment can tell its tools, one is made from the arguments, and closed.
        """
        return _run_as_check(self._make_schemas(ground_truth, extra_info))

    def check_env_can_be_pickled(self, ground_truth: Any, extra_info: Any) -> None:
        """Make an instance, move it to another process, and close it there. Raise a `UserError` if that fails."""

        async def move_and_close() -> None:
            setup = Setup("pickling", ground_truth, extra_info)
            worker = _EnvWorker(self._server, self._settings, setup, tools=None)
            try:
                await worker.make_env()
                saved = await worker.save()
                worker = _EnvWorker(self._server, self._settings, setup, None, SavedWorkers(env=saved))
                await worker.make_env()
            finally:
                await worker.close()

        try:
            _run_as_check(move_and_close())
        except (UserError, EnvNotPicklable) as error:
            raise UserError(f"{error}\n{PICKLING_ADVICE}") from None

    def for_episode(
        self,
        ground_truth: Any,
        extra_info: Any,
        seed: int,
        schemas: list[ToolSchema],
        offered: list[ToolSchema] | None = None,
        saved: SavedWorkers = SavedWorkers(),
    ) -> "EpisodeWorkers":
        """Return the workers of one episode, none of which is forked yet.

        `schemas` are those of `tool_schemas`. If the prompt has `offered` only some of the tools, no other is called.
        """
        tools = {schema["function"]["name"]: _parameters_of(schema) for schema in schemas}
        env_tools = {name: tools[name] for name in tools if name not in self._server.loaded.file_tools}
        # The seeds differ, or what a tool draws would give away what the environment has drawn.
        tool_worker = _ToolWorker(self._server, self._settings, Setup(f"tools {seed}", None, extra_info), saved.tools)
        env_setup = Setup(f"env {seed}", ground_truth, extra_info)
        env_worker = _EnvWorker(self._server, self._settings, env_setup, env_tools, saved)
        if offered:
            tools = {schema["function"]["name"]: tools[schema["function"]["name"]] for schema in offered}
        return EpisodeWorkers(self._settings, tools, tool_worker, env_worker, self._call_slots)

    def close(self) -> None:
        """End all processes. An environment that is still open is killed without its `close`."""
        self._close_server()

    def _call_slots(self) -> asyncio.Semaphore:
        """Return the running loop's `rollout.max_concurrent_calls` slots. A semaphore serves one loop only."""
        loop = asyncio.get_running_loop()
        if loop is not self._loop_of_slots:
            self._loop_of_slots = loop
            self._slots = asyncio.Semaphore(self._settings.max_concurrent_calls)
        return self._slots

    async def _make_schemas(self, ground_truth: Any, extra_info: Any) -> list[ToolSchema]:
        """Make the schemas in a worker of their own, so that the fork server need not import Transformers."""
        worker = _EnvWorker(self._server, self._settings, Setup("schemas", ground_truth, extra_info), tools=None)
        try:
            return await worker.make_schemas(self._server.loaded.env_tools_need_instance)
        finally:
            await worker.close()


class EpisodeWorkers:
    """One episode's tools and environment. Await one call at a time, and `close` at the end, whatever has happened."""

    def __init__(
        self,
        settings: RolloutConfig,
        tools: dict[str, ToolParameters],
        tool_worker: "_ToolWorker",
        env_worker: "_EnvWorker",
        call_slots: Callable[[], asyncio.Semaphore],
    ) -> None:
        self._settings = settings
        self._tools = tools
        self._tool_worker = tool_worker
        self._env_worker = env_worker
        self._call_slots = call_slots
        self._closing: asyncio.Task[None] | None = None

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        """Run a tool call. A failure is a result too, but one that leaves no environment is `EnvFailed`."""
        max_length = self._settings.max_tool_response_length
        if name not in self._tools:
            offered = f"The tools are: {', '.join(self._tools)}." if self._tools else "There are no tools."
            return error_result(ToolError.UNKNOWN_TOOL, f"there is no tool {short_repr(name)}. {offered}", max_length)
        if problem := _problem_with_arguments(name, arguments, self._tools[name]):
            return error_result(ToolError.BAD_ARGUMENTS, problem, max_length)
        worker = self._env_worker if self._env_worker.has_tool(name) else self._tool_worker
        async with self._call_slots():
            return await worker.call_tool(CallTool(name, arguments))

    async def step(self, message: str) -> Step:
        """Give the text of the model's turn to the environment. Raise `EnvFailed` if it gives no valid answer."""
        async with self._call_slots():
            return await self._env_worker.step(message)

    async def save(self) -> SavedWorkers:
        """End the workers without closing the environment, and return what others need to take their place."""
        async with self._call_slots():
            tools = await self._tool_worker.save()
            try:
                return SavedWorkers(tools, await self._env_worker.save())
            except EnvFailed as error:  # the episode's next call reports it
                return SavedWorkers(tools, env_failure=str(error))

    async def close(self) -> None:
        """Close the environment, if one was made, and end the workers. Raise `EnvFailed` if its `close` fails.

        A cancellation takes effect only once that is done. A second call does nothing.
        """
        if self._closing is not None:
            await asyncio.wait([self._closing])
            return
        self._closing = asyncio.create_task(self._close())
        try:
            await asyncio.shield(self._closing)
        except asyncio.CancelledError:
            await asyncio.wait([self._closing])
            raise

    async def _close(self) -> None:
        await self._tool_worker.kill()
        if self._env_worker.needs_closing:
            async with self._call_slots():
                await self._env_worker.close()


class _ToolWorker:
    """The worker for the file's tools in one episode. After a timeout or a crash, the next call gets a new one."""

    def __init__(self, server: ForkServer, settings: RolloutConfig, setup: Setup, saved: Saved | None) -> None:
        self._saved = saved  # by an earlier worker, until a new one takes it up
        self._server = server
        self._settings = settings
        self._setup = setup
        self._worker: WorkerHandle | None = None

    async def call_tool(self, call: CallTool) -> ToolResult:
        """Run a call, and return its result."""
        if self._worker and (self._worker.is_gone or self._worker.is_busy):  # busy with a call that was cancelled
            await self.kill()
        try:
            if self._worker is None:
                saved, self._saved = self._saved, None
                self._worker = await self._server.fork(_with_random_state(self._setup, saved))
            reply = await self._worker.request(call, self._settings.tool_timeout)
        except WorkerLost as lost:
            await self.kill()
            details = f"The process of the tool `{call.name}` {lost}."
            return error_result(ToolError.CRASH, "the tool crashed.", self._settings.max_tool_response_length, details)
        if isinstance(reply, ToolResult):
            return reply
        await self.kill()
        return _timeout_result(self._settings)

    async def save(self) -> Saved | None:
        """End the worker, and return the state of its random generators. One that is lost has none."""
        if self._worker:
            with suppress(WorkerLost):
                reply = await self._worker.request(Save(), self._settings.tool_timeout)
                self._saved = reply if isinstance(reply, Saved) else None
            await self.kill()
        return self._saved

    async def kill(self) -> None:
        """Kill the worker, if there is one, and all that it started."""
        worker = self._worker
        self._worker = None
        if worker:
            await worker.kill()


class _EnvWorker:
    """The worker for one episode's environment. It holds the instance, so it is never replaced.

    `tools` are those that the instance must have. With None it may have any.
    """

    def __init__(
        self,
        server: ForkServer,
        settings: RolloutConfig,
        setup: Setup,
        tools: dict[str, ToolParameters] | None,
        saved: SavedWorkers | None = None,
    ) -> None:
        self._saved = saved.env if saved else None  # by an earlier worker, until this one takes it up
        self._server = server
        self._settings = settings
        self._setup = setup
        self._tools = tools
        self._origin = f"rollout.env={settings.env}"
        self._worker: WorkerHandle | None = None
        self._has_tried_making = False
        self._failure = saved.env_failure if saved else None  # why there is no instance to call, after that try

    @property
    def needs_closing(self) -> bool:
        """Whether there is a process for `close` to end, or a pickled instance for it to close."""
        return self._worker is not None or self._saved is not None

    def has_tool(self, name: str) -> bool:
        """Return whether a tool is the environment's."""
        return name in (self._tools or {})

    async def call_tool(self, call: CallTool) -> ToolResult:
        """Run a call of one of the environment's tools, and return its result."""
        await self.make_env()
        reply = await self._request(call)
        if isinstance(reply, Interrupted):
            return _timeout_result(self._settings, reply.traceback)
        assert isinstance(reply, ToolResult)
        return reply

    async def step(self, message: str) -> Step:
        """Call the environment's `step`."""
        await self.make_env()
        reply = await self._request_success(StepEnv(message))
        assert isinstance(reply, Step)
        return reply

    async def make_schemas(self, needs_instance: bool) -> list[ToolSchema]:
        """Return the schemas of all tools. No timeout applies to that, since most of the time goes to our imports."""
        if needs_instance:
            await self.make_env()
        try:
            if self._worker is None:
                self._worker = await self._server.fork(self._setup)
            reply = await self._worker.request(MakeSchemas(), timeout=None)
        except WorkerLost as lost:
            raise await self._lose(f"rollout.tools or rollout.env: the process that makes schemas {lost}.") from None
        if isinstance(reply, Failed):
            raise EnvFailed(reply.reason)
        assert isinstance(reply, Schemas)
        return reply.schemas

    async def save(self) -> Saved | None:
        """End the worker without closing the instance, and return that, pickled. There may be none yet."""
        saved, self._saved = self._saved, None
        if self._failure is not None:
            raise EnvFailed(self._failure)
        if self._worker is None:
            return saved
        reply = await self._request(Save())
        if not isinstance(reply, Saved):
            raise EnvNotPicklable(reply.reason if isinstance(reply, Failed) else f"{self._describe_timeout(Save())}.")
        await self._kill()
        return reply

    async def close(self) -> None:
        """Call the instance's `close`, if there is an instance, and end the worker."""
        try:
            if self._saved:
                await self.make_env()
            if self._worker and self._has_tried_making:
                await self._request_success(CloseEnv())
        finally:
            await self._kill()

    async def make_env(self) -> None:
        """Make the instance, unless that has been tried. Raise `EnvFailed` if there is none to call."""
        if self._failure is not None:
            raise EnvFailed(self._failure)
        if self._has_tried_making:
            return
        saved, self._saved = self._saved, None
        try:
            self._worker = await self._server.fork(_with_random_state(self._setup, saved))
        except WorkerLost as lost:
            raise await self._lose(f"{self._origin}: its process {lost}.") from None
        self._has_tried_making = True
        self._failure = f"{self._origin}: the constructor was cancelled."
        try:
            await self._request_success(MakeEnv(self._tools, saved.env if saved else None))
        except EnvFailed as error:
            self._failure = str(error)
            raise
        self._failure = None

    async def _request_success(self, request: MakeEnv | StepEnv | CloseEnv) -> Reply:
        """Return the reply to a request, or raise `EnvFailed` if it has failed or timed out."""
        reply = await self._request(request)
        if isinstance(reply, Failed):
            raise EnvFailed(reply.reason)
        if isinstance(reply, Interrupted):
            raise EnvFailed(f"{self._describe_timeout(request)}.\n{reply.traceback}".rstrip())
        return reply

    async def _request(self, request: EnvRequest) -> Reply:
        """Return a request's reply, interrupting it at its timeout. Raise `EnvFailed` if the worker is lost."""
        assert self._worker
        killed = f"did not end within {GRACE_SECONDS} seconds of being interrupted, so its process was killed."
        try:
            if self._worker.is_busy and await self._worker.interrupt() is None:
                raise await self._lose(f"{self._origin}: a call that was cancelled {killed}")
            reply = await self._worker.request(request, self._settings.tool_timeout)
            if reply is None:
                reply = await self._worker.interrupt()
        except WorkerLost as lost:
            what = describe_env_request(request)
            raise await self._lose(f"{self._origin}: its process {lost} before {what} returned.") from None
        if reply is None:
            raise await self._lose(f"{self._describe_timeout(request)}. It {killed}")
        return reply

    def _describe_timeout(self, request: EnvRequest) -> str:
        what = describe_env_request(request)
        return f"{self._origin}: {what} timed out (rollout.tool_timeout={self._settings.tool_timeout})"

    async def _lose(self, reason: str) -> EnvFailed:
        """Give the environment up, and return the error that this call and all later ones raise."""
        self._failure = reason
        await self._kill()
        return EnvFailed(reason)

    async def _kill(self) -> None:
        worker = self._worker
        self._worker = None
        if worker:
            await worker.kill()


def _run_as_check(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine before the first step, when an environment's failure is a `UserError`."""
    try:
        return run_in_own_loop(work)
    except EnvFailed as error:
        raise UserError(str(error)) from None


def run_in_own_loop(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine in another thread, since this one may run an event loop already, as a notebook's does."""
    thread = ThreadPoolExecutor(1)
    try:
        return thread.submit(asyncio.run, work).result()
    finally:
        thread.shutdown(wait=False)


def _with_random_state(setup: Setup, saved: Saved | None) -> Setup:
    return replace(setup, random_state=saved.random_state) if saved else setup


def _parameters_of(schema: ToolSchema) -> ToolParameters:
    parameters = schema["function"]["parameters"]
    return ToolParameters(list(parameters["properties"]), list(parameters.get("required", [])))


def _problem_with_arguments(name: str, arguments: dict[str, Any], parameters: ToolParameters) -> str | None:
    """Tell the model why a tool cannot take these arguments, or return None if it can."""
    takes = f"Its arguments are: {', '.join(parameters.names)}." if parameters.names else "It takes no arguments."
    if unknown := [short_repr(key) for key in arguments if key not in parameters.names]:
        return f"{name} has no argument {', '.join(unknown)}. {takes}"
    if missing := [repr(key) for key in parameters.required if key not in arguments]:
        return f"{name} needs the argument {', '.join(missing)}. {takes}"
    try:
        encode(arguments)
    except RecursionError:
        return f"the arguments of {name} are nested too deeply."
    return None


def _timeout_result(settings: RolloutConfig, details: str = "") -> ToolResult:
    return error_result(ToolError.TIMEOUT, "the tool timed out.", settings.max_tool_response_length, details)
