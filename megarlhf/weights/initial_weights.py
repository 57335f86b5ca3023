"""Values for tensors that no file holds: a new scalar head, new adapters, or a model with `model.random_weights`."""

import zlib

import torch
from torch import Tensor

from megarlhf.weights.lora import B_SUFFIX
from megarlhf.weights.shard_slice import Box, Shape, as_slices

NEW_HEAD = "score.weight"  # the tensor of a scalar head that the checkpoint does not have


def initial_values(
    name: str, shape: Shape, box: Box, seed: int | None, std: float, constant: float | None = None
) -> Tensor:
    """Return a box of a new tensor: any `constant`, zeros for a bias or a scalar head, ones for a vector, or noise.

    The whole tensor is drawn, from the seed and its name alone, so that every layout gets the same model.
    """
    index = as_slices(box)
    if constant is not None:
        return torch.full(shape, constant)[index]
    if name.endswith("bias") or name == NEW_HEAD:
        return torch.zeros(shape)[index]
    if len(shape) == 1:
        return torch.ones(shape)[index]
    return torch.randn(shape, generator=_generator(seed, name))[index] * std


def initial_adapter_values(name: str, shape: Shape, box: Box, seed: str) -> Tensor:
    """Return a box of a new adapter's tensor, as PEFT starts one: B is zero, and A is uniform within ±1/√inputs."""
    if name.endswith(B_SUFFIX):
        return torch.zeros(shape)[as_slices(box)]
    bound = shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=_generator(seed, name))[as_slices(box)]


def _generator(seed: object, name: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
