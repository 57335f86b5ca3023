"""Tensors that wait in host memory between uses."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class Offload:
    """Empties and refills the tensors' storages in place, so that all of Megatron's views of them stay valid.

    `tensors` is asked anew each time, since an optimizer makes its state late. With `keep` off, contents are dropped.
    """

    def __init__(self, tensors: Callable[[], Iterable[Tensor]], enabled: bool, keep: bool = True) -> None:
        self._tensors, self._enabled, self._keep = tensors, enabled, keep
        self._away: list[tuple[torch.UntypedStorage, int]] = []
        self._copies: list[Tensor] = []
        self._users = 0
        self._changed = True
        self._leave()

    @contextmanager
    def on_device(self, changes: bool = False) -> Iterator[None]:
        """Uses may nest. Unless one `changes` the tensors, the host's copy still holds and none is made."""
        self._return()
        self._users += 1
        self._changed |= changes
        try:
            yield
        finally:
            self._users -= 1
            self._leave()

    def _leave(self) -> None:
        if self._users or not self._enabled:
            return
        storages = list({id(storage): storage for storage in map(Tensor.untyped_storage, self._tensors())}.values())
        self._away = [(storage, storage.nbytes()) for storage in storages]
        if self._keep and self._changed:
            if [len(copy) for copy in self._copies] != [size for _, size in self._away]:
                pinned = torch.cuda.is_available()
                self._copies = [torch.empty(size, dtype=torch.uint8, pin_memory=pinned) for _, size in self._away]
            for copy, storage in zip(self._copies, storages, strict=True):
                copy.untyped_storage().copy_(storage)
        self._changed = False
        for storage in storages:
            storage.resize_(0)

    def _return(self) -> None:
        for index, (storage, size) in enumerate(self._away):
            storage.resize_(size)
            if self._keep:
                storage.copy_(self._copies[index].untyped_storage(), non_blocking=True)
        self._away = []
