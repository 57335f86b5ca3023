"""Attention for one new token a row, read straight from the cache's pages, in Triton."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_PROGRAMS = 256  # about two for each of a large GPU's multiprocessors
_MOST_SPLITS = 16


def paged_attention(
    query: Tensor, store: Tensor, prefilled: Tensor, fed: Tensor, table: Tensor, keys_only: int = 0
) -> Tensor:
    """`store` is one layer's keys and values, or latents, `[2 or 1, kv_heads, pages, page, d]`.

    The last `keys_only` of a latent's columns are no part of its value. A small batch has each row's keys split.
    """
    rows, heads, dim = query.shape
    if keys_only:  # a latent is so wide that a program takes only a few of the heads that read it
        store = store.expand(-1, heads // math.gcd(heads, 16), -1, -1, -1)
    kv_heads = store.shape[1]
    splits = min(max(_PROGRAMS // (rows * kv_heads), 1), _MOST_SPLITS)
    mixed = query.new_empty((splits, rows, heads, dim - keys_only), dtype=query.dtype if splits == 1 else torch.float32)
    log_masses = query.new_empty((splits, rows, heads), dtype=torch.float32)
    tensors = query.contiguous(), store[0], store[-1], prefilled, fed, table, mixed, log_masses
    attend[rows, kv_heads, splits](*tensors, store.stride(1), table.stride(0), **constants(query, store, keys_only))
    return mixed[0] if splits == 1 else (log_masses.softmax(0)[..., None] * mixed).sum(0).to(query.dtype)


def constants(query: Tensor, store: Tensor, keys_only: int = 0) -> dict[str, Any]:
    """`tl.dot` takes sides that are powers of two, from 16 up."""
    group, dim = query.shape[1] // store.shape[1], query.shape[2] - keys_only
    tall, wide, tail = (max(triton.next_power_of_2(size), 16) for size in (group, dim, keys_only))
    block = min(max(2**14 // (wide * query.itemsize), 16), 64)
    sizes = {"GROUP": group, "DIM": dim, "EXTRA": keys_only, "TALL": tall, "WIDE": wide, "TAIL": tail, "BLOCK": block}
    return sizes | {"PAGE": store.shape[3], "SCALE": query.shape[2] ** -0.5}


@triton.jit
def attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    prefilled: tl.tensor,
    fed: tl.tensor,
    table: tl.tensor,
    mixed: tl.tensor,
    log_masses: tl.tensor,
    head_stride: tl.tensor,
    table_stride: tl.tensor,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    EXTRA: tl.constexpr,
    TALL: tl.constexpr,
    WIDE: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    """One program takes the query heads that share a KV head, in one row, over one split of its keys.

    A prompt's samples are neighbouring rows with the same first pages, so all but one find those in the L2 cache.
    """
    row, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    members, columns = tl.arange(0, TALL), tl.arange(0, WIDE)
    real = (members < GROUP)[:, None] & (columns < DIM)[None, :]
    heads = (row * tl.num_programs(1) + head) * GROUP + members
    queries = tl.load(query + heads[:, None] * (DIM + EXTRA) + columns[None, :], real, 0.0)
    if EXTRA:
        extra = tl.arange(0, TAIL)
        in_tail = (extra < EXTRA)[None, :]
        ends = query + heads[:, None] * (DIM + EXTRA) + DIM + extra[None, :]
        tails = tl.load(ends, (members < GROUP)[:, None] & in_tail, 0.0)

    prompt = tl.load(prefilled + row).to(tl.int32)
    length = prompt + tl.load(fed + row).to(tl.int32) + 1
    gap = tl.cdiv(prompt, PAGE) * PAGE - prompt  # the unused end of the prompt's last page
    each = tl.cdiv(length, tl.num_programs(2) * BLOCK) * BLOCK
    stop = tl.minimum(length, (split + 1) * each)

    top = tl.full([TALL], -1e30, tl.float32)
    mass = tl.zeros([TALL], tl.float32)
    total = tl.zeros([TALL, WIDE], tl.float32)
    for start in range(split * each, stop, BLOCK):
        at = start + tl.arange(0, BLOCK)
        seen = at < stop
        at = tl.where(at < prompt, at, at + gap)
        slots = tl.load(table + row * table_stride + at // PAGE, seen, 0) * PAGE + at % PAGE
        starts = head.to(tl.int64) * head_stride + slots[:, None] * (DIM + EXTRA)
        there = seen[:, None] & (columns < DIM)[None, :]
        block = tl.load(keys + starts + columns[None, :], there, 0.0)
        scores = tl.dot(queries, tl.trans(block), input_precision="ieee")
        if EXTRA:
            key_tails = tl.load(keys + starts + DIM + extra[None, :], seen[:, None] & in_tail, 0.0)
            scores = tl.dot(tails, tl.trans(key_tails), scores, input_precision="ieee")
        scores = tl.where(seen[None, :], scores * SCALE, -1e30)
        new_top = tl.maximum(top, tl.max(scores, 1))
        shares, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        mass = mass * shrink + tl.sum(shares, 1)
        if not EXTRA:  # a latent is its own value
            block = tl.load(values + starts + columns[None, :], there, 0.0)
        total = tl.dot(shares.to(block.dtype), block, total * shrink[:, None], input_precision="ieee")
        top = new_top

    mass = tl.maximum(mass, 1.0)  # a split past the end has none; any other has at least that of its top score
    heads += split * tl.num_programs(0) * tl.num_programs(1) * GROUP
    tl.store(mixed + heads[:, None] * DIM + columns[None, :], total / mass[:, None], real)
    tl.store(log_masses + heads, top + tl.log(mass), members < GROUP)
