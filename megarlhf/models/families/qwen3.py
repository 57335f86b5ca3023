"""Qwen3's dense models."""

from typing import Any

from megarlhf.models.architecture import Architecture
from megarlhf.models.families import qwen2
from megarlhf.models.families.common import in_every_layer, pre_norm_decoder
from megarlhf.models.families.family import Family
from megarlhf.models.kinds.mlp import MLP
from megarlhf.models.kinds.norm import RMSNorm


def attention_features(config: Any) -> dict[str, Any]:
    """Return the fields of a Qwen3's `Attention`: a norm on each head, and any biases."""
    bias = config.attention_bias
    return {"qkv_bias": bias, "output_bias": bias, "qk_norm": RMSNorm(eps=config.rms_norm_eps)}


def describe(config: Any) -> Architecture:
    """Return the architecture of a dense Qwen3, from its Transformers config."""
    attentions = qwen2.attention_layers(config, **attention_features(config))
    return pre_norm_decoder(config, attentions, in_every_layer(config, MLP.from_config(config)))


FAMILIES = [Family(model_type="qwen3", describe=describe)]
