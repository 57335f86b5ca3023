"""`--from-verl` tells the truth about each key: those of verl's files and classes, and those of Megatron's configs."""

import ast
import logging
import re
from dataclasses import fields
from fnmatch import fnmatchcase
from functools import cache

import pytest
import yaml

from megarlhf import UserError
from megarlhf.config.load import load_config
from megarlhf.config.schema import DEFAULTS
from megarlhf.config.verl.recipe import read_recipe
from megarlhf.config.verl.rules import Differs, PartOf, Refused, Translated, Unneeded
from megarlhf.config.verl.trainers import PPO
from megarlhf.config.verl.translate import translate
from tests.support.verl import config_folder

A = "actor_rollout_ref"
MCORE = f"{A}.actor.megatron.override_transformer_config"
OPTIM = f"{A}.actor.optim"
VLLM = f"{A}.rollout.engine_kwargs.vllm"
BASE = [f"{A}.model.path=m", "data.train_files=a.jsonl", "data.val_files=b.jsonl"]
# Turns on all that a key may depend on, so that none is passed over because its feature is off.
ALL_ON = {
    "algorithm.use_kl_in_reward": True,
    f"{A}.rollout.multi_turn.function_tool_path": "t.py",
    "algorithm.rollout_correction.rollout_is": "token",
    f"{A}.actor.use_kl_loss": True,
    "reward.reward_model.enable": True,
    "reward.reward_model.model_path": "r",
    "custom_reward_function.path": "f.py",
    "reward.custom_reward_function.path": "f.py",
    **{f"{optim}.lr_decay_style": "cosine" for optim in (OPTIM, "critic.optim")},
    **{f"{optim}.lr_warmup_steps": 5 for optim in (OPTIM, "critic.optim")},
    **{f"{optim}.use_precision_aware_optimizer": True for optim in (OPTIM, "critic.optim")},
}


@cache
def verls_defaults():
    files = sorted(config_folder().glob("_generated_ppo_*trainer.yaml"))
    return {key: value for file in files for key, value in read_recipe(str(file), []).values.items()}


def changed(value):
    """Return another value of the same kind."""
    if isinstance(value, bool):
        return not value
    return value + 3 if isinstance(value, int | float) else "other"


def outcome_of(key, value, others=None):
    """Apply a key's rule. A value that a rule cannot read is refused."""
    try:
        return PPO.table.rule_for(key)(value, {**(others or {}), key: value})
    except (TypeError, ValueError, AttributeError):
        return Refused("of the wrong type")


def words(text):
    return re.compile("|".join(text.split()))


@pytest.mark.slow
def test_every_key_of_verls_files_has_a_rule():
    keys = verls_defaults()
    assert len(keys) > 1000 and not [key for key in keys if not (PPO.table.rule_for(key) or PPO.table.is_section(key))]
    # And each key that is translated by its name is verl's: of this release, or one of these older ones.
    older = ("*grad_offload", "*.megatron.offload_policy", "*.megatron.ulysses*", "critic.model.fsdp_config.*")
    older += ("*.optim.grad_clip",)
    older += ("*.rollout.stop*", "*.rollout_correction.*", "algorithm.rollout_is*", "*.tis_imp_ratio_cap")
    older += ("*.policy_loss.tau_*", "*.ref.model.path")
    added = ("*.reward_kwargs", "*.override_*_config.*", "data.*_kwargs")  # mappings that verl leaves open
    for pattern in PPO.table.rules:
        if pattern not in keys and not any(fnmatchcase(pattern, other) for other in (*older, *added)):
            assert not isinstance(outcome_of(pattern, 1, ALL_ON), Translated), pattern


def test_every_field_of_verls_config_classes_has_a_rule():
    """These can be given with `+`, whether or not verl's files list them."""
    sections = {
        "RolloutConfig": f"{A}.rollout",
        "AgentLoopConfig": f"{A}.rollout.agent",
        "MultiTurnConfig": f"{A}.rollout.multi_turn",
        "AlgoConfig": "algorithm",
        "McoreEngineConfig": f"{A}.actor.megatron",
        "FSDPEngineConfig": f"{A}.actor.fsdp_config",
        **dict.fromkeys(("ActorConfig", "FSDPActorConfig", "McoreActorConfig"), f"{A}.actor"),
        **dict.fromkeys(("OptimizerConfig", "FSDPOptimizerConfig", "McoreOptimizerConfig"), OPTIM),
        **dict.fromkeys(("CriticConfig", "FSDPCriticConfig", "McoreCriticConfig"), "critic"),
    }
    filled_by_verl = ("engine", "model_config", "global_batch_info", "layer_name_map")
    keys = [
        f"{sections[node.name]}.{line.target.id}"
        for file in (*config_folder().glob("*.py"), *config_folder().glob("../../workers/config/*.py"))
        for node in ast.parse(file.read_text()).body
        if isinstance(node, ast.ClassDef) and node.name in sections
        for line in node.body
        if isinstance(line, ast.AnnAssign) and line.target.id not in filled_by_verl
    ]
    assert len(keys) > 200 and not [key for key in keys if not (PPO.table.rule_for(key) or PPO.table.is_section(key))]


