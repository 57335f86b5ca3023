"""A copy in host memory of some storages on the device, packed into slabs."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, UntypedStorage

from megarlhf.parallel.layout import round_up

_LARGEST_SLAB = 2**30  # bytes
_SMALLEST_SLAB = 2**16


def slab_sizes(total: int) -> list[int]:
    """Return powers of two that add up to `total` bytes, or to less than one small slab more.

    PyTorch rounds each pinned block up to a power of two, so a block for each storage can take twice what it holds.
    """
    whole_slabs, rest = divmod(round_up(total, _SMALLEST_SLAB), _LARGEST_SLAB)
    return [_LARGEST_SLAB] * whole_slabs + [2**bit for bit in reversed(range(rest.bit_length())) if rest >> bit & 1]


class HostCopy:
    """Storages lie end to end in the slabs, and one may continue in the next slab. Beside a GPU, they are pinned."""

    def __init__(self) -> None:
        self._slabs: list[Tensor] = []

    def store(self, storages: Sequence[UntypedStorage]) -> None:
        """Copy the storages to the host. Slabs are only ever added, since PyTorch would not give one back."""
        lacking = sum(storage.nbytes() for storage in storages) - sum(len(slab) for slab in self._slabs)
        pinned = any(storage.is_cuda for storage in storages)
        self._slabs += [torch.empty(size, dtype=torch.uint8, pin_memory=pinned) for size in slab_sizes(max(lacking, 0))]
        for on_device, on_host in self._pairs(storages):
            on_host.copy_(on_device, non_blocking=True)  # only `load` reads it, which queues up behind this

    def load(self, storages: Sequence[UntypedStorage]) -> None:
        """Fill storages of the sizes that were stored."""
        for on_device, on_host in self._pairs(storages):
            on_device.copy_(on_host, non_blocking=True)

    def _pairs(self, storages: Sequence[UntypedStorage]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each run of a storage's bytes with its place in a slab."""
        slabs, room = iter(self._slabs), torch.empty(0)
        for storage in storages:
            rest = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            while len(rest):
                room = room if len(room) else next(slabs)
                size = min(len(rest), len(room))
                yield rest[:size], room[:size]
                rest, room = rest[size:], room[size:]
