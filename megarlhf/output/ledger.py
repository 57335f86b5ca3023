"""The ledger: the record of which files in an output folder the run wrote. It is kept there as `megarlhf_files.jsonl`.

Each line is a claim, `[path, fingerprint]`, or `[path, null]`, which releases the path's claims. A file is the run's
own while it matches a claimed fingerprint. A claim is on disk before its file is, so a run that is killed leaves no
file that it cannot tell from its user's.
"""

import codecs
import hashlib
import json
import os
import secrets
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

LEDGER_FILE = "megarlhf_files.jsonl"
_HEADER = b'{"about": "megarlhf changes or deletes only the files that this list names.", "format": 1}'

# Fingerprints that do not depend on a file's bytes. `content_fingerprint` and `first_line_fingerprint` make the others.
ANY_CONTENT = "any content"  # a checkpoint's file, which stays the run's if it is damaged
FOLDER = "folder"  # a folder that the run made, and removes once it is empty
SCRATCH = "scratch"  # an unfinished file or folder, with all that is in it

# A larger file is hashed by evenly spaced blocks: one process could not hash all of a large model in good time.
_MAX_BYTES_HASHED_WHOLE = 2**28
_NUM_BLOCKS = 64
_BLOCK_BYTES = 2**16


def content_fingerprint(path: Path) -> str:
    """Return the fingerprint of a file that will not change: its size and its hash."""
    size = path.stat().st_size
    with path.open("rb") as file:
        if size <= _MAX_BYTES_HASHED_WHOLE:
            digest = hashlib.file_digest(file, "sha256")
        else:
            digest = hashlib.sha256()
            for block in range(_NUM_BLOCKS):
                file.seek((size - _BLOCK_BYTES) * block // (_NUM_BLOCKS - 1))
                digest.update(file.read(_BLOCK_BYTES))
    return f"content {size} {digest.hexdigest()}"


def first_line_fingerprint(path: Path, length: int | None = None) -> str:
    """Return the fingerprint of a file that is appended to: the length and hash of its first line.

    An editor may add a byte-order mark or change the line ends without changing it. To compare with an earlier
    fingerprint, pass that one's `length`: in a binary file, the appended bytes may have extended the first line.
    """
    with path.open("rb") as file:
        start = file.read(_BLOCK_BYTES).removeprefix(codecs.BOM_UTF8).lstrip()
    line = start[:length] if length else start.partition(b"\n")[0].rstrip()
    return f"start {len(line)} {hashlib.sha256(line).hexdigest()}"


class Ledger:
    """The claims of one output folder. Reading them changes nothing on disk.

    Attributes:
        claims: The fingerprints that each path may have, by its name relative to the folder. A file that is being
            replaced has two.
        exists: Whether the folder has a ledger file.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._lock = threading.Lock()  # a background save adds lines too
        self._path = root / LEDGER_FILE
        self.claims: dict[str, set[str]] = defaultdict(set)
        content = self._path.read_bytes() if self._path.is_file() else b""
        self.exists = content.startswith(_HEADER)
        if self.exists:
            for line in content.splitlines()[1:]:
                with suppress(ValueError, TypeError):  # a line that a crash cut short; its file was never written
                    self._apply(*json.loads(line))

    def matches(self, name: str) -> bool:
        """Return whether a path exists, and matches one of the fingerprints claimed for it."""
        path = self._root / name
        fingerprints = self.claims.get(name)
        if not fingerprints or self._is_behind_link(name):
            return False
        if path.is_dir():
            return bool(fingerprints & {FOLDER, SCRATCH})
        return path.is_file() and any(_file_matches(path, fingerprint) for fingerprint in fingerprints)

    def claim(self, fingerprints: Mapping[str, str]) -> None:
        """Record paths as the run's, with their fingerprints. The claims of finished files are synced to disk."""
        has_finished_file = any(fingerprint not in (SCRATCH, FOLDER) for fingerprint in fingerprints.values())
        self._append(fingerprints, sync=has_finished_file)

    def release(self, names: Iterable[str]) -> None:
        """Record that paths are no longer the run's."""
        self._append(dict.fromkeys(names), sync=False)

    def rewrite(self) -> None:
        """Replace the ledger file atomically, with the claims of the paths that still exist."""
        for name in [name for name in self.claims if not os.path.lexists(self._root / name)]:
            del self.claims[name]
        lines = _encode((name, fingerprint) for name in self.claims for fingerprint in self.claims[name])
        unfinished = self._root / f"{LEDGER_FILE}.{secrets.token_hex(4)}.partial"
        try:
            with unfinished.open("xb") as file:
                file.write(_HEADER + lines)
                file.flush()
                os.fsync(file.fileno())
            unfinished.replace(self._path)
        finally:
            unfinished.unlink(missing_ok=True)
        self.exists = True

    def _append(self, lines: Mapping[str, str | None], sync: bool) -> None:
        """Add lines to the ledger file, and then apply them to `claims`."""
        with self._lock:
            if not self._path.exists():
                self.rewrite()
            with self._path.open("ab") as file:
                file.write(_encode(lines.items()))
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
            for name, fingerprint in lines.items():
                self._apply(name, fingerprint)

    def _apply(self, name: str, fingerprint: str | None) -> None:
        """Apply one line of the ledger to `claims`. A claim of a path outside the folder is ignored."""
        path = PurePosixPath(name)
        if fingerprint is None:
            self.claims.pop(name, None)
        elif path.parts and not path.is_absolute() and ".." not in path.parts:
            self.claims[name].add(fingerprint)

    def _is_behind_link(self, name: str) -> bool:
        """Return whether a path is a symlink or lies under one, which makes it the user's: a run makes no links.

        A top-level folder, such as `checkpoints/`, may be a link to another disk, and the files under it the run's.
        """
        path = PurePosixPath(name)
        parents_below_top_level = path.parents[:-2]
        return any((self._root / part).is_symlink() for part in [path, *parents_below_top_level])


def _file_matches(path: Path, fingerprint: str) -> bool:
    """Return whether a file has a fingerprint, of whichever kind that is."""
    match fingerprint.split():
        case ["content", *_]:
            return fingerprint == content_fingerprint(path)
        case ["start", length, _]:
            return fingerprint == first_line_fingerprint(path, int(length))
    return fingerprint in (ANY_CONTENT, SCRATCH)


def _encode(lines: Iterable[tuple[str, str | None]]) -> bytes:
    """Encode ledger lines. Each begins with its newline, so that none is joined to one that a full disk cut short."""
    return "".join("\n" + json.dumps(line) for line in lines).encode()
