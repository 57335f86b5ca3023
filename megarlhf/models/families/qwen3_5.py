"""Qwen3.5, dense and MoE: Qwen3-Next's layers, with Qwen3-VL's images. A checkpoint may hold the text model alone."""

from dataclasses import replace
from typing import Any

from megarlhf.models.architecture import Architecture
from megarlhf.models.families import qwen2_moe, qwen3_next, qwen3_vl
from megarlhf.models.families.common import in_every_layer
from megarlhf.models.families.family import Family
from megarlhf.models.kinds.attention import head_dim_of
from megarlhf.models.kinds.kind import LayerKind
from megarlhf.models.kinds.mlp import MLP
from megarlhf.models.layers.rotary import Rope
from megarlhf.weights.checkpoint_format import CheckpointFormat
from megarlhf.weights.expert_stacks import Stacking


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


_DENSE = replace(qwen3_vl.CHECKPOINT, carried_prefixes=(qwen3_next.MTP_PREFIX,))
_MOE = replace(_DENSE, stacked_experts=Stacking())
# A text model that Transformers took from a whole checkpoint is saved with that one's prefix, or even given its files.
_DENSE_TEXT = CheckpointFormat(
    decoder_prefixes=("model.", "model.language_model."), carried_prefixes=(qwen3_next.MTP_PREFIX, "model.visual.")
)
_MOE_TEXT = replace(_DENSE_TEXT, stacked_experts=Stacking())
FAMILIES = [
    Family(model_type="qwen3_5", describe=describe_dense, vision=qwen3_vl.VISION, checkpoint=_DENSE),
    Family(model_type="qwen3_5_text", describe=describe_dense, checkpoint=_DENSE_TEXT),
    Family(model_type="qwen3_5_moe", describe=describe_moe, vision=qwen3_vl.VISION, checkpoint=_MOE),
    Family(model_type="qwen3_5_moe_text", describe=describe_moe, checkpoint=_MOE_TEXT),
]
