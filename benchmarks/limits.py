"""The least time that work can take here: its FLOPs over the matrix rate, or its bytes over the bandwidth."""

import timeit
from collections.abc import Sequence
from functools import cache

import torch

from megarlhf import Group
from megarlhf.monitoring.speed import forward_flops, peak_flops
from megarlhf.parallel.world import world
from megarlhf.weights.weight_map import WeightMap


@cache
def bandwidth() -> float:
    """Bytes a second, in summing a tensor far larger than any cache."""
    data = torch.ones(2**30 if world().device.type == "cuda" else 2**27, device=world().device)
    return data.nbytes / min(timeit.repeat(lambda: data.sum().item(), number=1, repeat=5))


def generation_limit(weights: WeightMap, groups: Sequence[Group], dtype: torch.dtype) -> tuple[float, float]:
    """For prefill, and for decoding all responses side by side. They must be equally long.

    A step reads the weights once, each prompt's cache once, and each response's own.
    """
    model, steps = weights.architecture, len(groups[0].responses[0])
    prefill = forward_flops(weights, [Group(group.prompt[:-1], []) for group in groups])
    cached = sum(len(group.prompt) + len(group.responses) * steps / 2 for group in groups)
    elements = weights.num_elements - (not model.tie_embeddings) * model.embedding_rows * model.hidden_size
    elements += cached * model.cache_size(tp=1, max_length=1, itemsize=1).per_token
    by_flops = (forward_flops(weights, groups) - prefill) / peak_flops(dtype)
    return prefill / peak_flops(dtype), max(by_flops, steps * elements * dtype.itemsize / bandwidth())


def step_limit(actor: WeightMap, critic: WeightMap, groups: Sequence[Group], dtype: torch.dtype) -> tuple[float, float]:
    """For generation; and for the rest of a PPO step, in which the reference is one pass and each update three."""
    flops = 4 * forward_flops(actor, groups) + 3 * forward_flops(critic, groups)
    return sum(generation_limit(actor, groups, dtype)), flops / peak_flops(dtype)
