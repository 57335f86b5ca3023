"""What becomes of each key of verl 0.9.1, and of the older keys that recipes still carry.

An entry's keys are written `section: leaf leaf …`, with `*` for any text. The first entry that matches counts.
"""

import math
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from megarlhf.config.checks import has_wandb
from megarlhf.config.verl.rules import (
    Fate,
    Given,
    Refused,
    Rule,
    Translated,
    Unneeded,
    only,
    renamed,
    switch,
    to,
    unneeded,
    when,
)

Entries = Iterator[tuple[str, Rule]]

MODEL, ACTOR, REF, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("model", "actor", "ref", "rollout"))
KL_IN_REWARD, KL_IN_LOSS = "algorithm.use_kl_in_reward", f"{ACTOR}.use_kl_loss"
MAPPINGS = (
    "data.mm_processor_kwargs",
    "custom_reward_function.reward_kwargs",
    "reward.custom_reward_function.reward_kwargs",
)  # passed on whole

# verl's defaults, where they are not ours. Recompute is among them because recipes count on it to fit.
DEFAULTS = {
    KL_IN_REWARD: False,
    KL_IN_LOSS: False,
    "algorithm.lam": 1.0,
    "algorithm.kl_ctrl.type": "fixed",
    "algorithm.kl_ctrl.kl_coef": 0.001,
    f"{ACTOR}.kl_loss_coef": 0.001,
    f"{ACTOR}.ppo_mini_batch_size": 256,
    f"{MODEL}.enable_gradient_checkpointing": True,
    "critic.model.enable_gradient_checkpointing": True,
    f"{ROLLOUT}.val_kwargs.top_k": -1,
    f"{ROLLOUT}.val_kwargs.top_p": 1.0,
    "trainer.total_epochs": 30,
}

_ESTIMATORS = {"k1": "kl", "k2": "mse", "k3": "low_var_kl"}
_RAY = unneeded("there is no Ray")
_SERVER = unneeded("there is no vLLM or SGLang; the actor generates")
_SPEED = unneeded("it tunes verl's engine, and does not change the result")
_SEED = unneeded("trainer.seed seeds everything")
_PROFILER = unneeded("profile.steps takes traces here")
_PART = unneeded("it is part of a feature that is off, or refused by its own switch")
_CHECKPOINTS = unneeded("a checkpoint here holds all that a resume needs, for any layout")
_BF16 = only("bfloat16", "bf16", otherwise="GPUs compute in bfloat16; model.dtype=float32 is the other choice")


def _lacks(what: str, *neutral: Any) -> Rule:
    return only(False, *neutral, otherwise=f"megarlhf has no {what}")


def kl_in_reward(given: Given) -> bool:
    on = switch(given, KL_IN_REWARD)
    return any(key.startswith("algorithm.kl_ctrl.") for key in given) if on is None else on


def kl_in_loss(given: Given) -> bool:
    on = switch(given, KL_IN_LOSS)
    return f"{ACTOR}.kl_loss_coef" in given if on is None else on


def _kl_switch(coefficient: str) -> Rule:
    return lambda on, given: Unneeded(f"{coefficient} is its switch") if on else Translated(coefficient, 0)


