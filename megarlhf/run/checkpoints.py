"""A run's `checkpoints/` folder: saving into it, restoring from it, and removing old checkpoints.

A checkpoint is permanent if the user asked for it, by `trainer.save_freq` or a pause. It is temporary if
`trainer.save_interval` saved it, in case the job is killed. `checkpoint_format.py` has the files of one checkpoint.
"""

import json
import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any

from megarlhf.engine.base_role import Role, TrainingProgress
from megarlhf.engine.checkpoint import finish_loading, load_role, reset_role, save_role
from megarlhf.engine.torch_dist import TensorChunk, write_chunks
from megarlhf.errors import SharedError, UserError
from megarlhf.output.files import RunFiles
from megarlhf.output.ledger import ANY_CONTENT
from megarlhf.output.staging import staged
from megarlhf.parallel.rank_group import RankGroup
from megarlhf.parallel.world import background_world, narrowed_to, world
from megarlhf.run.checkpoint_format import (
    STATE_FILE,
    Checkpoint,
    DamagedCheckpointError,
    has_actor_shards,
    write_state_and_checksums,
)

log = logging.getLogger(__name__)

# A temporary checkpoint is kept while it is among this many of the newest: the second replaces a damaged first.
_NEWEST_KEPT = 2


class _Kind(Enum):
    """What a checkpoint's `state.json` says that it is, whatever its other files hold."""

    PERMANENT = auto()
    TEMPORARY = auto()
    UNREADABLE = auto()


class Checkpoints:
    """The checkpoints of one run, by step. Every rank calls `newest` and `begin_save`; the others are for rank 0."""

    def __init__(self, files: RunFiles) -> None:
        self._files = files
        self.damaged: set[int] = set()  # the steps whose checkpoints have failed verification
        self._kind_by_step: dict[int, _Kind] = {}  # a cache for `_kind`

    def path(self, step: int) -> Path:
        """Return the folder of a step's checkpoint, which need not exist."""
        return self._files.root / _folder_name(step)

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, whole or not, in order. Another program's folders do not count."""
        matches = (re.fullmatch(r"step_([1-9]\d*)", path.name) for path in self._files.root.glob("checkpoints/step_*"))
        steps = sorted(int(match[1]) for match in matches if match)
        return [
            step for step in steps if has_actor_shards(self.path(step)) or self._files.own_files(_folder_name(step))
        ]

    def newest(self, excluded: Collection[int] = ()) -> Checkpoint | None:
        """Return the newest checkpoint that passes verification, and warn of newer ones that do not.

        Return None if there is no checkpoint but those of the `excluded` steps. Raise if all are damaged.
        """
        steps = [step for step in world().on_rank_zero(self.steps) if step not in excluded]
        problems = []
        for step in reversed(steps):
            try:
                checkpoint = Checkpoint.open_and_verify(self.path(step))
            except DamagedCheckpointError as error:
                self.damaged.add(step)
                problems.append(str(error))
                continue
            for problem in problems:
                log.warning("%s It is passed over.", problem)
            return checkpoint
        if problems:
            raise SharedError(f"{problems[0]} No other is whole. Restore one, or start again in another folder.")
        return None

    def begin_save(
        self, roles: Mapping[str, Role], state: dict[str, Any], write_more: Callable[[Path], None], copies: bool
    ) -> Callable[[], None]:
        """Begin the checkpoint of `state["step"]`, and return the function that completes it, atomically.

        If it `copies` the roles to host memory, they may train on at once, and the function is for a thread in
        `background_world()`. Else their files are written now. Rank 0 adds files of its own by `write_more`.
        """
        step = state["step"]
        host_copies: dict[str, list[TensorChunk]] = {name: [] for name in roles} if copies else {}
        with narrowed_to(background_world()) if copies else nullcontext():
            writers = {name: RankGroup(roles[name].rank_group.ranks) for name in host_copies}

        with self._explaining_failure(state), ExitStack() as stack:
            world().on_rank_zero(lambda: self._remove(step))  # a damaged one, if the run resumed from before it
            self.damaged.discard(step)
            self._kind_by_step.pop(step, None)
            folder = stack.enter_context(staged(self._files, _folder_name(step), lambda path: ANY_CONTENT))
            with _os_errors_as_shared():
                saved = _on_each_roles_ranks(
                    {name: role.rank_group for name, role in roles.items()},
                    lambda name: save_role(roles[name], folder / name, host_copies.get(name)),
                )
            staging = stack.pop_all()

        def write_own_files() -> None:
            with _os_errors_as_shared():
                write_more(folder)

        def complete() -> None:
            with self._explaining_failure(state), staging:
                with _os_errors_as_shared():
                    _on_each_roles_ranks(
                        writers, lambda name: write_chunks(folder / name, host_copies.pop(name), world().host_group)
                    )
                world().on_rank_zero(write_own_files)
                write_state_and_checksums(folder, {**state, "roles": saved})

        return complete

    @contextmanager
    def _explaining_failure(self, state: dict[str, Any]) -> Iterator[None]:
        """Say in a `SharedError` which checkpoint cannot be written, and what follows from that."""
        step = state["step"]
        try:
            yield
        except SharedError as error:
            problem = f"The checkpoint of step {step} cannot be written to {self.path(step).parent}: {error}"
            if state["temporary"]:  # the run goes on, so it needs no advice on how to resume
                raise SharedError(problem) from None
            earlier = [old for old in world().on_rank_zero(self.steps) if old < step and old not in self.damaged]
            outcome = f"resumes from step {earlier[-1]}" if earlier else "starts again"
            raise SharedError(f"{problem} Once that is mended, the same command {outcome}.") from None

    def prune(self, step: int, keep: int | None, protected_steps: Collection[int | None]) -> None:
        """Remove the checkpoints up to `step` that are no longer needed.

        Args:
            step: The run's current step.
            keep: How many of the newest permanent checkpoints to keep; None is all. Temporary ones depend on the
                clock, so they do not count towards it, and nor do damaged ones.
            protected_steps: The steps of checkpoints to keep in any case.
        """
        steps = [old for old in self.steps() if old <= step]
        whole = [old for old in steps if old not in self.damaged and self._kind(old) is not _Kind.UNREADABLE]
        permanent = [old for old in whole if self._kind(old) is _Kind.PERMANENT]
        oldest_kept = permanent[-keep] if keep and len(permanent) >= keep else 0
        num_newest = min(keep, _NEWEST_KEPT) if keep else _NEWEST_KEPT
        newest = whole[-num_newest:]

        def is_outdated(old: int) -> bool:
            return old < oldest_kept or (self._kind(old) is _Kind.TEMPORARY and old not in newest)

        self._remove_or_warn([old for old in steps if is_outdated(old) and old not in protected_steps])

    def remove_temporary(self) -> None:
        """Remove all temporary checkpoints."""
        self._remove_or_warn([step for step in self.steps() if self._kind(step) is _Kind.TEMPORARY])

    def has_permanent(self) -> bool:
        """Return whether there is a permanent checkpoint."""
        return any(self._kind(step) is _Kind.PERMANENT for step in self.steps())

    def _kind(self, step: int) -> _Kind:
        if step not in self._kind_by_step:
            try:
                is_temporary = json.loads((self.path(step) / STATE_FILE).read_bytes()).get("temporary")
            except (OSError, ValueError, AttributeError, RecursionError):
                return _Kind.UNREADABLE  # not cached, since the disk's trouble may pass
            self._kind_by_step[step] = _Kind.TEMPORARY if is_temporary else _Kind.PERMANENT
        return self._kind_by_step[step]

    def _remove_or_warn(self, steps: list[int]) -> None:
        for step in steps:
            try:
                self._remove(step)
            except UserError as error:
                log.warning("%s cannot be removed: %s", self.path(step), error)

    def _remove(self, step: int) -> None:
        """Remove a checkpoint, `state.json` first, so that a part of one is never taken for the whole."""
        self._files.remove([f"{_folder_name(step)}/{STATE_FILE}"])
        self._files.remove(self._files.own_files(_folder_name(step)))


