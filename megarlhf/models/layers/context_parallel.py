"""Ulysses context parallelism: all-to-all from sequence shards to head shards.

Outside attention or a recurrence, a CP rank has a slice of the micro-batch's tokens, with all heads. For those it
trades that for all of the tokens, with some of the heads. Every rank so does the same share of the work, whatever the
segments are. Of a parameter that belongs to the heads, it uses its own heads' part, and the ranks' gradients add up.
"""

import math

import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor

from megarlhf.models.layers.attention import Attend
from megarlhf.models.layers.attention_options import AttentionOptions
from megarlhf.models.layers.recurrence import Recurrence, Scan, Tensors


def attend_across_cp(attend: Attend, cp_group: dist.ProcessGroup) -> Attend:
    """Wrap the attention function of a whole micro-batch, so that it takes and returns one CP rank's tokens."""
    cp = cp_group.size()
    if cp == 1:
        return attend

    def wrapped(layer_index: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        num_heads = query.shape[1]
        query, key, value = _make_heads_divisible(query, key, value, cp)
        if options.sinks is not None:
            sinks = _pad_heads(options.sinks, query.shape[1] - num_heads, dim=0)
            options = options._replace(sinks=sinks.chunk(cp)[cp_group.rank()])
        query, key, value = (_to_head_shards(states, cp_group) for states in (query, key, value))
        return _to_sequence_shards(attend(layer_index, query, key, value, options), cp_group)[:, :num_heads]

    return wrapped


def scan_across_cp(scan: Scan, cp_group: dist.ProcessGroup) -> Scan:
    """Wrap the scan function of a whole micro-batch, so that it takes and returns one CP rank's tokens."""
    cp = cp_group.size()
    if cp == 1:
        return scan

    def wrapped(layer_index: int, recurrence: Recurrence, inputs: Tensors, weights: Tensors) -> Tensor:
        num_heads = inputs[0].shape[1]
        padding = -num_heads % cp
        inputs = tuple(_to_head_shards(_pad_heads(states, padding), cp_group) for states in inputs)
        weights = tuple(_pad_heads(weight, padding, dim=0).chunk(cp)[cp_group.rank()] for weight in weights)
        return _to_sequence_shards(scan(layer_index, recurrence, inputs, weights), cp_group)[:, :num_heads]

    return wrapped


def _to_head_shards(states: Tensor, cp_group: dist.ProcessGroup) -> Tensor:
    """Turn `[tokens / cp, heads, ...]` into `[tokens, heads / cp, ...]`."""
    by_receiver = states.unflatten(1, (cp_group.size(), -1)).transpose(0, 1).contiguous()
    return all_to_all(cp_group, by_receiver).flatten(0, 1)


def _to_sequence_shards(states: Tensor, cp_group: dist.ProcessGroup) -> Tensor:
    """Turn `[tokens, heads / cp, ...]` into `[tokens / cp, heads, ...]`."""
    by_receiver = states.unflatten(0, (cp_group.size(), -1)).contiguous()
    return all_to_all(cp_group, by_receiver).transpose(0, 1).flatten(1, 2)


def _pad_heads(tensor: Tensor, count: int, dim: int = 1) -> Tensor:
    """Append `count` heads of zeros along a dimension."""
    return F.pad(tensor, (0, 0) * (tensor.dim() - dim - 1) + (0, count)) if count else tensor


def _make_heads_divisible(query: Tensor, key: Tensor, value: Tensor, cp: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the queries, keys and values with a number of KV heads that `cp` divides.

    First each KV group is split into smaller ones, with copies of its KV head, as far as that helps. Then groups of
    zeros are appended.
    """
    num_kv_heads = key.shape[1]
    heads_per_group = query.shape[1] // num_kv_heads
    kv_copies = math.gcd(heads_per_group, cp // math.gcd(num_kv_heads, cp))
    padding_groups = -(num_kv_heads * kv_copies) % cp
    query = _pad_heads(query, padding_groups * heads_per_group // kv_copies)
    if kv_copies > 1:
        key = key.repeat_interleave(kv_copies, 1)
        value = value.repeat_interleave(kv_copies, 1)
    return query, _pad_heads(key, padding_groups), _pad_heads(value, padding_groups)
