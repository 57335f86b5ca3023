"""One tile of attention on a CPU, by bf16 products with compiled code between them.

PyTorch's fused attention multiplies in fp32 on most processors, at a fifth of that speed. A product in bf16 also rounds
its result to bf16, which is too coarse for scores. So a second product gives what the first has rounded away.

Within this file each KV head is one batch entry, whose rows are the queries of all the heads that share it.
"""

import math
from functools import cache

import torch
from torch import Tensor

from megarlhf.models.kernels import compile_function

_compiled = cache(compile_function)


def attend_tile(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    """Return a tile's output. The queries, keys and values are `[tokens, heads, head_dim]`."""
    probs = _probs(_by_kv_head(query, key), key.transpose(0, 1), bias)
    return _by_token(probs @ value.transpose(0, 1), query)


def tile_gradients(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    """Return the gradients of a tile's queries, keys and values."""
    queries, grads = _by_kv_head(query, key), _by_kv_head(grad, key)
    keys, values = key.transpose(0, 1), value.transpose(0, 1)
    probs = _probs(queries, keys, bias)
    grad_scores = _compiled(_softmax_gradient)(probs, grads @ values.mT, 1 / math.sqrt(query.shape[2]))
    grad_key, grad_value = grad_scores.mT @ queries, probs.mT @ grads
    return _by_token(grad_scores @ keys, query), grad_key.transpose(0, 1), grad_value.transpose(0, 1)


def _by_kv_head(per_head: Tensor, key: Tensor) -> Tensor:
    return per_head.transpose(0, 1).reshape(key.shape[1], -1, per_head.shape[2])


def _by_token(by_kv_head: Tensor, query: Tensor) -> Tensor:
    return by_kv_head.view(query.shape[1], len(query), -1).transpose(0, 1)


def _probs(queries: Tensor, keys: Tensor, bias: Tensor) -> Tensor:
    rounded = queries @ keys.mT
    remainder = torch.baddbmm(rounded, queries, keys.mT, beta=-1)
    by_head = (-1, *bias.shape)
    scale = 1 / math.sqrt(queries.shape[2])
    return _compiled(_masked_softmax)(rounded.view(by_head), remainder.view(by_head), bias, scale).view(rounded.shape)


def _masked_softmax(rounded: Tensor, remainder: Tensor, bias: Tensor, scale: float) -> Tensor:
    scores = (rounded.float() + remainder) * scale + bias  # compiled code is slow to read a mask of booleans
    return scores.softmax(2).to(rounded.dtype)


def _softmax_gradient(probs: Tensor, grad_probs: Tensor, scale: float) -> Tensor:
    mean = (probs.float() * grad_probs).sum(2, keepdim=True) / probs.float().sum(2, keepdim=True)
    return (probs * (grad_probs - mean) * scale).to(probs.dtype)
