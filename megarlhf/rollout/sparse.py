"""Attention for one new token a row on CPU, read straight from the cache's pages by two sparse products."""

import math
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


class SparseAttention:
    """One decoding step's pattern, for all layers. Each row reads those of its `slots` that are `visible`."""

    def __init__(self, slots: Tensor, visible: Tensor, heads: int, kv_heads: int, capacity: int) -> None:
        slots = slots.masked_fill(~visible, capacity).sort().values  # a sparse row's columns must rise
        starts = torch.arange(heads) // (heads // kv_heads) * capacity  # of each query head's keys
        seen = (slots < capacity).repeat_interleave(heads, 0)
        self._places = seen.flatten().nonzero()[:, 0]
        self._columns = (slots[:, None] + starts[:, None]).take(self._places)
        self._bounds = F.pad(seen.sum(1).cumsum(0), (1, 0))
        self._scores = torch.full(seen.shape, -math.inf)
        parts = self._bounds, self._columns, torch.zeros(len(self._columns))
        self._pattern = torch.sparse_csr_tensor(*parts, (len(seen), kv_heads * capacity), check_invariants=False)

    def __call__(self, query: Tensor, store: Tensor) -> Tensor:
        """`store` is one layer's keys and values, or latents, `[2 or 1, kv_heads, pages, page, d]`, in fp32."""
        keys, values = store[0].flatten(0, 2), store[-1].flatten(0, 2)
        scores = torch.sparse.sampled_addmm(self._pattern, query.flatten(0, 1), keys.T, alpha=query.shape[2] ** -0.5)
        shares = self._scores.put_(self._places, scores.values()).softmax(1).take(self._places)
        mixed = F.embedding_bag(self._columns, values, self._bounds[:-1], mode="sum", per_sample_weights=shares)
        return mixed.view(query.shape)
