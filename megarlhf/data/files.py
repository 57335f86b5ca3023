"""Rows from Parquet and JSONL files, each with the place that it came from."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from huggingface_hub import hf_hub_download

from megarlhf.errors import UserError, first_line

_HUB = "hf://datasets/"


class Row(NamedTuple):
    columns: dict[str, Any]
    file: str
    number: int  # from 1; in JSONL, the line

    @property
    def origin(self) -> str:
        return f"{self.file}, row {self.number}"


def read_rows(files: Any, key: str) -> list[Row]:
    """The rows of one file or several, in order. `key` is the setting that named them."""
    names = files if isinstance(files, list) else [files]
    if not all(isinstance(name, str) for name in names):
        raise UserError(f"{key} takes a file or a list of files, not {files!r}.")
    rows: list[Row] = []
    for name, path in [(name, _locate(name, key)) for name in names]:
        found = list(_READERS[path.suffix.lower()](path, name))
        if not found:
            raise UserError(f"{name} has no rows. Leave it out of {key}.")
        rows += found
    return rows


def _locate(name: str, key: str) -> Path:
    path = Path(name).expanduser()
    if not name.startswith(_HUB) and not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise UserError(f"{key}: {name} {problem}. Name a Parquet or JSONL file, or a list of them as [a,b].")
    if path.suffix.lower() not in _READERS:
        raise UserError(f"{key}: {name} is not a kind of file that can be read. Use one of: {', '.join(_READERS)}.")
    if not name.startswith(_HUB):
        return path
    parts = name.removeprefix(_HUB).split("/")
    try:
        return Path(hf_hub_download("/".join(parts[:2]), "/".join(parts[2:]), repo_type="dataset"))
    except Exception as error:  # the hub's client has no common base for its errors
        raise UserError(
            f"{key}: {name} cannot be downloaded ({first_line(error)}). Set {key} to a local file."
        ) from None


def _read_parquet(path: Path, name: str) -> Iterator[Row]:
    try:
        records = pq.ParquetFile(path).read().to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{name} cannot be read as Parquet ({first_line(error)}). Write or copy it again.") from None
    return (Row(record, name, number) for number, record in enumerate(records, 1))


def _read_jsonl(path: Path, name: str) -> Iterator[Row]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}, row {line}: the file is not UTF-8. Save it as UTF-8.") from None
    except OSError as error:
        raise UserError(f"{name} cannot be read: {error.strerror}.") from None
    for number, line_text in enumerate(lines, 1):
        if not line_text.strip():
            continue
        try:
            record = json.loads(line_text)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{name}, row {number}: not valid JSON ({error.msg}, column {error.colno}). "
                "Write one whole JSON object on each line."
            ) from None
        if not isinstance(record, dict):
            raise UserError(f"{name}, row {number}: not a JSON object. Write one object on each line.")
        yield Row(record, name, number)


_READERS = {".parquet": _read_parquet, ".jsonl": _read_jsonl, ".ndjson": _read_jsonl, ".json": _read_jsonl}
