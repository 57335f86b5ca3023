"""Megatron's parallel linear layers, with the products of `linear.py` in place of their own on a CPU."""

from typing import Any

from megatron.core import tensor_parallel
from torch import Tensor

from megarlhf.models.layers.linear import Projection, project, suits_onednn


class _ProjectMixin:
    """Replaces the product in a Megatron linear layer by `project`, wherever that product includes no collective."""

    weight: Tensor
    bias: Tensor | None
    decodes_alone = False  # in generation without TP, where Megatron's code around the product is only overhead

    def forward(self, input_: Tensor) -> tuple[Tensor, Tensor | None]:
        if not self.decodes_alone:
            return super().forward(input_)  # type: ignore[misc]
        output = project(input_[:, 0], self.weight)[:, None]
        return (output if self.bias is None else output + self.bias), None

    def _forward_impl(self, input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        if input.is_inference() and not options["sequence_parallel"]:
            output = project(input[:, 0], weight)[:, None]
        elif options["sequence_parallel"] or options["allreduce_dgrad"] or not suits_onednn(weight):
            return super()._forward_impl(input=input, weight=weight, bias=bias, **options)  # type: ignore[misc]
        else:
            output = Projection.apply(input.squeeze(1), weight).unsqueeze(1)
        return output if bias is None else output + bias


class ColumnLinear(_ProjectMixin, tensor_parallel.ColumnParallelLinear):
    """A linear layer whose outputs are split over the TP ranks."""


class RowLinear(_ProjectMixin, tensor_parallel.RowParallelLinear):
    """A linear layer whose inputs are split over the TP ranks."""
