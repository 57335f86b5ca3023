"""This process among the job's ranks: its device, and agreement with the others."""

import atexit
import ctypes
import os
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from megarlhf.errors import SharedError, UserError
from megarlhf.parallel import rendezvous

T = TypeVar("T")
Result = TypeVar("Result")

TIMEOUT = timedelta(minutes=60)  # of one collective: a replica may generate for long after another has finished


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_size: int  # ranks on this node
    device: torch.device
    host_group: dist.ProcessGroup  # on gloo, for Python objects

    def gather(self, item: T) -> list[T]:
        """Every rank's item, on every rank."""
        if self.size == 1:
            return [item]
        items: list[Any] = [None] * self.size
        dist.all_gather_object(items, item, group=self.host_group)
        return items

    def together(self, work: Callable[[], T]) -> T:
        """Do this rank's work and wait for the others. If any meets bad input, all raise the first such error."""
        try:
            result = work()
        except UserError as error:
            raise SharedError(next(filter(None, self.gather(str(error))))) from error
        if message := next(filter(None, self.gather("")), None):
            raise SharedError(message)
        return result

    def once(self, work: Callable[[], T]) -> T:
        """Do the work on rank 0, and give its result or error to all."""
        results = self.together(lambda: [work()] if self.rank == 0 else [])
        return self.gather(results)[0][0]

    def deal(self, work: Callable[[Sequence[T]], Sequence[Result]], items: Sequence[T]) -> list[Result]:
        """Each item is worked on once, by one rank. Every rank gets all the results, in order."""
        everyones = self.gather(self.together(lambda: work(items[self.rank :: self.size])))
        return [everyones[index % self.size][index // self.size] for index in range(len(items))]

    def neighbours(self) -> list[int]:
        """The ranks that one torchrun started together with this one, and that so see the same local disk."""
        nodes = self.gather(os.environ.get("GROUP_RANK", self.rank))
        return [rank for rank, node in enumerate(nodes) if node == nodes[self.rank]]

    def synchronize(self) -> None:
        """Wait for this rank's device."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def free_memory(self) -> int:
        """Bytes that this rank could allocate. On CPU, its even share of the node's memory."""
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info()[0]
        return self.total_memory()

    def total_memory(self) -> int:
        """Of this rank's device, likewise."""
        return torch.cuda.mem_get_info()[1] if self.device.type == "cuda" else host_memory() // self.local_size

    def dtype(self, name: str) -> torch.dtype:
        """The dtype that a value of `model.dtype` means here."""
        if name == "auto":
            native = self.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
            return torch.bfloat16 if native else torch.float32
        if name not in ("float32", "bfloat16"):
            raise UserError(f"dtype {name!r} is not valid. Choose from: auto, float32, bfloat16.")
        return getattr(torch, name)


_narrowed: ContextVar[World | None] = ContextVar("narrowed", default=None)


def world() -> World:
    """The job or, during a team's work, that team."""
    return _narrowed.get() or _join()


@contextmanager
def narrowed_to(team: World) -> Iterator[None]:
    token = _narrowed.set(team)
    try:
        yield
    finally:
        _narrowed.reset(token)


def host_group(device: torch.device, ranks: Sequence[int] | None = None) -> dist.ProcessGroup:
    return dist.new_group(ranks, backend="gloo" if device.type == "cuda" else None, timeout=TIMEOUT)


@cache
def _join() -> World:
    """Join the job that torchrun started, or the one that the caller set up; alone, form a job of one."""
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # Megatron's overlap counts on the order of launch
    device = torch.device("cpu")
    if torch.cuda.is_available():
        if local_size > torch.cuda.device_count():
            raise SharedError(
                f"{local_size} ranks on this node share {torch.cuda.device_count()} GPUs, and each needs its own. "
                "Lower --nproc_per_node, or set CUDA_VISIBLE_DEVICES='' to run on the CPU."
            )
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        if local_size == int(os.environ.get("WORLD_SIZE", 1)):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # one node: no need to resolve its name
        rank, size = (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if "RANK" in os.environ else (0, 1)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=TIMEOUT, store=rendezvous.store(), rank=rank, world_size=size)
        atexit.register(_leave)
    return World(dist.get_rank(), dist.get_world_size(), local_size, device, host_group(device))


def host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def reuse_freed_memory() -> None:
    """On CPU, make malloc keep large blocks. Else it unmaps each, and the next tensor faults its pages in anew."""
    if world().device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, -1)


def _leave() -> None:
    """Not after an uncaught error: NCCL would wait for the other ranks, and torchrun would not see this one fail."""
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