def test_no_rule_takes_one_of_our_keys_elsewhere():
    switches = {"algorithm.use_kl_in_reward": True, "algorithm.filter_groups.enable": True}
    for key in DEFAULTS:
        if PPO.table.rule_for(key):
            value = {"strategy": "fsdp2", "betas": [0.8, 0.9], "adv_estimator": "gae"}.get(key.rpartition(".")[2], 1)
            assert outcome_of(key, value, switches)[:2] == (key, value), key


# What may be passed over at any value, told by the key's name alone.
ABOUT_SPEED_OR_LOGS = words(r"""
    offload parallel fus(ed|ion) pad_ padding compile chunk checkpointing prefetch micro_batch dynamic_bsz token_len
    workers use_shm use_liger tiled_mlp fsdp_size reshard wrap_policy orig_params no_sync determinism mbridge
    distributed_optimizer megatron_fsdp precision_aware prefix_ cudagraph eager cache_engine checkpoint_engine
    disaggregation load_format summon wake_up scheduling router_config tokenizer_init batched_tokens num_seqs
    gpu_memory limit_images nnodes gpus_per_node resource_pool timeout profile trace prometheus log_ logger metrics
    calculate_ ray_ transfer_queue balance_batch use_v1 device ckpt checkpoint\. redundant_time val_batch_size
    validation_shuffle return_ remote_code rollout\.(name|mode|mtp) rollout_n recompute_ attention_backend
    seqlen_per sanity_check inflight a2a_ lora\.merge inference\.(name|\w+_length|max_model_len) num_replicas
""")
NEEDS_A_REFUSED_SWITCH = words(r"""
    \.mtp\. \.qat\. quantization_config muon_ layer_wise lr_wsd_ turbo_config
    \.veomni\. \.torchtitan\. decay_type min_lr_factor lr_decay_ratio lr_min lr_start _cov_ ppo_kl_coef dro_beta
    pf_ppo\. topk log_prob_min_clamp lora\.(dropout_position|freeze_) ^skip\. _async\. off_policy
    (custom_cls|custom_sampler|custom_async_server)\.name sandbox_fusion\. manager\.module\. reward_loop_(module|class)
    resume_from_path
""")
NOT_READ_BY_VERL = words(r"""
    val_kwargs\.do_sample total_training_steps weight_decay_incr_style (record|replay)_file routing_replay
    ^actor_rollout_ref\.ref\.(optim\.|.*(seed|forward_only)) reward_model\.rollout\.(n|seed|temperature|top_[kp])$
    reward_model\.rollout\.(do_sample|ignore_eos|\w+_length|max_model_len) reward_model\.(enable|model\.trust)
    ^critic\.model\.(tokenizer_path|custom_chat_template) num_repeat_rollouts
    teacher_key teacher_model\.key distillation_loss\.clip_ratio$
""")


@pytest.mark.slow
def test_a_changed_key_of_verls_is_passed_over_only_if_it_cannot_change_the_result():
    switches = ("distillation.enabled", "distillation.distillation_loss.use_policy_gradient")
    all_on = ALL_ON | dict.fromkeys((*switches, "algorithm.filter_groups.enable"), True)
    lora_ranks = [{f"{A}.model.{rank}": 8, f"critic.model.{rank}": 8} for rank in ("lora_rank", "lora.rank")]
    passed_over = [
        key
        for key, value in verls_defaults().items()
        if PPO.table.rule_for(key)
        and all(isinstance(outcome_of(key, changed(value), all_on | lora), Unneeded) for lora in ({}, *lora_ranks))
    ]
    as_we_do = words("freeze_vision_tower (actor|critic)\\.shuffle critic\\.enable")  # changed, these ask for our way
    kinds = (ABOUT_SPEED_OR_LOGS, NEEDS_A_REFUSED_SWITCH, NOT_READ_BY_VERL, as_we_do)
    assert len(passed_over) > 500 and not [key for key in passed_over if not any(kind.search(key) for kind in kinds)]