def _algorithm() -> Entries:
    for leaf in ("adv_estimator", "gamma", "lam", "norm_adv_by_std_in_grpo"):
        yield f"algorithm: {leaf}", to(f"algorithm.{leaf}")
    off = f"{KL_IN_REWARD} is not on"
    yield "algorithm: use_kl_in_reward", _kl_switch("algorithm.kl_ctrl.kl_coef")
    yield "algorithm: kl_penalty", when(kl_in_reward, renamed("algorithm.kl_penalty", **_ESTIMATORS), off)
    for leaf in ("type", "kl_coef", "target_kl", "horizon"):
        yield f"algorithm.kl_ctrl: {leaf}", when(kl_in_reward, to(f"algorithm.kl_ctrl.{leaf}"), off)
    yield "algorithm.rollout_correction: rollout_is", _rollout_correction
    yield "algorithm.rollout_correction: rollout_is_threshold", unneeded("it goes with rollout_is")
    yield "algorithm.rollout_correction: rollout_rs bypass_mode rollout_is_batch_normalize", _lacks("such correction")
    yield "algorithm: filter_groups.enable use_pf_ppo", _lacks("filtering or resampling of groups")
    yield "algorithm: filter_groups.* pf_ppo.* rollout_correction.loss_type rollout_correction.rollout_rs_*", _PART

    for leaf in ("clip_ratio_c", "entropy_coeff"):
        yield f"{ACTOR}: {leaf}", to(f"actor.{leaf}")
    yield f"{ACTOR}: clip_ratio", _clip_ratio
    yield f"{ACTOR}: clip_ratio_low", to("actor.clip_ratio")
    yield f"{ACTOR}: clip_ratio_high", to("actor.clip_ratio_high")
    off = f"{KL_IN_LOSS} is not on"
    yield f"{ACTOR}: use_kl_loss", _kl_switch("actor.kl_loss_coef")
    yield f"{ACTOR}: kl_loss_coef", when(kl_in_loss, to("actor.kl_loss_coef"), off)
    yield f"{ACTOR}: kl_loss_type", when(kl_in_loss, renamed("actor.kl_loss_type", **_ESTIMATORS), off)
    yield f"{ACTOR}: policy_loss.loss_mode", only("vanilla", otherwise="the policy's loss is PPO's clipped one")
    yield f"{ACTOR}: policy_loss.* tau_pos tau_neg", _PART
    yield f"{ACTOR}: calculate_entropy calculate_sum_pi_squared", unneeded("the metrics are always the same")
    yield f"{ACTOR}: freeze_vision_tower", unneeded("the vision tower is always frozen")
    yield "critic: cliprange_value", to("critic.cliprange_value")
    yield "critic: enable", _critic_switch


def _clip_ratio(ratio: Any, given: Given) -> Fate:
    if given.get(f"{ACTOR}.clip_ratio_low") is not None:
        return Unneeded("clip_ratio_low and clip_ratio_high take its place")
    return Translated("actor.clip_ratio", ratio, "verl 0.9.1 itself reads only clip_ratio_low and clip_ratio_high")


def _rollout_correction(level: Any, given: Given) -> Fate:
    if level == "token":
        threshold = given.get("algorithm.rollout_correction.rollout_is_threshold", 2.0)
        return Translated("algorithm.rollout_is_threshold", threshold)
    return only(otherwise="the weights are per token")(level, given)


def _critic_switch(on: Any, given: Given) -> Fate:
    has_one = given.get("algorithm.adv_estimator", "gae") == "gae"
    return only(has_one, otherwise="algorithm.adv_estimator=gae has a critic, and the others have none")(on, given)


