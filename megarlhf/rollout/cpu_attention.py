"""Paged attention for one decoding step on a CPU: two sparse products that read the KV cache where it lies."""

import math
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from megarlhf.models.layers.attention_options import PLAIN_ATTENTION, AttentionOptions

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


class SparseAttention:
    """The sparsity pattern of one decoding step, which all layers use.

    It is a CSR matrix with a row for each query head of each sequence, and a column for each slot of each KV head.
    """

    def __init__(self, slots: Tensor, visible: Tensor, num_heads: int, num_kv_heads: int, num_slots: int) -> None:
        """Each sequence attends to those of its `slots` that are `visible`. Both are `[num_seqs, max_length]`."""
        # The columns of a CSR row must rise. Masked slots sort last, as `num_slots`.
        slots = slots.masked_fill(~visible, num_slots).sort().values
        first_column_of_head = torch.arange(num_heads) // (num_heads // num_kv_heads) * num_slots
        attended = (slots < num_slots).repeat_interleave(num_heads, 0)  # `[num_seqs * num_heads, max_length]`

        # The softmax runs on dense scores of that shape, in which the sparse values have these flat indices.
        self._dense_scores = torch.full(attended.shape, -math.inf)
        self._dense_indices = attended.flatten().nonzero()[:, 0]
        self._columns = (slots[:, None] + first_column_of_head[:, None]).take(self._dense_indices)
        self._row_starts = F.pad(attended.sum(1).cumsum(0), (1, 0))
        self._pattern = torch.sparse_csr_tensor(
            self._row_starts,
            self._columns,
            torch.zeros(len(self._columns)),
            (len(attended), num_kv_heads * num_slots),
            check_invariants=False,
        )

    def __call__(self, query: Tensor, kv_cache: Tensor, options: AttentionOptions = PLAIN_ATTENTION) -> Tensor:
        """Attend in fp32. `kv_cache` is one layer's, `[2 or 1, kv_heads, blocks, block_size, head_dim]`."""
        keys = kv_cache[0].flatten(0, 2)
        values = kv_cache[-1].flatten(0, 2)
        scores = torch.sparse.sampled_addmm(self._pattern, query.flatten(0, 1), keys.T, alpha=query.shape[2] ** -0.5)
        dense_scores = self._dense_scores.put_(self._dense_indices, options.cap(scores.values()))
        probs = options.softmax(dense_scores.view(*query.shape[:2], 1, -1)).take(self._dense_indices)
        output = F.embedding_bag(self._columns, values, self._row_starts[:-1], mode="sum", per_sample_weights=probs)
        return output.view(query.shape)
