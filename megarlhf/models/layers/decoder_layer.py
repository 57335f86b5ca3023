"""One decoder layer: the modules of its kinds, and the residual connections around them."""

from typing import Any

from torch import Tensor, nn

from megarlhf.models.architecture import Layer
from megarlhf.models.kinds.kind import LayerKind
from megarlhf.models.layers.layer_inputs import LayerInputs
from megarlhf.models.layers.module_builder import ModuleBuilder


class DecoderLayer(nn.Module):
    """A layer of Megatron's `TransformerBlock`, which passes it many arguments that only Megatron's own layer needs."""

    def __init__(self, layer: Layer, modules: ModuleBuilder, **unused: Any) -> None:
        super().__init__()
        self.layer_number = modules.layer_index + 1  # Megatron counts from 1

        def build(kind: LayerKind | None) -> nn.Module | None:
            return kind.build(modules) if kind else None

        has_own_norms = not modules.with_transformer_engine
        self.input_layernorm = build(layer.input_layernorm) if has_own_norms else None
        self.self_attention = layer.self_attention.build(modules)
        self.attention_output_norm = build(layer.attention_output_norm)
        self.pre_mlp_layernorm = build(layer.pre_mlp_layernorm) if has_own_norms else None
        self.mlp = layer.mlp.build(modules)
        self.mlp_output_norm = build(layer.mlp_output_norm)

    def forward(self, hidden_states: Tensor, packed_seq_params: LayerInputs, **unused: Any) -> tuple[Tensor, None]:
        """Return the new hidden states, and no context for cross-attention."""
        inputs = packed_seq_params
        index = self.layer_number - 1
        if index in inputs.compiled_layers:
            hidden = inputs.compiled_layers[index](self, hidden_states)
        else:
            hidden = self.transform(hidden_states, inputs)
        if inputs.after_layer:
            hidden = inputs.after_layer(index, hidden)
        return hidden, None

    def transform(self, hidden: Tensor, inputs: LayerInputs) -> Tensor:
        """Add the output of attention to the hidden states, and then that of the MLP."""
        attended = self.self_attention(_normalized(hidden, self.input_layernorm), inputs)
        hidden = hidden + _normalized(attended, self.attention_output_norm)
        transformed = self.mlp(_normalized(hidden, self.pre_mlp_layernorm), inputs)
        return hidden + _normalized(transformed, self.mlp_output_norm)


def _normalized(hidden: Tensor, norm: nn.Module | None) -> Tensor:
    return hidden if norm is None else norm(hidden)
