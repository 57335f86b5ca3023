"""Loading the settings: what is refused, what draws a warning, and what a task's parts leave unused."""

from pathlib import Path

import pytest

from megarlhf import UserError
from megarlhf.config.checks import check_combinations
from megarlhf.config.experiments import CONF
from megarlhf.config.load import compose_config, load_config
from megarlhf.config.reference import markdown_table
from megarlhf.config.roles import roles_of
from megarlhf.config.schema import DEFAULTS, within
from megarlhf.config.tasks import TASKS, Part, TaskSpec
from megarlhf.config.unused_settings import check_unused_settings, find_unused_settings

BASE = ["model.path=m", "data.train_files=a.jsonl"]


@pytest.mark.parametrize("name", sorted(file.stem for file in CONF.glob("experiment/*.yaml")))
def test_every_shipped_experiment_loads_with_all_settings_in_effect(name, caplog):
    assert load_config([f"+experiment={name}"]).data.val_files
    assert not caplog.text


def test_the_3d_recipe_extends_the_plain_one_and_roles_follow_the_actor():
    config = load_config(["+experiment=qwen7b_3d", "ref.parallel.pp=1"])
    roles = [role.settings for role in roles_of(config).values()]
    assert [(role.parallel.tp, role.parallel.pp) for role in roles] == [(4, 2), (4, 2), (4, 1)]
    assert all(role.offload for role in roles)
    assert (config.rollout.tp, config.rollout.n, config.critic.ppo_mini_batch_size) == (4, 4, 256)
    assert (config.critic.model.path, config.critic.optim.lr) == ("Qwen/Qwen2-7B-Instruct", 1e-5)
    assert config.data.val_files == "hf://datasets/openai/gsm8k/main/test-00000-of-00001.parquet"


def test_a_local_training_file_brings_its_own_test_split_or_none(tmp_path):
    overrides = ["+experiment=qwen7b", f"data.train_files={tmp_path}/train.jsonl"]
    assert load_config(overrides).data.val_files is None
    (tmp_path / "test.jsonl").touch()
    assert load_config(overrides).data.val_files == f"{tmp_path}/test.jsonl"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("actor.optim.lrr=1", r"Did you mean actor\.optim\.lr\? The keys under actor\.optim: lr, lr_warmup_steps"),
        ("+actor.clip=1", r"Unknown setting actor\.clip\."),
        ("trainr.seed=1", r"Did you mean trainer\.seed\? The keys at the top: task, model"),
        ("actor.parallel={tpp:2}", r"Unknown setting actor\.parallel\.tpp"),
        ("rollout.n", "Write key=value"),
        ("+experiment=qwen", "Choose from: deepseek_v3, demo, distill_demo, dpo_demo, .*, qwen0_5b, qwen3_30b_a3b, "),
        ("rollout.n=four", r"rollout\.n is not valid: .*'four'"),
        ("rollout.n=null", r"rollout\.n is not valid"),
        ("rollout.temperature=0", "must be above 0"),
        ("actor.optim.lr=nan", "must be at least 0"),
        ("actor.optim.betas=[0.9]", "two numbers"),
        ("algorithm.kl_penalty=k3", "Choose from: kl, abs, mse, low_var_kl"),
        ("algorithm.adv_estimator=grpo", r"Set rollout\.n to 2"),
        ("algorithm.kl_ctrl.horizon=100", "Set it above 204"),
        ("actor.ppo_max_token_len_per_gpu=1000", "Raise it to 1024"),
        ("model.path=null", r"model\.path is not set"),
        ("reward.function=gsm8k reward.model.path=r", "both set"),
        ("algorithm.adv_estimator=rloo rollout.n=2 critic.optim.lr=1", "no effect, because .*rloo has no critic"),
        ("algorithm.kl_ctrl.type=fixed algorithm.kl_ctrl.horizon=5000", "no effect, because .* is fixed"),
        ("algorithm.kl_ctrl.type=fixed algorithm.kl_ctrl.target_kl=1 guard.stop_kl=3", "is fixed, and the guard's"),
        ("algorithm.kl_ctrl.kl_coef=0 algorithm.kl_ctrl.target_kl=1", "is 0, and no KL is measured"),
        ("actor.kl_loss_type=mse", r"no effect, because actor\.kl_loss_coef is 0"),
        ("algorithm.kl_ctrl.kl_coef=0 ref.offload=true", "no KL term uses the reference"),
        ("trainer.test_freq=5", r"data\.val_files is not set"),
        ("task=rm", "Choose from: ppo, offline_ppo, reward_model, dpo, sft"),
        ("task=dpo critic.optim.lr=1", "no effect, because task is dpo"),
        ("task=reward_model reward.function=gsm8k", "no effect, because task is reward_model"),
        ("task=offline_ppo rollout.n=4", "no effect, because task is offline_ppo"),
        ("task=offline_ppo algorithm.kl_penalty=abs", "no effect, because task is offline_ppo"),
        ("task=offline_ppo algorithm.offline.reward=scores reward.function=gsm8k", "reward is not manager"),
        ("task=sft rollout.top_k=4", "no validation samples"),
        ("algorithm.dpo_beta=1", "no effect, because task is ppo"),
        ("algorithm.ranking_prior=1", "no rewards are fitted to a ranking"),
        ("reward.manager=best", "Choose from: function, model, mix, ranking, or file.py:Class"),
        ("reward.manager=ranking", r"Set rollout\.n to 2"),
        ("reward.manager=mix reward.function=gsm8k", r"Set reward\.model\.path"),
        ("reward.manager=mix reward.model.path=r reward.weights.model=inf", "finite number"),
        ("reward.judge=a.py:b", "Set reward.manager=ranking"),
        ("reward.weights.model=2", "no built-in manager adds"),
        ("reward.manager_kwargs={a:1}", "not a class of your own"),
        ("trainer.val_only=true", r"Set data\.val_files"),
        ("actor.ppo_mini_batch_size=2000", "is only 1024"),
    ],
)
def test_bad_settings_get_one_line(overrides, message):
    with pytest.raises(UserError, match=message) as error:
        load_config(BASE + overrides.split())
    assert "\n" not in str(error.value)


