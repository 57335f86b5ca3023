"""This process among the job's ranks: joining the job, its device, and collectives in host memory."""

import atexit
import ctypes
import json
import os
import platform
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import numpy as np
import proclimits
import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from megarlhf.errors import SharedError, UserError, first_line
from megarlhf.parallel import rendezvous
from megarlhf.parallel.network import choose_gloo_interface
from megarlhf.parallel.open_files import raise_open_file_limit

T = TypeVar("T")
Result = TypeVar("Result")

TIMEOUT = timedelta(minutes=60)  # of one collective: a DP rank may generate for long after another has finished
_GATHER_BYTES = 2**25  # that a rank receives in one round of gathering arrays

# Parameters of `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


@dataclass(frozen=True)
class World:
    """The ranks that work together now: the whole job, or one rank group. All of them must call each collective."""

    rank: int
    size: int
    local_size: int  # ranks on this node
    device: torch.device
    host_group: dist.ProcessGroup  # on gloo, for Python objects and host tensors

    def all_gather(self, item: T) -> list[T]:
        """Return every rank's item, on every rank. Each is padded to the largest, so they should be of like size."""
        if self.size == 1:
            return [item]
        items: list[Any] = [None] * self.size
        dist.all_gather_object(items, item, group=self.host_group)
        return items

    def all_gather_arrays(self, own: np.ndarray, lengths: Sequence[int]) -> list[np.ndarray]:
        """Return every rank's 1-D array, on every rank, given their `lengths`. It takes little memory besides them."""
        if self.size == 1:
            return [own]
        arrays = [np.empty(length, own.dtype) for length in lengths]
        piece_length = max(min(_GATHER_BYTES // own.itemsize // self.size, max(lengths)), 1)
        own_piece, pieces = np.empty(piece_length, own.dtype), np.empty((self.size, piece_length), own.dtype)
        for start in range(0, max(lengths), piece_length):
            span = slice(start, start + piece_length)
            own_piece[: len(own[span])] = own[span]
            dist.all_gather(list(torch.from_numpy(pieces)), torch.from_numpy(own_piece), group=self.host_group)
            for array, piece in zip(arrays, pieces, strict=True):
                array[span] = piece[: len(array[span])]
        return arrays

    def all_to_all(self, outgoing: Tensor, sizes_sent: list[int], sizes_received: list[int]) -> Tensor:
        """Send each rank its rows of a host tensor, and return those that were received. Both are in order of rank."""
        if self.size == 1:
            return outgoing
        incoming = outgoing.new_zeros(sum(sizes_received), *outgoing.shape[1:])
        dist.all_to_all_single(incoming, outgoing, sizes_received, sizes_sent, group=self.host_group)
        return incoming

    def sum(self, tensor: Tensor) -> Tensor:
        """Replace a host tensor by its sum over the ranks, and return it."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.host_group)
        return tensor

    def barrier(self) -> None:
        """Wait until every rank has got here."""
        self.all_gather(None)

    def sync_errors(self, work: Callable[[], T]) -> T:
        """Do this rank's work and wait for the others. If any meets bad input, all raise the first such error."""
        try:
            result = work()
        except UserError as error:
            raise SharedError(self._first_error(str(error))) from error
        if message := self._first_error(""):
            raise SharedError(message)
        return result

    def _first_error(self, local_message: str) -> str:
        """Gather the ranks' error messages, and return the first that is not empty, or else an empty one."""
        return next(filter(None, self.all_gather(local_message)), "")

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Do the work on rank 0, and give its result or error to all."""
        broadcast: list[Any] = [self.sync_errors(lambda: work() if self.rank == 0 else None)]
        if self.size > 1:
            dist.broadcast_object_list(broadcast, group=self.host_group, group_src=0)
        return broadcast[0]

    def map_sharded(self, work: Callable[[Sequence[T]], Sequence[Result]], items: Sequence[T]) -> list[Result]:
        """Deal the items out to the ranks, call `work` on each share, and return all results in order on every rank."""
        results_by_rank = self.all_gather(self.sync_errors(lambda: work(items[self.rank :: self.size])))
        return [results_by_rank[index % self.size][index // self.size] for index in range(len(items))]

    def local_ranks(self) -> list[int]:
        """Return the ranks that one torchrun started together with this one, and that so see the same local disk."""
        nodes = self.all_gather(_node_name())
        return [rank for rank, node in enumerate(nodes) if node == nodes[self.rank]]

    def synchronize(self) -> None:
        """Wait for this rank's device."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def free_memory(self) -> int:
        """Return the bytes that this rank could allocate. On a CPU, that is its even share of the node's memory."""
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info()[0]
        return self.total_memory()

    def total_memory(self) -> int:
        """Return the bytes of this rank's device. On a CPU, that is its even share of the node's memory."""
        return torch.cuda.mem_get_info()[1] if self.device.type == "cuda" else host_memory() // self.local_size

    def dtype(self, name: str) -> torch.dtype:
        """Return the dtype that a value of `model.dtype` means here."""
        if name == "auto":
            native = self.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
            return torch.bfloat16 if native else torch.float32
        if name not in ("float32", "bfloat16"):
            raise UserError(f"dtype {name!r} is not valid. Choose from: auto, float32, bfloat16.")
        return getattr(torch, name)


_narrowed: ContextVar[World | None] = ContextVar("narrowed", default=None)
_times_asked = Counter[str]()  # how often this rank has asked `once_per_node` for each key


def world() -> World:
    """Return the job's world or, during a rank group's work, that group's. The first call joins the job."""
    return _narrowed.get() or _join()


@contextmanager
def narrowed_to(sub_world: World) -> Iterator[None]:
    """Make `world()` return `sub_world` within the block."""
    token = _narrowed.set(sub_world)
    try:
        yield
    finally:
        _narrowed.reset(token)


@cache
def background_world() -> World:
    """Return the job's world on a process group of its own, for a thread whose collectives run beside the step's.

    Every rank makes its first call at the same point, in the main thread.
    """
    return replace(_join(), host_group=new_host_group(_join().device))


def once_per_node(key: str, work: Callable[[], str]) -> str:
    """Let the first rank of a node that asks for `key` do the work, and give the others its result or `UserError`.

    This is no collective: it goes through the job's store, so any of the ranks may call it, at any time.
    """
    if not dist.is_initialized():
        return work()
    store = _join().host_group.get_group_store()
    _times_asked[key] += 1
    claim = f"once_per_node/{_node_name()}/{_times_asked[key]}/{key}"
    if store.add(claim, 1) == 1:
        try:
            outcome = {"result": work()}
        except UserError as error:
            outcome = {"error": str(error)}
        except Exception as error:  # the node's other ranks must not wait for ever
            store.set(f"{claim}/outcome", json.dumps({"error": f"rank {dist.get_rank()} failed: {first_line(error)}"}))
            raise
        store.set(f"{claim}/outcome", json.dumps(outcome))
    while not store.check([f"{claim}/outcome"]):  # a download may outlast the timeout of the store's own wait
        time.sleep(0.1)
    outcome = json.loads(store.get(f"{claim}/outcome"))
    if "error" in outcome:
        raise UserError(outcome["error"])
    return outcome["result"]


def _node_name() -> str:
    """Name the torchrun that started this rank. A rank that none started is a node of its own."""
    return os.environ.get("GROUP_RANK") or f"rank {dist.get_rank()}"


def new_host_group(device: torch.device, ranks: Sequence[int] | None = None) -> dist.ProcessGroup:
    """Create a gloo group of `ranks`, or of all. Every rank of the job must call this."""
    return dist.new_group(ranks, backend="gloo" if device.type == "cuda" else None, timeout=TIMEOUT)


@cache
def _join() -> World:
    """Join the job that torchrun started, or the one that the caller set up; alone, form a job of one."""
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = _select_device(local_size)
    if dist.is_initialized():
        rank = dist.get_rank()
        size = dist.get_world_size()
        raise_open_file_limit(size, local_size)
        choose_gloo_interface(dist.distributed_c10d._get_default_store(), rank, size, local_size)
    else:
        rank = int(os.environ.get("RANK", 0))
        size = int(os.environ["WORLD_SIZE"]) if "RANK" in os.environ else 1
        raise_open_file_limit(size, local_size)
        choose_gloo_interface(rendezvous.store(), rank, size, local_size)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=TIMEOUT, store=rendezvous.store(), rank=rank, world_size=size)
        atexit.register(_leave)
    return World(rank, size, local_size, device, new_host_group(device))


def _select_device(local_size: int) -> torch.device:
    """Make this rank's GPU the current device and return it. Without any GPU, return the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if local_size > torch.cuda.device_count():
        raise SharedError(
            f"{local_size} ranks on this node share {torch.cuda.device_count()} GPUs, and each needs its own. "
            "Lower --nproc_per_node, or set CUDA_VISIBLE_DEVICES='' to run on the CPU."
        )
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
    torch.cuda.set_device(device)
    return device


def host_memory() -> int:
    """Return the bytes of this node's physical memory."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def available_host_memory() -> int:
    """Return the bytes that this node can still give the job, within any limit of its cgroup, such as SLURM's `--mem`.

    That includes what it would take from the page cache.
    """
    of_node = psutil.virtual_memory().available
    budget = proclimits.get_memory_budget()
    return min(of_node, budget.available) if budget else of_node


def reuse_freed_memory() -> None:
    """On CPU, make malloc keep large blocks. Else it unmaps each, and the next tensor faults its pages in anew."""
    if world().device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)


def _leave() -> None:
    """Destroy the process groups at exit, unless an uncaught error is the cause.

    NCCL would then wait for the other ranks, and torchrun would not see this one fail.
    """
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
