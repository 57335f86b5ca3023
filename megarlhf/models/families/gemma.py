"""Gemma 2 and the text model of Gemma 3: norms before and after each part, GeGLU, and mostly sliding windows."""

from dataclasses import replace
from typing import Any

from megarlhf.errors import UserError
from megarlhf.models.architecture import Architecture, Layer
from megarlhf.models.families.common import layer_types, require, window_of
from megarlhf.models.families.family import Family
from megarlhf.models.kinds.attention import Attention, head_dim_of
from megarlhf.models.kinds.mlp import MLP
from megarlhf.models.kinds.norm import RMSNorm
from megarlhf.models.layers.activations import activation_named
from megarlhf.models.layers.rotary import Rope
from megarlhf.weights.checkpoint_format import CheckpointFormat


def describe_gemma2(config: Any) -> Architecture:
    """Return the architecture of a Gemma 2, from its Transformers config."""
    attention = Attention.from_config(config, softcap=config.attn_logit_softcapping)
    return _describe(config, dict.fromkeys(layer_types(config), attention))


def describe_gemma3(config: Any) -> Architecture:
    """Return the architecture of the text model of a Gemma 3, from its Transformers config.

    It has norms on its heads in place of Gemma 2's `attn_logit_softcapping`, which Transformers ignores in it too.
    """
    attentions = {
        layer_type: Attention.from_config(
            config, rope=Rope.from_config(config, head_dim_of(config), layer_type), qk_norm=_norm(config)
        )
        for layer_type in set(layer_types(config))
    }
    return _describe(config, attentions)


def describe_multimodal_gemma3(config: Any) -> Architecture:
    """Return the architecture of the text model of a Gemma 3 that also has a vision tower, which is never run."""
    require(config, final_logit_softcapping=None)  # Transformers applies it without a tower, and ignores it with one
    return describe_gemma3(config)


def _describe(config: Any, attention_by_type: dict[str, Attention]) -> Architecture:
    if getattr(config, "use_bidirectional_attention", False):
        raise UserError("use_bidirectional_attention is for an embedding model, which cannot generate.")
    mlp = MLP.from_config(config, activation=activation_named(config.hidden_activation, "hidden_activation"))
    layers = {
        layer_type: Layer(
            input_layernorm=_norm(config, "input_layernorm"),
            self_attention=replace(
                attention,
                qkv_bias=config.attention_bias,
                output_bias=config.attention_bias,
                softmax_scale=config.query_pre_attn_scalar**-0.5,
                window=window_of(config, layer_type),
            ),
            attention_output_norm=_norm(config, "post_attention_layernorm"),
            pre_mlp_layernorm=_norm(config, "pre_feedforward_layernorm"),
            mlp=mlp,
            mlp_output_norm=_norm(config, "post_feedforward_layernorm"),
        )
        for layer_type, attention in attention_by_type.items()
    }
    return Architecture.from_config(
        config,
        [layers[layer_type] for layer_type in config.layer_types],
        _norm(config),
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
    )


def _norm(config: Any, name: str = "norm") -> RMSNorm:
    return RMSNorm(name=name, eps=config.rms_norm_eps, zero_centered=True)


_MULTIMODAL_CHECKPOINT = CheckpointFormat(
    decoder_prefixes=("language_model.model.", "model.language_model."),
    module_prefix="model.language_model.",
    renames={"language_model.lm_head.": "lm_head."},
    carried_prefixes=("vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector."),
)
FAMILIES = [
    Family(model_type="gemma2", describe=describe_gemma2),
    Family(model_type="gemma3_text", describe=describe_gemma3),
    Family(model_type="gemma3", describe=describe_multimodal_gemma3, checkpoint=_MULTIMODAL_CHECKPOINT),
]
