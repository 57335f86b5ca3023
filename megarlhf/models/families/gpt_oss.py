"""gpt-oss: attention with sinks, in a sliding window in every other layer, and experts with biases."""

from dataclasses import replace
from typing import Any

from megarlhf.models.architecture import Architecture
from megarlhf.models.families.common import in_every_layer, layer_types, pre_norm_decoder, window_of
from megarlhf.models.families.family import Family
from megarlhf.models.kinds.attention import Attention
from megarlhf.models.kinds.experts import Experts
from megarlhf.models.layers.activations import ClampedSwiGLU
from megarlhf.weights.checkpoint_format import CheckpointFormat
from megarlhf.weights.expert_stacks import Stacking


def describe(config: Any) -> Architecture:
    """Return the architecture of a gpt-oss, from its Transformers config."""
    bias = config.attention_bias
    attention = Attention.from_config(config, qkv_bias=bias, output_bias=bias, sinks=True)
    attentions = [replace(attention, window=window_of(config, layer_type)) for layer_type in layer_types(config)]
    # Its router takes the softmax of the chosen experts' logits, which is the softmax of all, normalised over those.
    experts = Experts.from_config(
        config,
        num_experts=config.num_local_experts,
        ffn_hidden_size=config.intermediate_size,
        activation=ClampedSwiGLU(
            alpha=getattr(config, "swiglu_alpha", 1.702), limit=getattr(config, "swiglu_limit", 7.0)
        ),
        bias=True,
        router_name="router",
        router_bias=True,
    )
    return pre_norm_decoder(config, attentions, in_every_layer(config, experts))


CHECKPOINT = CheckpointFormat(stacked_experts=Stacking(transposed=True, interleaved=True))
FAMILIES = [Family(model_type="gpt_oss", describe=describe, checkpoint=CHECKPOINT)]
