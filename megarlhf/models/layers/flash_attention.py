"""Flash attention over a micro-batch, as cascade attention: no prompt's keys are copied for its responses.

One causal call lets every segment attend to itself. A second lets all the responses of a prompt attend to that prompt,
and a third lets all tokens attend to the start that the prompts share. If responses have branches, a fourth lets those
attend to their trunks. The outputs are merged by their log-sum-exps (`lse`). Given the merged output and log-sum-exp,
each call's backward is its exact share of the gradient. A sink is merged in too, as a key whose value is zero.

With a sliding window there is one causal call, in which each segment has a copy of the earlier keys within its reach.
Those copies are fewer than the window, and are made again in backward.

`torch.nn.attention.varlen.varlen_attn` passes no gradient through the log-sum-exp, so this calls its two operators.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megarlhf.models.kernels import fused
from megarlhf.models.layers.attention_options import PLAIN_ATTENTION, AttentionOptions
from megarlhf.models.layers.segments import Segment, indices_of, last_tokens, with_spans
from megarlhf.parallel.device import to_device


@dataclass(frozen=True)
class Sequences:
    """One call of the variable-length kernel: how its queries and keys divide into sequences."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    causal: bool  # with more keys than queries, the kernel aligns a sequence's last query with its last key
    window: int | None = None

    @classmethod
    def of(
        cls,
        query_lengths: list[int],
        key_lengths: list[int],
        causal: bool,
        device: torch.device,
        window: int | None = None,
    ) -> "Sequences":
        """Describe a call from each of its sequences' numbers of queries and of keys."""
        cumulative = [list(accumulate(lengths, initial=0)) for lengths in (query_lengths, key_lengths)]
        cu_seqlens_q, cu_seqlens_k = to_device(cumulative, torch.int32, device)
        # Told that no sequence has more than one query, the kernel takes a decoding path with another layout.
        return cls(cu_seqlens_q, cu_seqlens_k, max(*query_lengths, 2), max(key_lengths), causal, window)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the output, its log-sum-exp `[heads, queries]`, and a dropout state that backward wants back."""
        return torch.ops.aten._flash_attention_forward(query, key, value, *self._arguments, False, **self._options)[:3]

    def backward(self, grad: Tensor, *forward_tensors: Tensor, rng_state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of query, key and value. `forward_tensors` are those, the output and its log-sum-exp."""
        unused = grad.new_empty(0)
        arguments = (*forward_tensors, *self._arguments, rng_state, unused)
        return torch.ops.aten._flash_attention_backward(grad, *arguments, **self._options)

    @property
    def _options(self) -> dict[str, int]:
        return {"window_size_left": self.window - 1, "window_size_right": 0} if self.window else {}

    @property
    def _arguments(self) -> tuple[Any, ...]:
        dropout = 0.0
        return self.cu_seqlens_q, self.cu_seqlens_k, self.max_seqlen_q, self.max_seqlen_k, dropout, self.causal


