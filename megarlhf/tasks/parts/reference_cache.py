"""The reference's log-probs of the logged responses, computed once before the first step and kept on disk."""

import hashlib
import json
import logging
import math
import os
import secrets
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from megarlhf.config.schema import Config
from megarlhf.data.group import Group, responses_of, trained_lengths
from megarlhf.data.table import ExampleTable
from megarlhf.errors import UserError
from megarlhf.parallel.activity import activity
from megarlhf.parallel.world import world
from megarlhf.tasks.batch import Batch
from megarlhf.tasks.parts.reference import Reference

log = logging.getLogger(__name__)

_CACHE_VERSION = 1  # raise it with any change to what a log-prob is
_ROWS_PER_FILE = 1024  # rounded up to whole batches
_CHECKSUM_BYTES = 32


class CachedReference:
    """Holds the reference's log-probs of the training rows that a run takes. Only rank 0 keeps them, and uses the disk.

    A cache file is named by a hash of all that its values depend on, appears whole or not at all, and ends in a
    checksum. `fingerprint` identifies the reference's weights.
    """

    def __init__(self, reference: Reference, fingerprint: str, temperature: float, config: Config) -> None:
        default_folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "megarlhf"
        self._folder = Path(config.data.cache_dir or default_folder).expanduser() / "reference"
        self._reference = reference
        self._temperature = temperature
        self._batch_size = config.data.train_batch_size
        self._model_key = (_CACHE_VERSION, fingerprint, str(world().dtype(config.model.dtype)), temperature)
        self._by_row: dict[int, np.ndarray] = {}

    def prepare(self, table: ExampleTable, rows: Sequence[int]) -> None:
        """Read the log-probs of some rows of the training data from the cache, and compute and store those it lacks."""
        rows_per_file = math.ceil(_ROWS_PER_FILE / self._batch_size) * self._batch_size
        starts = range(0, len(rows), rows_per_file)
        num_computed = 0
        for start in tqdm(starts, "reference", unit="file", delay=5, disable=world().rank > 0):
            activity.heartbeat()
            file_rows = rows[start : start + rows_per_file]
            groups = {row: table[row].group for row in sorted(file_rows)}
            name = self._file_name(list(groups.values()))
            log_probs = self._read(name) if world().rank == 0 else None
            is_cached = world().all_gather(log_probs is not None)[0]
            if not is_cached:
                log_probs = self._compute(groups, file_rows)
                world().on_rank_zero(partial(self._write, name, log_probs.tobytes()))
                num_computed += len(file_rows)
            if world().rank == 0 and log_probs is not None:
                self._by_row |= _split_by_row(log_probs, groups)
        num_found = len(rows) - num_computed
        log.info("Reference log-probs: %d rows computed, %d found in %s", num_computed, num_found, self._folder)

    def log_probs(self, batch: Batch) -> Tensor:
        """Return the reference's log-prob of each trained token of a batch, on every rank."""
        flat = world().on_rank_zero(lambda: np.concatenate([self._by_row[row] for row in batch.dataset_rows]))
        return torch.from_numpy(flat).double()

    def _compute(self, groups: dict[int, Group], rows_in_run_order: Sequence[int]) -> np.ndarray:
        """Return the log-probs of a file's rows. They run batch by batch, so no rounding depends on the run's size."""
        by_row: dict[int, np.ndarray] = {}
        for start in range(0, len(rows_in_run_order), self._batch_size):
            batch = {row: groups[row] for row in rows_in_run_order[start : start + self._batch_size]}
            by_row |= _split_by_row(self._reference.log_probs(list(batch.values()), self._temperature).numpy(), batch)
        return np.concatenate([by_row[row] for row in groups]).astype("<f4")

    def _file_name(self, groups: list[Group]) -> str:
        """Return the hash of the model, the tokens, and any loss masks and branches."""
        responses = responses_of(groups)
        tokens = [(group.prompt, [list(response) for response in group.responses]) for group in groups]
        key: list[Any] = [self._model_key, tokens]
        if any(response.num_trained < len(response) for response in responses):
            key.append([response.only_trained(np.arange(len(response))).tolist() for response in responses])
        if any(response.branches for response in responses):
            key.append([response.branches for response in responses])
        return hashlib.sha256(json.dumps(key).encode()).hexdigest()

    def _read(self, name: str) -> np.ndarray | None:
        """Return a cache file's log-probs, or None if it is missing or damaged."""
        try:
            stored = (self._folder / name).read_bytes()
        except OSError:
            return None
        content = stored[:-_CHECKSUM_BYTES]
        if stored[-_CHECKSUM_BYTES:] != _checksum(name, content):
            log.warning("%s is damaged, and is computed again.", self._folder / name)
            return None
        return np.frombuffer(content, "<f4")

    def _write(self, name: str, content: bytes) -> None:
        staging = self._folder / f"{secrets.token_hex(8)}.partial"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            staging.write_bytes(content + _checksum(name, content))
            staging.replace(self._folder / name)
        except OSError as error:
            raise UserError(f"{self._folder} cannot be written ({error.strerror}). Set data.cache_dir.") from None


def _split_by_row(flat: np.ndarray, groups: dict[int, Group]) -> dict[int, np.ndarray]:
    """Cut a flat per-token array into that of each row's group."""
    ends = np.cumsum([sum(lengths) for lengths in trained_lengths(list(groups.values()))])
    return dict(zip(groups, np.split(flat, ends[:-1]), strict=True))


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()
