"""Megatron's config for a model. It has none of the layers' sizes, which each kind of layer has itself."""

import torch
from megatron.core.transformer import TransformerConfig

from megarlhf.parallel.layout import Layout


def megatron_config(
    num_layers: int, hidden_size: int, layout: Layout, dtype: torch.dtype, recompute: bool, te_norm_eps: float | None
) -> TransformerConfig:
    """Return the config for Megatron's linear layers, embedding, block of layers, schedules and gradient reduction.

    `te_norm_eps` is that of the norms within Transformer Engine's layers, or None for a model without those.
    """
    with_te = te_norm_eps is not None
    full_recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return TransformerConfig(
        num_layers=num_layers,
        hidden_size=hidden_size,
        num_attention_heads=layout.tp,  # unused, since each kind has sizes of its own; but TP must divide it
        normalization="RMSNorm",
        layernorm_epsilon=te_norm_eps or 0.0,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        sequence_parallel=layout.sequence_parallel and layout.tp > 1,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        microbatch_group_size_per_vp_stage=layout.pp,
        calculate_per_token_loss=True,  # sum gradients over ranks: our losses already divide by global counts
        perform_initialization=False,
        # To build on `meta`, Megatron's own layers must name no device, and Transformer Engine's must name that one.
        use_cpu_initialization=not with_te,
        init_model_with_meta_device=with_te,
        **(full_recompute if recompute else {}),
    )
