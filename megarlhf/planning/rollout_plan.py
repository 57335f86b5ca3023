"""The memory of generation on the actor's ranks: the resharded weights, the KV cache and a prefill."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from megarlhf.config.schema import Config
from megarlhf.models.kinds.cache_spec import CacheSize
from megarlhf.parallel.layout import Layout, RankCoords
from megarlhf.planning.activations import Workload, peak_activation_bytes
from megarlhf.planning.machine import Machine
from megarlhf.planning.role_plan import RolePlan
from megarlhf.planning.state import model_state
from megarlhf.rollout.cache_budget import CacheCapacity, fit_cache
from megarlhf.rollout.scheduler import BLOCK_SIZE, blocks_for
from megarlhf.weights.limits import BUCKET_BYTES
from megarlhf.weights.reshard_plan import Holders, Resharding


class ReshardBytes(NamedTuple):
    """The traffic of one reshard, summed over all ranks."""

    received: int
    full_gather: int  # what the ranks would receive to hold the whole model each


class _StateBytes(NamedTuple):
    """The most model state, of all roles together, that one of the actor's ranks holds."""

    resharding: float
    decoding: float


@dataclass(frozen=True)
class RolloutPlan:
    """Generation at `layout`. Sizes are in bytes on the fullest rank, and tokens are those of one DP rank."""

    config: Config
    machine: Machine
    actor: RolePlan
    layout: Layout
    other_roles_bytes: dict[int, float]  # the most that idle roles keep on a rank, by the actor's pp rank there

    @cached_property
    def weight_bytes(self) -> int:
        """The generation model's weights, with those that it shares with training, and any adapters to merge."""
        actor = self.actor
        coords = RankCoords.first_of_stage(0)
        return model_state(actor.weight_map, self.layout, coords, len(actor.ranks), actor.itemsize, False).weights

    def shared_bytes(self, pp_rank: int) -> int:
        """Return the training weights of a stage that generation uses where they are."""
        training = self.actor.layout
        if training.fsdp:
            return 0
        state = self.actor.states[pp_rank]
        shared = 0
        if training.tp == self.layout.tp:
            shared += state.unmerged_dense
        if training.tp * training.ep == self.layout.tp * self.layout.ep:
            shared += state.unmerged_experts
        return shared

    def reshard_bytes(self) -> ReshardBytes:
        """Count what all ranks together receive in one reshard."""
        actor = self.actor
        holders = Holders(actor.weight_map, actor.layout, actor.layout.rank_coords(len(actor.ranks)))
        resharding = Resharding(holders, self.layout)
        ranks = range(len(actor.ranks))
        return ReshardBytes(
            received=sum(resharding.received_bytes(rank, actor.itemsize) for rank in ranks),
            full_gather=sum(holders.lacking_bytes(rank, actor.itemsize) for rank in ranks),
        )

    @cached_property
    def _state_bytes(self) -> _StateBytes:
        actor = self.actor
        resharding = 0.0
        decoding = 0.0
        for pp_rank, other_roles in self.other_roles_bytes.items():
            shared = self.shared_bytes(pp_rank)
            held = other_roles + actor.idle_bytes(pp_rank) + self.weight_bytes - shared
            # An offloaded actor's weights come back for the reshard, and stay only if generation shares any of them.
            reloaded = actor.states[pp_rank].weights if actor.offload and not actor.layout.fsdp else 0
            resharding = max(resharding, held + reloaded)
            decoding = max(decoding, held + reloaded if shared else held)
        return _StateBytes(resharding, decoding)

    @property
    def peak_state_bytes(self) -> float:
        """The most model state at any time, which is during the reshard."""
        return self._state_bytes.resharding

    @property
    def peak_bytes(self) -> float:
        """The higher of two peaks: the reshard with its buffers, and a prefill beside the KV cache."""
        actor = self.actor
        buffers = min(BUCKET_BYTES, 2 * (self.weight_bytes - self.shared_bytes(0)))
        cache = self.cache.bytes(self.cache_size)
        prefill_tokens = min(actor.settings.ppo_max_token_len_per_gpu, self.usable_cache_tokens)
        prefill = Workload(prefill_tokens, self.num_running, 1, actor.itemsize, actor.device)
        activations = peak_activation_bytes(actor.weight_map, self.layout, 0, prefill)
        return max(self._state_bytes.resharding + max(buffers, 0), self._state_bytes.decoding + cache + activations)

    @property
    def num_seqs(self) -> int:
        """The sequences that a DP rank generates in a step."""
        dp_size = self.layout.dp_size(len(self.actor.ranks))
        return math.ceil(self.config.prompts_per_round * self.config.rollout.n / dp_size)

    @property
    def num_running(self) -> int:
        """The sequences that may run at once."""
        return min(self.num_seqs, self.config.rollout.max_num_seqs)

    @cached_property
    def cache_size(self) -> CacheSize:
        """The bytes of one token, and of one sequence's state, in a rank's KV cache."""
        max_length = self.actor.lengths.prompt + self.config.data.max_response_length
        return self.actor.weight_map.architecture.cache_size(self.layout.tp, max_length, self.actor.itemsize)

    @property
    def cache_budget(self) -> int:
        """The bytes that the KV cache may take."""
        free = max(self.machine.usable_memory - self._state_bytes.decoding, 0)
        return int(free * self.config.rollout.gpu_memory_utilization)

    @cached_property
    def cache(self) -> CacheCapacity:
        """The KV cache that the engine would allocate."""
        if not self.fits_one_sequence:
            return CacheCapacity(0, 0)
        return fit_cache(self.cache_size, self.cache_budget, self._cache_for(1, 1), self.usable_cache)

    @property
    def cache_tokens(self) -> int:
        """The tokens that the KV cache has room for, beside its states. With windows alone, all that it uses."""
        if not self.cache_size.per_token:
            return self.cache.num_blocks * BLOCK_SIZE
        state_bytes = self.cache._replace(num_blocks=0).bytes(self.cache_size)
        return max(self.cache_budget - state_bytes, 0) // (BLOCK_SIZE * self.cache_size.per_token) * BLOCK_SIZE

    @property
    def usable_cache(self) -> CacheCapacity:
        """The KV cache that all running sequences, and paused episodes, would fill at their longest."""
        num_cached = self.num_seqs if self.config.runs_episodes else self.num_running
        return self._cache_for(math.ceil(num_cached / self.config.rollout.n), num_cached)

    @property
    def usable_cache_tokens(self) -> int:
        """The tokens in `usable_cache`."""
        return self.usable_cache.num_blocks * BLOCK_SIZE

    @property
    def fits_one_sequence(self) -> bool:
        """Whether the KV cache has room for the longest prompt with one response."""
        return self._cache_for(num_prompts=1, num_responses=1).bytes(self.cache_size) <= self.cache_budget

    def _cache_for(self, num_prompts: int, num_responses: int) -> CacheCapacity:
        """Return the KV cache that prompts and responses of the greatest length take."""
        prompt_blocks = blocks_for(self.actor.lengths.prompt)
        response_blocks = blocks_for(self.config.data.max_response_length)
        return CacheCapacity(num_prompts * prompt_blocks + num_responses * response_blocks, num_responses)
