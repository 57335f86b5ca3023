"""Reduce-scatter and all-gather of a large buffer in place. Gloo's own copy it whole, and the first sends it twice."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_RUN = 2**20  # elements


def reduce_scatter(mine: Tensor, whole: Tensor, group: dist.ProcessGroup, **unused: Any) -> None:
    """Add the other ranks' values to `mine`, which is this rank's slice of `whole`."""
    rank, size = group.rank(), group.size()
    inbox = torch.empty(min(_RUN, len(mine)), dtype=mine.dtype)
    for distance in range(1, size):
        to, source = (rank + distance) % size, (rank - distance) % size
        for outgoing, total in zip(whole.chunk(size)[to].split(_RUN), mine.split(_RUN), strict=True):
            receiving = group.recv([inbox[: len(total)]], source, 0)
            group.send([outgoing], to, 0).wait()
            receiving.wait()
            total += inbox[: len(total)]


def all_gather(whole: Tensor, mine: Tensor, group: dist.ProcessGroup, **unused: Any) -> None:
    """Fill in the other ranks' slices of `whole`."""
    works = [
        dist.broadcast(part, group=group, group_src=rank, async_op=True)
        for rank, part in enumerate(whole.chunk(group.size()))
    ]
    for work in works:
        work.wait()
