"""Mistral, a Llama that may have a sliding window, and Mixtral, which has experts as well."""

from collections.abc import Sequence
from typing import Any

from megarlhf.models.architecture import Architecture
from megarlhf.models.families import qwen2
from megarlhf.models.families.common import in_every_layer, pre_norm_decoder
from megarlhf.models.families.family import Family
from megarlhf.models.kinds.attention import Attention
from megarlhf.models.kinds.experts import Experts
from megarlhf.models.kinds.kind import LayerKind
from megarlhf.models.kinds.mlp import MLP
from megarlhf.weights.checkpoint_format import CheckpointFormat


def describe_mistral(config: Any) -> Architecture:
    """Return the architecture of a Mistral, from its Transformers config."""
    if config.model_type == "ministral":  # Transformers reads a Mistral with `layer_types` as this, too
        attentions: Sequence[LayerKind] = qwen2.attention_layers(config)
    else:
        attentions = in_every_layer(config, Attention.from_config(config, window=config.sliding_window))
    return pre_norm_decoder(config, attentions, in_every_layer(config, MLP.from_config(config)))


def describe_mixtral(config: Any) -> Architecture:
    """Return the architecture of a Mixtral, from its Transformers config. Like dropout, router jitter is left out."""
    attention = Attention.from_config(config, window=config.sliding_window)
    experts = Experts.from_config(
        config, num_experts=config.num_local_experts, ffn_hidden_size=config.intermediate_size
    )
    return pre_norm_decoder(config, in_every_layer(config, attention), in_every_layer(config, experts))


_MIXTRAL_CHECKPOINT = CheckpointFormat(
    renames={".block_sparse_moe.": ".mlp.", ".w1.": ".gate_proj.", ".w3.": ".up_proj.", ".w2.": ".down_proj."}
)
FAMILIES = [
    Family(model_type="mistral", describe=describe_mistral),
    Family(model_type="ministral", describe=describe_mistral),
    Family(model_type="mixtral", describe=describe_mixtral, checkpoint=_MIXTRAL_CHECKPOINT),
]
