"""What a layer keeps between decoding steps. `rollout/kv_cache.py` allocates it."""

import math
from typing import NamedTuple

import torch

from megarlhf.weights.shard_slice import Shape


class CacheSize(NamedTuple):
    """The bytes of a cache on one rank: those of each token, and those that a sequence has from its start."""

    per_token: int
    per_sequence: int


class KVSpec(NamedTuple):
    """The keys and values that one TP rank caches for each token, in one layer."""

    num_heads: int
    head_dim: int
    window: int | None = None  # only so many of a sequence's last tokens are kept
    # For MLA, whose one latent is the key and, without this many of its last columns, also the value.
    key_only_dim: int = 0

    @property
    def num_tensors(self) -> int:
        """2 for a key and a value, or 1 for a latent."""
        return 1 if self.key_only_dim else 2

    def size(self, itemsize: int) -> CacheSize:
        """Return the cache's size in a model whose dtype has `itemsize` bytes."""
        token_bytes = self.num_tensors * self.num_heads * self.head_dim * itemsize
        return CacheSize(0, self.window * token_bytes) if self.window else CacheSize(token_bytes, 0)


class StateTensor(NamedTuple):
    """One tensor of a recurrent layer's state, for one head of one sequence."""

    shape: Shape
    in_fp32: bool = False  # else it has the model's dtype

    def dtype(self, model_dtype: torch.dtype) -> torch.dtype:
        """Return the dtype that it is kept in."""
        return torch.float32 if self.in_fp32 else model_dtype


class StateSpec(NamedTuple):
    """The state that one TP rank keeps for each sequence, in one recurrent layer. It starts at zero."""

    num_heads: int
    tensors: tuple[StateTensor, ...]

    def size(self, itemsize: int) -> CacheSize:
        """Return the cache's size in a model whose dtype has `itemsize` bytes."""
        head_bytes = sum(
            math.prod(tensor.shape) * (torch.float32.itemsize if tensor.in_fp32 else itemsize)
            for tensor in self.tensors
        )
        return CacheSize(0, self.num_heads * head_bytes)


CacheSpec = KVSpec | StateSpec
