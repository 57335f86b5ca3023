"""Rollout correction in whole runs on one process, with the real sampler; and the settings that it refuses."""

import logging
from contextlib import chdir

import pytest

from megarlhf import UserError
from megarlhf.config.load import load_config
from megarlhf.config.saved import config_to_yaml, read_saved_config
from megarlhf.config.schema import Config
from megarlhf.config.sections.rollout_correction import RolloutCorrectionConfig
from megarlhf.engine.base_role import Role
from tests.support import cases, small_run

KEY = "algorithm.rollout_correction"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A function from settings to the metrics of one step, and the number of its forward passes without backward."""
    forward, passes = Role.forward_own, []
    monkeypatch.setattr(Role, "forward_own", lambda *arguments: passes.append(1) or forward(*arguments))
    common = "trainer.total_steps=1 data.val_files=null algorithm.adv_estimator=rloo algorithm.kl_ctrl.kl_coef=0"

    def one_step(overrides, folder="run"):
        passes.clear()
        words = f"{common} {overrides} trainer.output_dir={folder}".replace("@", f"{KEY}.").split()
        return cases.run([*small_run.SETTINGS, *words])[0][-1], len(passes)

    with chdir(small_run.copy_inputs(tmp_path)):
        yield one_step


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "expected_passes"),
    [
        ("@rollout_is=sequence @rollout_rs=token_k2 @rollout_rs_threshold=1", 0),
        ("@rollout_is=token @rollout_is_batch_normalize=true", 1),
        ("@bypass_mode=true actor.ppo_epochs=2", 0),
        ("@bypass_mode=true actor.ppo_epochs=2 @loss_type=reinforce @rollout_is=token "
         "@rollout_is_batch_normalize=true", 2),
    ],
)  # fmt: skip
def test_only_normalised_weights_add_a_forward_pass_in_bf16(run, overrides, expected_passes):
    metrics, passes = run(f"model.dtype=bfloat16 {overrides}")
    assert passes == expected_passes
    if expected_passes:
        assert metrics["actor/weight/mean"] == pytest.approx(1, abs=1e-5)


@pytest.mark.slow
def test_the_real_samplers_rounding_in_bf16_is_measured_and_rejected(zoo, tmp_path):
    tight = f"{KEY}.rollout_rs=token_k1", f"{KEY}.rollout_rs_threshold=1.002", f"{KEY}.bypass_mode=true"
    small = "trainer.total_steps=1", "data.val_files=null", "reward.workers=0", "model.dtype=bfloat16"
    metrics = cases.run([*cases.ppo_settings(zoo, tmp_path), *tight, *small])[0][-1]
    assert 0 < metrics["rollout_corr/rollout_rs_masked_fraction"] < 1
    assert metrics["rollout_corr/k3_kl"] == pytest.approx(metrics["training/rollout_kl"], rel=1e-3)
    assert metrics["actor/ppo_kl"] == pytest.approx(metrics["rollout_corr/kl"], rel=1e-3) != 0


@pytest.mark.slow
@pytest.mark.parametrize("bypass", ["false", "true"])
def test_rounding_in_fp32_decides_no_token_at_a_threshold_of_one(run, bypass):
    plain, _ = run("", folder="plain")
    metrics, _ = run(f"@bypass_mode={bypass} @rollout_rs=token_k1,seq_sum_k1 @rollout_rs_threshold=1")
    assert metrics["training/rollout_probs_diff_max"] > 0 == metrics["rollout_corr/rollout_rs_masked_fraction"]
    assert metrics["actor/grad_norm"] == plain["actor/grad_norm"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        "@rollout_rs=seq_mean_k1 @rollout_rs_threshold=2_3 actor.loss_agg_mode=seq-mean-token-mean",
        "@rollout_is=token @rollout_is_threshold=2_3 @rollout_is_batch_normalize=true",
    ],
)
def test_a_step_that_drops_every_token_warns_and_learns_nothing(run, caplog, overrides):
    metrics, _ = run(f"actor.policy_loss=gspo {overrides}")
    assert metrics["actor/grad_norm"] == metrics["actor/pg_loss"] == metrics["actor/skipped_updates"] == 0
    assert "dropped every token" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"rollout_is_threshold": bad}, "0.5_2") for bad in ("0", "-1", "nan", "", "two", "2_1", "0_2", "1_2_3")),
        *(({"rollout_rs": bad}, "Choose one or more") for bad in ("token", "seq_max_k1", ",")),
        ({"rollout_rs": "token_k1"}, "has 0 thresholds"),
        ({"rollout_rs": "token_k1,token_k2,token_k3", "rollout_rs_threshold": "2,1"}, "has 2 thresholds"),
        ({"rollout_rs": "token_k2", "rollout_rs_threshold": "0.5_2"}, "upper bound alone"),
        ({"rollout_rs": "token_k1", "rollout_rs_threshold": "0.5"}, "Give 1 or more"),
        ({"rollout_is": "sequence"}, "is short for"),
        ({"bypass_mode": True, "loss_type": "reinforce"}, "would replace actor.policy_loss=gspo"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    config = Config()
    config.actor.policy_loss = "gspo"
    config.algorithm.rollout_is_threshold = 2.0
    with pytest.raises(UserError, match=message):
        RolloutCorrectionConfig(**settings).check(config, KEY)


def test_thresholds_and_lists_are_read_as_typed_and_saved_so(tmp_path):
    typed = "rollout_is=token", "rollout_is_threshold=0.5_2", "rollout_rs=[token_k1,seq_max_k2]"
    config = load_config(["+experiment=tiny", *(f"{KEY}.{word}" for word in (*typed, "rollout_rs_threshold=1_2,3"))])
    (tmp_path / "config.yaml").write_text(config_to_yaml(config))
    saved = read_saved_config(tmp_path / "config.yaml").algorithm.rollout_correction
    assert saved.weight_bounds == (0.5, 2)
    assert [rule.highest for rule in saved.rejection_rules] == pytest.approx([0.693147, 3])


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        "@rollout_is_threshold=3",
        "@rollout_is_batch_normalize=true",
        "@rollout_rs_threshold=2",
        "@loss_type=reinforce",
        "@bypass_mode=true @loss_type=reinforce actor.clip_ratio=0.1",
        "task=offline_ppo @rollout_is=token",
        "actor.policy_loss=gspo actor.clip_ratio_c=5",
        "actor.policy_loss=sapo actor.clip_ratio_high=0.3",
        "actor.tau_pos=2",
        "actor.policy_loss_kwargs={a:1}",
        "actor.loss_scale_factor=9",
        "actor.loss_agg_mode=seq-mean-token-sum-norm critic.loss_agg_mode=token-mean critic.loss_scale_factor=9",
        "algorithm.adv_estimator_kwargs={a:1}",
    ],
)
def test_a_setting_that_nothing_reads_is_refused(overrides):
    words = overrides.replace("@", f"{KEY}.").split()
    with pytest.raises(UserError, match=f"^{words[-1].partition('=')[0]} would have no effect"):
        load_config(["model.path=m", "data.train_files=d", *words])


def test_weights_that_bypass_mode_only_logs_draw_a_warning(caplog):
    with caplog.at_level(logging.WARNING):
        load_config(["+experiment=tiny", f"{KEY}.bypass_mode=true", f"{KEY}.rollout_is=token"])
    assert f"so they are only logged: {KEY}.rollout_is." in caplog.text