def _training(section: str, role: str) -> Entries:
    for leaf in ("ppo_mini_batch_size", "ppo_epochs", "loss_agg_mode"):
        yield f"{section}: {leaf}", to(f"{role}.{leaf}")
    yield f"{section}: grad_clip optim.clip_grad", to(f"{role}.grad_clip")
    yield f"{section}: loss_scale_factor", _PART
    yield f"{section}: shuffle", unneeded("mini-batches are always drawn by the seed")
    yield f"{section}: data_loader_seed", _SEED
    yield f"{section}: checkpoint.*", _CHECKPOINTS
    yield f"{section}: strategy", _strategy(role)
    yield f"{section}: ppo_max_token_len_per_gpu", _token_limit(section, role)
    yield f"{section}: ppo_micro_batch_size_per_gpu", _micro_batch(section, role, per_gpu=True)
    yield f"{section}: ppo_micro_batch_size", _micro_batch(section, role, per_gpu=False)
    yield f"{section}: use_dynamic_bsz", unneeded("micro-batches are always packed by tokens")

    optim, ours = f"{section}.optim", f"{role}.optim"
    for leaf in ("lr", "betas", "eps", "weight_decay", "min_lr", "lr_warmup_steps_ratio"):
        yield f"{optim}: {leaf}", to(f"{ours}.{leaf}")
    yield f"{optim}: lr_warmup_steps", to(f"{ours}.lr_warmup_steps", lambda steps, given: max(steps, 0))
    yield f"{optim}: lr_decay_style lr_scheduler_type warmup_style", to(f"{ours}.lr_decay_style")
    peak = 1e-6 if role == "actor" else 1e-5
    lowest = to(f"{ours}.min_lr", lambda ratio, given: float(ratio) * float(given.get(f"{optim}.lr", peak)))
    yield f"{optim}: min_lr_ratio", lowest
    yield f"{optim}: total_training_steps", unneeded("the schedule is as long as the run")
    yield f"{optim}: optimizer name", only("AdamW", "adamw", "adam", otherwise="the optimizer is AdamW")
    yield f"{optim}: override_optimizer_config.betas", to(f"{ours}.betas")
    yield f"{optim}: override_optimizer_config.eps", to(f"{ours}.eps")
    yield f"{optim}: override_optimizer_config.*offload* override_optimizer_config.*overlap*", _SPEED
    yield f"{optim}: override_optimizer_config.use_precision_aware_optimizer", _SPEED
    yield f"{optim}: override_optimizer_config*", _lacks("other settings of the optimizer", {})
    yield f"{optim}: num_cycles", _lacks("other cosine", 0.5)
    yield f"{optim}: lr_decay_steps lr_warmup_init", _lacks("such schedule")
    yield f"{optim}: weight_decay_incr_style", _lacks("schedule of weight decay", "constant")
    yield f"{optim}: muon_* lr_wsd_* decay_type lr_decay_ratio lr_min lr_start min_lr_factor", _PART
    yield f"{optim}: *_dtype optimizer_impl use_* zero_indexed_step", _SPEED


def _strategy(role: str) -> Rule:
    def rule(name: Any, given: Given) -> Fate:
        if name not in ("fsdp", "fsdp2", "megatron"):
            return only(otherwise="the strategies are megatron and fsdp2")(name, given)
        return Translated(f"{role}.strategy", name.replace("fsdp2", "fsdp").replace("fsdp", "fsdp2"))

    return rule


def _counts_sequences(section: str, given: Given) -> bool:
    dynamic = given.get(f"{section}.use_dynamic_bsz", given.get(f"{ACTOR}.use_dynamic_bsz"))
    return not dynamic and any(given.get(f"{section}.ppo_micro_batch_size{end}") for end in ("", "_per_gpu"))


def _token_limit(section: str, role: str) -> Rule:
    rule = to(f"{role}.ppo_max_token_len_per_gpu")
    return when(lambda given: not _counts_sequences(section, given), rule, "the micro-batch's size sets the limit")


def _micro_batch(section: str, role: str, per_gpu: bool) -> Rule:
    """As many tokens as that many of the longest sequences have, so the recipe needs no more memory than it did."""

    def tokens(size: int, given: Given) -> int:
        longest = sum(given.get(f"data.max_{part}_length", 512) for part in ("prompt", "response"))
        return math.ceil(size / (1 if per_gpu else math.prod(machines(given) or [8]))) * math.ceil(longest / 64) * 64

    rule = to(f"{role}.ppo_max_token_len_per_gpu", tokens)
    return when(lambda given: _counts_sequences(section, given), rule, "micro-batches are packed by tokens")


def machines(given: Given) -> tuple[int, int] | None:
    """The nodes, and the GPUs of each, if the recipe says."""
    nodes, gpus = given.get("trainer.nnodes"), given.get("trainer.n_gpus_per_node")
    return (nodes or 1, gpus or 8) if nodes or gpus else None


