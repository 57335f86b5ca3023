"""Paged attention for compiled layers on a CPU: two products in C++, with a softmax between them.

PyTorch has no such product in bf16, and the code that its compiler writes for one is many times slower.
"""

import math

import torch
from torch import Tensor

from megarlhf.models.layers.attention_options import AttentionOptions
from megarlhf.models.layers.cpp import cpp_function


def attend_in_place(query: Tensor, kv: Tensor, slots: Tensor, options: AttentionOptions) -> Tensor:
    """Attend from `[seqs, heads, head_dim]` to a layer's bf16 cache, which is `[2, kv_heads, slots, head_dim]`.

    `slots` is `[seqs, length]`, with -1 where a sequence reads nothing.
    """
    scores = torch.ops.megarlhf.score_keys(query.float().contiguous() / math.sqrt(query.shape[2]), kv, slots)
    scores = options.cap(scores).masked_fill(slots[:, None] < 0, -math.inf)
    probs = options.softmax(scores[:, :, None])[:, :, 0]
    return torch.ops.megarlhf.mix_values(probs.contiguous(), kv, slots).to(query.dtype)


def _empty_scores(queries: Tensor, kv: Tensor, slots: Tensor) -> Tensor:
    return queries.new_empty(*queries.shape[:2], slots.shape[1])


def _empty_outputs(probs: Tensor, kv: Tensor, slots: Tensor) -> Tensor:
    return probs.new_empty(*probs.shape[:2], kv.shape[3])


def _score_keys(queries: Tensor, kv: Tensor, slots: Tensor) -> Tensor:
    return _run("score_keys", queries, kv, 0, slots, _empty_scores(queries, kv, slots))


def _mix_values(probs: Tensor, kv: Tensor, slots: Tensor) -> Tensor:
    return _run("mix_values", probs, kv, kv.nbytes // 2, slots, _empty_outputs(probs, kv, slots))


def _run(name: str, rows: Tensor, kv: Tensor, offset: int, slots: Tensor, result: Tensor) -> Tensor:
    """Run one of the products, on the keys or the values, which start `offset` bytes into `kv`. It fills `result`."""
    assert kv.dtype == torch.bfloat16 and rows.is_contiguous() and kv.is_contiguous() and slots.is_contiguous()
    _, num_kv_heads, num_slots, head_dim = kv.shape
    num_seqs, length = slots.shape
    product = cpp_function("attention_products.cpp", name, 9, HEAD_DIM=head_dim, GROUP=rows.shape[1] // num_kv_heads)
    addresses = rows.data_ptr(), kv.data_ptr() + offset, slots.data_ptr(), result.data_ptr()
    product(*addresses, num_seqs, num_kv_heads, num_slots, length, torch.get_num_threads())
    return result


_operators = torch.library.Library("megarlhf", "FRAGMENT")
for _name, _real, _fake in (("score_keys", _score_keys, _empty_scores), ("mix_values", _mix_values, _empty_outputs)):
    _operators.define(f"{_name}(Tensor rows, Tensor kv, Tensor slots) -> Tensor", tags=[torch.Tag.needs_exact_strides])
    _operators.impl(_name, _real, "CPU")
    torch.library.register_fake(f"megarlhf::{_name}", _fake, lib=_operators)
