"""The process groups of one layout. A role has its own, and none uses Megatron's global ones."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cache
from typing import TypeVar

import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection

from megarlhf.parallel.device import to_device
from megarlhf.parallel.layout import Layout, RankCoords
from megarlhf.parallel.rank_group import RankGroup
from megarlhf.parallel.world import TIMEOUT, world

T = TypeVar("T")


class Mesh:
    """A layout on the ranks of a rank group: this rank's coordinates, and its process groups.

    All ranks of the job build every mesh, in the same order. Only the rank group's members use it.
    """

    def __init__(
        self, layout: Layout, rank_group: RankGroup | None = None, all_coords: list[RankCoords] | None = None
    ) -> None:
        """`all_coords` has each member's coordinates, if they are not those of `layout.rank_coords`."""
        self.layout = layout
        self.rank_group = rank_group or RankGroup()
        self.all_coords = all_coords or layout.rank_coords(len(self.rank_group.ranks))
        self.rank = self.rank_group.ranks.index(world().rank) if self.rank_group.is_member else 0  # among the members
        self.coords = self.all_coords[self.rank]
        self.dp_size = layout.dp_size(len(self.all_coords))
        self.is_first_stage = self.coords.pp_rank == 0
        self.is_last_stage = self.runs_head(self.coords)
        self.is_output_rank = self.reports_outputs(self.coords)

        ep = layout.ep
        self.role_group = self._group_by(lambda coords: None)
        self.tp_group = self._group_by(lambda coords: (coords.pp_rank, coords.dp_cp_rank))
        self.pp_group = self._group_by(lambda coords: (coords.tp_rank, coords.dp_cp_rank))
        self.cp_group = self._group_by(lambda coords: (coords.tp_rank, coords.pp_rank, coords.dp_rank))
        self.dp_cp_group = self._group_by(lambda coords: (coords.tp_rank, coords.pp_rank))
        self.ep_group = self._group_by(lambda coords: (coords.tp_rank, coords.pp_rank, coords.dp_cp_rank // ep))
        # The ranks that together hold each expert of a stage once, and the ranks that hold the same experts.
        self.tp_ep_group = self._group_by(lambda coords: (coords.pp_rank, coords.dp_cp_rank // ep))
        self.expert_dp_group = self._group_by(lambda coords: (coords.tp_rank, coords.pp_rank, coords.dp_cp_rank % ep))
        self.megatron_groups = self._build_megatron_groups()

        # NCCL wants every rank of a group in its first call, and a pipeline's sends involve only two.
        if self.rank_group.is_member:
            dist.all_reduce(torch.zeros(1, device=world().device), group=self.pp_group)

    def runs_head(self, coords: RankCoords) -> bool:
        """Return whether a rank is on the last pipeline stage, which runs the head and the loss."""
        return coords.pp_rank == self.layout.pp - 1

    def reports_outputs(self, coords: RankCoords) -> bool:
        """Return whether a rank is the one whose outputs and metrics count, of all ranks with its DP rank."""
        return self.runs_head(coords) and coords.tp_rank == coords.cp_rank == 0

    def all_gather_tp(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensors of all TP ranks, stacked in the group's order, which in generation is not `tp_rank`'s."""
        if self.layout.tp == 1 or not tensor.numel():
            return tensor[None]
        gathered = [torch.empty_like(tensor, memory_format=torch.contiguous_format) for _ in range(self.layout.tp)]
        dist.all_gather(gathered, tensor.contiguous(), group=self.tp_group)
        return torch.stack(gathered)

    def broadcast_tp(self, item: T) -> T:
        """Return the item of the TP group's first rank, on all of its ranks."""
        items = [item]
        if self.layout.tp > 1:
            dist.broadcast_object_list(items, group=self.tp_group, group_src=0, device=world().device)
        return items[0]

    def max_across_ep(self, *sizes: int) -> list[int]:
        """Return the largest of each size among the EP ranks, which in generation run every pass together."""
        if self.layout.ep == 1:
            return list(sizes)
        largest = to_device(sizes)
        dist.all_reduce(largest, dist.ReduceOp.MAX, group=self.ep_group)
        return largest.tolist()

    def _build_megatron_groups(self) -> ProcessGroupCollection:
        """Return the groups as Megatron takes them. Our layers do CP and EP themselves, so to Megatron both are DP."""
        last_stage = max(self.layout.pp - 1, 1)  # modulo this, the first and the last stage are both 0
        embedding_group = self._group_by(
            lambda coords: (coords.tp_rank, coords.dp_cp_rank, coords.pp_rank % last_stage)
        )
        only_this_rank = self._group_by(lambda coords: coords)
        model_parallel_group = self._group_by(lambda coords: coords.dp_cp_rank)
        return ProcessGroupCollection(
            tp=self.tp_group,
            pp=self.pp_group,
            dp=self.dp_cp_group,
            dp_cp=self.dp_cp_group,
            mp=model_parallel_group,
            embd=embedding_group if self.is_first_stage or self.is_last_stage else None,
            pos_embd=None,
            cp=only_this_rank,
            ep=only_this_rank,
            expt_dp=self.expert_dp_group,
            tp_ep_pp=model_parallel_group,
            intra_dist_opt=self.role_group,
        )

    def _group_by(self, key: Callable[[RankCoords], Hashable]) -> dist.ProcessGroup:
        """Create a process group for each set of members whose coordinates have one key, and return this rank's."""
        ranks_by_key = defaultdict(list)
        for rank, coords in zip(self.rank_group.ranks, self.all_coords, strict=True):
            ranks_by_key[key(coords)].append(rank)
        groups = {value: _process_group(tuple(ranks)) for value, ranks in ranks_by_key.items()}
        return groups[key(self.coords)]


@cache
def _process_group(ranks: tuple[int, ...]) -> dist.ProcessGroup:
    """Return the one group of these ranks, however many roles use it: a communicator costs GPU memory."""
    return dist.new_group(list(ranks), timeout=TIMEOUT)
