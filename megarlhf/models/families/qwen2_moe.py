"""Qwen2's MoE models, such as Qwen1.5-MoE and Qwen2-57B-A14B. Later Qwens keep their MoE layers."""

from typing import Any

from megarlhf.models.architecture import Architecture
from megarlhf.models.families import qwen2
from megarlhf.models.families.common import pre_norm_decoder
from megarlhf.models.families.family import Family
from megarlhf.models.kinds.experts import Experts
from megarlhf.models.kinds.kind import LayerKind
from megarlhf.models.kinds.mlp import MLP


def experts(config: Any, has_shared_expert: bool = True, **features: Any) -> Experts:
    """Return a Qwen's MoE layer, with a gated shared expert if its family has one."""
    if has_shared_expert and (shared_size := config.shared_expert_intermediate_size):
        shared_expert = MLP.from_config(config, name="shared_expert", ffn_hidden_size=shared_size)
        features |= {"shared_expert": shared_expert, "shared_expert_gate": True}
    return Experts.from_config(
        config, num_experts=config.num_experts, ffn_hidden_size=config.moe_intermediate_size, **features
    )


def mlp_layers(config: Any, norm_topk_prob: bool, has_shared_expert: bool = True) -> list[LayerKind]:
    """Return each layer's MLP: experts in every `decoder_sparse_step`th, unless it is among `mlp_only_layers`."""
    dense = MLP.from_config(config)
    sparse = experts(config, has_shared_expert, norm_topk_prob=norm_topk_prob) if config.num_experts else dense
    return [
        dense if (index + 1) % config.decoder_sparse_step or index in config.mlp_only_layers else sparse
        for index in range(config.num_hidden_layers)
    ]


def describe(config: Any) -> Architecture:
    """Return the architecture of a Qwen2-MoE, from its Transformers config."""
    attentions = qwen2.attention_layers(config, qkv_bias=config.qkv_bias)
    return pre_norm_decoder(config, attentions, mlp_layers(config, config.norm_topk_prob))


FAMILIES = [Family(model_type="qwen2_moe", describe=describe)]
