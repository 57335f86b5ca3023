"""DeepSeek-V3, and models that keep its architecture, such as DeepSeek-R1 and Kimi-K2."""

import math
from dataclasses import replace
from typing import Any

from megarlhf.models.architecture import Architecture
from megarlhf.models.families.common import in_every_layer, pre_norm_decoder, require
from megarlhf.models.families.family import Family
from megarlhf.models.kinds.experts import Experts
from megarlhf.models.kinds.kind import LayerKind
from megarlhf.models.kinds.latent_attention import LatentAttention
from megarlhf.models.kinds.mlp import MLP
from megarlhf.models.layers.rotary import Rope


def mlp_layers(config: Any) -> list[LayerKind]:
    """Return each layer's MLP: a few dense ones, and then experts under a sigmoid router, with any shared ones."""
    dense = MLP.from_config(config)
    if config.first_k_dense_replace >= config.num_hidden_layers:
        return in_every_layer(config, dense)
    shared_size = config.n_shared_experts * config.moe_intermediate_size
    experts = Experts.from_config(
        config,
        num_experts=config.n_routed_experts,
        ffn_hidden_size=config.moe_intermediate_size,
        sigmoid=True,
        norm_topk_prob=config.norm_topk_prob,
        routed_scaling_factor=config.routed_scaling_factor,
        num_groups=config.n_group,
        group_top_k=config.topk_group,
        shared_expert=replace(dense, name="shared_experts", ffn_hidden_size=shared_size) if shared_size else None,
    )
    return [dense if index < config.first_k_dense_replace else experts for index in range(config.num_hidden_layers)]


def describe(config: Any) -> Architecture:
    """Return the architecture of a DeepSeek-V3, from its Transformers config."""
    require(config, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1, attention_bias=False)
    qk_head_dim = config.qk_nope_head_dim + config.qk_rope_head_dim
    attention = LatentAttention(
        num_heads=config.num_attention_heads,
        kv_lora_rank=config.kv_lora_rank,
        q_lora_rank=config.q_lora_rank or None,
        qk_nope_head_dim=config.qk_nope_head_dim,
        qk_rope_head_dim=config.qk_rope_head_dim,
        v_head_dim=config.v_head_dim,
        rope=Rope.from_config(config, config.qk_rope_head_dim),
        rope_interleave=config.rope_interleave,
        softmax_scale=_yarn_mscale(config.rope_parameters) ** 2 / math.sqrt(qk_head_dim),
    )
    return pre_norm_decoder(config, in_every_layer(config, attention), mlp_layers(config))


def _yarn_mscale(rope: dict[str, Any]) -> float:
    """Return the factor by which YaRN scales both queries and keys, to sharpen attention over a longer context."""
    log_factor = 0.0 if rope["rope_type"] == "default" else math.log(max(rope["factor"], 1))
    return 1 + 0.1 * (rope.get("mscale_all_dim") or 0) * log_factor


FAMILIES = [
    Family(model_type="deepseek_v3", describe=describe),
    Family(model_type="kimi_k2", describe=describe, config_type="deepseek_v3"),
]
