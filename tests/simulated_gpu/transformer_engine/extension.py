"""The stand-in for `transformer_engine_torch`, with the arguments of Transformer Engine 2.21's bindings.

It has the product, RMSNorm and Adam. Every other name can be imported, and raises when it is called.
"""

import itertools
from enum import IntEnum

import torch

from tests.simulated_gpu.kernels import rms_norm, rms_norm_backward
from tests.simulated_gpu.transformer_engine.kernels import require_contiguous, te_adamw, te_gemm

# What the layers reach through `from transformer_engine_torch import *`.
__all__ = ["layernorm_bwd", "layernorm_fwd", "rmsnorm_bwd", "rmsnorm_fwd"]  # noqa: F822 (see `__getattr__`)

# Transformer Engine checks the members of these two when it is imported.
DType = IntEnum(
    "DType", "kByte kInt32 kFloat32 kFloat16 kBFloat16 kFloat8E4M3 kFloat8E5M2 kFloat8E8M0 kFloat4E2M1 kFloat8UE5M3"
)
NVTE_Fused_Attn_Backend = IntEnum("NVTE_Fused_Attn_Backend", "NVTE_No_Backend NVTE_F16_arbitrary_seqlen NVTE_FP8")

_TORCH_DTYPES = {DType.kFloat32: torch.float32, DType.kFloat16: torch.float16, DType.kBFloat16: torch.bfloat16}
_member_values = itertools.count()


def _refuse_options(**options):
    """Raise if an option that the twins do not have is switched on."""
    given = [name for name, value in options.items() if value is not None and value is not False]
    if given:
        raise NotImplementedError(f"The twins of Transformer Engine's kernels have no {', '.join(given)}")


def get_cudnn_version():
    return 91500


def get_cublasLt_version():
    return 130000


def generic_gemm(
    a,
    transpose_a,
    b,
    transpose_b,
    out,
    quantizer,
    out_dtype,
    bias,
    bias_dtype,
    gelu,
    gelu_input,
    is_backward,
    workspace,
    workspace_bytes,
    accumulate,
    split_accumulator,
    *,
    alpha,
    beta,
    **overlap,
):
    """Return `b @ a` (cuBLAS counts by columns), the bias's gradient in backward, and two outputs that are not made."""
    _refuse_options(out=out, quantizer=quantizer, gelu=gelu, accumulate=accumulate, alpha=alpha != 1, **overlap)
    require_contiguous(a, b)
    dtype = a.dtype if out_dtype is None else _TORCH_DTYPES[out_dtype]
    a_matrix, b_matrix = a.flatten(0, -2), b.flatten(0, -2)
    left = b_matrix.T if transpose_b else b
    right = a_matrix.T if transpose_a else a_matrix
    product = te_gemm(left, right, None if is_backward else bias, dtype)
    bias_grad = b_matrix.sum(0, dtype=torch.float32).to(dtype) if is_backward and bias is not None else None
    return product, bias_grad, None, None


def rmsnorm_fwd(x, weight, eps, out, quantizer, out_dtype, sm_margin, zero_centered_gamma):
    """Return the output, no mean, and each row's reciprocal root mean square."""
    _refuse_options(out=out, quantizer=quantizer, zero_centered_gamma=zero_centered_gamma)
    require_contiguous(x, weight)
    normed, scale = rms_norm(x, weight, eps)
    return normed.to(_TORCH_DTYPES[out_dtype]), None, scale.flatten()


def rmsnorm_bwd(grad, x, scale, weight, sm_margin, zero_centered_gamma):
    """Return the gradients of the input and of the weight."""
    _refuse_options(zero_centered_gamma=zero_centered_gamma)
    return rms_norm_backward(grad.reshape(x.shape), x, scale.view(*x.shape[:-1], 1), weight)


def multi_tensor_adam(chunk_size, skip_flag, tensor_lists, lr, beta1, beta2, eps, step, adamw, bias_correction, decay):
    _refuse_options(l2_regularization=not adamw, biased_moments=not bias_correction)
    for grad, weight, exp_avg, exp_avg_sq in zip(*tensor_lists, strict=True):
        te_adamw(grad, weight, exp_avg, exp_avg_sq, lr, beta1, beta2, eps, step, decay)


class _Placeholder(type):
    """A function, class or enum without a twin. As an enum, it has every member, for Transformer Engine's tables."""

    def __call__(cls, *args, **kwargs):
        raise NotImplementedError(f"The simulated device has no twin of Transformer Engine's {cls.__name__}")

    def __getattr__(cls, member):
        if member.startswith("_"):
            raise AttributeError(member)
        setattr(cls, member, next(_member_values))
        return getattr(cls, member)


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return globals().setdefault(name, _Placeholder(name, (), {}))