def test_a_recipes_setting_that_an_override_disables_is_reported(caplog):
    assert "critic" not in roles_of(load_config(["+experiment=tiny", "algorithm.adv_estimator=grpo"]))
    assert "critic.optim.lr has no effect" in caplog.text


@pytest.mark.parametrize(
    "overrides",
    [
        "algorithm.kl_ctrl.type=fixed",
        "algorithm.kl_ctrl.kl_coef=0 actor.kl_loss_coef=0.1",
        "algorithm.kl_ctrl.kl_coef=0 task=offline_ppo",
    ],
)
def test_target_kl_sets_the_warning_level_where_no_controller_aims_at_it(overrides, caplog):
    config = load_config([*BASE, *overrides.split(), "algorithm.kl_ctrl.target_kl=1"])
    assert config.kl_warning_threshold == 2
    assert not caplog.text


def test_val_only_names_the_training_settings_in_one_warning(caplog):
    training = ["actor.optim.lr=5", "critic.grad_clip=2", "rollout.n=4", "guard.stop_kl=1", "trainer.total_steps=9"]
    validation = ["trainer.val_only=true", "data.val_files=b.jsonl", "rollout.max_num_seqs=8", "trainer.seed=3"]
    config = load_config(BASE + training + validation)
    check_unused_settings(config)  # as a run does again, once it has read the data
    keys = ", ".join(override.partition("=")[0] for override in training)
    assert caplog.messages == [f"No effect, because trainer.val_only is true: {keys}."]


def test_val_only_warns_once_beside_a_recipe_and_not_at_all_beside_defaults(caplog):
    load_config([*BASE, "trainer.val_only=true", "data.val_files=b.jsonl"])
    assert not caplog.messages
    load_config(["+experiment=tiny", "trainer.val_only=true"])
    (message,) = caplog.messages
    assert "actor.optim.lr" in message and "\n" not in message


