"""Qwen3-VL, dense and MoE: a Qwen3 that reads images as Qwen2.5-VL does, with its M-RoPE's axes interleaved."""

from dataclasses import replace
from typing import Any

from megarlhf.models.architecture import Architecture
from megarlhf.models.families import qwen2_5_vl, qwen2_moe, qwen3
from megarlhf.models.families.common import in_every_layer, pre_norm_decoder
from megarlhf.models.families.family import Family
from megarlhf.models.kinds.attention import Attention, head_dim_of
from megarlhf.models.kinds.kind import LayerKind
from megarlhf.models.kinds.mlp import MLP
from megarlhf.models.layers.rotary import Rope
from megarlhf.weights.checkpoint_format import CheckpointFormat
from megarlhf.weights.expert_stacks import Stacking


def describe_dense(config: Any) -> Architecture:
    """Return the architecture of the language model of a dense Qwen3-VL, from its Transformers config."""
    return _describe(config, in_every_layer(config, MLP.from_config(config)))


def describe_moe(config: Any) -> Architecture:
    """Return the architecture of the language model of a Qwen3-VL-MoE, from its Transformers config."""
    return _describe(config, qwen2_moe.mlp_layers(config, norm_topk_prob=True, has_shared_expert=False))


def _describe(config: Any, mlps: list[LayerKind]) -> Architecture:
    rope = Rope.from_config(config, head_dim_of(config))
    rope = rope.interleaved(config.rope_parameters.get("mrope_section", [24, 20, 20]))
    attention = Attention.from_config(config, rope=rope, **qwen3.attention_features(config))
    return pre_norm_decoder(config, in_every_layer(config, attention), mlps)


VISION = replace(qwen2_5_vl.VISION, tower_prefixes={"model.visual.": "visual."})
CHECKPOINT = CheckpointFormat(decoder_prefixes=("model.language_model.",), module_prefix="model.language_model.")
_MOE_CHECKPOINT = replace(CHECKPOINT, stacked_experts=Stacking(transposed=True))
FAMILIES = [
    Family(model_type="qwen3_vl", describe=describe_dense, vision=VISION, checkpoint=CHECKPOINT),
    Family(model_type="qwen3_vl_moe", describe=describe_moe, vision=VISION, checkpoint=_MOE_CHECKPOINT),
]
