"""verl's `rollout`: sampling, and the vLLM or SGLang servers, which megarlhf's rollout engine replaces."""

from typing import Any

from megarlhf.config.verl.rules import (
    COMPUTE_DTYPE,
    LOGGING_ONLY,
    PROFILING_ONLY,
    ROLLOUT,
    GivenKeys,
    KeyOutcome,
    KeyRule,
    Refused,
    TableEntries,
    Translated,
    Unneeded,
    accepts_only,
    as_list,
    differs,
    maps_to,
    needs_feature,
    unneeded,
    unsupported,
    when,
)
from megarlhf.config.verl.sections.data import longest_sequence
from megarlhf.config.verl.sections.roles import quantisation_aware_training
from megarlhf.config.verl.sections.rollout_correction import reads_rollout_log_probs

_SERVER_ONLY = unneeded("there is no vLLM or SGLang, and it changes only their speed or memory")
_SERVER_TUNING = """
    name mode nnodes n_gpus_per_node tensor_model_parallel_size expert_parallel_size data_parallel_size
    pipeline_model_parallel_size moe_tensor_parallel_size gpu_memory_utilization standalone_gpu_memory_utilization
    max_num_seqs max_num_batched_tokens enable_chunked_prefill enable_prefix_caching enforce_eager
    cudagraph_capture_sizes free_cache_engine enable_sleep_mode load_format layered_summon multi_stage_wake_up
    update_weights_bucket_megabytes checkpoint_engine.* disaggregation.* server.* mtp.* full_determinism limit_images
    router_config_path scheduling_policy sglang_engine_mode skip_tokenizer_init layer_name_map.*
"""
# The arguments of vLLM, SGLang and TensorRT-LLM that leave the model and the sampling as they are.
_ENGINE_TUNING = """
    gpu_memory_utilization mem_fraction_static swap_space cpu_offload_gb block_size page_size max_num_seqs
    max_running_requests max_num_batched_tokens max_prefill_tokens chunked_prefill_size enable_chunked_prefill
    enable_prefix_caching disable_radix_cache async_scheduling disable_overlap_schedule schedule_policy
    schedule_conservativeness enforce_eager disable_cuda_graph cuda_graph_max_bs cuda_graph_bs cuda_graph_sizes
    cudagraph_capture_sizes max_cudagraph_capture_size compilation_config compilation_config.* enable_torch_compile
    attention_backend mm_attention_backend sampling_backend moe_backend moe_runner_backend moe_a2a_backend
    all2all_backend deepep_mode disable_cascade_attn disable_custom_all_reduce distributed_executor_backend
    enable_expert_parallel ep_size dp_size moe_dense_tp_size enable_dp_attention enable_dp_lm_head
    decode_context_parallel_size mm_encoder_tp_mode disable_mm_preprocessor_cache mm_processor_cache_gb
    limit_mm_per_prompt.* enable_sleep_mode enable_memory_saver watchdog_timeout num_gpu_blocks_override
    max_logprobs batch_wait_timeout_iters batch_wait_max_tokens_ratio moe_config.backend gdn_prefill_backend
    mamba_scheduler_strategy mamba_cache_mode mamba_block_size enable_prefix_mm_cache
"""


def entries() -> TableEntries:
    """Yield the rules for `actor_rollout_ref.rollout`."""
    for leaf in ("n", "temperature", "top_k", "top_p"):
        yield f"{ROLLOUT}: {leaf}", maps_to(f"rollout.{leaf}")
        yield f"{ROLLOUT}.val_kwargs: {leaf}", maps_to(f"rollout.val_kwargs.{leaf}")
    yield f"{ROLLOUT}: val_kwargs.do_sample", unneeded("the temperature decides, as in verl 0.9.1")
    yield f"{ROLLOUT}: do_sample", accepts_only(True, otherwise="PPO learns from samples")
    yield f"{ROLLOUT}: ignore_eos", accepts_only(False, otherwise="a response always ends at EOS")
    yield f"{ROLLOUT}: stop stop_token_ids", _stops
    trimming = "include_stop_str_in_output no_stop_trim detokenize"
    yield f"{ROLLOUT}: {trimming}", unneeded("it changes only the server's text, and verl trains on its token ids")
    yield f"{ROLLOUT}: repetition_penalty", accepts_only(1, otherwise="megarlhf has no repetition penalty")
    yield f"{ROLLOUT}: over_sample_rate", unsupported("over-sampling")
    for leaf in ("gpu_memory_utilization", "max_num_seqs"):
        yield f"{ROLLOUT}: {leaf}", maps_to(f"rollout.{leaf}")
    yield f"{ROLLOUT}: tensor_model_parallel_size", maps_to("rollout.tp")
    yield f"{ROLLOUT}: expert_parallel_size", expert_parallel_rule(ROLLOUT, "rollout.ep")

    classes = "agent.agent_loop_manager_class agent.custom_async_server.path checkpoint_manager_class"
    yield f"{ROLLOUT}: {classes}", unsupported("custom classes for the rollout")
    yield f"{ROLLOUT}: agent.custom_async_server.name custom.*", needs_feature("a custom class")
    yield f"{ROLLOUT}: agent.num_workers", _SERVER_ONLY
    yield f"{ROLLOUT}: skip_rollout skip.enable", unsupported("replay of stored rollouts")
    yield f"{ROLLOUT}: skip_dump_dir skip.*", needs_feature("the replay of stored rollouts")

    yield f"{ROLLOUT}: calculate_log_probs", unneeded("the rollout always keeps its log-probs")
    processed_only = accepts_only(
        "processed_logprobs", otherwise="the rollout's log-probs are always after the temperature"
    )
    yield (
        f"{ROLLOUT}: logprobs_mode",
        when(reads_rollout_log_probs, processed_only, "no rollout correction is on, so only metrics read them"),
    )
    yield f"{ROLLOUT}: enable_rollout_routing_replay", unneeded("the actor's router_replay.mode decides")
    sizes = "micro_batch_size", "micro_batch_size_per_gpu", "use_dynamic_bsz", "max_token_len_per_gpu"
    for size in sizes:
        yield f"{ROLLOUT}: log_prob_{size}", unneeded("the actor has one token limit for all its passes")
    yield f"{ROLLOUT}: max_model_len", _context_length
    yield from server_entries(ROLLOUT)


