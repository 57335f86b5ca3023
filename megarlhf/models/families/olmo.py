"""OLMo 2 and 3: norms after attention and the MLP in place of before, and one across all heads' queries and keys."""

from dataclasses import replace
from typing import Any

from megarlhf.models.architecture import Architecture, Layer
from megarlhf.models.families.common import layer_types, window_of
from megarlhf.models.families.family import Family
from megarlhf.models.kinds.attention import Attention, head_dim_of
from megarlhf.models.kinds.mlp import MLP
from megarlhf.models.kinds.norm import RMSNorm
from megarlhf.models.layers.rotary import Rope


def describe_olmo2(config: Any) -> Architecture:
    """Return the architecture of an OLMo 2, from its Transformers config."""
    return Architecture.from_config(config, [_layer(config)] * config.num_hidden_layers)


def describe_olmo3(config: Any) -> Architecture:
    """Return the architecture of an OLMo 3, whose layers with a sliding window have a RoPE of their own."""
    layers = {
        layer_type: _layer(
            config, rope=Rope.from_config(config, head_dim_of(config), layer_type), window=window_of(config, layer_type)
        )
        for layer_type in set(layer_types(config))
    }
    return Architecture.from_config(config, [layers[layer_type] for layer_type in config.layer_types])


def _layer(config: Any, **attention_features: Any) -> Layer:
    norm = RMSNorm(eps=config.rms_norm_eps)
    bias = config.attention_bias
    return Layer(
        self_attention=Attention.from_config(
            config, qkv_bias=bias, output_bias=bias, qk_norm=norm, qk_norm_across_heads=True, **attention_features
        ),
        attention_output_norm=replace(norm, name="post_attention_layernorm"),
        mlp=MLP.from_config(config),
        mlp_output_norm=replace(norm, name="post_feedforward_layernorm"),
    )


FAMILIES = [Family(model_type="olmo2", describe=describe_olmo2), Family(model_type="olmo3", describe=describe_olmo3)]
