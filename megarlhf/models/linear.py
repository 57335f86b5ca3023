"""Megatron's parallel linear layers, with a faster product for the few rows of a decoding step on CPU."""

from typing import Any

from megatron.core import tensor_parallel
from torch import Tensor

_FEW_ROWS = 48


def project(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`. CPU BLAS repacks the right-hand matrix, so it pays to put the small one there."""
    if rows.is_cuda or len(rows) > _FEW_ROWS:
        return rows @ weight.T
    return (weight @ rows.T).T.contiguous()


class _Decoding:
    def _forward_impl(self, input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        if not input.is_inference() or options["sequence_parallel"]:
            return super()._forward_impl(input=input, weight=weight, bias=bias, **options)  # type: ignore[misc]
        output = project(input[:, 0], weight)[:, None]
        return output if bias is None else output.add_(bias)


class ColumnLinear(_Decoding, tensor_parallel.ColumnParallelLinear):
    pass


class RowLinear(_Decoding, tensor_parallel.RowParallelLinear):
    pass
