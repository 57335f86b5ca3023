"""GLM-4's MoE models, such as GLM-4.5 and GLM-4.6: DeepSeek-V3's experts, with attention whose RoPE is partial."""

from typing import Any

from megarlhf.models.architecture import Architecture
from megarlhf.models.families import deepseek_v3
from megarlhf.models.families.common import in_every_layer, pre_norm_decoder
from megarlhf.models.families.family import Family
from megarlhf.models.kinds.attention import Attention, head_dim_of
from megarlhf.models.kinds.norm import RMSNorm
from megarlhf.models.layers.rotary import Rope


def describe(config: Any) -> Architecture:
    """Return the architecture of a GLM-4 MoE, from its Transformers config."""
    attention = Attention.from_config(
        config,
        rope=Rope.from_config(config, head_dim_of(config), partial=True),
        qkv_bias=config.attention_bias,
        qk_norm=RMSNorm(eps=config.rms_norm_eps) if config.use_qk_norm else None,
    )
    return pre_norm_decoder(config, in_every_layer(config, attention), deepseek_v3.mlp_layers(config))


FAMILIES = [Family(model_type="glm4_moe", describe=describe)]
