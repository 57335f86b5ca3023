"""The `megatron` section of verl's roles, with the fields that it passes on to Megatron's own configs."""

from typing import Any

from megarlhf.config.verl.rules import (
    COMPUTE_DTYPE,
    FROM_THE_FOLDER,
    IS_NULL,
    LOGGING_ONLY,
    SPEED_ONLY,
    GivenKeys,
    KeyOutcome,
    Refused,
    TableEntries,
    Translated,
    Unneeded,
    accepts_only,
    maps_to,
    needs_feature,
    refused,
    unneeded,
    unsupported,
)
from megarlhf.config.verl.sections import model

TRAINED_ROLES = ("actor", "critic")

_PARALLEL_SIZES = {
    "tensor_model_parallel_size": "tp",
    "pipeline_model_parallel_size": "pp",
    "virtual_pipeline_model_parallel_size": "vpp",
    "context_parallel_size": "cp",
    "sequence_parallel": "sequence_parallel",
}
_ENGINE_TUNING = """
    use_distributed_optimizer use_mbridge vanilla_mbridge use_megatron_fsdp dynamic_context_parallel
    max_seqlen_per_dp_cp_rank pad_bshd_to_minibatch_max dist_ckpt_optim_fully_reshardable
    distrib_optim_fully_reshardable_mem_efficient
"""

# The fields of TransformerConfig that leave the model, its loss and its number formats as they are.
_LAYOUT_FIELDS = """
    tensor_model_parallel_size pipeline_model_parallel_size virtual_pipeline_model_parallel_size sequence_parallel
    context_parallel_size hierarchical_context_parallel_sizes hybrid_context_parallel max_seqlen_per_dp_cp_rank
    expert_model_parallel_size expert_tensor_parallel_size moe_extended_tp pipeline_model_parallel_layout
    num_layers_in_first_pipeline_stage num_layers_in_last_pipeline_stage account_for_embedding_in_pipeline_split
    account_for_loss_in_pipeline_split microbatch_group_size_per_vp_stage variable_seq_lengths
"""
_COMMUNICATION_FIELDS = """
    pipeline_model_parallel_comm_backend async_tensor_model_parallel_allreduce tp_comm_* cp_comm_type symmetric_ar_type
    overlap_p2p_comm overlap_p2p_comm_warmup_flush batch_p2p_comm batch_p2p_sync use_ring_exchange_p2p
    overlap_moe_expert_parallel_comm ep_overlap_early_attn_memory_release delay_wgrad_compute wgrad_deferral_limit
    defer_embedding_wgrad_compute moe_shared_expert_overlap moe_token_dispatcher_type moe_enable_deepep
    moe_flex_dispatcher_backend moe_deepep_num_sms moe_hybridep_num_sms
"""
_MEMORY_FIELDS = """
    recompute_method recompute_num_layers recompute_modules moe_layer_recompute distribute_saved_activations
    num_microbatches_with_partial_activation_checkpoints cpu_offloading cpu_offloading_* offload_modules
    fine_grained_activation_offloading min_offloaded_tensor_size deallocate_pipeline_outputs
    clone_scatter_output_in_embedding disable_parameter_transpose_cache use_cpu_initialization
    init_model_with_meta_device perform_initialization
"""
_KERNEL_FIELDS = """
    attention_backend transformer_impl gradient_accumulation_fusion cross_entropy_loss_fusion cross_entropy_fusion_impl
    bias_activation_fusion bias_dropout_fusion masked_softmax_fusion apply_rope_fusion fused_single_qkv_rope
    persist_layer_norm memory_efficient_layer_norm use_te_activation_func use_te_rng_tracker moe_grouped_gemm
    moe_use_legacy_grouped_gemm moe_permute_fusion moe_router_fusion enable_cuda_graph external_cuda_graph cuda_graph_*
    deterministic_mode batch_invariant_mode attention_softmax_in_fp32 apply_query_key_layer_scaling
    disable_bf16_reduced_precision_matmul
"""
# The fields that MindSpeed adds, for Ascend NPUs.
_ASCEND_FIELDS = """
    use_flash_attn use_fused_rotary_pos_emb use_fused_swiglu use_fused_rmsnorm context_parallel_algo swap_optimizer
    use_fused_ring_attention_update use_ascend_mc2 use_distributed_optimizer use_triton_gdn use_ascend_gdn
    use_naive_l2norm
"""
_INFERENCE_FIELDS = """
    flash_decode inference_rng_tracker inference_sampling_seed use_inference_optimized_layers
    inference_fuse_tp_communication mlp_chunks_for_prefill
"""
# The fields that only a low-precision format reads.
_LOW_PRECISION_FIELDS = """
    fp8_* fp4_* tp_only_amax_red first_last_layers_bf16 num_layers_at_start_in_bf16 num_layers_at_end_in_bf16
    moe_router_padding_for_quantization moe_router_padding_for_fp8 kitchen_attention_backend
"""
# Flags that are off in every model that we support.
_ARCHITECTURE_FLAGS = """
    fp32_residual_connection apply_residual_connection_post_layernorm qk_l2_norm qk_clip moe_apply_probs_on_input
    moe_router_force_load_balancing no_rope_freq moe_latent_size is_hybrid_model
"""
# Flags that some families have on. A recipe does not say whether it describes its model with one, or changes it.
_FAMILY_FLAGS = """
    layernorm_zero_centered_gamma attention_output_gate experimental_attention_variant activation_func_clamp_value
    glu_linear_offset
"""
_FROM_THE_CONFIG = "the model's config.json decides that; remove the key if it only describes the model"
_DDP_TUNING = """
    overlap_grad_reduce overlap_param_gather align_param_gather use_distributed_optimizer bucket_size
    num_distributed_optimizer_instances pad_buckets_for_high_nccl_busbw reduce_scatter_with_fp32_accumulation
    average_in_collective use_megatron_fsdp use_custom_fsdp data_parallel_sharding_strategy outer_dp_sharding_strategy
    gradient_reduce_div_fusion suggested_communication_unit_size nccl_ub fsdp_double_buffer fsdp_manual_registration
    disable_symmetric_registration delay_wgrad_compute
"""


