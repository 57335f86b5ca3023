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
_MAX_AVX512_TOKENS = 64  # the same, for C++ that has those instructions too
_MIN_TOKENS_TO_PACK = 512  # from there on, a product in bf16 gains more from a packed weight than packing it costs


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
    if len(inputs) >= _MIN_TOKENS_TO_PACK and suits_onednn(weight) and _gains_from_packing(weight):
        return _onednn_linear(inputs, _packed(weight))
    if inputs.is_cuda or len(inputs) > _FEW_TOKENS:
        return inputs @ weight.T
    return (weight @ inputs.T).T.contiguous()  # MKL repacks the right-hand matrix, so the small one goes there


def _project_in_decoding(inputs: Tensor, weight: Tensor, packed: Tensor | None) -> Tensor:
    """Return `project` in bf16, on a CPU that has a compiler."""
    num_tokens, width = inputs.shape
    num_rows = weight.shape[0]
    if width % 32 == 0 and weight.is_contiguous():
        if num_tokens <= _MAX_AVX512_TOKENS and num_rows % 16 == 0 and _multiplies_bf16_by_avx512():
            return _project_in_cpp("avx512_product.cpp", inputs, weight)
        if num_tokens <= _MAX_CPP_TOKENS and num_rows % 4 == 0:
            return _project_in_cpp("few_tokens_product.cpp", inputs, weight)
    return inputs @ weight.T if packed is None else _onednn_linear(inputs, packed)


def _project_in_cpp(file: str, inputs: Tensor, weight: Tensor) -> Tensor:
    """Return `inputs @ weight.T` in bf16, by the kernel in one of the files in `cpp/`."""
    num_tokens, width = inputs.shape
    num_rows = weight.shape[0]
    inputs = inputs.contiguous()
    outputs = inputs.new_empty(num_tokens, num_rows)
    product = cpp_function(file, "project", 6, WIDTH=width)
    product(inputs.data_ptr(), weight.data_ptr(), outputs.data_ptr(), num_tokens, num_rows, torch.get_num_threads())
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
        vars(weight)["packed"] = _packed(weight)


def _packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _FEW_TOKENS)


def _gains_from_packing(weight: Tensor) -> bool:
    """Return whether to pack a weight for one large product. oneDNN would pack it anew for each block of tokens."""
    return weight.dtype == torch.bfloat16 and weight.is_contiguous() and _multiplies_bf16_by_avx512()


def suits_onednn(weight: Tensor) -> bool:
    """Return whether oneDNN is on, and this weight is a matrix that is large enough to gain from it."""
    return weight.dim() == 2 and weight.numel() >= _MIN_ONEDNN_ELEMENTS and is_on("onednn", weight.dtype)


@cache
def _multiplies_bf16_by_avx512() -> bool:
    """Return whether this processor's fastest bf16 product is AVX-512's. With AMX, oneDNN has a much faster one."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16")) and not capabilities.get("amx_bf16")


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
