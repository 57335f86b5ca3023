"""A file with a JSON object on each line, in the order of their steps."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO


def whole_lines(content: bytes) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each one's size and object. A kill, a crash or a run that is still writing can leave a torn line at the end."""
    for line in content.splitlines(keepends=True):
        if not line.endswith(b"\n") or b"\0" in line:
            return
        yield len(line), json.loads(line)


def rewind(file: BinaryIO, done: int) -> list[dict[str, Any]]:
    """Remove what comes after step `done`, or all if that is 0. Returns the rest."""
    kept = [(size, line) for size, line in whole_lines(file.read() if done else b"") if line["step"] <= done]
    file.truncate(file.seek(sum(size for size, _ in kept)))
    return [line for _, line in kept]


def append(file: BinaryIO, lines: Iterable[dict[str, Any]]) -> None:
    content = "".join(json.dumps(line) + "\n" for line in lines).encode()
    while content:
        content = content[file.write(content) :]