def _stops(stops: Any, given: GivenKeys) -> KeyOutcome:
    """Translate `stop` and `stop_token_ids` together, since `rollout.stop` holds both strings and ids."""
    if not as_list(stops):
        return Unneeded("it is empty")
    both = as_list(given.get(f"{ROLLOUT}.stop")) + as_list(given.get(f"{ROLLOUT}.stop_token_ids"))
    return Translated("rollout.stop", both, "verl 0.9.1 has no such key; older releases pass it on to the server")


def expert_parallel_rule(server: str, key: str) -> KeyRule:
    """Return the rule for a server's `expert_parallel_size`, which maps to our setting `key`."""

    def ep_size(size: int, given: GivenKeys) -> int:  # our experts are split over tp x ep ranks
        return max(size // (given.get(f"{server}.tensor_model_parallel_size") or 1), 1)

    return maps_to(key, ep_size)


def scoring_server_entries(section: str) -> TableEntries:
    """Yield the rules for a server that only scores text: a reward model's, or a teacher's."""
    yield f"{section}: n temperature top_k top_p do_sample ignore_eos seed", unneeded("that model does not sample")
    lengths = "prompt_length response_length max_model_len"
    yield f"{section}: {lengths}", unneeded("it sizes verl's server, which cuts no text to it")
    yield from server_entries(section)
    unknown = "it is not among the keys that are known to leave that model's scores as they are"
    yield f"{section}: *", accepts_only({}, otherwise=unknown)


def server_entries(section: str) -> TableEntries:
    """Yield the rules for an inference server's keys. verl also starts one for a reward model or a teacher."""
    yield f"{section}: dtype", COMPUTE_DTYPE
    yield f"{section}: quantization", unsupported("quantisation")
    yield f"{section}: quantization_config_file", needs_feature("quantization")
    yield from quantisation_aware_training(section)
    yield f"{section}: {_SERVER_TUNING}", _SERVER_ONLY
    yield f"{section}: profiler.*", PROFILING_ONLY
    yield f"{section}: disable_log_stats moe_load_balance_metrics_interval trace.* prometheus.*", LOGGING_ONLY
    for engine in ("vllm", "sglang", "trtllm"):
        yield from _engine_arguments(section, engine)


def _engine_arguments(section: str, engine: str) -> TableEntries:
    """Yield the rules for the arguments that verl passes on to one inference engine."""

    def is_chosen(given: GivenKeys) -> bool:
        return given.get(f"{section}.name") in (None, engine)

    unknown = f"it is not among the arguments of {engine} that are known to leave the result as it is"
    rules = {
        _ENGINE_TUNING: _SERVER_ONLY,
        "log_level disable_log_stats disable_log_requests enable_log_requests enable_metrics": LOGGING_ONLY,
        "trust_remote_code": unneeded("no code from a model's folder is run"),
        "enable_auto_tool_choice tool_call_parser reasoning_parser": unneeded("verl asks its servers for plain tokens"),
        "seed random_seed": differs("there is one seed for everything, trainer.seed"),
        "dtype": COMPUTE_DTYPE,
        "kv_cache_dtype": accepts_only("auto", "bf16", "bfloat16", otherwise="the KV cache has the model's dtype"),
        "quantization": unsupported("quantisation"),
        "max_model_len context_length": _context_length,
        "*": accepts_only(otherwise=unknown),
    }
    for leaves, rule in rules.items():
        yield f"{section}.engine_kwargs.{engine}: {leaves}", when(is_chosen, rule, f"the server is not {engine}")


def _context_length(length: Any, given: GivenKeys) -> KeyOutcome:
    """Accept a server's context length if every prompt and response fits in it."""
    if length is not None and int(length) < longest_sequence(given):
        return Refused(
            f"verl would end a response at that total length, which is under the {longest_sequence(given)} tokens of a "
            "prompt and a response; lower data.max_response_length instead"
        )
    return unneeded("it leaves room for every prompt and response")(length, given)
