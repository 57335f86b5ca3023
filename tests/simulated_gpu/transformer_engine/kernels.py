"""Plain PyTorch twins of the Transformer Engine kernels that training without FP8 calls.

The real ones take a pointer and a shape, and would misread a tensor that is not contiguous. The twins refuse it.
"""

import os

import torch

from tests.simulated_gpu.kernels import require, twin

_TF32_DROPPED_BITS = 13  # of fp32's mantissa


def require_contiguous(*tensors):
    require(all(tensor.is_contiguous() for tensor in tensors), "Transformer Engine would misread a strided tensor")


def _rounded_to_tf32(matrix):
    half_a_step = 1 << (_TF32_DROPPED_BITS - 1)
    return ((matrix.view(torch.int32) + half_a_step) >> _TF32_DROPPED_BITS << _TF32_DROPPED_BITS).view(torch.float32)


@twin("(Tensor left, Tensor right, Tensor? bias, ScalarType dtype) -> Tensor")
def te_gemm(left, right, bias, dtype):
    """Transformer Engine asks cuBLAS to round fp32 matrices to TF32, whatever PyTorch's own setting is."""
    require(left.dtype == right.dtype, "cuBLAS has no product of two different types")
    if left.dtype == torch.float32 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0":
        left, right = _rounded_to_tf32(left), _rounded_to_tf32(right)
    product = left.float() @ right.float()
    return (product if bias is None else product + bias).to(dtype)


@twin(
    "(Tensor grad, Tensor(a!) weight, Tensor(b!) exp_avg, Tensor(c!) exp_avg_sq, float lr, float beta1, float beta2, "
    "float eps, int step, float weight_decay) -> ()"
)
def te_adamw(grad, weight, exp_avg, exp_avg_sq, lr, beta1, beta2, eps, step, weight_decay):
    tensors = grad, weight, exp_avg, exp_avg_sq
    require_contiguous(*tensors)
    require(len({tensor.numel() for tensor in tensors}) == 1, "Size mismatch")
    require(exp_avg.dtype == exp_avg_sq.dtype == torch.float32, "Adam's moments must be in fp32")
    exp_avg.lerp_(grad.float(), 1 - beta1)
    exp_avg_sq.lerp_(grad.float().square(), 1 - beta2)
    direction = exp_avg / (1 - beta1**step) / ((exp_avg_sq / (1 - beta2**step)).sqrt() + eps)
    weight.sub_(lr * (direction + weight_decay * weight))
