"""LoRA in the weight map: the parameters of a linear layer's adapters, and how ranks split them.

An adapted module computes `W x + scale * B (A x)`. Each Hugging Face module has an A and a B of its own, as in PEFT,
even where Megatron fuses several modules into one weight. They are split as the weight is, so each rank can merge its
own shard:

    weight             A                              B
    column-parallel    replicated                     split by rows, like the weight
    row-parallel       split by columns, like it      replicated
    replicated         replicated                     replicated
    experts            with their expert              with their expert
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from megarlhf.parallel.layout import Layout
from megarlhf.weights.param_spec import ParamSpec
from megarlhf.weights.shard_slice import Shape

A_SUFFIX = ".lora_A.weight"
B_SUFFIX = ".lora_B.weight"


@dataclass(frozen=True)
class LoRASpec:
    """The adapters of one model."""

    rank: int
    alpha: float
    modules: frozenset[str]  # Hugging Face names, such as `model.layers.0.self_attn.q_proj`
    rank_stabilized: bool = False  # rsLoRA, which divides `alpha` by the root of the rank

    @property
    def scale(self) -> float:
        """The factor of an adapter's output."""
        return self.alpha / (math.sqrt(self.rank) if self.rank_stabilized else self.rank)


def module_of(weight: str) -> str:
    """Return the Hugging Face module that a weight tensor belongs to."""
    return weight.removesuffix(".weight")


def projection_of(module: str) -> str:
    """Return the last part of a module's name, such as `q_proj`."""
    return module.rpartition(".")[2]


class AdapterSpecs:
    """The adapters' parameters beside one Megatron weight: all their A matrices in one, and a B for each projection."""

    def __init__(self, weight: ParamSpec, lora: LoRASpec) -> None:
        self.weight = weight
        self.scale = lora.scale
        self.module = f"{weight.parameter}_lora"  # the module that holds the parameters
        shapes = {module_of(tensor): shape for tensor, shape in weight.tensors.items()}
        adapted = [module for module in shapes if module in lora.modules]

        a_tensors: dict[str, Shape] = {module + A_SUFFIX: (lora.rank, shapes[module][1]) for module in adapted}
        self.a = self._spec("a", a_tensors, is_split=weight.experts or weight.dim == 1)
        # For every projection that the weight fuses, adapted or not, the B that it would have.
        b_tensors: dict[str, dict[str, Shape]] = {}
        for module, (rows, _) in shapes.items():
            b_tensors.setdefault(projection_of(module), {})[module + B_SUFFIX] = (rows, lora.rank)
        self._possible_bs = {
            projection: self._spec(f"b_{projection}", tensors, is_split=weight.dim == 0)
            for projection, tensors in b_tensors.items()
        }
        self.bs = {projection: self._possible_bs[projection] for projection in map(projection_of, adapted)}

    @property
    def params(self) -> list[ParamSpec]:
        """The specs of A and of each B."""
        return [self.a, *self.bs.values()]

    def fused_factors(self, parameters: Mapping[str, Tensor], layout: Layout) -> tuple[Tensor, Tensor]:
        """Return one A and one B, whose product `B @ A` has the rows and columns of this rank's shard of the weight.

        That B is zero wherever a projection's rows meet another projection's A. For experts, both have a first
        dimension, which is the expert.
        """
        a = parameters[self.a.parameter]
        num_units = self.weight.units_per_rank(layout) if self.weight.experts or self.weight.interleaved else 1
        adapted = list(self.bs)
        blocks = []
        for projection, spec in self._possible_bs.items():
            rows, rank = spec.shape(layout)
            if projection not in adapted:
                block = a.new_zeros(rows, len(adapted) * rank)
            elif len(adapted) == 1:
                block = parameters[spec.parameter]
            else:
                before = adapted.index(projection)
                block = F.pad(parameters[spec.parameter], (before * rank, (len(adapted) - before - 1) * rank))
            blocks.append(block.unflatten(0, (num_units, -1)))
        b = torch.cat(blocks, 1) if len(blocks) > 1 else blocks[0]
        if self.weight.experts:
            return a.unflatten(0, (num_units, -1)), b
        return a, b.flatten(0, 1)

    def merge_into(self, weight: Tensor, parameters: Mapping[str, Tensor], layout: Layout) -> None:
        """Add the adapters to this rank's shard of the weight. It must be a copy: in bf16, this cannot be undone."""
        a, b = self.fused_factors(parameters, layout)
        if self.weight.experts:
            weight.unflatten(0, (len(a), -1)).baddbmm_(b, a, alpha=self.scale)
        else:
            weight.addmm_(b, a, alpha=self.scale)

    def _spec(self, name: str, tensors: dict[str, Shape], is_split: bool) -> ParamSpec:
        """Return the spec of a parameter that is split as the weight is, or else replicated."""
        parameter = f"{self.module}.{name}"
        if is_split:
            # A B has the rows of its weight tensor, and so any sections of that.
            sections = {module_of(tensor) + B_SUFFIX: sizes for tensor, sizes in self.weight.sections.items()}
            sections = {tensor: sizes for tensor, sizes in sections.items() if tensor in tensors}
            adapter = replace(self.weight, parameter=parameter, tensors=tensors, is_linear=False, is_adapter=True)
            return replace(adapter, sections=sections, interleaved=self.weight.interleaved and bool(sections))
        return ParamSpec(parameter, tensors, self.weight.layer, is_adapter=True)