def entries(megatron: str, role: str) -> TableEntries:
    """Yield the rules for the Megatron engine's section, whose key is `megatron`, of our role `role`."""

    def ep_size(size: int, given: GivenKeys) -> int:  # our experts are split over tp x ep ranks
        tp = given.get(f"{megatron}.tensor_model_parallel_size") or 1
        expert_tp = given.get(f"{megatron}.expert_tensor_parallel_size") or tp
        return max(size * expert_tp // tp, 1)

    for leaf, key in _PARALLEL_SIZES.items():
        yield f"{megatron}: {leaf}", maps_to(f"{role}.parallel.{key}")
    yield f"{megatron}: expert_model_parallel_size", maps_to(f"{role}.parallel.ep", ep_size)
    yield f"{megatron}: expert_tensor_parallel_size", unneeded("each expert is whole on one rank")
    yield f"{megatron}: {_ENGINE_TUNING}", SPEED_ONLY
    from_hugging_face = "models load from Hugging Face folders; remove it if the checkpoint is a copy of model.path"
    yield f"{megatron}: use_dist_checkpointing", accepts_only(False, otherwise=from_hugging_face)
    yield f"{megatron}: dist_checkpointing_path dist_checkpointing_prefix", needs_feature("use_dist_checkpointing")
    yield from _ddp_config(f"{megatron}.override_ddp_config")
    yield from model.config_overrides(f"{megatron}.override_mcore_model_config")
    yield from _transformer_config(f"{megatron}.override_transformer_config", role)


def _ddp_config(section: str) -> TableEntries:
    """Yield the rules for the fields of Megatron's `DistributedDataParallelConfig`."""
    yield f"{section}: {_DDP_TUNING}", SPEED_ONLY
    yield f"{section}: check_for_nan_in_grad check_for_large_grads", unneeded("the guard watches the gradients here")
    in_float32 = accepts_only(True, otherwise="gradients and master weights are always in float32")
    yield f"{section}: grad_reduce_in_fp32 preserve_fp32_weights", in_float32
    yield f"{section}: fp8_param_gather", unsupported("FP8")
    yield f"{section}: reuse_grad_buf_for_mxfp8_param_ag keep_fp8_transpose_cache", needs_feature("FP8")
    yield f"{section}: *", refused("it is not among the DDP settings that are known to leave the result as it is")


def _transformer_config(section: str, role: str) -> TableEntries:
    """Yield the rules for the fields of Megatron's `TransformerConfig`."""
    if role in TRAINED_ROLES:
        yield f"{section}: recompute_granularity", maps_to(f"{role}.recompute", lambda granularity, given: True)
        yield from _load_balancing(section, role)
    else:
        training_keys = "moe_aux_loss_coeff moe_router_load_balancing_type moe_z_loss_coeff moe_router_bias_update_rate"
        yield f"{section}: recompute_granularity {training_keys}", unneeded("that model is not trained")
    yield f"{section}: {_LAYOUT_FIELDS}", unneeded("the layout does not change the result")
    yield f"{section}: {_COMMUNICATION_FIELDS} {_MEMORY_FIELDS} {_KERNEL_FIELDS} {_ASCEND_FIELDS}", SPEED_ONLY
    yield f"{section}: {_INFERENCE_FIELDS}", unneeded("verl does not generate with Megatron")
    yield (
        f"{section}: moe_per_layer_logging log_max_attention_logit config_logger_dir barrier_with_L1_time",
        LOGGING_ONLY,
    )
    yield f"{section}: init_method_std embedding_init_method_std", unneeded("the weights come from the model's folder")
    yield f"{section}: calculate_per_token_loss", unneeded("loss_agg_mode alone scales the loss, as in verl")

    yield f"{section}: fp8 fp4 activation_func_fp8_input_store", unsupported("FP8 or FP4")
    yield f"{section}: use_kitchen use_kitchen_attention quant_recipe", unsupported("quantisation")
    yield f"{section}: {_LOW_PRECISION_FIELDS}", needs_feature("FP8 or FP4")
    yield f"{section}: fp16", unsupported("float16")
    yield f"{section}: enable_autocast", unsupported("autocast")
    yield f"{section}: bf16", accepts_only(True, otherwise="set model.dtype=float32 instead")
    yield f"{section}: params_dtype pipeline_dtype autocast_dtype", COMPUTE_DTYPE
    yield f"{section}: moe_router_dtype", accepts_only("fp32", otherwise="routers compute in float32")

    yield f"{section}: hidden_dropout attention_dropout", unsupported("dropout")
    yield f"{section}: moe_input_jitter_eps", unsupported("noise on a router's input")
    dropless = "an expert takes every token that is routed to it"
    yield f"{section}: moe_expert_capacity_factor", accepts_only(otherwise=dropless)
    yield f"{section}: moe_token_dropping", accepts_only(False, otherwise=dropless)
    yield (
        f"{section}: moe_token_drop_policy moe_pad_expert_input_to_capacity",
        needs_feature("moe_expert_capacity_factor"),
    )
    yield f"{section}: moe_enable_routing_replay", accepts_only(False, otherwise="set router_replay.mode=R3 instead")
    yield f"{section}: mtp_num_layers", unsupported("multi-token prediction")
    yield f"{section}: mtp_loss_scaling_factor mtp_standalone", needs_feature("multi-token prediction")
    yield f"{section}: softmax_type", accepts_only(False, "vanilla", otherwise=_FROM_THE_CONFIG, passes="it is off")
    yield f"{section}: {_FAMILY_FLAGS}", accepts_only(False, otherwise=_FROM_THE_CONFIG, passes="it is off")
    yield f"{section}: qk_clip_alpha qk_clip_threshold", needs_feature("qk_clip")
    yield f"{section}: {_ARCHITECTURE_FLAGS}", unsupported("such change to a model")
    yield f"{section}: *", refused(f"it may change the model; {FROM_THE_FOLDER}")


def _load_balancing(section: str, role: str) -> TableEntries:
    """Yield the rules for MoE load balancing.

    Megatron sums its auxiliary loss over the layers, and ours is their mean, so no coefficient means the same in both.
    """
    our_key = f"{role}.moe.aux_loss_coef"

    def balancing_type(name: Any, given: GivenKeys) -> KeyOutcome:
        if name in (None, "none"):
            return Unneeded("it is off")
        if name not in ("aux_loss", "seq_aux_loss", "global_aux_loss"):
            return Refused(f"the ways to balance experts are {our_key} and {role}.moe.bias_update_rate")
        if given.get(f"{section}.moe_aux_loss_coeff") == 0:
            return Unneeded("moe_aux_loss_coeff is 0")
        reason = "the loss here is a mean over the layers, on the whole mini-batch, and Megatron's is their sum"
        return Refused(f"{reason}; set {our_key} to the coefficient times the layers that have experts", our_key)

    def coefficient(value: Any, given: GivenKeys) -> KeyOutcome:
        if value is None:
            return IS_NULL
        if given.get(f"{section}.moe_router_load_balancing_type") == "none":
            return Unneeded("moe_router_load_balancing_type is none")
        note = "here it weighs the mean over the layers; verl 0.9.1 reads it only with moe_router_load_balancing_type"
        return Translated(our_key, value, note if value else "")

    yield f"{section}: moe_router_load_balancing_type", balancing_type
    yield f"{section}: moe_aux_loss_coeff", coefficient
    yield f"{section}: moe_router_bias_update_rate", maps_to(f"{role}.moe.bias_update_rate")
    yield f"{section}: moe_z_loss_coeff", unsupported("z-loss for routers")
