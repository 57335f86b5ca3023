"""Dividing the KV cache's memory between blocks, which hold tokens, and state slots, of which a sequence has one."""

from typing import NamedTuple

from megarlhf.models.kinds.cache_spec import CacheSize
from megarlhf.rollout.scheduler import BLOCK_SIZE
from megarlhf.rollout.state_slots import NUM_RESERVED_SLOTS


class CacheCapacity(NamedTuple):
    """The size of a KV cache."""

    num_blocks: int
    num_states: int  # the sequences that can have a state at once

    def bytes(self, size: CacheSize) -> int:
        """Return the memory that it takes, with the state slots that no sequence owns."""
        state_bytes = (self.num_states + NUM_RESERVED_SLOTS) * size.per_sequence
        return self.num_blocks * BLOCK_SIZE * size.per_token + state_bytes


def fit_cache(size: CacheSize, budget: int, least: CacheCapacity, most: CacheCapacity) -> CacheCapacity:
    """Return the largest cache within `budget` bytes, which must be enough for the `least`, up to the `most` of use.

    Blocks and states each get the same share of what they could use beyond the least.
    """
    least = CacheCapacity(*map(min, least, most))
    available = budget - least.bytes(size)
    wanted = most.bytes(size) - least.bytes(size)
    if wanted <= available:
        return most
    num_blocks, num_states = (low + (high - low) * available // wanted for low, high in zip(least, most, strict=True))
    return CacheCapacity(
        num_blocks if size.per_token else most.num_blocks, num_states if size.per_sequence else most.num_states
    )