@pytest.mark.slow
def test_a_changed_field_of_megatrons_is_passed_over_only_if_it_cannot_change_the_result():
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.transformer import MLATransformerConfig

    harmless = words(r"""
        parallel pipeline comm overlap p2p wgrad offload recompute fus(ed|ion) cuda_graph initializ init_ meta_device
        infer flash_decode prefill deepep hybridep dispatcher grouped_gemm logg log_ barrier backend _impl$ rng_tracker
        deterministic batch_invariant layer_norm$ activation_checkpoints saved_activations transpose_cache
        clone_scatter variable_seq vp_stage seqlen_per extended_tp symmetric te_activation softmax_in_fp32
        layer_scaling reduced_precision_matmul per_token_loss fsdp sharding bucket nccl align_param check_for
        distributed_optimizer average_in reduce_scatter pin_cpu remainders precision_aware
    """)
    of_a_refused_switch = words(
        "fp[48]_ _fp8 amax in_bf16 layers_bf16 padding_for mtp_ drop_policy to_capacity qk_clip_"
    )
    sections = {
        MCORE: MLATransformerConfig,
        f"{OPTIM}.override_optimizer_config": OptimizerConfig,
        f"{A}.actor.megatron.override_ddp_config": DistributedDataParallelConfig,
    }
    outcomes = {
        (section, entry.name): outcome_of(f"{section}.{entry.name}", changed(entry.default), ALL_ON)
        for section, kind in sections.items()
        for entry in fields(kind)
    }
    passed_over = [name for (_, name), outcome in outcomes.items() if isinstance(outcome, Unneeded)]
    assert {"bf16", "grad_reduce_in_fp32"} < set(passed_over)  # changed, these ask for our way
    passed_over = set(passed_over) - {"bf16", "grad_reduce_in_fp32"}
    assert len(outcomes) > 250 and not [
        name for name in passed_over if not (harmless.search(name) or of_a_refused_switch.search(name))
    ]
    assert not any(isinstance(outcome, Differs) for outcome in outcomes.values())


CHANGES_THE_RESULT = f"""
    {MCORE}.moe_z_loss_coeff=1e-3 {MCORE}.fp8=e4m3 {MCORE}.fp4=e2m1 {MCORE}.fp16=True {MCORE}.hidden_dropout=0.1
    {MCORE}.moe_expert_capacity_factor=1.0 {MCORE}.moe_router_topk=4 {MCORE}.moe_router_num_groups=null
    {MCORE}.moe_router_enable_expert_bias=False {MCORE}.moe_router_dtype=fp64 {MCORE}.moe_input_jitter_eps=0.01
    {MCORE}.moe_router_load_balancing_type=seq_aux_loss {MCORE}.mtp_num_layers=1 {MCORE}.of_a_later_release=1
    critic.megatron.override_transformer_config.fp8=hybrid {A}.ref.megatron.override_transformer_config.fp8=hybrid
    {A}.actor.megatron.override_mcore_model_config.moe_config.freeze_moe_router=True
    {A}.actor.megatron.override_ddp_config.grad_reduce_in_fp32=False {A}.model.override_config.rope_scaling=null
    {OPTIM}.override_optimizer_config.amsgrad=True {OPTIM}.override_optimizer_config.of_a_later_release_offload=1
    {OPTIM}.optimizer_impl=bitsandbytes.optim {OPTIM}.exp_avg_dtype=bf16 {A}.actor.fsdp_config.model_dtype=bf16
    {A}.actor.fsdp_config.mixed_precision.param_dtype=fp16
    {VLLM}.kv_cache_dtype=fp8 {VLLM}.quantization=fp8 {VLLM}.override_generation_config.min_p=0.1
    {A}.rollout.engine_kwargs.sglang.json_model_override_args=x {A}.rollout.max_model_len=600 {A}.rollout.qat.enable=1
    {A}.rollout.repetition_penalty=1.1 {A}.rollout.agent.agent_loop_manager_class=a.B {A}.actor._target_=a.B
    {A}.rollout.multi_turn.tool_config_path=t.yaml model_engine=veomni data.video_key=clips reward.max_rpm=60
    reward.reward_manager.source=importlib reward.reward_kwargs.overlong_buffer_cfg.enable=True
    reward_model.overlong_buffer.enable=True reward.reward_model.rollout.quantization=fp8
    ray_kwargs.ray_init.runtime_env.env_vars.JUDGE=strict
    custom_reward_function.path=pkg://a.b
""".split()


