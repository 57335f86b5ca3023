"""The files of one checkpoint, and the checks that none of them is missing, truncated or changed.

    step_N/
        actor/, critic/  each trained role's shards, which `engine/checkpoint.py` writes and reads
        unfinished/      the groups that partial rollouts have left for the next step, if any (`unfinished_files.py`)
        state.json       the format, the training loop's state, and the size of each of the roles' files
        SHA256SUMS       the checksum of every other file, as `sha256sum --check` reads it

Format 1 has no `SHA256SUMS`, and is checked by its files' sizes alone.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarlhf.errors import SharedError, UserError, first_line
from megarlhf.parallel.activity import activity
from megarlhf.parallel.world import world

FORMAT = 2
STATE_FILE = "state.json"
CHECKSUMS_FILE = "SHA256SUMS"

_HASH_CHUNK_BYTES = 2**24
_ZIP_MAGIC_NUMBER = b"PK\x03\x04"  # begins every file that `torch.save` writes


class DamagedCheckpointError(UserError):
    """A checkpoint is not as it was written, so an older one has to take its place."""

    def __init__(self, folder: Path, problem: str) -> None:
        super().__init__(f"{folder} is not a whole checkpoint: {problem}.")
        self.folder = folder
        self.problem = problem

    def __reduce__(self) -> tuple[type, tuple[Path, str]]:
        """Pickle the error by its arguments, so that rank 0 can send it to the other ranks."""
        return type(self), (self.folder, self.problem)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder, with its `state.json` read and checked."""

    folder: Path
    state: dict[str, Any]  # the content of `state.json`
    checksums: dict[str, str]  # of the roles' files, by relative path; empty in format 1

    @property
    def step(self) -> int:
        """The training step after which the checkpoint was saved."""
        return self.state["step"]

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Read `state.json`, and check its checksum and the other files' sizes. This is quick, and not a collective.

        Raises:
            Damaged: A file is missing or wrong.
            UserError: The format is too new, or the disk fails. That is no reason to give up the checkpoint.
        """
        try:
            return cls._read_and_check(folder)
        except UserError:  # which is a `ValueError`
            raise
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
            raise DamagedCheckpointError(folder, f"{Path(error.filename).relative_to(folder)} is missing") from None
        except OSError as error:
            raise UserError(f"{folder} cannot be read ({first_line(error)}). Mend that, and try again.") from None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DamagedCheckpointError(folder, f"{STATE_FILE} cannot be read ({first_line(error)})") from None

    @classmethod
    def open_and_verify(cls, folder: Path) -> "Checkpoint":
        """Open a checkpoint, and compare every file with its checksum. Every rank calls this, and all raise alike."""

        def open_or_return_error() -> (
            Checkpoint | DamagedCheckpointError
        ):  # `on_rank_zero` would raise it as a plain `SharedError`
            try:
                return cls.open(folder)
            except DamagedCheckpointError as error:
                return error

        checkpoint = world().on_rank_zero(open_or_return_error)
        if isinstance(checkpoint, DamagedCheckpointError):
            raise checkpoint
        actual = _compute_checksums(folder, checkpoint.checksums, checkpoint.state["roles"])
        for name, expected in checkpoint.checksums.items():
            if actual[name] != expected:
                raise DamagedCheckpointError(folder, f"{name} does not match {CHECKSUMS_FILE}")
        return checkpoint

    @classmethod
    def _read_and_check(cls, folder: Path) -> "Checkpoint":
        """Do the work of `open`, which tells the errors of reading and parsing apart."""
        content = (folder / STATE_FILE).read_bytes()
        state = json.loads(content)
        if state["format"] > FORMAT:
            raise UserError(
                f"{folder} is in checkpoint format {state['format']}, and this release reads up to {FORMAT}. "
                "Upgrade megarlhf."
            )
        checksums = {}
        if state["format"] > 1 or (folder / CHECKSUMS_FILE).exists():  # the damage may be in the format's number
            checksums = _read_checksums(folder)
            if checksums.pop(STATE_FILE, None) != hashlib.sha256(content).hexdigest():
                raise DamagedCheckpointError(folder, f"{STATE_FILE} does not match {CHECKSUMS_FILE}")
            if checksums.keys() != state["files"].keys():
                raise DamagedCheckpointError(folder, f"{CHECKSUMS_FILE} does not list the files that {STATE_FILE} does")
        for name, expected_size in state["files"].items():
            size = (folder / name).stat().st_size
            if size != expected_size:
                raise DamagedCheckpointError(folder, f"{name} has {size} of {expected_size} bytes")
        if not {"step", "roles", "identity"} <= state.keys():
            raise DamagedCheckpointError(folder, f"{STATE_FILE} is not a checkpoint's")
        return cls(folder, state, checksums)


def has_actor_shards(folder: Path) -> bool:
    """Return whether a folder has an actor's shards as a run writes them, and so is a checkpoint, whole or damaged."""
    for shard in folder.glob("actor/__*_*.distcp"):
        with suppress(OSError), shard.open("rb") as file:
            if file.read(len(_ZIP_MAGIC_NUMBER)) == _ZIP_MAGIC_NUMBER:
                return True
    return False