def _layout(section: str, role: str, fsdp_sections: str) -> Entries:
    megatron, ours = f"{section}.megatron", f"{role}.parallel"
    for leaf, key in {
        "tensor_model_parallel_size": "tp",
        "pipeline_model_parallel_size": "pp",
        "virtual_pipeline_model_parallel_size": "vpp",
        "context_parallel_size": "cp",
        "sequence_parallel": "sequence_parallel",
    }.items():
        yield f"{megatron}: {leaf}", to(f"{ours}.{key}")

    def over_tp(size: int, given: Given) -> int:  # our experts are dealt to tp x ep ranks
        tp = given.get(f"{megatron}.tensor_model_parallel_size") or 1
        return max(size * (given.get(f"{megatron}.expert_tensor_parallel_size") or tp) // tp, 1)

    yield f"{megatron}: expert_model_parallel_size", to(f"{ours}.ep", over_tp)
    yield f"{megatron}: expert_tensor_parallel_size", unneeded("each expert is whole on one rank")
    yield f"{megatron}: router_replay.mode", _replay if role == "actor" else _PART
    yield f"{megatron}: override_transformer_config.recompute_granularity", _recompute(role)
    yield f"{megatron}: use_dist_checkpointing", only(False, otherwise="models load from Hugging Face folders")
    yield f"{megatron}: dist_c* distrib_optim_* router_replay.*", _PART
    yield f"{megatron}: override_transformer_config.*dropout*", _lacks("dropout")
    yield f"{megatron}: override_transformer_config.moe_aux_loss_coeff", to(f"{role}.moe.aux_loss_coef")
    yield f"{megatron}: override_* use_* vanilla_mbridge dynamic_context_parallel max_seqlen_per_dp_cp_rank", _SPEED
    for engine in (megatron, *(f"{section}.{name}" for name in fsdp_sections.split())):
        yield f"{engine}: param_offload optimizer_offload grad_offload offload_policy", to(f"{role}.offload")
        yield f"{engine}: ulysses_sequence_parallel_size", to(f"{ours}.cp")
        yield f"{engine}: dtype", _BF16
        yield f"{engine}: seed", _SEED
        yield f"{engine}: qat.enable", _lacks("quantisation")
        yield f"{engine}: qat.*", _PART
        yield f"{engine}: entropy_* pad_* forward_* use_* fsdp_size model_dtype strategy full_determinism", _SPEED
        yield f"{engine}: reshard_after_forward turbo_config.* wrap_policy.*", _SPEED
    yield f"{section}: ulysses_sequence_parallel_size", to(f"{ours}.cp")
    yield f"{section}: veomni.* torchtitan.*", unneeded("it belongs to another of verl's engines")
    yield f"{section}: profiler.*", _PROFILER
    yield f"{section}: qat.enable", _lacks("quantisation")
    yield f"{section}: qat.*", _PART
    yield f"{section}: entropy_checkpointing entropy_from_logits_* pad_to_length rollout_n nccl_timeout", _SPEED
    yield f"{section}: use_fused_kernels use_prefix_grouper use_remove_padding use_torch_compile", _SPEED


def _replay(mode: Any, given: Given) -> Fate:
    if mode == "R3":
        return Translated("actor.moe.replay_routing", True)
    return only("disabled", otherwise="only the sampler's routing (R3) can be replayed")(mode, given)


def _recompute(role: str) -> Rule:
    return _SPEED if role == "ref" else to(f"{role}.recompute", lambda granularity, given: True)


def _model(section: str, role: str) -> Entries:
    yield f"{section}: path", to("model.path" if role == "actor" else "critic.model.path")
    yield f"{section}: enable_gradient_checkpointing", to(f"{role}.recompute")
    yield f"{section}: lora_rank lora.rank lora_adapter_path lora.adapter_path", _lacks("LoRA")
    yield f"{section}: mtp.enable", _lacks("multi-token prediction")
    yield f"{section}: lora.* lora_alpha target_modules exclude_modules mtp.*", _PART
    yield f"{section}: override_config.*dropout override_config.*pdrop", _lacks("dropout")
    yield f"{section}: override_config.attn_implementation", _SPEED
    folder = only({}, otherwise="all comes from the model's folder, so make the change in a copy of that")
    yield f"{section}: override_config* hf_config_path tokenizer_path custom_chat_template external_lib", folder
    yield f"{section}: trust_remote_code", unneeded("no code from a model's folder is run")
    yield f"{section}: enable_activation_offload use_* fused_kernel_options.* tiled_mlp.*", _SPEED


def _rollout() -> Entries:
    for leaf in "n temperature top_k top_p gpu_memory_utilization max_num_seqs".split():  # noqa: SIM905
        yield f"{ROLLOUT}: {leaf}", to(f"rollout.{leaf}")
    for leaf in ("n", "temperature", "top_k", "top_p"):
        yield f"{ROLLOUT}.val_kwargs: {leaf}", to(f"rollout.val_kwargs.{leaf}")
    yield f"{ROLLOUT}: val_kwargs.do_sample", unneeded("the temperature decides, as in verl 0.9.1")
    yield f"{ROLLOUT}: tensor_model_parallel_size", to("rollout.tp")
    tp = f"{ROLLOUT}.tensor_model_parallel_size"
    yield f"{ROLLOUT}: expert_parallel_size", to("rollout.ep", lambda size, given: max(size // given.get(tp, 1), 1))
    yield f"{ROLLOUT}: prompt_length", to("data.max_prompt_length")
    yield f"{ROLLOUT}: response_length", to("data.max_response_length")
    yield f"{ROLLOUT}: do_sample", only(True, otherwise="PPO learns from samples")
    yield f"{ROLLOUT}: ignore_eos", only(False, otherwise="a response always ends at EOS")
    yield f"{ROLLOUT}: dtype", _BF16
    yield f"{ROLLOUT}: seed", _SEED
    yield f"{ROLLOUT}: quantization", _lacks("quantisation")
    yield f"{ROLLOUT}: over_sample_rate", _lacks("over-sampling")
    turns = _lacks("tools or further turns", "single_turn_agent")
    yield f"{ROLLOUT}: multi_turn.enable agent.default_agent_loop agent.agent_loop_config_path", turns
    yield f"{ROLLOUT}: multi_turn.* agent.* quantization_config_file qat* mtp* enable_rollout_routing_replay", _PART
    yield f"{ROLLOUT}: profiler.* trace.* prometheus.*", _PROFILER
    yield f"{ROLLOUT}: name mode nnodes n_gpus_per_node data_parallel_size pipeline_model_parallel_size", _SERVER
    yield f"{ROLLOUT}: enable_chunked_prefill enable_prefix_caching enforce_eager cudagraph_capture_sizes", _SERVER
    yield f"{ROLLOUT}: free_cache_engine engine_kwargs* checkpoint_engine.* disaggregation.* load_format", _SERVER
    yield f"{ROLLOUT}: max_model_len max_num_batched_tokens layered_summon multi_stage_wake_up logprobs_mode", _SERVER
    yield f"{ROLLOUT}: calculate_log_probs disable_log_stats full_determinism moe_load_balance_* limit_images", _SERVER
    yield f"{ROLLOUT}: router_config_path scheduling_policy skip_tokenizer_init update_weights_bucket_*", _SERVER
    yield f"{ROLLOUT}: log_prob_*", unneeded("the actor has one token limit for all its passes")


def _data() -> Entries:
    for leaf in ("train_files", "val_files", "prompt_key", "train_batch_size", "shuffle", "filter_overlong_prompts"):
        yield f"data: {leaf}", to(f"data.{leaf}")
    for part in ("prompt", "response"):
        yield f"data: max_{part}_length", to(f"data.max_{part}_length")
    yield "data: truncation", _truncation
    yield "data: seed", to("trainer.seed")
    yield "data: reward_fn_key", only("data_source", otherwise="the column must be named data_source")
    yield "data: train_max_samples val_max_samples", only(-1, otherwise="all rows are used, so write a shorter file")
    yield (
        "data: gen_batch_size",
        lambda size, given: _lacks("over-sampling", given.get("data.train_batch_size"))(size, given),
    )
    yield "data: custom_cls.path sampler.class_path datagen.path", _lacks("custom data set or sampler class")
    yield "data: tool_config_path function_tool_path", _lacks("tools or further turns")
    folder = only({}, otherwise="all comes from the model's folder, so make the change in a copy of that")
    yield "data: tokenizer apply_chat_template_kwargs*", folder
    yield "data: mm_processor_kwargs", to("model.processor_kwargs")
    yield "data: image_key", renamed("data.image_key", images="image")
    yield "data: custom_cls.name sampler.class_name datagen.name video_key audio_key image_patch_size", _PART
    yield "data: val_batch_size validation_shuffle", unneeded("validation takes all its rows at once")
    yield "data: dataloader_num_workers filter_overlong_prompts_workers return_* use_shm trust_remote_code", _SPEED


def _truncation(side: Any, given: Given) -> Fate:
    if switch(given, "data.filter_overlong_prompts"):
        return Unneeded("overlong prompts are dropped")
    if side == "error":
        return Translated("data.filter_overlong_prompts", False)
    return Refused("a prompt is never cut; data.filter_overlong_prompts=true drops those that are too long")


def _reward() -> Entries:
    for section in ("custom_reward_function", "reward.custom_reward_function"):

        def named(file: Any, given: Given, section: str = section) -> str:
            return f"{file}:{given.get(f'{section}.name') or 'compute_score'}"

        yield f"{section}: path", to("reward.function", named)
        yield f"{section}: name", unneeded("it goes with the path")
        yield f"{section}: reward_kwargs", to("reward.function_kwargs")
    switches = "reward_model.enable", "reward.reward_model.enable"
    path = when(lambda given: any(switch(given, key) for key in switches), to("reward.model.path"), "it is not enabled")
    paths = "reward_model.model.path", "reward.reward_model.model_path"

    def enabled(on: Any, given: Given) -> Fate:
        missing = on and not any(given.get(key) for key in (*paths, "reward.model.path"))
        return Refused(f"it needs {paths[0]}") if missing else Unneeded("reward.model.path is its switch")

    yield f": {' '.join(paths)}", path
    yield f": {' '.join(switches)}", enabled
    manager = only("naive", "prime", "dapo", otherwise="write it as a class for reward.manager")
    yield ": reward_model.reward_manager reward.reward_manager.name", manager
    yield ": reward.reward_manager.module.path reward_model.reward_loop_module_path", manager
    yield ": reward*.reward_kwargs.overlong_buffer_cfg.enable", manager
    yield ": sandbox_fusion.url reward*.sandbox_fusion.url", _lacks("sandbox; call it from your reward function")
    yield ": reward.reward_manager.* reward_model.reward_loop_* sandbox_fusion.* reward*.sandbox_fusion.*", _PART
    yield ": reward*.reward_kwargs.overlong_buffer_cfg.* reward*.reward_kwargs.max_resp_len", _PART
    yield ": reward.num_workers reward_model.num_workers", unneeded("reward.workers sets each rank's processes")
    sizes = unneeded("the reward model follows the actor's layout, or reward.model.*")
    for section in ("reward_model", "reward.reward_model"):
        yield f"{section}: rollout.* enable_resource_pool nnodes n_gpus_per_node model.* megatron.*", sizes
    yield "reward_model: strategy micro_batch_size* use_dynamic_bsz forward_max_token_len_per_gpu", sizes
    yield "reward_model: ulysses_sequence_parallel_size launch_reward_fn_async", sizes


def _trainer() -> Entries:
    for leaf in "total_epochs critic_warmup save_freq test_freq val_before_train val_only".split():  # noqa: SIM905
        yield f"trainer: {leaf}", to(f"trainer.{leaf}")
    for leaf in ("project_name", "experiment_name"):
        yield f"trainer: {leaf}", to(f"trainer.{leaf}")
    yield "trainer: total_training_steps", to("trainer.total_steps")
    yield "trainer: default_local_dir", to("trainer.output_dir")
    yield "trainer: max_actor_ckpt_to_keep", to("trainer.keep_checkpoints")
    yield "trainer: rollout_data_dir", to("trainer.save_rollouts", lambda folder, given: True)
    yield "trainer: logger", _loggers
    yield "trainer: resume_mode", _resume_mode
    yield "trainer: resume_from_path", only(otherwise="merge verl's checkpoint into a model, and start from that")
    yield "trainer: default_hdfs_dir checkpoint_callback_class", _lacks("upload of checkpoints")
    yield (
        "trainer: max_critic_ckpt_to_keep del_local_ckpt_after_load remove_previous_* esi_redundant_time",
        _CHECKPOINTS,
    )
    yield "trainer: log_val_generations validation_data_dir", unneeded("samples.jsonl has a few of each validation")
    yield "trainer: nnodes n_gpus_per_node", _count_of_machines
    yield "trainer: device", unneeded("it trains on GPUs if there are any")
    yield "trainer: v1.trainer_mode", _lacks("asynchronous training", "sync")
    yield "trainer: v1.sampler.custom_sampler.path", _lacks("custom data set or sampler class")
    yield "trainer: balance_batch use_v1 use_legacy_worker_impl v1.*", _SPEED
    yield ": trainer.ray_* ray_kwargs.* ray_init.* transfer_queue.*", _RAY
    yield ": global_profiler.* trainer.profile_* trainer.npu_profile.*", _PROFILER
    yield ": distillation.enabled", _lacks("distillation")
    yield ": skip.*.enable", _lacks("replay of stored rollouts")
    yield ": distillation.* skip.*", _PART


def _loggers(names: Any, given: Given) -> Fate:
    names = names if isinstance(names, list) else [names]
    lacking = [name for name in names if name not in ("console", "tensorboard", "file", "wandb")]
    left_out = f"; there is no logger for {', '.join(lacking)}" * bool(lacking)
    if "wandb" in names and has_wandb():
        return Translated("trainer.wandb", True, left_out[2:])
    left_out += "; wandb is left out, since it is not installed" * ("wandb" in names)
    return Unneeded(f"the console, metrics.jsonl and TensorBoard always get the metrics{left_out}")


def _count_of_machines(count: Any, given: Given) -> Fate:
    if count is None or (isinstance(count, int) and count > 0):
        return Unneeded("torchrun's --nnodes and --nproc_per_node set the ranks; without torchrun there is one")
    return Refused("it must be a whole number above 0")


def _resume_mode(mode: Any, given: Given) -> Fate:
    if mode == "auto" or (mode == "disable" and not given.get("trainer.default_local_dir")):
        return Unneeded("an unfinished run in trainer.output_dir resumes")
    return Refused("an unfinished run in trainer.output_dir always resumes; name a new folder to start anew")


def _entries() -> Entries:
    yield ": *_target_ hydra.* model_engine", unneeded("it wires up verl's own classes and files")
    yield from _algorithm()
    yield from _data()
    yield from _rollout()
    yield from _reward()
    yield from _trainer()
    yield from _training(ACTOR, "actor")
    yield from _layout(ACTOR, "actor", "fsdp_config")
    yield from _model(MODEL, "actor")
    yield from _training("critic", "critic")
    yield from _layout("critic", "critic", "fsdp model.fsdp_config")
    yield from _model("critic.model", "critic")
    yield "critic: forward_*", unneeded("the critic has one token limit for all its passes")
    yield from _layout(REF, "ref", "fsdp_config")
    yield f"{REF}: strategy", _strategy("ref")
    yield f"{REF}: log_prob_max_token_len_per_gpu", to("ref.ppo_max_token_len_per_gpu")
    yield f"{REF}: log_prob_* optim.*", unneeded("the reference follows the actor's token limit, and is frozen")
    yield "actor_rollout_ref: hybrid_engine", only(True, otherwise="generation runs on the actor's ranks")
    yield "actor_rollout_ref: nccl_timeout", unneeded("trainer.timeout ends a job that makes no progress")


@cache
def table() -> list[tuple[str, Rule]]:
    """Each pattern of keys, with its rule."""
    parts = ((keys.partition(":"), rule) for keys, rule in _entries())
    return [(f"{section}.{leaf}".lstrip("."), rule) for (section, _, leaves), rule in parts for leaf in leaves.split()]


def rule_for(key: str) -> Rule | None:
    return next(
        (rule for pattern, rule in table() if pattern == key or ("*" in pattern and fnmatchcase(key, pattern))), None
    )