@pytest.fixture
def report_of(caplog):
    """Translate some overrides. Return the label of each key in the report, and the error, if any."""

    def run(*overrides):
        error = ""
        with caplog.at_level(logging.INFO, "megarlhf"):
            try:
                translate(None, [*BASE, *overrides])
            except UserError as refusal:
                error = str(refusal)
        return dict(reversed(pair) for pair in re.findall(r"^  ([a-z ]+): (\S+?)=", caplog.text, re.M)), error

    return run


def keys_of(overrides):
    return [override.partition("=")[0] for override in overrides]


def test_what_would_change_the_result_is_refused_by_verls_key(report_of):
    switches = [f"{key}={value}" for key, value in ALL_ON.items() if "custom" not in key]
    labels, error = report_of(*switches, *CHANGES_THE_RESULT)
    assert {key for key, label in labels.items() if label == "refused"} == set(keys_of(CHANGES_THE_RESULT))
    assert not [key for key in keys_of(CHANGES_THE_RESULT) if f" {key}: " not in error]


def test_a_feature_that_is_off_is_never_refused(report_of):
    off = f"""
        reward.reward_kwargs.overlong_buffer_cfg.enable=False reward.reward_kwargs.overlong_buffer_cfg.len=9
        reward_model.reward_kwargs.overlong_buffer_cfg.enable=False reward_model.overlong_buffer.enable=False
        {MCORE}.fp8=null {MCORE}.fp8_recipe=blockwise {MCORE}.moe_z_loss_coeff=0 {MCORE}.attention_dropout=0.0
        {MCORE}.moe_router_load_balancing_type=none {MCORE}.moe_aux_loss_coeff=0.01 {MCORE}.mtp_num_layers=0
        {OPTIM}.exp_avg_dtype=bf16 {OPTIM}.num_cycles=2 {OPTIM}.lr_warmup_init=1e-7 {A}.actor.kl_loss_type=k3+
        {A}.actor.router_replay.mode=disabled {A}.rollout.engine_kwargs.sglang.kv_cache_dtype=fp8_e5m2
        {A}.rollout.multi_turn.enable=False {A}.rollout.multi_turn.format=gpt-oss {A}.model.tokenizer_path=m
        {A}.ref.megatron.dtype=float16 critic.model.lora_rank=8 critic.loss_agg_mode=token-sum critic.optim.lr=-1
        algorithm.rollout_correction.rollout_is_batch_normalize=True reward.reward_model.rollout.quantization=fp8
        trainer.resume_from_path=x data.truncation=error
    """.split()
    context = "algorithm.adv_estimator=grpo", f"{A}.rollout.n=2", f"{A}.rollout.name=vllm"
    labels, error = report_of(*context, "data.filter_overlong_prompts=True", *off)
    assert not error and {labels[key] for key in keys_of(off)} == {"not needed"}


def test_the_keys_that_pick_the_kernels_and_caches_of_a_delta_net_are_passed_over(report_of):
    keys = f"""
        {MCORE}.use_triton_gdn=False {MCORE}.use_ascend_gdn=True {MCORE}.use_naive_l2norm=True
        {VLLM}.gdn_prefill_backend=triton {VLLM}.mamba_cache_mode=align
        {A}.rollout.engine_kwargs.sglang.mamba_scheduler_strategy=no_buffer
        {A}.actor.megatron.use_remove_padding=False
    """.split()
    labels, error = report_of(*keys)
    assert not error and {labels[key] for key in keys_of(keys)} == {"not needed"}


@pytest.mark.parametrize(
    ("filtering", "label", "drops_overlong_prompts"),
    [
        (["data.filter_overlong_prompts=True"], "not needed", True),
        (["data.filter_overlong_prompts=False"], "translated", False),
        ([], "translated", False),
    ],
)
def test_truncation_error_refuses_overlong_prompts_unless_they_are_filtered_first(
    report_of, filtering, label, drops_overlong_prompts
):
    overrides = ["data.truncation=error", *filtering]
    labels, error = report_of(*overrides)
    assert not error and labels["data.truncation"] == label
    config = load_config(translate(None, [*BASE, *overrides]).overrides)
    assert config.data.filter_overlong_prompts == drops_overlong_prompts