@pytest.mark.parametrize(
    ("others", "override", "reason"),
    [
        ("", "trainer.val_before_train=false", "data.val_files is not set"),
        ("", "actor.parallel.sequence_parallel=false", "every role's tp is 1"),
        ("algorithm.kl_ctrl.kl_coef=0", "algorithm.kl_ctrl.type=fixed", "algorithm.kl_ctrl.kl_coef is 0"),
        ("algorithm.kl_ctrl.kl_coef=0", "guard.window=9", "no KL is measured"),
        ("guard.rollback_kl=1 guard.max_rollbacks=0", "guard.lr_factor=0.5", "guard.max_rollbacks is 0"),
        ("task=sft data.val_files=b.jsonl", "rollout.top_k=4", "only validation samples, and it is greedy"),
    ],
)
def test_an_unused_setting_that_a_release_accepted_gets_a_warning(others, override, reason, caplog):
    load_config([*BASE, *others.split(), override])
    assert caplog.messages == [f"No effect, because {reason}: {override.partition('=')[0]}."]


def test_a_new_tasks_unused_settings_follow_from_its_parts(monkeypatch):
    spec = TaskSpec("best_of_n.BestOfN", Part.GENERATOR, Part.REWARDS, Part.ACTOR, Part.SFT_LOSS)
    monkeypatch.setitem(TASKS, "best_of_n", spec)
    used = "rollout.n=4 rollout.temperature=0.7 rollout.top_k=5 reward.function=gsm8k reward.timeout=5"
    config = compose_config([*BASE, *used.split(), "actor.loss_agg_mode=seq-mean-token-sum"])
    config.task = "best_of_n"
    check_combinations(config, needs_data=True)
    check_unused_settings(config)

    not_of_task = [unused.key for unused in find_unused_settings(config) if unused.reason == "task is best_of_n"]
    unused_keys = {key for key in DEFAULTS if any(within(key, section) for section in not_of_task)}
    of_ppo_loss = {"rollout.tokens_per_step", "rollout.max_staleness"}  # only that loss corrects for stale tokens
    assert {key for key in unused_keys if key.startswith(("rollout.", "reward."))} == of_ppo_loss
    assert unused_keys >= {key for key in DEFAULTS if key.startswith(("critic.", "actor.clip_", "actor.kl_loss_"))}
    assert unused_keys >= {key for key in DEFAULTS if key.startswith("algorithm.")} - {"algorithm.ranking_prior"}
    assert unused_keys >= {"actor.policy_loss", "guard.stop_kl", "trainer.critic_warmup", "trainer.val_generate"}

    config.actor.clip_ratio = 0.1
    config.command_line_keys.append("actor.clip_ratio")
    with pytest.raises(UserError, match="clip_ratio would have no effect, because task is best_of_n"):
        check_unused_settings(config)


@pytest.mark.parametrize(
    ("typed", "read"),
    [("~/a.jsonl", "~/a.jsonl"), ("données/d=1 (2).jsonl", "données/d=1 (2).jsonl"), ("[~/a, b]", ["~/a", "b"])],
)
def test_paths_need_no_quotes(typed, read):
    assert load_config([*BASE, f"data.train_files={typed}"]).data.train_files == read


@pytest.mark.parametrize("header", ["# @package _global_\n", ""])
def test_a_users_own_experiment(tmp_path, header):
    (tmp_path / "experiment").mkdir()
    file = tmp_path / "experiment/mine.yaml"
    file.write_text(f"{header}defaults: [tiny, _self_]\nrollout: {{n: 7}}\n")
    config = load_config(["+experiment=mine"], str(tmp_path))
    assert (config.rollout.n, config.model.random_weights) == (7, True)
    for text, message in [("rollout: {m: 7}", r"Unknown setting rollout\.m"), ("rollout: {n: 7", "mine.yaml")]:
        file.write_text(header + text)
        with pytest.raises(UserError, match=message):
            load_config(["+experiment=mine"], str(tmp_path))


def test_the_manual_lists_the_schema():
    """To update it, paste the output of `python -m megarlhf.config.reference`."""
    assert markdown_table() in (Path(__file__).parents[2] / "docs/configuration.md").read_text()
