"""Attention over a packed micro-batch, in which a response attends to its prompt and itself.

There are three implementations. In each, what backward keeps is linear in the number of tokens: no prompt's keys are
copied for its responses.
"""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from megarlhf.models.layers.attention_options import AttentionOptions
from megarlhf.models.layers.cpp_packed_attention import CppAttention
from megarlhf.models.layers.flash_attention import VarlenAttention
from megarlhf.models.layers.segments import Segment
from megarlhf.models.layers.tiled_attention import TiledAttention

# Given a layer's index, queries `[tokens, heads, head_dim]`, keys and values `[tokens, kv_heads, head_dim]`, and the
# layer's options, it returns attention's output in the queries' shape. Scores are divided by the root of `head_dim`.
Attend = Callable[[int, Tensor, Tensor, Tensor, AttentionOptions], Tensor]


def packed_attention(segments: Sequence[Segment], device: torch.device, with_flash: bool) -> Attend:
    """Return the attention function of one micro-batch: flash attention, C++ on a CPU, or tiles of SDPA.

    Their calls are worked out once for all layers with the same window.
    """
    longest_sequence = max(segment.context_length + segment.length for segment in segments)

    @cache
    def for_window(window: int | None, in_cpp: bool) -> Attend:
        if in_cpp:
            return CppAttention(segments, window)
        return VarlenAttention(segments, device, window) if with_flash else TiledAttention(segments, device, window)

    def attend(layer_index: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        window = options.window if options.window and options.window < longest_sequence else None
        return for_window(window, CppAttention.suits(query, options))(layer_index, query, key, value, options)

    return attend