TEMPLATE = """{%- for m in messages %}\n{{ '<|' + m['role'] + "|>\\n" }}{{ m.content, }} = $5 \\ é\n{%- endfor %}\n"""


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("data.truncation=middle data.filter_overlong_prompts=False", {"data.truncation": "middle"}),
        ("data.truncation=left", {"data.truncation": "left"}),
        # In verl the filter comes first, and here truncation would.
        ("data.truncation=left data.filter_overlong_prompts=True", {"data.truncation": None}),
        (
            "+data.apply_chat_template_kwargs.enable_thinking=False +data.apply_chat_template_kwargs.effort=low",
            {"data.chat_template_kwargs": {"enable_thinking": False, "effort": "low"}},
        ),
        ("data.apply_chat_template_kwargs={}", {"data.chat_template_kwargs": None}),
        (
            "data.apply_chat_template_kwargs={chat_template:'{{a}}',b:1}",
            {"model.chat_template": "{{a}}", "data.chat_template_kwargs": {"b": 1}},
        ),
        (
            "data.apply_chat_template_kwargs={chat_template:'{{a}}',b:1} model.chat_template=t.jinja",
            {"model.chat_template": "t.jinja", "data.chat_template_kwargs": {"b": 1}},
        ),
        (f"{A}.model.tokenizer_path=chat critic.model.tokenizer_path=chat", {"model.chat_template": "chat"}),
        (f"{A}.model.tokenizer_path=m", {"model.chat_template": None}),
        (f"+{A}.rollout.stop=['</a>','7'] +{A}.rollout.stop_token_ids=[7]", {"rollout.stop": ["</a>", "7", 7]}),
        (f"+{A}.rollout.stop=</a> +{A}.rollout.include_stop_str_in_output=True", {"rollout.stop": ["</a>"]}),
        (f"+{A}.rollout.stop=[] +{A}.rollout.stop_token_ids=[0]", {"rollout.stop": [0]}),
    ],
)
def test_the_keys_for_templates_truncation_and_stops(overrides, expected):
    config = load_config(translate(None, [*BASE, *overrides.split()]).overrides)
    assert {key: config.get(key) for key in expected} == expected


def test_a_templates_text_arrives_as_it_was_written(tmp_path):
    (file := tmp_path / "a.yaml").write_text(yaml.safe_dump({A: {"model": {"custom_chat_template": TEMPLATE}}}))
    for source, overrides in ((str(file), []), (None, [f"{A}.model.custom_chat_template={TEMPLATE}"])):
        translation = translate(source, [*BASE, *overrides])
        assert load_config(translation.overrides).model.chat_template == TEMPLATE
        assert not [line for line in translation.report_lines() if "\n" in line]


def test_another_tokenizer_is_refused_if_not_even_its_template_would_count(report_of):
    labels, _ = report_of(f"{A}.model.tokenizer_path=chat", f"{A}.model.custom_chat_template={{{{a}}}}")
    assert labels[f"{A}.model.tokenizer_path"] == "refused"


