"""Paged attention for one decoding step on a GPU: a Triton kernel that reads the KV cache through the block table."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from megarlhf.models.layers.attention_options import PLAIN_ATTENTION, AttentionOptions

_TARGET_PROGRAMS = 256  # about two for each of a large GPU's multiprocessors
_MAX_SPLITS = 16


def paged_attention(
    query: Tensor,
    kv_cache: Tensor,
    num_prefilled: Tensor,
    num_generated: Tensor,
    block_table: Tensor,
    rope_dim: int = 0,
    options: AttentionOptions = PLAIN_ATTENTION,
) -> Tensor:
    """Attend from one token of each sequence, `[num_seqs, heads, head_dim]`, to all of its cached tokens.

    `kv_cache` is one layer's, `[2 or 1, kv_heads, blocks, block_size, head_dim]`. `DecodeState` describes the next
    three arguments. With latent attention (MLA), a latent is the key, and all but its last `rope_dim` columns are the
    value.

    A small batch would leave the GPU idle, so each sequence's keys are then split among several programs, whose
    outputs are merged by their logsumexp, as in Flash-Decoding. A sink is merged like one more split, whose output is
    zero. A window is not this kernel's business: the cache of such a layer holds nothing older.
    """
    num_seqs, num_heads, head_dim = query.shape
    if rope_dim:  # a latent is so wide that a program takes only a few of the heads that read it
        kv_cache = kv_cache.expand(-1, num_heads // math.gcd(num_heads, 16), -1, -1, -1)
    num_kv_heads = kv_cache.shape[1]
    num_splits = min(max(_TARGET_PROGRAMS // (num_seqs * num_kv_heads), 1), _MAX_SPLITS)

    needs_merge = num_splits > 1 or options.sinks is not None
    output_dtype = torch.float32 if needs_merge else query.dtype
    outputs = query.new_empty((num_splits, num_seqs, num_heads, head_dim - rope_dim), dtype=output_dtype)
    logsumexps = query.new_empty((num_splits, num_seqs, num_heads), dtype=torch.float32)
    paged_attention_kernel[num_seqs, num_kv_heads, num_splits](
        query.contiguous(),
        kv_cache[0],
        kv_cache[-1],
        num_prefilled,
        num_generated,
        block_table,
        outputs,
        logsumexps,
        kv_cache.stride(1),
        block_table.stride(0),
        **kernel_constants(query, kv_cache, rope_dim, options.softcap),
    )
    if not needs_merge:
        return outputs[0]
    if options.sinks is not None:
        logsumexps = torch.cat([logsumexps, options.sinks.float().expand(1, num_seqs, -1)])
    return (logsumexps.softmax(0)[:num_splits, :, :, None] * outputs).sum(0).to(query.dtype)


def kernel_constants(
    query: Tensor, kv_cache: Tensor, rope_dim: int = 0, softcap: float | None = None
) -> dict[str, Any]:
    """Return the kernel's compile-time arguments."""
    group_size = query.shape[1] // kv_cache.shape[1]
    value_dim = query.shape[2] - rope_dim
    padded_value_dim = _pad_for_dot(value_dim)
    return {
        "GROUP_SIZE": group_size,  # query heads for each KV head
        "VALUE_DIM": value_dim,
        "ROPE_DIM": rope_dim,
        "PADDED_GROUP_SIZE": _pad_for_dot(group_size),
        "PADDED_VALUE_DIM": padded_value_dim,
        "PADDED_ROPE_DIM": _pad_for_dot(rope_dim),
        "TILE_SIZE": min(max(2**14 // (padded_value_dim * query.itemsize), 16), 64),  # keys in one turn of the loop
        "KV_BLOCK_SIZE": kv_cache.shape[3],
        "SCALE": query.shape[2] ** -0.5,
        "SOFTCAP": softcap or 0.0,
    }


def _pad_for_dot(size: int) -> int:
    """Round a size up to one that `tl.dot` takes: a power of two, from 16."""
    return max(triton.next_power_of_2(size), 16)


@triton.jit
def paged_attention_kernel(
    query_ptr: tl.tensor,
    key_cache_ptr: tl.tensor,
    value_cache_ptr: tl.tensor,
    num_prefilled_ptr: tl.tensor,
    num_generated_ptr: tl.tensor,
    block_table_ptr: tl.tensor,
    output_ptr: tl.tensor,
    logsumexp_ptr: tl.tensor,
    kv_head_stride: tl.tensor,
    block_table_stride: tl.tensor,
    GROUP_SIZE: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    PADDED_GROUP_SIZE: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr,
    PADDED_ROPE_DIM: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    KV_BLOCK_SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
) -> None:
    """Attend from the query heads that share one KV head, in one sequence, to one split of its keys.

    A prompt's sequences are neighbours in the batch and have the same first blocks, so all but one find those in the
    L2 cache.
    """
    seq = tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)

    group = tl.arange(0, PADDED_GROUP_SIZE)
    columns = tl.arange(0, PADDED_VALUE_DIM)
    query_mask = (group < GROUP_SIZE)[:, None] & (columns < VALUE_DIM)[None, :]
    heads = (seq * tl.num_programs(1) + kv_head) * GROUP_SIZE + group  # counted over all sequences
    queries = tl.load(query_ptr + heads[:, None] * (VALUE_DIM + ROPE_DIM) + columns[None, :], query_mask, 0.0)
    if ROPE_DIM:
        rope_columns = tl.arange(0, PADDED_ROPE_DIM)
        rope_mask = (rope_columns < ROPE_DIM)[None, :]
        rope_query_ptrs = query_ptr + heads[:, None] * (VALUE_DIM + ROPE_DIM) + VALUE_DIM + rope_columns[None, :]
        rope_queries = tl.load(rope_query_ptrs, (group < GROUP_SIZE)[:, None] & rope_mask, 0.0)

    num_prefilled = tl.load(num_prefilled_ptr + seq).to(tl.int32)
    num_keys = num_prefilled + tl.load(num_generated_ptr + seq).to(tl.int32) + 1
    gap = tl.cdiv(num_prefilled, KV_BLOCK_SIZE) * KV_BLOCK_SIZE - num_prefilled  # unused, in the prompt's last block
    split_size = tl.cdiv(num_keys, tl.num_programs(2) * TILE_SIZE) * TILE_SIZE
    split_end = tl.minimum(num_keys, (split + 1) * split_size)

    # An online softmax, as in FlashAttention: the sums are relative to the highest score so far.
    max_score = tl.full([PADDED_GROUP_SIZE], -1e30, tl.float32)
    exp_sum = tl.zeros([PADDED_GROUP_SIZE], tl.float32)
    value_sum = tl.zeros([PADDED_GROUP_SIZE, PADDED_VALUE_DIM], tl.float32)
    for tile_start in range(split * split_size, split_end, TILE_SIZE):
        key_indices = tile_start + tl.arange(0, TILE_SIZE)
        in_split = key_indices < split_end
        offsets = tl.where(key_indices < num_prefilled, key_indices, key_indices + gap)  # along the block table
        blocks = tl.load(block_table_ptr + seq * block_table_stride + offsets // KV_BLOCK_SIZE, in_split, 0)
        slots = blocks * KV_BLOCK_SIZE + offsets % KV_BLOCK_SIZE
        slot_starts = kv_head.to(tl.int64) * kv_head_stride + slots[:, None] * (VALUE_DIM + ROPE_DIM)
        tile_mask = in_split[:, None] & (columns < VALUE_DIM)[None, :]

        keys = tl.load(key_cache_ptr + slot_starts + columns[None, :], tile_mask, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if ROPE_DIM:
            rope_key_ptrs = key_cache_ptr + slot_starts + VALUE_DIM + rope_columns[None, :]
            rope_keys = tl.load(rope_key_ptrs, in_split[:, None] & rope_mask, 0.0)
            scores = tl.dot(rope_queries, tl.trans(rope_keys), scores, input_precision="ieee")
        scores *= SCALE
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)  # that is tanh, which Triton lacks
        scores = tl.where(in_split[None, :], scores, -1e30)

        new_max_score = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.exp(scores - new_max_score[:, None])
        rescale = tl.exp(max_score - new_max_score)
        exp_sum = exp_sum * rescale + tl.sum(weights, 1)
        values = keys  # a latent is its own value
        if not ROPE_DIM:
            values = tl.load(value_cache_ptr + slot_starts + columns[None, :], tile_mask, 0.0)
        value_sum = tl.dot(weights.to(values.dtype), values, value_sum * rescale[:, None], input_precision="ieee")
        max_score = new_max_score

    exp_sum = tl.maximum(exp_sum, 1.0)  # it is 0 in a split past the end; any other has 1 from its highest score
    heads += split * tl.num_programs(0) * tl.num_programs(1) * GROUP_SIZE
    tl.store(output_ptr + heads[:, None] * VALUE_DIM + columns[None, :], value_sum / exp_sum[:, None], query_mask)
    tl.store(logsumexp_ptr + heads, max_score + tl.log(exp_sum), group < GROUP_SIZE)
