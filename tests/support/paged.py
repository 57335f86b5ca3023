"""The paged kernel beside the plain formula, on a GPU or (run as a program) under Triton's interpreter."""

import sys
from typing import NamedTuple
from unittest.mock import patch

import torch

from megarlhf.models.layers.attention_options import AttentionOptions
from tests.support.attention import plain_softmax


class Case(NamedTuple):
    heads: int
    kv_heads: int
    dim: int
    rows: list[tuple[int, int]]  # each one's prefilled and fed tokens
    keys_only: int = 0  # the columns of a latent that only keys have
    ring: int | None = None  # a window's length: each row has one block of that size
    softcap: float | None = None
    sinks: bool = False


CASES = [
    Case(6, 2, 20, [(0, 0), (16, 15), (5, 16), (70, 90)]),
    Case(7, 1, 64, [(300, 3), (300, 0)]),
    Case(130, 130, 16, [(17, 130)]),  # so many programs that the keys are not split
    Case(130, 130, 16, [(0, 3)], ring=5, sinks=True),
    Case(6, 2, 20, [(0, 0), (0, 70), (0, 74)], ring=75, softcap=0.7, sinks=True),
    Case(3, 1, 16, [(21, 16)], softcap=50.0),
]
LATENT_CASES = [Case(32, 1, 40, [(0, 0), (70, 90)], keys_only=8), Case(3, 1, 18, [(21, 16)], keys_only=8)]


def check(case, device, dtype, tolerance, attention=None):
    from megarlhf.rollout.paged_attention import paged_attention

    heads, kv_heads, dim, rows, keys_only, ring, softcap, has_sinks = case
    generator, page = torch.Generator().manual_seed(0), ring or 16
    query = torch.randn(len(rows), heads, 2 * dim, generator=generator).to(dtype)[..., :dim]
    store = torch.randn(1 if keys_only else 2, kv_heads, 30, page, dim, generator=generator).to(dtype)
    table = torch.stack([torch.randperm(30, generator=generator) for _ in rows])[:, : 1 if ring else 25]  # shared pages
    sinks = torch.linspace(-2, 4, heads).to(dtype) if has_sinks else None
    inputs = query, store, *torch.tensor(rows).T.contiguous(), table
    options = AttentionOptions(ring, softcap, sinks.to(device) if has_sinks else None)
    mixed = (attention or paged_attention)(*(tensor.to(device) for tensor in inputs), keys_only, options)
    for row, (prefilled, fed) in enumerate(rows):
        own = -(-prefilled // page) * page
        both = store[:, :, table[row]].flatten(2, 3)[:, :, [*range(prefilled), *range(own, own + fed + 1)]].double()
        keys, values = both.repeat_interleave(heads // kv_heads, 1)[[0, -1]]
        scores = torch.einsum("hd,hkd->hk", query[row].double(), keys) / dim**0.5
        shares = plain_softmax(scores, torch.tensor(True), softcap, sinks)
        expected = torch.einsum("hk,hkd->hd", shares, values[..., : dim - keys_only])
        torch.testing.assert_close(mixed[row].cpu().double(), expected, atol=tolerance, rtol=0)


def _generates_alike(path):
    from megarlhf import build_actor
    from megarlhf.rollout.engine import HybridEngine
    from megarlhf.rollout.model_runner import ModelRunner
    from megarlhf.rollout.sampling import SamplingParams

    engine, work = HybridEngine(build_actor(path), 1, 0.1, 9, 99), ([list(range(8, 28))], SamplingParams(2, 3))
    expected = engine.generate(*work)
    with patch.object(ModelRunner, "_paged_attention", ModelRunner._triton_attention):
        torch.testing.assert_close(engine.generate(*work).log_probs, expected.log_probs)


if __name__ == "__main__":
    for case in CASES + LATENT_CASES:
        check(case, "cpu", torch.float32, 1e-5)
        print("passed")
    for path in sys.argv[1:]:
        _generates_alike(path)
        print("passed")
