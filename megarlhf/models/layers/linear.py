"""Matrix products that take the fastest route on CPU. On a GPU, every product here is PyTorch's own."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megarlhf.models.kernels import is_on

_FEW_TOKENS = 48  # about a decoding step's on CPU
_MIN_ONEDNN_ELEMENTS = 2**14  # of a weight; below that, setting oneDNN up for a shape takes longer than the product


def project(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return `inputs @ weight.T`, for a caller that needs no gradients."""
    if hasattr(weight, "packed") or (suits_onednn(weight) and _mkl_skips_avx512()):
        return torch.ops.mkldnn._linear_pointwise(inputs, getattr(weight, "packed", weight), None, "none", [], "")
    if inputs.is_cuda or len(inputs) > _FEW_TOKENS:
        return inputs @ weight.T
    return (weight @ inputs.T).T.contiguous()  # MKL repacks the right-hand matrix, so the small one goes there


def project_with_grad(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return `inputs @ weight.T`, with gradients if they are enabled."""
    if not torch.is_grad_enabled():
        return project(inputs, weight)
    if len(inputs) and suits_onednn(weight):
        return Projection.apply(inputs, weight)
    return inputs @ weight.T


def prepack_for_onednn(weights: Iterable[Tensor]) -> None:
    """Give matrices a copy in oneDNN's layout, which `project` reads from then on. They must not change any more."""
    for weight in filter(suits_onednn, weights):
        vars(weight)["packed"] = torch.ops.mkldnn._reorder_linear_weight(weight, _FEW_TOKENS)


def suits_onednn(weight: Tensor) -> bool:
    """Return whether oneDNN is on, and this weight is a matrix that is large enough to gain from it."""
    return weight.dim() == 2 and weight.numel() >= _MIN_ONEDNN_ELEMENTS and is_on("onednn", weight.dtype)


@cache
def _mkl_skips_avx512() -> bool:
    """Return whether this is an AMD processor with AVX-512. MKL leaves that unused, and has half of oneDNN's speed."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


class Projection(torch.autograd.Function):
    """A linear layer whose three products, one forward and two backward, go through `project`. A frozen one has two."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return project(inputs, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        inputs, weight = ctx.saved_tensors
        return project(grad, weight.T), None if inputs is None else project(grad.T, inputs.T)
