"""Saving checkpoints, one at a time, in the background where training can go on meanwhile."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from megarlhf.engine.base_role import Role
from megarlhf.errors import SharedError
from megarlhf.parallel.activity import activity
from megarlhf.parallel.world import available_host_memory, background_world, narrowed_to, world
from megarlhf.run.checkpoints import Checkpoints

log = logging.getLogger(__name__)

_BYTES_PER_PARAMETER = 12  # in a checkpoint: the weight and Adam's two moments, in fp32


class Saver:
    """Saves a run's checkpoints. Every rank calls each method, and all raise alike. Leaving its block waits.

    A background save is a thread on each rank. The threads talk through a process group of their own, so a checkpoint
    appears as soon as it is written, whatever the step is doing.
    """

    def __init__(self, checkpoints: Checkpoints, roles: Mapping[str, Role]) -> None:
        self.saved_step = 0  # of the newest checkpoint that is whole
        self._checkpoints = checkpoints
        self._roles = roles
        self._saved_at = time.monotonic()
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None  # that has ended the thread

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None:
            self.wait()
        elif self._thread:  # a step has failed, and the run is to resume from this very checkpoint
            self._thread.join()

    def seconds_since_save(self) -> float:
        """Return how long the run has trained since its last save, or since its start."""
        return time.monotonic() - self._saved_at

    def save(
        self, state: dict[str, Any], write_more: Callable[[Path], None], prune: Callable[[], None], in_background: bool
    ) -> None:
        """Save the roles and the loop's `state`, after any earlier save. Rank 0 calls the other two functions.

        Nobody has asked for a temporary checkpoint, so its failure is only a warning.
        """
        start = time.perf_counter()
        self.wait()
        state = deepcopy(state)
        phase = activity.phase
        in_background = in_background and self._has_room_for_copy()

        def warn_or_raise(error: SharedError) -> None:
            if not state["temporary"]:
                raise error
            log.warning("The run has no new checkpoint to fall back on. %s", error)

        def finish(complete: Callable[[], None], held_up: str = "") -> None:
            complete()
            self.saved_step = state["step"]
            world().on_rank_zero(prune)
            log.info(
                "Saved %s in %.1f s%s", self._checkpoints.path(state["step"]), time.perf_counter() - start, held_up
            )

        def finish_in_background(complete: Callable[[], None], seconds_waited: float) -> None:
            try:
                with narrowed_to(background_world()):
                    try:
                        finish(complete, f", for {seconds_waited:.1f} s of which training waited")
                    except SharedError as error:
                        warn_or_raise(error)
            except BaseException as error:
                self._error = error

        try:
            with activity.during("save"):
                complete = self._checkpoints.begin_save(self._roles, state, write_more, copies=in_background)
                if not in_background:
                    finish(complete)
                    return
        except SharedError as error:
            warn_or_raise(error)
            activity.enter(phase)
            return
        finally:
            self._saved_at = time.monotonic()
        arguments = complete, time.perf_counter() - start
        self._thread = threading.Thread(target=finish_in_background, args=arguments, name="save", daemon=True)
        self._thread.start()

    def _has_room_for_copy(self) -> bool:
        """Return whether a host copy of the roles would leave every node at least as much memory as it takes."""
        own_bytes = sum(
            _BYTES_PER_PARAMETER * role.weight_map.num_trained_elements / len(role.rank_group.ranks)
            for role in self._roles.values()
            if role.rank_group.is_member
        )
        has_room = all(world().all_gather(2 * own_bytes * world().local_size <= available_host_memory()))
        if not has_room:
            log.info("A node has too little free memory for a copy of the checkpoint, so training waits for the disk.")
        return has_room

    def check(self) -> None:
        """Raise the error of a background save that has failed on any rank. One that still runs is not waited for."""
        if self._thread and any(world().all_gather(self._error is not None)):
            self.wait()

    def wait(self) -> None:
        """Wait until any background save is whole, or raise its error."""
        if not self._thread:
            return
        with activity.during("save"):
            self._thread.join()
            self._thread = None
            if self._error:
                raise self._error
