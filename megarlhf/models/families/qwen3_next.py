"""Qwen3-Next: mostly gated delta nets, with gated attention in every few layers. Qwen3.5 keeps that design."""

from typing import Any

from megarlhf.models.architecture import Architecture
from megarlhf.models.families import qwen2_moe
from megarlhf.models.families.common import FULL_ATTENTION, layer_types, pre_norm_decoder, require
from megarlhf.models.families.family import Family
from megarlhf.models.kinds.attention import Attention, head_dim_of
from megarlhf.models.kinds.delta_net import GatedDeltaNet
from megarlhf.models.kinds.kind import LayerKind
from megarlhf.models.kinds.norm import RMSNorm
from megarlhf.models.layers.rotary import Rope
from megarlhf.weights.checkpoint_format import CheckpointFormat

_LINEAR_ATTENTION = "linear_attention"


def hybrid_decoder(config: Any, mlps: list[LayerKind], rope: Rope, has_fused_projections: bool) -> Architecture:
    """Return a model with these MLPs, and with linear or full attention as its `layer_types` say."""
    require(config, hidden_act="silu")  # it is also the activation after the delta net's convolution
    norm = RMSNorm(eps=config.rms_norm_eps, zero_centered=True)
    bias = config.attention_bias
    kinds = {
        FULL_ATTENTION: Attention.from_config(
            config, rope=rope, qkv_bias=bias, output_bias=bias, qk_norm=norm, output_gate=True
        ),
        _LINEAR_ATTENTION: GatedDeltaNet(
            num_key_heads=config.linear_num_key_heads,
            num_value_heads=config.linear_num_value_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            conv_size=config.linear_conv_kernel_dim,
            norm_eps=config.rms_norm_eps,
            has_fused_projections=has_fused_projections,
        ),
    }
    return pre_norm_decoder(config, [kinds[layer_type] for layer_type in layer_types(config, kinds)], mlps, norm)


def describe(config: Any) -> Architecture:
    """Return the architecture of a Qwen3-Next, from its Transformers config."""
    rope = Rope.from_config(config, head_dim_of(config), partial=True)
    mlps = qwen2_moe.mlp_layers(config, config.norm_topk_prob)
    return hybrid_decoder(config, mlps, rope, has_fused_projections=True)


MTP_PREFIX = "mtp."  # of the layer that drafts tokens for speculative decoding
CHECKPOINT = CheckpointFormat(carried_prefixes=(MTP_PREFIX,))
FAMILIES = [Family(model_type="qwen3_next", describe=describe, checkpoint=CHECKPOINT)]
