"""Qwen2 and Qwen2.5."""

from dataclasses import replace
from typing import Any

from megarlhf.models.architecture import Architecture
from megarlhf.models.families.common import in_every_layer, layer_types, pre_norm_decoder, window_of
from megarlhf.models.families.family import Family
from megarlhf.models.kinds.attention import Attention
from megarlhf.models.kinds.mlp import MLP


def attention_layers(config: Any, **features: Any) -> list[Attention]:
    """Return each layer's attention, of which the later ones may have a sliding window."""
    attention = Attention.from_config(config, **features)
    return [replace(attention, window=window_of(config, layer_type)) for layer_type in layer_types(config)]


def describe(config: Any, **attention_features: Any) -> Architecture:
    """Return the architecture of a Qwen2, from its Transformers config."""
    attentions = attention_layers(config, qkv_bias=True, **attention_features)
    return pre_norm_decoder(config, attentions, in_every_layer(config, MLP.from_config(config)))


FAMILIES = [Family(model_type="qwen2", describe=describe)]
