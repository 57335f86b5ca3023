"""How a model is spread over ranks. Arithmetic only: nothing here talks to another rank."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from megarlhf.errors import UserError


class Place(NamedTuple):
    """A rank's coordinates in a layout."""

    shard: int  # which tensor-parallel slice it holds
    stage: int
    replica: int


@dataclass(frozen=True)
class Layout:
    """Tensor-parallel size and pipeline stages. Data parallelism takes the ranks that remain."""

    tp: int = 1
    pp: int = 1
    sequence_parallel: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        if not all(isinstance(size, int) and size >= 1 for size in (self.tp, self.pp)):
            raise UserError(f"tp and pp must be whole numbers from 1, not {self.tp!r} and {self.pp!r}.")

    def check(self, ranks: int, layers: int, name: str = "The layout") -> None:
        """Refuse a layout that does not fit this many ranks and layers."""
        if ranks % (self.tp * self.pp):
            problem = f"needs a multiple of {self.tp * self.pp} ranks, and this job has {ranks}"
        elif self.pp > layers:
            problem = f"has more stages than the model has layers ({layers})"
        else:
            return
        sizes = divisors(ranks)
        valid = ", ".join(f"{tp}x{pp}" for tp in sizes for pp in sizes if ranks % (tp * pp) == 0 and pp <= layers)
        raise UserError(f"{name} (tp={self.tp}, pp={self.pp}) {problem}. Valid tp x pp: {valid}.")

    def layers(self, total: int, stage: int) -> range:
        """The layers of a stage. The first stages take any that are left over, since the last has the head."""
        each, extra = divmod(total, self.pp)
        start = stage * each + min(stage, extra)
        return range(start, start + each + (stage < extra))

    def places(self, ranks: int) -> list[Place]:
        """Every rank's place. TP ranks are neighbours, and so share a node; stages lie furthest apart."""
        replicas = ranks // (self.tp * self.pp)
        return [
            Place(rank % self.tp, rank // (self.tp * replicas), rank // self.tp % replicas) for rank in range(ranks)
        ]

    def places_for_generation(self, tp: int, ranks: int) -> list[Place]:
        """Places at another TP size and one stage, dealt so that each rank's new slice overlaps the one it has."""
        block = math.lcm(self.tp, tp)
        copies = block // tp
        places = []
        for rank in range(ranks):
            turn = rank % self.tp * (block // self.tp) + rank % block // self.tp  # in order of training slice
            places.append(Place(turn // copies, 0, rank // block * copies + turn % copies))
        return places


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]
