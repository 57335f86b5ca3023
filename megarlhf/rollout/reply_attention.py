"""Attention for the prefill of replies: a few new tokens of each episode, against all that its KV cache holds."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megarlhf.models.layers.attention_options import AttentionOptions, explicit_attention
from megarlhf.parallel.device import to_device
from megarlhf.rollout.kv_cache import KVCache, ring_slots_of

_QUERIES_AT_ONCE = 256  # where the scores are written out, for sinks or a soft cap


class ReplyContext(NamedTuple):
    """Where one sequence with a reply has its tokens in the KV cache."""

    slots: list[int]  # of all its tokens in order, in the blocks
    num_new: int  # how many of the last are the reply's
    state_slot: int


class _RingSlots(NamedTuple):
    """For each sequence, slots of its ring, oldest token first."""

    before_reply: tuple[Tensor, ...]  # of the earlier tokens that the reply attends to
    of_reply: tuple[Tensor, ...]  # of the reply's tokens that stay in the window


class ReplyAttention:
    """The `Attend` function of one pass, in which the sequences' new tokens lie end to end, before any padding.

    It copies one sequence's keys and values out of the cache at a time, so its memory does not grow with their number.
    """

    def __init__(self, cache: KVCache, contexts: list[ReplyContext]) -> None:
        self._cache = cache
        self._contexts = contexts
        self._slots = _each_to_device([context.slots for context in contexts])
        self._ring_slots_by_window: dict[int, _RingSlots] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Return attention's output. `key` and `value` are in the layer's blocks already, but not in a ring."""
        kv_by_slot = self._cache.kv[layer].flatten(2, 3)
        sizes = [context.num_new for context in self._contexts]
        sizes.append(len(query) - sum(sizes))
        *queries, padding = query.split(sizes)
        outputs = []
        if window := self._cache.kv_specs[layer].window:
            *new_kvs, _ = torch.stack([key, value]).transpose(1, 2).split(sizes, 2)
            for own_query, new_kv, old_slots, new_slots in zip(
                queries, new_kvs, *self._ring_slots(window), strict=True
            ):
                kv = torch.cat([kv_by_slot.index_select(2, old_slots), new_kv], 2)
                outputs.append(_attend_causally(own_query, kv, options))
                kv_by_slot.index_copy_(2, new_slots, new_kv[:, :, -window:])
        else:
            for own_query, slots in zip(queries, self._slots, strict=True):
                outputs.append(_attend_causally(own_query, kv_by_slot.index_select(2, slots), options))
        return torch.cat([*outputs, torch.zeros_like(padding)])

    def _ring_slots(self, window: int) -> _RingSlots:
        if window not in self._ring_slots_by_window:
            before_reply = []
            of_reply = []
            for slots, num_new, state_slot in self._contexts:
                token_numbers = range(len(slots))
                before_reply.append(ring_slots_of(state_slot, window, token_numbers[:-num_new][-window:]))
                of_reply.append(ring_slots_of(state_slot, window, token_numbers[-num_new:][-window:]))
            self._ring_slots_by_window[window] = _RingSlots(_each_to_device(before_reply), _each_to_device(of_reply))
        return self._ring_slots_by_window[window]


def _each_to_device(lists: list[list[int]]) -> tuple[Tensor, ...]:
    """Return each list as a tensor on the device, by one copy."""
    if not lists:
        return ()
    return to_device([item for items in lists for item in items], torch.long).split(list(map(len, lists)))


def _attend_causally(query: Tensor, kv: Tensor, options: AttentionOptions) -> Tensor:
    """Attend from a sequence's last tokens, `[new, heads, head_dim]`, to `[2 or 1, kv_heads, tokens, head_dim]`."""
    _, num_kv_heads, num_tokens, _ = kv.shape
    num_earlier = num_tokens - len(query)
    visible = torch.ones(len(query), num_tokens, dtype=torch.bool, device=query.device).tril_(num_earlier)
    if options.window:
        visible.triu_(num_earlier - options.window + 1)
    if not options.has_plain_softmax:
        tiles = zip(query.transpose(0, 1).split(_QUERIES_AT_ONCE, 1), visible.split(_QUERIES_AT_ONCE), strict=True)
        return torch.cat([explicit_attention(q, kv[0], kv[-1], mask, options) for q, mask in tiles], 1).transpose(0, 1)
    # To SDPA, the KV heads are the batch, and the query heads that share one are its heads.
    queries = query.unflatten(1, (num_kv_heads, -1)).permute(1, 2, 0, 3)
    shared = kv[:, :, None].expand(-1, -1, queries.shape[1], -1, -1)
    return F.scaled_dot_product_attention(queries, shared[0], shared[-1], visible).permute(2, 0, 1, 3).flatten(1, 2)