def restore_roles(roles: Mapping[str, Role], checkpoint: Checkpoint | None) -> None:
    """Load a checkpoint's weights and optimizer states into the trained roles. Every rank calls this.

    With no checkpoint, the roles go back to their starting weights and fresh optimizers.
    """

    def load(name: str) -> None:
        role = roles[name]
        with role.training():
            world().sync_errors(lambda: _read_role(role, name, checkpoint))
            finish_loading(role)

    for name, role in roles.items():
        role.progress = _saved_progress(checkpoint, name) if checkpoint else TrainingProgress()
    _on_each_roles_ranks({name: role.rank_group for name, role in roles.items()}, load)


def _read_role(role: Role, name: str, checkpoint: Checkpoint | None) -> None:
    """Read this rank's share of a role from a checkpoint or, without one, from the role's starting model."""
    if checkpoint is None:
        reset_role(role)
        return
    try:
        load_role(role, checkpoint.folder / name)
    except OSError as error:
        raise UserError(
            f"{checkpoint.folder} cannot be read ({error}). All nodes must see it. If it is damaged, move it away "
            "to resume from the one before."
        ) from None


def _saved_progress(checkpoint: Checkpoint, name: str) -> TrainingProgress:
    """Return a role's counts of optimizer updates, as a checkpoint has them."""
    saved = checkpoint.state["roles"][name]
    untrained = saved.get("untrained", not saved["updates"])  # format 1 does not store it
    return TrainingProgress(saved["updates"], saved["skipped"], untrained)


@contextmanager
def _os_errors_as_shared() -> Iterator[None]:
    """Raise an `OSError` that every rank has met, or that is about to be sent to them, as a `SharedError`."""
    try:
        yield
    except OSError as error:
        raise SharedError(f"{error}.") from None


def _on_each_roles_ranks(rank_groups: Mapping[str, RankGroup], work: Callable[[str], Any]) -> dict[str, Any]:
    """Call `work(name)` on the ranks of each role, and give every rank the results, by name.

    Roles on separate ranks work at the same time. If one raises an `OSError` or a `SharedError`, every rank does.
    """
    waits = {name: ranks.start(partial(work, name), (SharedError, OSError)) for name, ranks in rank_groups.items()}
    return {name: wait() for name, wait in waits.items()}


def _folder_name(step: int) -> str:
    """Return a checkpoint's folder, relative to the output folder."""
    return f"checkpoints/step_{step}"
