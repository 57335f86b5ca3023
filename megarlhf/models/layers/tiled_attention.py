"""Attention over a micro-batch without flash attention: on CPU, in fp32, or at a head size that its kernel lacks.

Queries go through PyTorch's SDPA in tiles, each against only the keys that one of its queries attends to. A tile's keys
and mask are made when it runs, and again in backward, so that nothing is kept but the queries, keys and values.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megarlhf.models.layers.attention_options import PLAIN_ATTENTION, AttentionOptions, explicit_attention
from megarlhf.models.layers.segments import Segment, last_tokens, with_spans
from megarlhf.parallel.device import to_device

_TILE_SIZE = {"cpu": 128, "cuda": 256}  # queries; a smaller tile computes fewer masked scores, in more calls
_MAX_KEPT_MASK_BYTES = 2**22  # on a CPU, a short micro-batch's masks are made once for all layers


class Tile(NamedTuple):
    """Some consecutive queries, and the spans of the keys that any of them attends to."""

    queries: slice
    key_spans: list[slice]

    def gather(self, per_token: Tensor) -> Tensor:
        """Return the entries of the tokens in `key_spans`, concatenated."""
        parts = [per_token[span] for span in self.key_spans]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def scatter_add(self, total: Tensor, gathered: Tensor) -> None:
        """Add entries in the order of `gather` to those of their tokens in `total`."""
        parts = gathered.split([span.stop - span.start for span in self.key_spans])
        for span, part in zip(self.key_spans, parts, strict=True):
            total[span] += part


class TiledAttention:
    """The attention function of one micro-batch, for the layers with one `window`. Its tiles are worked out once."""

    def __init__(self, segments: Sequence[Segment], device: torch.device, window: int | None = None) -> None:
        tile_size = _TILE_SIZE[device.type]
        key_spans: dict[int, set[range]] = defaultdict(set)  # by a tile's first query
        segment_bounds = []
        for segment, span in with_spans(segments):
            prefix = segment.prefix
            trunk = segment.trunk
            shift = segment.context_length - span.start  # from a token's index here to that in its own sequence
            segment_bounds.append(
                (span.start, prefix.start, prefix.stop, trunk.start, trunk.stop, segment.shared_length, shift)
            )
            for tile_start in range(span.start // tile_size * tile_size, span.stop, tile_size):
                queries = range(max(span.start, tile_start), min(span.stop, tile_start + tile_size))
                keys = [*segment.context, range(span.start, queries.stop)]
                key_spans[tile_start].update(last_tokens(keys, window - 1 + len(queries)) if window else keys)
        self.tiles = [Tile(slice(start, start + tile_size), _union(spans)) for start, spans in key_spans.items()]

        lengths = [segment.length for segment in segments]
        token_bounds = torch.tensor(segment_bounds).repeat_interleave(torch.tensor(lengths), 0)
        bounds = to_device(token_bounds.T, torch.int32, device)
        self._bounds = bounds[:-1, :, None]  # `[6, tokens, 1]`, for `mask`
        self._indices = torch.arange(sum(lengths), dtype=torch.int32, device=device)
        self._indices_in_sequence = self._indices + bounds[-1]
        self._window = window
        mask_bytes = tile_size * sum(span.stop - span.start for tile in self.tiles for span in tile.key_spans)
        keeps_masks = device.type == "cpu" and mask_bytes <= _MAX_KEPT_MASK_BYTES
        self._kept_masks = {tile.queries.start: self._make_mask(tile) for tile in self.tiles if keeps_masks}

    def __call__(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions = PLAIN_ATTENTION
    ) -> Tensor:
        # A view would keep all of the layer's QKV product alive until backward.
        states = query.contiguous(), key.contiguous(), value.contiguous()
        return _TileByTile.apply(*states, options.sinks, options.softcap, self)

    def mask(self, tile: Tile) -> Tensor:
        """Return `[queries, keys]`, which is true where a query of the tile attends to one of its gathered keys."""
        return self._kept_masks[tile.queries.start] if self._kept_masks else self._make_mask(tile)

    def _make_mask(self, tile: Tile) -> Tensor:
        segment_start, prefix_start, prefix_stop, trunk_start, trunk_stop, shared_length = self._bounds[:, tile.queries]
        keys = tile.gather(self._indices)
        in_own_segment = (segment_start <= keys) & (keys <= self._indices[tile.queries, None])
        in_prefix = (prefix_start <= keys) & (keys < prefix_stop)
        in_trunk = (trunk_start <= keys) & (keys < trunk_stop)
        visible = in_own_segment | in_prefix | in_trunk | (keys < shared_length)
        if self._window:
            distances = self._indices_in_sequence[tile.queries, None] - tile.gather(self._indices_in_sequence)
            visible &= distances < self._window
        return visible


def _union(spans: Iterable[range]) -> list[slice]:
    """Return the union of some ranges, as slices that do not touch."""
    merged: list[slice] = []
    for span in sorted(filter(None, spans), key=lambda span: span.start):
        if merged and span.start <= merged[-1].stop:
            merged[-1] = slice(merged[-1].start, max(merged[-1].stop, span.stop))
        else:
            merged.append(slice(span.start, span.stop))
    return merged


class _TileByTile(torch.autograd.Function):
    """All tiles of a `TiledAttention` as one operation. Backward sums in fp32 at least."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        softcap: float | None,
        tiling: TiledAttention,
    ) -> Tensor:
        options = AttentionOptions(softcap=softcap, sinks=sinks)
        output = torch.empty_like(query)
        for tile in tiling.tiles:
            inputs = (query[tile.queries], tile.gather(key), tile.gather(value))
            q, k, v = (states.transpose(0, 1)[None] for states in inputs)  # `[1, heads, tokens, head_dim]`
            if options.has_plain_softmax:
                tile_output = F.scaled_dot_product_attention(q, k, v, tiling.mask(tile), enable_gqa=True)
            else:
                tile_output = explicit_attention(q, k, v, tiling.mask(tile), options)
            output[tile.queries] = tile_output[0].transpose(0, 1)
        ctx.save_for_backward(query, key, value, sinks)
        ctx.softcap = softcap
        ctx.tiling = tiling
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        dtype = grad.dtype
        compute_dtype = torch.promote_types(dtype, torch.float32)
        *states, sinks = ctx.saved_tensors
        options = AttentionOptions(softcap=ctx.softcap, sinks=sinks)
        query, key, value, grad = (tensor.to(compute_dtype) for tensor in (*states, grad))
        grad_query = torch.empty_like(query)
        grad_key = torch.zeros_like(key)
        grad_value = torch.zeros_like(value)
        grad_sinks = None if sinks is None else torch.zeros_like(sinks, dtype=compute_dtype)
        for tile in ctx.tiling.tiles:
            inputs = (grad[tile.queries], query[tile.queries], tile.gather(key), tile.gather(value))
            gradients = _tile_gradients(*inputs, ctx.tiling.mask(tile), options)
            grad_query[tile.queries] = gradients.query
            tile.scatter_add(grad_key, gradients.key)
            tile.scatter_add(grad_value, gradients.value)
            if grad_sinks is not None and gradients.sinks is not None:
                grad_sinks += gradients.sinks
        grad_sinks = None if grad_sinks is None else grad_sinks.to(dtype)
        return grad_query.to(dtype), grad_key.to(dtype), grad_value.to(dtype), grad_sinks, None, None


