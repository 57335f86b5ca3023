"""Qwen3.5, dense and MoE: Qwen3-Next's layers, with Qwen3-VL's images. A checkpoint may hold the text model alone."""

from typing import Any

from megarlhf.models.architecture import Architecture
from megarlhf.models.families import qwen2_moe, qwen3_next, qwen3_vl
from megarlhf.models.families.common import in_every_layer
from megarlhf.models.families.family import Family
from megarlhf.models.kinds.attention import head_dim_of
from megarlhf.models.kinds.kind import LayerKind
from megarlhf.models.kinds.mlp import MLP
from megarlhf.models.layers.rotary import Rope


def describe_dense(config: Any) -> Architecture:
    """Return the architecture of the language model of a dense Qwen3.5, from its Transformers config."""
    return _describe(config, MLP.from_config(config))


def describe_moe(config: Any) -> Architecture:
    """Return the architecture of the language model of a Qwen3.5-MoE, from its Transformers config."""
    return _describe(config, qwen2_moe.experts(config))


def _describe(config: Any, mlp: LayerKind) -> Architecture:
    rope = Rope.from_config(config, head_dim_of(config), partial=True)
    rope = rope.interleaved(config.rope_parameters.get("mrope_section", [11, 11, 10]))
    return qwen3_next.hybrid_decoder(config, in_every_layer(config, mlp), rope, has_fused_projections=False)


FAMILIES = [
    Family(model_type="qwen3_5", describe=describe_dense, vision=qwen3_vl.VISION),
    Family(model_type="qwen3_5_text", describe=describe_dense),
    Family(model_type="qwen3_5_moe", describe=describe_moe, vision=qwen3_vl.VISION),
    Family(model_type="qwen3_5_moe_text", describe=describe_moe),
]
