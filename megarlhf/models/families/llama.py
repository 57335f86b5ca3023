"""Llama, and models that keep its architecture, such as SmolLM2."""

from typing import Any

from megarlhf.models.architecture import Architecture
from megarlhf.models.families.common import in_every_layer, pre_norm_decoder
from megarlhf.models.families.family import Family
from megarlhf.models.kinds.attention import Attention
from megarlhf.models.kinds.mlp import MLP


def describe(config: Any) -> Architecture:
    """Return the architecture of a Llama, from its Transformers config."""
    attention = Attention.from_config(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias)
    mlp = MLP.from_config(config, bias=config.mlp_bias)
    return pre_norm_decoder(config, in_every_layer(config, attention), in_every_layer(config, mlp))


FAMILIES = [Family(model_type="llama", describe=describe)]