class _TileGradients(NamedTuple):
    """One tile's share of the gradients."""

    query: Tensor
    key: Tensor
    value: Tensor
    sinks: Tensor | None = None


def _tile_gradients(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: AttentionOptions
) -> _TileGradients:
    """Return the gradients for one tile. `grad`, the queries, keys and values are `[tokens, heads, head_dim]`."""
    num_queries, num_heads, head_dim = query.shape
    num_kv_heads = key.shape[1]
    # Each KV head is one batch entry, whose rows are the queries of all the heads that share it.
    query = (query / math.sqrt(head_dim)).transpose(0, 1).reshape(num_kv_heads, -1, head_dim)
    grad = grad.transpose(0, 1).reshape(num_kv_heads, -1, head_dim)
    key = key.transpose(0, 1)
    value = value.transpose(0, 1)

    scores = options.cap(query @ key.mT)
    cap_slopes = 1 - (scores / options.softcap).square() if options.softcap else None
    scores_by_head = scores.view(num_heads, num_queries, -1).add_(torch.where(mask, 0.0, -math.inf))
    probs = options.softmax(scores_by_head).view(scores.shape)
    mean_grad_probs = (grad * (probs @ value)).sum(2, keepdim=True)
    grad_sinks = None
    if options.sinks is not None:  # a sink is a key whose value is zero
        sink_probs = (options.sinks[:, None] - scores_by_head.logsumexp(2)).sigmoid()
        grad_sinks = -(sink_probs * mean_grad_probs.view(num_heads, num_queries)).sum(1)

    grad_value = probs.mT @ grad
    grad_probs = torch.bmm(grad, value.mT, out=scores)
    grad_scores = grad_probs.sub_(mean_grad_probs).mul_(probs)
    if cap_slopes is not None:
        grad_scores *= cap_slopes
    grad_query = (grad_scores @ key).view(num_heads, num_queries, head_dim) / math.sqrt(head_dim)
    grad_key = grad_scores.mT @ query
    return _TileGradients(grad_query.transpose(0, 1), grad_key.transpose(0, 1), grad_value.transpose(0, 1), grad_sinks)