@dataclass(frozen=True)
class PrefixCall:
    """A kernel call in which some of the micro-batch's tokens attend, unmasked, to earlier ranges of it."""

    query_index: Tensor
    key_index: Tensor
    sequences: Sequences

    @classmethod
    def of(cls, queries_by_prefix: Mapping[range, list[range]], device: torch.device) -> "PrefixCall":
        """Describe the call from each range of keys, and the spans of the tokens that attend to it."""
        query_index = indices_of(span for queries in queries_by_prefix.values() for span in queries)
        key_index = indices_of(queries_by_prefix)
        query_lengths = [sum(map(len, queries)) for queries in queries_by_prefix.values()]
        key_lengths = [len(prefix) for prefix in queries_by_prefix]
        return cls(
            to_device(query_index, torch.long, device),
            to_device(key_index, torch.long, device),
            Sequences.of(query_lengths, key_lengths, causal=False, device=device),
        )

    def select(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return this call's queries, keys and values, from those of the whole micro-batch."""
        return query[self.query_index], key[self.key_index], value[self.key_index]


class VarlenAttention:
    """The attention function of one micro-batch, for the layers with one `window`. Its calls are worked out once."""

    causal: Sequences
    causal_key_index: Tensor | None = None  # the causal call's keys, if they are not the micro-batch's own in order
    prefix_calls: Sequence[PrefixCall] = ()

    def __init__(self, segments: Sequence[Segment], device: torch.device, window: int | None = None) -> None:
        if window:
            self._plan_window(segments, device, window)
        else:
            self._plan_cascade(segments, device)

    def _plan_window(self, segments: Sequence[Segment], device: torch.device, window: int) -> None:
        keys_by_segment = [
            indices_of([*last_tokens(segment.context, window - 1), span]) for segment, span in with_spans(segments)
        ]
        query_lengths = [segment.length for segment in segments]
        key_lengths = list(map(len, keys_by_segment))
        self.causal = Sequences.of(query_lengths, key_lengths, causal=True, device=device, window=window)
        self.causal_key_index = to_device(np.concatenate(keys_by_segment), torch.long, device)

    def _plan_cascade(self, segments: Sequence[Segment], device: torch.device) -> None:
        causal_spans: list[range] = []
        queries_by_prompt: dict[range, list[range]] = defaultdict(list)
        queries_by_shared_start: dict[range, list[range]] = defaultdict(list)
        queries_by_trunk: dict[range, list[range]] = defaultdict(list)
        for segment, span in with_spans(segments):
            if causal_spans and segment.prefix == causal_spans[-1]:  # a prompt and its first response are one sequence
                causal_spans[-1] = range(segment.prefix.start, span.stop)
            else:
                causal_spans.append(span)
                if segment.prefix:
                    queries_by_prompt[segment.prefix].append(span)
            if segment.shared_length:
                queries_by_shared_start[range(segment.shared_length)].append(span)
            if segment.trunk:
                queries_by_trunk[segment.trunk].append(span)
        lengths = [len(span) for span in causal_spans]
        self.causal = Sequences.of(lengths, lengths, causal=True, device=device)
        self.prefix_calls = [
            PrefixCall.of(queries, device)
            for queries in (queries_by_prompt, queries_by_shared_start, queries_by_trunk)
            if queries
        ]

    def __call__(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions = PLAIN_ATTENTION
    ) -> Tensor:
        assert not options.softcap, "the kernel has no soft cap"
        # A view would keep all of the layer's QKV product alive until backward.
        return _Cascade.apply(query.contiguous(), key.contiguous(), value.contiguous(), options.sinks, self)

    def gather_causal(self, per_token: Tensor) -> Tensor:
        """Return the causal call's keys or values, from those of the micro-batch."""
        return per_token if self.causal_key_index is None else per_token[self.causal_key_index]

    def scatter_causal(self, gathered: Tensor, like: Tensor) -> Tensor:
        """Return the gradient of the micro-batch's keys or values, from that of the causal call's."""
        if self.causal_key_index is None:
            return gathered
        total = torch.zeros_like(like, dtype=torch.float32)
        return total.index_add_(0, self.causal_key_index, gathered.float()).to(like.dtype)


class _Cascade(torch.autograd.Function):
    """All kernel calls of a `VarlenAttention` as one operation."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, calls: VarlenAttention
    ) -> Tensor:
        output, lse, rng_state = calls.causal.forward(query, calls.gather_causal(key), calls.gather_causal(value))
        for call in calls.prefix_calls:
            tokens = call.query_index
            prefix_output, prefix_lse, _ = call.sequences.forward(*call.select(query, key, value))
            output[tokens], lse[:, tokens] = merge_attention(output[tokens], lse[:, tokens], prefix_output, prefix_lse)
        if sinks is not None:
            output, lse = merge_attention(output, lse, output.new_zeros(()), sinks.float()[:, None])
        ctx.save_for_backward(query, key, value, sinks, output, lse, rng_state)
        ctx.calls = calls
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        query, key, value, sinks, output, lse, rng_state = ctx.saved_tensors
        calls = ctx.calls
        causal_inputs = query, calls.gather_causal(key), calls.gather_causal(value)
        grad_query, grad_key, grad_value = calls.causal.backward(
            grad.contiguous(), *causal_inputs, output, lse, rng_state=rng_state
        )
        grad_key = calls.scatter_causal(grad_key, key)
        grad_value = calls.scatter_causal(grad_value, value)
        for call in calls.prefix_calls:
            tokens = call.query_index
            merged_output = output[tokens]
            merged_lse = lse[:, tokens].contiguous()
            call_grad_query, call_grad_key, call_grad_value = call.sequences.backward(
                grad[tokens], *call.select(query, key, value), merged_output, merged_lse, rng_state=rng_state
            )
            grad_query.index_add_(0, tokens, call_grad_query)
            grad_key.index_add_(0, call.key_index, call_grad_key)
            grad_value.index_add_(0, call.key_index, call_grad_value)
        grad_sinks = None
        if sinks is not None:
            sink_probs = (sinks.float()[:, None] - lse).exp()
            grad_sinks = -(sink_probs * (grad.float() * output).sum(2).T).sum(1).to(sinks.dtype)
        return grad_query, grad_key, grad_value, grad_sinks, None


@fused
def merge_attention(output: Tensor, lse: Tensor, other_output: Tensor, other_lse: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output and log-sum-exp of attention over two sets of keys, from those over each."""
    other_weight = (other_lse - lse).sigmoid().T[:, :, None]
    return output.float().lerp(other_output.float(), other_weight).to(output.dtype), lse.logaddexp(other_lse)
