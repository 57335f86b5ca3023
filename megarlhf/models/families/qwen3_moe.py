"""Qwen3's MoE models."""

from typing import Any

from megarlhf.models.architecture import Architecture
from megarlhf.models.families import qwen2_moe, qwen3
from megarlhf.models.families.common import in_every_layer, pre_norm_decoder
from megarlhf.models.families.family import Family
from megarlhf.models.kinds.attention import Attention


def describe(config: Any) -> Architecture:
    """Return the architecture of a Qwen3-MoE, from its Transformers config."""
    attention = Attention.from_config(config, window=config.sliding_window, **qwen3.attention_features(config))
    mlps = qwen2_moe.mlp_layers(config, config.norm_topk_prob, has_shared_expert=False)
    return pre_norm_decoder(config, in_every_layer(config, attention), mlps)


FAMILIES = [Family(model_type="qwen3_moe", describe=describe)]
