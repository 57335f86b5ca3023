"""Tensors that wait in host memory between uses."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from megarlhf.engine.host_copy import HostCopy


class Offload:
    """Empties and refills the tensors' storages in place, so that all of Megatron's views of them stay valid.

    `tensors` is asked anew each time, since an optimizer makes its state late. With `keep` off, contents are dropped.
    """

    def __init__(self, tensors: Callable[[], Iterable[Tensor]], enabled: bool, keep: bool = True) -> None:
        self._tensors, self._enabled, self._keep = tensors, enabled, keep
        self._away: list[tuple[torch.UntypedStorage, int]] = []
        self._host_copy = HostCopy()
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
            self._host_copy.store(storages)
        self._changed = False
        for storage in storages:
            storage.resize_(0)

    def _return(self) -> None:
        for storage, size in self._away:
            storage.resize_(size)
        if self._keep:
            self._host_copy.load([storage for storage, _ in self._away])
        self._away = []
