"""What a rank sends to its fork server and to an episode's workers, and what they send back.

The fork server gets `Load` and answers `Loaded` or `Failed`. After that it gets only sockets, one for each worker to
fork. A worker gets `Setup` and answers `Ready`. For each `Request` it then sends `Started`, and one `Reply`.
"""

import pickle
import signal
import socket
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

from megarlhf.episodes.tool_results import ToolResult

# Asks a worker to get out of the request that it has started. Not SIGALRM, which the user's code may have a use for.
INTERRUPT = signal.SIGRTMIN + 1

_HEADER = struct.Struct("Q")  # the number of bytes in the pickle that follows


class Step(NamedTuple):
    """What an environment's `step` returned."""

    reply: str | None  # the user's next message; None ends the episode
    reward: float


class ToolParameters(NamedTuple):
    """The names of the arguments that the model may give to a tool, and of those that it must."""

    names: list[str]
    required: list[str]


@dataclass
class Load:
    """Import the files of `rollout.tools` and `rollout.env`."""

    tools: str | None
    env: str | None
    max_tool_response_length: int
    not_tools: tuple[str, ...]  # each `file.py:name` that another setting names, such as the reward function


@dataclass
class Loaded:
    """The user's files are imported, and have no mistake that can be seen without making schemas or an instance."""

    file_tools: list[str]
    env_tools_need_instance: bool  # whether only an instance of the environment can tell which tools it has
    threads: list[str]  # the names of those that the import has left running


@dataclass
class Setup:
    """Become a worker of one episode."""

    seed: str
    ground_truth: Any
    extra_info: Any
    random_state: bytes | None = None  # that an earlier worker of the episode has saved; it takes the seed's place


@dataclass
class Ready:
    """The worker is forked and seeded, and waits for requests."""

    pid: int


@dataclass
class MakeEnv:
    """Make the episode's environment, and check that it has these tools, unless they are None."""

    expected_tools: dict[str, ToolParameters] | None
    pickled: bytes | None = None  # the instance that an earlier worker has saved, in place of a new one


@dataclass
class CallTool:
    """Call a tool of the file's or of the environment's."""

    name: str
    arguments: dict[str, Any]


@dataclass
class StepEnv:
    """Give the text of the model's turn to the environment's `step`."""

    message: str


@dataclass
class CloseEnv:
    """Call the environment's `close`, if an instance was made and has one."""


@dataclass
class Save:
    """Return what a later worker needs to take this one's place."""


@dataclass
class Saved:
    """The state of a worker's global random generators, and its environment if it has one, both pickled."""

    random_state: bytes
    env: bytes | None


@dataclass
class MakeSchemas:
    """Return the JSON schemas of all tools."""


@dataclass
class Started:
    """The worker has begun a request, and will heed `INTERRUPT`."""


@dataclass
class Done:
    """A request that returns nothing has succeeded."""


@dataclass
class Schemas:
    """The JSON schemas of the file's tools, and then of the environment's."""

    schemas: list[dict[str, Any]]


@dataclass
class Failed:
    """The user's code has raised or has a mistake. A tool's exception is not this, but a `ToolResult`."""

    reason: str


@dataclass
class Interrupted:
    """The worker has got out of a request after `INTERRUPT`, and can take another."""

    traceback: str  # where the user's code was


@dataclass
class Ended:
    """The worker is gone. Its supervisor sends this, or the fork server if the fork failed."""

    how: str  # such as "exited with status 1"


EnvRequest = MakeEnv | CallTool | StepEnv | CloseEnv | Save
Request = EnvRequest | MakeSchemas
Reply = Done | ToolResult | Step | Saved | Schemas | Failed | Interrupted


def describe_env_request(request: EnvRequest) -> str:
    """Name the part of an environment that a request runs, as the subject of an error message."""
    match request:
        case MakeEnv(pickled=None):
            return "the constructor"
        case MakeEnv():
            return "unpickling"
        case Save():
            return "pickling"
        case CallTool(name):
            return f"the tool `{name}`"
        case StepEnv():
            return "`step`"
        case CloseEnv():
            return "`close`"


def encode(message: object) -> bytes:
    """Return the bytes that carry a message over a socket."""
    payload = pickle.dumps(message)
    return _HEADER.pack(len(payload)) + payload


def pop_message(received: bytearray) -> Any | None:
    """Remove the first message from the bytes that have arrived, and return it. Return None if it is not whole yet."""
    if len(received) < _HEADER.size:
        return None
    end = _HEADER.size + _HEADER.unpack_from(received)[0]
    if len(received) < end:
        return None
    payload = received[_HEADER.size : end]
    del received[:end]
    return pickle.loads(payload)


def send(connection: socket.socket, message: object) -> None:
    """Send a message over a blocking socket."""
    connection.sendall(encode(message))


def receive(connection: socket.socket) -> Any:
    """Wait for the next message on a blocking socket, and read nothing beyond it. Raise `EOFError` if none can come."""
    (size,) = _HEADER.unpack(_read_exactly(connection, _HEADER.size))
    return pickle.loads(_read_exactly(connection, size))


def _read_exactly(connection: socket.socket, size: int) -> bytearray:
    received = bytearray()
    while len(received) < size:
        chunk = connection.recv(size - len(received), socket.MSG_WAITALL)
        if not chunk:
            raise EOFError
        received += chunk
    return received
