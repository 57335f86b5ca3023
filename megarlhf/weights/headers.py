"""The tensors of safetensors files, known by their headers, and read box by box."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megarlhf.errors import UserError, first_line
from megarlhf.weights.model_files import list_weight_files
from megarlhf.weights.shard_slice import Box, Shape, as_slices

_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F8_E4M3": torch.float8_e4m3fn}
MXFP4_BLOCKS = "_blocks"  # these two are appended to the key of a weight in MXFP4
MXFP4_SCALES = "_scales"


class StoredTensor(Protocol):
    """A tensor that can be read from a model's files: as it lies there, dequantised, or out of a stack of experts."""

    @property
    def key(self) -> str:
        """Its checkpoint key, or the one that it would have as a plain tensor."""

    @property
    def shape(self) -> Shape:
        """Its shape, as it is read."""

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in which an export would store it unchanged."""

    def read(self, box: Box) -> Tensor:
        """Return a box of it. The rest stays on disk."""


class Header(NamedTuple):
    """Where one tensor is stored, and as what."""

    file: Path
    key: str
    shape: Shape
    dtype: torch.dtype

    def read(self, box: Box) -> Tensor:
        """Return a box of the tensor. Dimensions past those of the box are read whole."""
        with safe_open(self.file, "pt") as file:
            return file.get_slice(self.key)[as_slices(box)]


def read_headers(folder: Path) -> Iterator[Header]:
    """Yield the header of each tensor in a model's folder, and refuse files that are missing or damaged."""
    for file_name in list_weight_files(folder):
        yield from read_file_headers(folder / file_name)


def read_file_headers(path: Path) -> Iterator[Header]:
    """Yield the header of each tensor in one safetensors file."""
    if not path.exists():
        raise UserError(f"{path.name} is missing. Download it again, or save the model as safetensors.")
    try:
        with safe_open(path, "pt") as file:
            lazy_tensors = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (not a dict)
            entries = [(key, tuple(lazy.get_shape()), lazy.get_dtype()) for key, lazy in lazy_tensors.items()]
    except SafetensorError as error:
        raise UserError(f"{path.name} is damaged ({first_line(error)}). Download it again.") from None
    for key, shape, dtype in entries:
        if dtype == "U8" and key.endswith((MXFP4_BLOCKS, MXFP4_SCALES)):
            yield Header(path, key, shape, torch.uint8)
        elif dtype not in _DTYPES:
            raise UserError(f"{key} is stored as {dtype}. Supported: {', '.join(_DTYPES)}.")
        elif not key.endswith("rotary_emb.inv_freq"):  # old checkpoints store what the config implies
            yield Header(path, key, shape, _DTYPES[dtype])
