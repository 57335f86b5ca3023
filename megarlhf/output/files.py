"""`RunFiles`: every change to a run's output folder. A path that the run did not write is never replaced or deleted."""

import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path, PurePosixPath

from megarlhf.errors import UserError
from megarlhf.output.ledger import FOLDER, LEDGER_FILE, SCRATCH, Ledger, content_fingerprint, first_line_fingerprint

LOCK_FILE = ".lock"
NAME_ANOTHER_FOLDER = "Name another trainer.output_dir"  # the advice that ends most refusals of an output folder


class RunFiles:
    """The files in the output folder `root`. A `name` is a path relative to it, such as `rollouts/step_1.jsonl`.

    Only one process uses this object, and no two of its threads use the same subfolder at once.
    A run calls `lock` and `open` before its first change, and `close` at its end.
    A method that cannot read or write the folder raises a `UserError`.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._lock_descriptor: int | None = None

    # Which paths are the run's. These methods change nothing on disk.

    @cached_property
    def ledger(self) -> Ledger:
        """The record of the run's own files, read on first use."""
        with self._os_errors_as_user_errors():
            return Ledger(self.root)

    def is_own(self, name: str) -> bool:
        """Return whether a path exists, and is as the run wrote it."""
        with self._os_errors_as_user_errors():
            return self.ledger.matches(name)

    def own_files(self, folder: str) -> list[str]:
        """Return the names of the run's own files in one of its subfolders, at any depth."""
        inside = [name for name in list(self.ledger.claims) if name.startswith(f"{folder}/")]
        return sorted(name for name in inside if (self.root / name).is_file() and self.is_own(name))

    def adopt(self, name: str, fingerprint: str) -> None:
        """Count a path as the run's own although the ledger lacks it. `open` stores the claim."""
        self.ledger.claims[name].add(fingerprint)

    def blocking_path(self, name: str) -> str | None:
        """Return the user's path that keeps the run from writing `name`: that one, or a file where a folder must be."""
        for parent in _parent_folders(name):
            if os.path.lexists(self.root / parent) and not (self.root / parent).is_dir():
                return parent
        if os.path.lexists(self.root / name) and not self.is_own(name):
            return name
        return None

    def refuse_if_blocked(self, name: str) -> None:
        """Raise a `UserError` if a path of the user's keeps the run from writing `name`."""
        if blocking := self.blocking_path(name):
            origin = "has changed since the run wrote it" if blocking in self.ledger.claims else "is not this run's"
            raise UserError(
                f"{self.root / blocking} {origin}, and the run has to write there. {NAME_ANOTHER_FOLDER}, or move it."
            )

    # Taking the folder, and giving it up.

    def make_root(self) -> None:
        """Create the output folder, if it does not exist."""
        with self._os_errors_as_user_errors():
            self.root.mkdir(parents=True, exist_ok=True)

    def lock(self, create: bool) -> None:
        """Keep other jobs out of the folder until `close`, and refuse it if another job holds it.

        Nothing happens on a file system without locks, or if there is no lock file and `create` is false.
        """
        if self._lock_descriptor is not None:
            return
        flags = os.O_WRONLY | os.O_NOFOLLOW
        if create:
            flags |= os.O_CREAT
        with suppress(OSError):  # a folder that cannot be written is reported by the first change
            self._lock_descriptor = os.open(self.root / LOCK_FILE, flags, 0o666)
            try:
                fcntl.lockf(self._lock_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise UserError(
                        f"Another job is running in {self.root}. {NAME_ANOTHER_FOLDER}, or stop it."
                    ) from None

    def open(self) -> None:
        """Begin to write: store the ledger, and remove the scratch files that a killed job left."""
        with self._os_errors_as_user_errors():
            if not self.ledger.exists:
                self.refuse_if_blocked(LEDGER_FILE)
            self.ledger.rewrite()
        self.remove([name for name, fingerprints in self.ledger.claims.items() if SCRATCH in fingerprints])

    def close(self) -> None:
        """Release the folder's lock."""
        if self._lock_descriptor is not None:
            os.close(self._lock_descriptor)
            self._lock_descriptor = None

    # Changing the folder.

    def write(self, name: str, chunks: Iterable[bytes], grows: bool = False) -> None:
        """Write or replace a file atomically. Set `grows` for a file that `append` will add to."""
        fingerprint_of = first_line_fingerprint if grows else content_fingerprint
        with self._os_errors_as_user_errors():
            self.refuse_if_blocked(name)
            scratch_name = self._claim_scratch(name)
            scratch = self.root / scratch_name
            with scratch.open("xb") as file:
                file.writelines(chunks)
            _fsync(scratch)
            self.ledger.claim({name: fingerprint_of(scratch)})
            scratch.replace(self.root / name)
            self.ledger.release([scratch_name])

    def append(self, name: str, content: bytes) -> None:
        """Add to a file, or start it. The content is safe from a crash of the machine only after `flush`."""
        path = self.root / name
        with self._os_errors_as_user_errors():
            self.refuse_if_blocked(name)
            sets_first_line = not path.exists() or (content and not path.stat().st_size)
            if sets_first_line:  # by which the ledger knows the file
                self.write(name, [content], grows=True)
            else:
                with path.open("ab") as file:
                    file.write(content)

    def flush(self, name: str) -> None:
        """Sync what has been appended to a file to disk."""
        with self._os_errors_as_user_errors():
            _fsync(self.root / name)

    def remove(self, names: Iterable[str]) -> None:
        """Delete those of the paths that are the run's own, in order, and the run's folders that this leaves empty."""
        with self._os_errors_as_user_errors():
            removed = [name for name in names if self.is_own(name)]
            for name in removed:
                if (self.root / name).is_dir():
                    shutil.rmtree(self.root / name)
                else:
                    (self.root / name).unlink()
            parents = {parent for name in removed for parent in _parent_folders(name)}
            for folder in sorted(parents, reverse=True):  # a subfolder before its parent
                if self.is_own(folder) and not any((self.root / folder).iterdir()):
                    (self.root / folder).rmdir()
                    removed.append(folder)
            if removed:
                self.ledger.release(removed)

    def remove_if_empty(self, name: str) -> None:
        """Delete a file of the user's if it is empty, as a `STOP` file usually is. One with content stays."""
        path = self.root / name
        with self._os_errors_as_user_errors():
            if path.is_file() and not path.is_symlink() and not path.stat().st_size:
                path.unlink()

    def make_scratch_folder(self, name: str) -> str:
        """Make an empty folder for files that `publish` will move to the folder `name`, and return its name.

        It lies inside `name` if that exists, which may be a link to another disk, so that the move is a rename.
        """
        with self._os_errors_as_user_errors():
            scratch_name = self._claim_scratch(f"{name}/new" if (self.root / name).is_dir() else name)
            (self.root / scratch_name).mkdir()
            return scratch_name

    def publish(self, scratch_name: str, name: str, fingerprint_of: Callable[[Path], str]) -> list[str]:
        """Move a scratch folder's files into the folder `name`, and return their new names.

        If that folder is new, it appears atomically. If it exists, the files are moved into it one by one.
        """
        scratch = self.root / scratch_name
        target = self.root / name
        with self._os_errors_as_user_errors():
            # The scratch folder's files and subfolders, by the names that they will have.
            paths = {f"{name}/{path.relative_to(scratch)}": path for path in sorted(scratch.rglob("*"))}
            files = {new_name: path for new_name, path in paths.items() if path.is_file()}
            for new_name in files:
                self.refuse_if_blocked(new_name)
            for path in [*paths.values(), scratch]:
                _fsync(path)
            self.ledger.claim({new_name: fingerprint_of(path) for new_name, path in files.items()})
            if target.exists():
                for new_name, path in files.items():
                    self._make_parents(new_name)
                    path.replace(self.root / new_name)
                self.remove([scratch_name])
            else:
                subfolders = paths.keys() - files.keys()
                self.ledger.claim(dict.fromkeys([name, *subfolders], FOLDER))
                scratch.rename(target)
                self.ledger.release([scratch_name])
            _fsync(target)
            _fsync(target.parent)
            return list(files)

    def _claim_scratch(self, name: str) -> str:
        """Claim and return the first free one of `NAME.partial`, `NAME.2.partial`, `NAME.3.partial`, ..."""
        self._make_parents(name)
        scratch_name = f"{name}.partial"
        number = 1
        while os.path.lexists(self.root / scratch_name):
            number += 1
            scratch_name = f"{name}.{number}.partial"
        self.ledger.claim({scratch_name: SCRATCH})
        return scratch_name

    def _make_parents(self, name: str) -> None:
        """Create and claim the folders that a path needs."""
        for parent in _parent_folders(name):
            if not (self.root / parent).is_dir():
                self.refuse_if_blocked(parent)
                self.ledger.claim({parent: FOLDER})
                (self.root / parent).mkdir()

    @contextmanager
    def _os_errors_as_user_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"{self.root} cannot be written ({error.strerror}). Make room or mend that, or set trainer.output_dir."
            ) from None


def _parent_folders(name: str) -> list[str]:
    """Return the folders that lead to a relative path, the outermost first: `a` and `a/b` for `a/b/c`."""
    return [str(parent) for parent in reversed(PurePosixPath(name).parents[:-1])]


def _fsync(path: Path) -> None:
    """Sync a file's content, or a folder's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
