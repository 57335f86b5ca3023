"""A whole run's memory on a given machine: the peak of each phase of a step, host memory, and whether it all fits."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from megarlhf.config.roles import REWARD_ROLE, roles_of
from megarlhf.config.schema import Config
from megarlhf.parallel.layout import Layout
from megarlhf.planning.lengths import Lengths
from megarlhf.planning.machine import GIB, Machine, NodeKind, RoleRanks, list_node_kinds
from megarlhf.planning.placement import check_none_idle, generation_layout, place
from megarlhf.planning.role_plan import HostBytes, RolePlan
from megarlhf.planning.rollout_plan import RolloutPlan
from megarlhf.weights.weight_map import WeightMap

# Bytes of host memory for a response token: on every rank, and on those that compute it. benchmarks/host_work.py
# measures them.
_BATCH_BYTES_PER_TOKEN = 9
_OWN_BYTES_PER_TOKEN = 100
_PHASE_OF_ROLE = {
    "teacher": "teacher",
    "ref": "ref",
    REWARD_ROLE: "reward",
    "critic": "update_critic",
    "actor": "update_actor",
}


class Peak(NamedTuple):
    """The bytes on the rank where a phase needs most."""

    total: float
    state: float  # the part that is exact: weights, gradients and optimizers


@dataclass(frozen=True)
class Plan:
    """A run's roles on a machine. Build one with `Plan.of`."""

    config: Config
    machine: Machine
    roles: dict[str, RolePlan]  # by their keys in the settings
    rollout_layout: Layout | None  # None if the run never generates
    lengths: Lengths

    @classmethod
    def of(
        cls,
        config: Config,
        models: Mapping[str, WeightMap],
        machine: Machine,
        itemsize: int,
        lengths: Lengths | None = None,
    ) -> "Plan":
        """Plan a run from its roles' weight maps, in a dtype of `itemsize` bytes. Refuse a layout that cannot work.

        Without `lengths`, every prompt and response is as long as the settings allow.
        """
        check_none_idle(config, machine.world_size)
        lengths = lengths or Lengths.at_limits(config)
        batch_size = config.data.train_batch_size
        specs = roles_of(config)
        roles = {}
        lenders: dict[Hashable, RolePlan] = {}  # the first role to load `model.path` frozen, in each placement
        for name, weight_map in models.items():
            spec = specs[name]
            layout, ranks = place(config, name, weight_map.architecture, machine.world_size)
            mini_batch_size = min(getattr(spec.settings, "ppo_mini_batch_size", None) or batch_size, batch_size)
            num_prompts = max(mini_batch_size, layout.dp_size(len(ranks)))
            role = RolePlan(
                weight_map, spec.settings, layout, ranks, itemsize, machine.device, spec.offload, num_prompts, lengths
            )
            if role.has_frozen_weights and name != REWARD_ROLE and config.model.is_named_by(config.get(spec.path_key)):
                lender = lenders.setdefault((layout, ranks), role)
                if lender is not role:
                    role = replace(role, lender=lender, offload=lender.offload)
            roles[name] = role
        rollout_layout = None
        if config.generates:
            rollout_layout = generation_layout(config, models["actor"].architecture, len(roles["actor"].ranks))
        return cls(config, machine, roles, rollout_layout, lengths)

    def with_rollout_layout(self, layout: Layout | None) -> "Plan":
        """Return this plan with another layout for generation, or with no generation."""
        other = replace(self, rollout_layout=layout)
        # The search calls this very often, so hand on the cached properties that do not depend on generation.
        for name in ("_node_kinds", "_role_peaks", "offloaded_bytes"):
            vars(other)[name] = getattr(self, name)
        return other

    @cached_property
    def rollout(self) -> RolloutPlan | None:
        """The plan of generation, if the run generates."""
        if not self.rollout_layout:
            return None
        other_roles_bytes = self._other_roles_bytes("actor")
        return RolloutPlan(self.config, self.machine, self.roles["actor"], self.rollout_layout, other_roles_bytes)

    @property
    def phases(self) -> dict[str, Peak]:
        """The peak of device memory in each phase of a step, in their order."""
        if not self.rollout:
            return self._role_peaks
        return {"gen": Peak(self.rollout.peak_bytes, self.rollout.peak_state_bytes), **self._role_peaks}

    @property
    def peak_bytes(self) -> float:
        """The most device memory that any phase needs."""
        return max(peak.total for peak in self.phases.values())

    @cached_property
    def offloaded_bytes(self) -> float:
        """The host memory that offloading takes on the fullest node."""
        return self._on_fullest_node(lambda roles: _pinned_on_rank(roles) + sum(role.unpinned for role in roles))

    @property
    def pinned_bytes(self) -> float:
        """The part of what is offloaded that is pinned. Saving a checkpoint adds nothing to it."""
        return self._on_fullest_node(_pinned_on_rank)

    @property
    def host_bytes(self) -> float:
        """The host memory of the fullest node: what is offloaded, and every rank's copy of the step's batch."""
        num_groups = self.config.data.train_batch_size
        if self.config.filters_groups:  # a round, beside the groups that differ and those that may fill the batch
            num_groups = 2 * num_groups + self.config.prompts_per_round
        if self.config.rollout.tokens_per_step:  # the unfinished groups, while their continuations are gathered
            num_groups += self.config.prompts_per_round
        num_tokens = num_groups * self.lengths.num_responses * self.lengths.response
        ranks_on_node = min(self.machine.ranks_per_node, self.machine.world_size)
        bytes_per_token = _BATCH_BYTES_PER_TOKEN + _OWN_BYTES_PER_TOKEN / self.roles["actor"].dp_size
        return self.offloaded_bytes + bytes_per_token * num_tokens * ranks_on_node

    def shortfall(self) -> str | None:
        """Return why the run does not fit the machine, or None if it fits."""
        usable = self.machine.usable_memory
        phase, peak = max(self.phases.items(), key=lambda item: item[1])
        if peak.total > usable:
            return f"{phase} needs {peak.total / GIB:.1f} GiB, and a rank has {usable / GIB:.1f} to use"
        if self.rollout and not self.rollout.fits_one_sequence:
            return "the KV cache has no room for one prompt and response"
        if self.host_bytes > self.machine.host_memory:
            return f"a node needs {self.host_bytes / GIB:.0f} GiB of host memory"
        return None

    @cached_property
    def _node_kinds(self) -> set[NodeKind]:
        roles = tuple(RoleRanks(name, role.ranks, role.layout.pp) for name, role in self.roles.items())
        return list_node_kinds(roles, self.machine.world_size, self.machine.ranks_per_node)

    @cached_property
    def _role_peaks(self) -> dict[str, Peak]:
        """The peaks of the phases in which one role scores or trains, and the others are idle."""
        peaks = {}
        for name, phase in _PHASE_OF_ROLE.items():
            if name not in self.roles:
                continue
            role = self.roles[name]
            state_by_stage = {
                pp_rank: other_roles + role.active_bytes(pp_rank)
                for pp_rank, other_roles in self._other_roles_bytes(name).items()
            }
            total = max(state + role.activation_bytes(pp_rank) for pp_rank, state in state_by_stage.items())
            peaks[phase] = Peak(total, max(state_by_stage.values()))
        return peaks

    def _other_roles_bytes(self, name: str) -> dict[int, float]:
        """Return, for each pp rank of a role, the most that the other roles keep on a device there while idle."""
        most: dict[int, float] = {}
        for rank_kind in {rank_kind for node in self._node_kinds for rank_kind, _ in node}:
            pp_ranks = dict(rank_kind)
            if name in pp_ranks:
                own_pp_rank = pp_ranks.pop(name)
                idle = sum(self.roles[other].idle_bytes(pp_rank) for other, pp_rank in pp_ranks.items())
                most[own_pp_rank] = max(most.get(own_pp_rank, 0), idle)
        return most

    def _on_fullest_node(self, bytes_of_rank: Callable[[list[HostBytes]], float]) -> float:
        """Sum `bytes_of_rank`, a function of the roles on one rank, over each node's ranks, and return the highest."""

        def bytes_of_node(node: NodeKind) -> float:
            return sum(
                num_ranks * bytes_of_rank([self.roles[name].host_bytes(pp_rank) for name, pp_rank in rank_kind])
                for rank_kind, num_ranks in node
            )

        return max(map(bytes_of_node, self._node_kinds))


def _pinned_on_rank(roles: list[HostBytes]) -> float:
    """Return the pinned bytes of a rank's roles. They update in turn, so only the largest gradients count."""
    return sum(role.pinned for role in roles) + max((role.pinned_gradients for role in roles), default=0)
