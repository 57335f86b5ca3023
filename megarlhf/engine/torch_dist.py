"""Writing and reading chunks of tensors, in a folder in Megatron's distributed format (`torch_dist`).

That format is PyTorch's distributed checkpoint and two small files. Megatron's own writer is not used: it copies all
host tensors, and starts helper processes that outlive a killed rank.
"""

import json
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Size, Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from megarlhf.errors import first_line
from megarlhf.parallel.activity import activity

_MEGATRON_METADATA = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


class TensorChunk(NamedTuple):
    """A box of the stored tensor `key`, which starts at `offsets`. `values` is the view that is written or filled."""

    key: str
    shape: tuple[int, ...]  # of the whole tensor
    offsets: tuple[int, ...]
    values: Tensor

    @property
    def metadata(self) -> dcp.ChunkStorageMetadata:
        """The chunk's offsets and sizes, as PyTorch takes them."""
        return dcp.ChunkStorageMetadata(Size(self.offsets), self.values.shape)

    def copy_to_host(self) -> "TensorChunk":
        """Return the chunk with a copy of its values, in host memory that is not pinned."""
        activity.heartbeat()
        return self._replace(values=self.values.to("cpu", copy=True))


def write_chunks(folder: Path, chunks: Sequence[TensorChunk], group: dist.ProcessGroup) -> None:
    """Write all ranks' chunks, which must tile their tensors. If any rank cannot write, all raise `OSError`."""
    with _as_os_error():
        writer = _Writer(folder, per_thread_copy_ahead=0)  # copying ahead would pin host memory, for good
        dcp.save({}, storage_writer=writer, planner=_SavePlanner(chunks), process_group=group)


def read_chunks(folder: Path, chunks: Sequence[TensorChunk]) -> None:
    """Fill the chunks, however the tensors were cut when they were written. No other rank takes part."""
    with _as_os_error(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        dcp.load({}, storage_reader=dcp.FileSystemReader(folder), planner=_LoadPlanner(chunks), no_dist=True)


@contextmanager
def _as_os_error() -> Iterator[None]:
    """Unwrap PyTorch's `CheckpointException`, to the error of the first rank that failed, and raise it as `OSError`.

    Running out of memory and interrupts are raised as they are.
    """
    try:
        yield
    except dcp.CheckpointException as failure:
        error = failure.failures[min(failure.failures)][0]
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or not isinstance(error, Exception):
            raise error from None
        raise OSError(getattr(error, "strerror", None) or first_line(error)) from failure


class _SavePlanner(dcp.DefaultSavePlanner):
    """Writes a list of chunks, in place of a state dict."""

    def __init__(self, chunks: Sequence[TensorChunk]) -> None:
        super().__init__(flatten_state_dict=False)
        self._chunks = {MetadataIndex(chunk.key, chunk.offsets): chunk for chunk in chunks}
        self._host_copy = torch.empty(0)  # of the chunk that is being written

    def create_local_plan(self) -> dcp.SavePlan:
        """Plan one write for each of this rank's chunks."""

        def item(index: MetadataIndex, chunk: TensorChunk) -> dcp.WriteItem:
            data = TensorWriteData(chunk.metadata, dcp.metadata.TensorProperties(chunk.values.dtype), Size(chunk.shape))
            return dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data)

        return dcp.SavePlan([item(index, chunk) for index, chunk in self._chunks.items()])

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        """Return a chunk in host memory. PyTorch's writer keeps all that it has written, so free the last one."""
        self._host_copy.untyped_storage().resize_(0)
        self._host_copy = self._chunks[write_item.index].copy_to_host().values
        return self._host_copy


class _Writer(dcp.FileSystemWriter):
    """PyTorch's writer, which here also adds Megatron's two small files."""

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        """Write this rank's file, and raise a failed write as the `OSError` that caused it."""
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:  # `torch.save` hides a full disk behind an error of its own
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None

    def finish(self, metadata: dcp.Metadata, results: Any) -> None:
        """On rank 0, once all ranks have written: write PyTorch's metadata, and then Megatron's."""
        super().finish(metadata, results)
        with Path(self.path, "common.pt").open("wb") as file:
            torch.save({}, file)
        Path(self.path, "metadata.json").write_text(json.dumps(_MEGATRON_METADATA) + "\n", encoding="utf-8")


class _LoadPlanner(dcp.DefaultLoadPlanner):
    """Reads into a list of chunks, in place of a state dict."""

    def __init__(self, chunks: Sequence[TensorChunk]) -> None:
        super().__init__(flatten_state_dict=False)
        self._chunks: dict[str, list[TensorChunk]] = defaultdict(list)
        for chunk in chunks:
            self._chunks[chunk.key].append(chunk)

    def create_local_plan(self) -> dcp.LoadPlan:
        """Plan the reads that fill the chunks. Refuse a tensor that is missing or has another shape."""
        stored: Any = self.metadata and self.metadata.state_dict_metadata
        items = []
        for key, chunks in self._chunks.items():
            if key not in stored or stored[key].size != chunks[0].shape:
                raise ValueError(f"it has no {key} of shape {chunks[0].shape}")
            items += create_read_items_for_chunk_list(key, stored[key], [chunk.metadata for chunk in chunks])
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        """Return the view that a read fills."""
        activity.heartbeat()
        return self._chunks[index.fqn][index.index or 0].values
