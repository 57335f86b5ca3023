"""Matrix products that take the fastest route on CPU. On a GPU, every product here is PyTorch's own."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megarlhf.models.kernels import is_fusing, is_on
from megarlhf.models.layers.cpp import cpp_function

_FEW_TOKENS = 48  # about a decoding step's on CPU
_MIN_ONEDNN_ELEMENTS = 2**14  # of a weight; below that, setting oneDNN up for a shape takes longer than the product
_MAX_CPP_TOKENS = 8  # beyond that, oneDNN's bf16 instructions outweigh the time that it takes to start


def project(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return `inputs @ weight.T`, for a caller that needs no gradients."""
    packed = getattr(weight, "packed", None)
    if torch.compiler.is_compiling():
        return torch.ops.megarlhf.project(inputs, weight, packed)
    if packed is not None:
        has_cpp = weight.dtype == torch.bfloat16 and is_fusing()
        return _project_in_decoding(inputs, weight, packed) if has_cpp else _onednn_linear(inputs, packed)
    if suits_onednn(weight) and weight.dtype == torch.float32 and _mkl_skips_avx512():  # bf16 never goes to MKL
        return _onednn_linear(inputs, weight)
    if inputs.is_cuda or len(inputs) > _FEW_TOKENS:
        return inputs @ weight.T
    return (weight @ inputs.T).T.contiguous()  # MKL repacks the right-hand matrix, so the small one goes there


def _project_in_decoding(inputs: Tensor, weight: Tensor, packed: Tensor | None) -> Tensor:
    """Return `project` in bf16, on a CPU that has a compiler."""
    num_tokens, width = inputs.shape
    num_rows = weight.shape[0]
    if num_tokens > _MAX_CPP_TOKENS or width % 32 or num_rows % 4 or not weight.is_contiguous():
        return inputs @ weight.T if packed is None else _onednn_linear(inputs, packed)
    inputs = inputs.contiguous()
    outputs = inputs.new_empty(num_tokens, num_rows)
    product = cpp_function("few_tokens_product.cpp", "project", 7)
    product(
        inputs.data_ptr(), weight.data_ptr(), outputs.data_ptr(), num_tokens, num_rows, width, torch.get_num_threads()
    )
    return outputs


# As an operator of our own, the compiler leaves it alone. It would give a packed weight strides, and so break it.
_operators = torch.library.Library("megarlhf", "FRAGMENT")
_operators.define("project(Tensor inputs, Tensor weight, Tensor? packed) -> Tensor", tags=[torch.Tag.flexible_layout])
_operators.impl("project", _project_in_decoding, "CompositeExplicitAutograd")
torch.library.register_fake(
    "megarlhf::project", lambda inputs, weight, _: inputs.new_empty(inputs.shape[0], weight.shape[0]), lib=_operators
)


def _onednn_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, None, "none", [], "")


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
