"""A list whose entries are made when they are first read, for what a rank needs only its own part of."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


class LazyList(Sequence[T]):
    """Calls `make(index)` once for each entry that is read. A slice of it is a plain list."""

    def __init__(self, length: int, make: Callable[[int], T]) -> None:
        self._indices = range(length)
        self._make = make
        self._made: dict[int, T] = {}

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in self._indices[index]]
        index = self._indices[index]
        if index not in self._made:
            self._made[index] = self._make(index)
        return self._made[index]
