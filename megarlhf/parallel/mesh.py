"""The process groups of one layout. A role has its own, and none uses Megatron's global ones."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cache

import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection

from megarlhf.parallel.layout import Layout, Place
from megarlhf.parallel.world import TIMEOUT, world


class Mesh:
    """A layout on the job's ranks. All ranks must build their meshes in the same order."""

    def __init__(self, layout: Layout, places: list[Place] | None = None) -> None:
        self.layout = layout
        self.places = places or layout.places(world().size)
        self.place = self.places[world().rank]
        self.replicas = world().size // (layout.tp * layout.pp)
        self.is_first = self.place.stage == 0
        self.is_last = self.place.stage == layout.pp - 1
        self.reports = self.is_last and self.place.shard == 0  # true on one rank of each replica

        self.tp = self._group(lambda place: (place.stage, place.replica))
        self.pp = self._group(lambda place: (place.shard, place.replica))
        self.dp = self._group(lambda place: (place.shard, place.stage))
        self.replica = self._group(lambda place: place.replica)
        ends = self._group(lambda place: (place.shard, place.replica, place.stage % max(layout.pp - 1, 1)))
        alone = self._group(lambda place: place)
        self.groups = ProcessGroupCollection(
            tp=self.tp,
            pp=self.pp,
            dp=self.dp,
            dp_cp=self.dp,
            mp=self.replica,
            embd=ends if self.is_first or self.is_last else None,
            pos_embd=None,
            cp=alone,
            ep=alone,
            expt_dp=self.dp,
            tp_ep_pp=self.replica,
            intra_dist_opt=self._group(lambda place: None),
        )
        # NCCL wants every rank of a group in its first call, and the pipeline's sends involve only two.
        dist.all_reduce(torch.zeros(1, device=world().device), group=self.pp)

    def _group(self, key: Callable[[Place], Hashable]) -> dist.ProcessGroup:
        """Part the ranks into groups of equal key, and return this rank's."""
        members = defaultdict(list)
        for rank, place in enumerate(self.places):
            members[key(place)].append(rank)
        return {name: _process_group(tuple(ranks)) for name, ranks in members.items()}[key(self.place)]

    def gather_shards(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensors of all TP ranks, stacked."""
        if self.layout.tp == 1 or not tensor.numel():
            return tensor[None]
        parts = [torch.empty_like(tensor, memory_format=torch.contiguous_format) for _ in range(self.layout.tp)]
        dist.all_gather(parts, tensor.contiguous(), group=self.tp)
        return torch.stack(parts)


@cache
def _process_group(ranks: tuple[int, ...]) -> dist.ProcessGroup:
    """One group for each set of ranks, however many roles use it: a communicator costs GPU memory."""
    return dist.new_group(list(ranks), timeout=TIMEOUT)
