"""The dense MLP, with a gated activation. TP splits its neurons."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megarlhf.models.kernels import Unmet, is_fusing
from megarlhf.models.kinds.kind import ActivationBytes, LayerKind, PassSizes
from megarlhf.models.layers.activations import ClampedSwiGLU, GatedActivation, activate, activation_named, swiglu
from megarlhf.models.layers.layer_inputs import LayerInputs
from megarlhf.models.layers.module_builder import ModuleBuilder
from megarlhf.parallel.layout import padded_shard_size
from megarlhf.weights.param_spec import ParamSpec
from megarlhf.weights.spec_builder import SpecBuilder


@dataclass(frozen=True, kw_only=True)
class MLP(LayerKind):
    """`down_proj(activation(gate_proj(hidden), up_proj(hidden)))`."""

    name: str = "mlp"
    projection_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    ffn_hidden_size: int
    activation: GatedActivation = swiglu
    bias: bool = False

    @classmethod
    def from_config(cls, config: Any, **features: Any) -> "MLP":
        """Read the size and the activation under their usual names. `features` are fields, and may replace those."""
        if "activation" not in features:
            features["activation"] = activation_named(config.hidden_act)
        if "ffn_hidden_size" not in features:
            features["ffn_hidden_size"] = config.intermediate_size
        return cls(**features)

    def param_specs(self, specs: SpecBuilder) -> Iterator[ParamSpec]:
        size = self.ffn_hidden_size
        gate, up, down = self.projection_names
        yield from specs.column_parallel("linear_fc1", {gate: size, up: size}, units=size, bias=self.bias, aligned=True)
        yield from specs.row_parallel("linear_fc2", down, size, units=size, bias=self.bias, aligned=True)

    def build(self, modules: ModuleBuilder) -> nn.Module:
        return MLPModule(self, modules)

    def activation_bytes(self, sizes: PassSizes) -> ActivationBytes:
        width = padded_shard_size(self.ffn_hidden_size, sizes.layout.tp)
        saved_width = activation_copies(self.activation, sizes) * width + 3 * sizes.lora_rank
        return ActivationBytes(saved_width * sizes.column, temporary=2 * width * sizes.column)

    def unmet_need(self, fast_path: str, dtype: torch.dtype, hidden_size: int) -> Unmet | None:
        return None


def activation_copies(activation: GatedActivation, sizes: PassSizes) -> int:
    """Return how many times its own width a gated activation saves, with the linear layer after it."""
    if sizes.is_fused:
        return 3
    return 8 if isinstance(activation, ClampedSwiGLU) else 5


class MLPModule(nn.Module):
    """One TP rank's neurons of an `MLP`."""

    def __init__(self, kind: MLP, modules: ModuleBuilder) -> None:
        super().__init__()
        self._activate: Callable[[Tensor], Tensor] = partial(activate, kind.activation)
        if kind.activation is swiglu and is_fusing():
            from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl

            self._activate = partial(bias_swiglu_impl, bias=None)
        local_size = padded_shard_size(kind.ffn_hidden_size, modules.tp)
        self.linear_fc1 = modules.column_linear(2 * local_size, bias=kind.bias)
        self.linear_fc2 = modules.row_linear(local_size, bias=kind.bias)

    def forward(self, hidden: Tensor, inputs: LayerInputs) -> Tensor:
        gate_up, _ = self.linear_fc1(hidden)
        return self.linear_fc2(self._activate(gate_up))[0]
