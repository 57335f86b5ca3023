"""LoRA's modules: the adapters beside one weight, and their share of a linear layer's output.

Only the narrow activations between A and B cross TP ranks. `weights/lora.py` says how the two are split.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from megarlhf.parallel import tensor_parallel
from megarlhf.weights.lora import AdapterSpecs

if TYPE_CHECKING:
    from megarlhf.parallel.mesh import Mesh


class Factors(NamedTuple):
    """A change of `scale * b @ a` to a weight, or to each of a stack of experts' weights."""

    a: Tensor
    b: Tensor
    scale: float


class Adapters(nn.Module):
    """The parameters of all adapters beside one Megatron weight."""

    def __init__(self, specs: AdapterSpecs, mesh: "Mesh", sequence_parallel: bool) -> None:
        super().__init__()
        self._specs = specs
        self._mesh = mesh
        self._sequence_parallel = sequence_parallel
        self._attributes = {spec.parameter: spec.parameter.rpartition(".")[2] for spec in specs.params}
        for spec in specs.params:
            self.register_parameter(
                self._attributes[spec.parameter], nn.Parameter(torch.empty(spec.shape(mesh.layout)))
            )

    def factors(self) -> Factors:
        """Return the change to this rank's shard of the weight."""
        parameters = {name: getattr(self, attribute) for name, attribute in self._attributes.items()}
        return Factors(*self._specs.fused_factors(parameters, self._mesh.layout), self._specs.scale)

    def add_to_output(self, linear: nn.Module, inputs: tuple[Tensor], result: Any) -> Any:
        """A linear layer's forward hook. Megatron's layers return their output with a bias, and PyTorch's alone."""
        if isinstance(result, Tensor):
            return self._add(inputs[0], result)
        output, bias = result
        return self._add(inputs[0], output), bias

    def _add(self, inputs: Tensor, output: Tensor) -> Tensor:
        """Return the layer's `output`, `[tokens, 1, features]`, with the adapters' added."""
        a, b, scale = self.factors()
        narrow = self._exchange(inputs.flatten(0, 1) @ a.T)
        return torch.addmm(output.flatten(0, 1), narrow, b.T, alpha=scale).view_as(output)

    def _exchange(self, narrow: Tensor) -> Tensor:
        """Do to A's output what the parallel layer does to its input, if it is column-parallel, or to its output."""
        weight = self._specs.weight
        group = self._mesh.tp_group
        if weight.units is None or self._mesh.layout.tp == 1:
            return narrow
        if weight.dim == 0 and self._sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(narrow, group=group)
        if weight.dim == 0:
            return tensor_parallel.copy_to_tensor_model_parallel_region(narrow, group=group)
        if self._sequence_parallel:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(narrow, group=group)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(narrow, group=group)
