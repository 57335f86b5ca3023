"""A small random model of every registered family, whose sizes no number of ranks divides."""

import json
import random
from dataclasses import dataclass, field

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from megarlhf import Group
from tests.support.models import VOCAB, make_tokenizer, randomize

WINDOW = 5
_SIZES = {
    "num_hidden_layers": 3,
    "hidden_size": 23,
    "intermediate_size": 37,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 8,
    "vocab_size": 53,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
# What the GPU's grouped products and flash attention need.
ALIGNED = {"hidden_size": 24, "intermediate_size": 40, "moe_intermediate_size": 8, "qk_nope_head_dim": 8}

_ROPE = {"rope_type": "default", "rope_theta": 100.0}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
_SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_ROPE_BY_TYPE = {"rope_parameters": {"sliding_attention": _ROPE | {"rope_theta": 30.0}, "full_attention": _YARN}}
_QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 11}
_SHARED_EXPERT = {"shared_expert_intermediate_size": 13}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 9,
    "linear_key_head_dim": 7,
    "linear_value_head_dim": 5,
    "rms_norm_eps": 1e-2,  # a head's first outputs can be near zero, and the usual norm would magnify their rounding
    "rope_parameters": _ROPE | {"partial_rotary_factor": 0.75},
}
_SIGMOID_EXPERTS = {
    "first_k_dense_replace": 1,
    "n_routed_experts": 9,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 7,
    "routed_scaling_factor": 1.7,
}
_LATENT = {
    "num_attention_heads": 3,
    "kv_lora_rank": 11,
    "q_lora_rank": 7,
    "qk_nope_head_dim": 5,
    "qk_rope_head_dim": 8,
    "v_head_dim": 7,
    "rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.0},
}
_GEMMA = _SLIDING | {"query_pre_attn_scalar": 3, "hidden_size": 27, "final_logit_softcapping": 1.3}


@dataclass(frozen=True)
class TextSpecimen:
    """A text model, by the keys in which its config differs from the common sizes."""

    model_type: str
    config: dict = field(default_factory=dict)

    def make_config(self, aligned=False):
        config = _SIZES | {"rope_parameters": _ROPE} | self.config
        if aligned:
            config |= {key: size for key, size in ALIGNED.items() if key in config}
            # bf16's rounding would tip a close choice of experts, so every token goes to all of them.
            counts = [config[key] for key in ("num_experts", "num_local_experts", "n_routed_experts") if key in config]
            config |= {"num_experts_per_tok": counts[0]} if counts else {}
            config |= {"topk_group": config["n_group"]} if "n_group" in config else {}
            config["hidden_size"] = 72 if self.config.get("hidden_size") else config["hidden_size"]
        return AutoConfig.for_model(self.model_type, **json.loads(json.dumps(config)))  # a copy, which it may change

    def save(self, folder, aligned=False):
        torch.manual_seed(0)
        randomize(AutoModelForCausalLM.from_config(self.make_config(aligned))).save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)
        return folder


TEXT_SPECIMENS = [
    TextSpecimen("llama", {"hidden_size": 27, "tie_word_embeddings": True}),
    TextSpecimen("qwen2", _SLIDING | {"use_sliding_window": True}),
    TextSpecimen("qwen2_moe", _QWEN_EXPERTS | _SHARED_EXPERT | {"mlp_only_layers": [1]}),
    TextSpecimen("qwen3"),
    TextSpecimen("qwen3_moe", _QWEN_EXPERTS),
    TextSpecimen("qwen3_next", _DELTA_NET | _QWEN_EXPERTS | _SHARED_EXPERT | {"mlp_only_layers": [1]}),
    TextSpecimen("qwen3_5_text", _DELTA_NET | {"tie_word_embeddings": True, "attention_bias": True}),
    TextSpecimen("qwen3_5_moe_text", _DELTA_NET | _QWEN_EXPERTS | _SHARED_EXPERT),
    TextSpecimen(
        "gpt_oss",
        _SLIDING | {"num_local_experts": 5, "num_experts_per_tok": 2, "swiglu_limit": 0.9, "rope_parameters": _YARN},
    ),
    TextSpecimen("gemma2", _GEMMA | {"attn_logit_softcapping": 1.1}),
    TextSpecimen("gemma3_text", _GEMMA | _ROPE_BY_TYPE),
    TextSpecimen("mistral", {"sliding_window": WINDOW}),
    TextSpecimen("ministral", _SLIDING),
    TextSpecimen("mixtral", {"num_local_experts": 5, "sliding_window": 19}),
    TextSpecimen(
        "glm4_moe",
        _SIGMOID_EXPERTS
        | {"use_qk_norm": True, "attention_bias": True, "rope_parameters": _YARN | {"partial_rotary_factor": 0.5}},
    ),
    TextSpecimen("deepseek_v3", _SIGMOID_EXPERTS | _LATENT),
    TextSpecimen("olmo2", {"attention_bias": True}),
    TextSpecimen("olmo3", _SLIDING | _ROPE_BY_TYPE),
]
# Of the family in examples/lfm2.py, which the package does not have.
USERS_SPECIMEN = TextSpecimen(
    "lfm2", {"layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 37, "conv_L_cache": 4}
)


def _tokens(count, draw=random.Random(2)):  # noqa: B008
    return [draw.randrange(VOCAB) for _ in range(count)]


# The prompts start alike. One is longer than a delta net's chunk, and one is shorter than the window and a convolution.
_START = _tokens(2)
GROUPS = [
    Group(_START + _tokens(69), [_tokens(11), _tokens(1), _tokens(3)]),
    Group(_START + _tokens(1), [_tokens(2), _tokens(23)]),
    Group(_START + _tokens(6), [_tokens(7)]),
]
