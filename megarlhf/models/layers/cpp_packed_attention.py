"""Attention over a micro-batch in bf16 on a CPU, by the kernels in `cpp/packed_attention.cpp`.

They take a block of a few queries at a time, against only the keys that it attends to, and hold only its scores.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megarlhf.models.kernels import is_fusing
from megarlhf.models.layers.attention_options import PLAIN_ATTENTION, AttentionOptions
from megarlhf.models.layers.cpp import HEAD_DIM_MULTIPLE, cpp_function
from megarlhf.models.layers.segments import Segment, with_spans


class CppAttention:
    """The attention function of one micro-batch, for the layers with one `window`."""

    def __init__(self, segments: Sequence[Segment], window: int | None = None) -> None:
        self._spans = torch.tensor(
            [
                [(span.start, span.stop) for span in (range(segment.shared_length), segment.prefix, segment.trunk, own)]
                for segment, own in with_spans(segments)
            ]
        )
        self._num_tokens = sum(segment.length for segment in segments)
        self._window = window

    @staticmethod
    def suits(query: Tensor, options: AttentionOptions) -> bool:
        """Return whether `kernels.compile` is at work on a CPU, and the kernels can compute this layer."""
        is_bf16_on_cpu = query.is_cpu and query.dtype == torch.bfloat16
        return is_bf16_on_cpu and is_fusing() and options.has_plain_softmax and query.shape[2] % HEAD_DIM_MULTIPLE == 0

    def __call__(
        self, layer_index: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions = PLAIN_ATTENTION
    ) -> Tensor:
        # A view would keep all of the layer's QKV product alive until backward.
        return _CppAttentionFunction.apply(query.contiguous(), key.contiguous(), value.contiguous(), self)

    def run_kernel(self, name: str, query: Tensor, key: Tensor, value: Tensor, *others: Tensor) -> None:
        """Call a kernel with the queries, keys and values, and then its other arrays, which must be contiguous."""
        num_tokens, num_heads, head_dim = query.shape
        assert key.shape == value.shape == (self._num_tokens, key.shape[1], head_dim) and num_tokens == len(key)
        keys, values = (
            states.transpose(0, 1).to(torch.float32, memory_format=torch.contiguous_format) for states in (key, value)
        )
        arguments = [tensor.data_ptr() for tensor in (query, keys, values, *others, self._spans)]
        arguments += [len(self._spans), num_tokens, self._window or num_tokens, torch.get_num_threads()]
        sizes = {"HEAD_DIM": head_dim, "HEADS": num_heads, "KV_HEADS": key.shape[1]}
        cpp_function("packed_attention.cpp", name, len(arguments), **sizes)(*arguments)


class _CppAttentionFunction(torch.autograd.Function):
    """A `CppAttention` as one operation. Backward computes the scores again."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, attention: CppAttention) -> Tensor:
        output = torch.empty_like(query)
        attention.run_kernel("attention_forward", query, key, value, output)
        ctx.save_for_backward(query, key, value)
        ctx.attention = attention
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        query, key, value = ctx.saved_tensors
        num_tokens, num_kv_heads, head_dim = key.shape
        grad_query = torch.empty_like(query)
        grad_kv_by_head = torch.empty(2, num_kv_heads, query.shape[1] // num_kv_heads, num_tokens, head_dim)
        ctx.attention.run_kernel(
            "attention_backward", query, key, value, grad.contiguous(), grad_query, *grad_kv_by_head
        )
        grad_key, grad_value = grad_kv_by_head.sum(2).to(key.dtype).transpose(1, 2)
        return grad_query, grad_key, grad_value, None