def test_keys_that_take_effect_are_translated_or_said_to_differ(report_of):
    settings = {
        f"{MCORE}.moe_router_bias_update_rate=0.002": ("actor.moe.bias_update_rate", 0.002),
        "critic.megatron.override_transformer_config.moe_aux_loss_coeff=0.1": ("critic.moe.aux_loss_coef", 0.1),
        "trainer.validation_data_dir=v": ("trainer.save_val_rollouts", True),
        "trainer.max_actor_ckpt_to_keep=null": ("trainer.keep_checkpoints", None),
        f"{A}.rollout.seed=7": ("trainer.seed", 7),
        f"{OPTIM}.override_optimizer_config.adam_beta2=0.95": ("actor.optim.betas", [0.9, 0.95]),
        f"{A}.actor.clip_ratio_low=0.1": ("actor.clip_ratio", 0.1),
        f"{A}.actor.clip_ratio=0.3": ("actor.clip_ratio_high", 0.3),
        f"{A}.rollout.response_length=512": ("data.max_response_length", 512),
        "algorithm.use_kl_in_reward=True": ("algorithm.kl_ctrl.kl_coef", 0.001),
        "algorithm.rollout_correction.rollout_is=token": ("algorithm.correction.rollout_is", "token"),
        "algorithm.rollout_correction.rollout_is_threshold=3": ("algorithm.correction.weight_bounds", (None, 3)),
        "custom_reward_function.path=file://f.py": ("reward.function", "f.py:g"),
        "custom_reward_function.name=g": ("reward.function", "f.py:g"),
        "reward.reward_manager.name=rate_limited": ("reward.max_concurrent", 1),
        "trainer.total_training_steps=9": ("trainer.total_steps", 9),
    }
    differing = f"{A}.actor.shuffle=False", f"{A}.actor.data_loader_seed=8", "trainer.total_epochs=2"
    follower = f"{A}.ref.megatron.override_transformer_config=${{{MCORE}}}"
    overrides = [*settings, *differing, follower, "data.max_response_length=1024"]
    labels, _ = report_of(*overrides)
    config = load_config(translate(None, [*BASE, *overrides]).overrides)
    assert [config.get(key) for key, _ in settings.values()] == [value for _, value in settings.values()]
    assert {labels[key] for key in keys_of(settings)} == {"translated"}
    assert {labels[key] for key in keys_of(differing)} == {"differs"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        f"{A}.rollout.temperature=0 {A}.rollout.n=2.5 {OPTIM}.betas=0.9 trainer.total_training_steps=0",
        f"{A}.actor.ppo_max_token_len_per_gpu=100",
        f"{OPTIM}.betas=[0.9]",
        "custom_reward_function.path=f.py reward_model.enable=True reward_model.model.path=r",
    ],
)
def test_a_value_that_would_not_load_is_refused_and_not_printed_as_translated(report_of, overrides):
    labels, error = report_of(*overrides.split())
    expected = [key for key in keys_of(overrides.split()) if not key.startswith("reward_model.")]
    assert [key for key, label in labels.items() if label == "refused"] == expected
    assert not [key for key in expected if f" {key}: " not in error]


# For the keys at which 0.5 or 2 is not valid.
VALID = {
    "type": "adaptive",
    "strategy": "fsdp",
    "mode": "R3",
    "adv_estimator": "gae",
    "loss_agg_mode": "seq-mean-token-sum",
    "kl_penalty": "k2",
    "kl_loss_type": "abs",
    "betas": [0.8, 0.9],
    "top_p": 0.5,
    "truncation": "middle",
    "format": "qwen3_coder",
    "clip_ratio_c": 4,
    "rollout_is_threshold": 3,
    "loss_type": "reinforce",
    "loss_mode": "k2",
    "metric": "acc",
    "rollout_rs": "token_k2",
    "ppo_max_token_len_per_gpu": 99,
    "log_prob_max_token_len_per_gpu": 99,
}


@pytest.mark.slow
def test_every_key_that_is_translated_loads_with_its_value_in_effect():
    """All of verl's keys at once, each at a changed value that is valid."""
    given = {key: value for key, value in ALL_ON.items() if "reward_model" not in key}
    taken = {outcome_of(key, value, given)[0] for key, value in given.items()}
    for key, default in verls_defaults().items():
        if key in given or not PPO.table.rule_for(key):
            continue
        value = VALID.get(key.rpartition(".")[2], {float: 0.5, bool: True}.get(type(default), 2))
        outcome = outcome_of(key, value, given)
        if isinstance(outcome, Translated) and outcome.key not in taken:
            given[key] = value
            taken.add(outcome.key)
    overrides = [f"{key}={value}".replace(" ", "") for key, value in given.items()]
    translation = translate(None, [*overrides, *BASE])
    config = load_config(translation.overrides)
    outcomes = [outcome for outcome in translation.outcomes.values() if isinstance(outcome, Translated)]
    assert len(outcomes) > 80 and not [
        outcome for outcome in outcomes if str(config.get(outcome.key)) not in forms(outcome.value)
    ]
    parts = [outcome.key for outcome in translation.outcomes.values() if isinstance(outcome, PartOf)]
    assert parts and all(config.get(key) for key in parts)


def forms(value):
    """The ways in which a setting of another type prints the same value."""
    return {str(value), f"{value}.0"}


def test_a_later_error_names_the_key_that_a_setting_came_from():
    translation = translate(None, [*BASE, f"{A}.rollout.tensor_model_parallel_size=4"])
    assert translation.explain("rollout.tp=4 does not divide the 2 ranks.").endswith(
        f"ranks. rollout.tp comes from {A}.rollout.tensor_model_parallel_size=4."
    )