def write_state_and_checksums(folder: Path, state: dict[str, Any]) -> None:
    """Complete a checkpoint whose roles have been saved. Every rank calls this, and all raise alike."""

    def file_sizes() -> dict[str, int]:
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): path.stat().st_size for path in files}

    sizes = world().on_rank_zero(file_sizes)
    checksums = _compute_checksums(folder, sizes, state["roles"])

    def write() -> None:
        content = (json.dumps({"format": FORMAT, **state, "files": sizes}, indent=1) + "\n").encode()
        checksums[STATE_FILE] = hashlib.sha256(content).hexdigest()
        try:
            (folder / STATE_FILE).write_bytes(content)
            (folder / CHECKSUMS_FILE).write_bytes(_encode_checksums(checksums))
        except OSError as error:
            raise SharedError(f"{error.strerror}.") from None

    world().on_rank_zero(write)


def _encode_checksums(checksums: dict[str, str]) -> bytes:
    """Return the content of `SHA256SUMS`."""
    return "".join(f"{checksum}  {name}\n" for name, checksum in sorted(checksums.items())).encode()


def _read_checksums(folder: Path) -> dict[str, str]:
    """Return the checksums in `SHA256SUMS`, by file. It must be, byte for byte, as a run would write them."""
    content = (folder / CHECKSUMS_FILE).read_bytes()
    lines = re.findall(r"^([0-9a-f]{64})  (.+)$", content.decode(errors="replace"), re.MULTILINE)
    checksums = {name: checksum for checksum, name in lines}
    if _encode_checksums(checksums) != content:
        raise DamagedCheckpointError(folder, f"{CHECKSUMS_FILE} cannot be read")
    return checksums


def _compute_checksums(folder: Path, names: Iterable[str], saved_roles: dict[str, Any]) -> dict[str, str]:
    """Hash a checkpoint's files, and give every rank all the results. `saved_roles` is `roles` of `state.json`.

    A file is hashed by the rank that wrote it. At the same layout that rank also loads it, then from its page cache.
    """
    rank = world().rank
    world_size = world().size

    def hash_own_files() -> dict[str, str]:
        own_names = [name for name in names if _writer_rank(name, saved_roles) % world_size == rank]
        try:
            return {name: _sha256(folder / name) for name in own_names}
        except OSError as error:
            raise UserError(
                f"Rank {rank} cannot read {error.filename or folder} ({error.strerror}). All nodes must see it."
            ) from None

    checksums: dict[str, str] = {}
    for checksums_of_rank in world().all_gather(world().sync_errors(hash_own_files)):
        checksums |= checksums_of_rank
    return checksums


def _writer_rank(name: str, saved_roles: dict[str, Any]) -> int:
    """Return the global rank that wrote a shard, or 0 for any other file. A shard's name has its rank in its role."""
    if shard := re.fullmatch(r"(?P<role>\w+)/__(?P<rank>\d+)_\d+\.distcp", name):
        return saved_roles[shard["role"]]["ranks"][int(shard["rank"])]
    return 0


def _sha256(path: Path) -> str:
    """Hash a file in chunks, with a heartbeat after each: one shard may take longer than the watchdog waits."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_HASH_CHUNK_BYTES):
            digest.update(chunk)
            activity.heartbeat()
    return digest.hexdigest()
