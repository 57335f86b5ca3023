"""The KL guard, updates that are not finite, and the warnings."""

import json
import math
import os
from statistics import fmean

import pytest
import torch

from megarlhf import UserError
from megarlhf.commands.export import export_checkpoint
from megarlhf.config.schema import Config
from megarlhf.config.sections.guard import GuardConfig
from megarlhf.monitoring.health import HealthMonitor
from megarlhf.run.guard import Guard, GuardState
from tests.support import cases, checks, oracle
from tests.support.models import write_rows

pytestmark = pytest.mark.slow

LIMITS = "guard.rollback_kl=0.15 guard.stop_kl=0.2"


@pytest.fixture
def settings(zoo, tmp_path):
    def of(overrides, task="ppo", folder="run"):
        path = tmp_path / folder
        online = [*cases.ppo_settings(zoo, path), "reward.workers=0"]
        base = online if task == "ppo" else cases.task_settings(task, zoo, path)
        return base + overrides.split()

    return of


@pytest.mark.parametrize("task", ["ppo", "offline_ppo"])
def test_a_rate_far_too_high_is_rolled_back_and_the_run_ends_under_the_limit(settings, task, zoo, tmp_path):
    overrides = f"{LIMITS} actor.optim.lr=2e-2 guard.lr_factor=0.1 trainer.total_steps=10 trainer.test_freq=2"
    metrics, _ = cases.run(settings(overrides, task))
    rolled = [line["step"] for line in metrics if "guard/rolled_back_to" in line]
    assert rolled[0] == 2 and metrics[2]["actor/ref_kl"] > 0.3 and [line["step"] for line in metrics] == list(range(11))
    assert metrics[3]["actor/ref_kl"] == 0 and metrics[3]["actor/lr"] == pytest.approx(2e-3)
    start, back = ({tag: x for tag, x in metrics[step].items() if tag.startswith("val/")} for step in (0, 2))
    assert back == start
    last = [line["actor/ref_kl"] for line in metrics[rolled[-1] + 1 :]][-5:]
    assert 0 < metrics[-1]["guard/kl"] == pytest.approx(fmean(last)) and max(last) < 0.15
    assert json.loads((tmp_path / "run/run.json").read_text())["status"] == "finished"


DRIFTING = "actor.optim.lr=6e-4 trainer.total_steps=12 trainer.save_freq=2 trainer.keep_checkpoints=1 guard.window=2"


def test_with_rollback_off_it_stops_early_and_exports_the_last_good_checkpoint(settings, tmp_path, caplog):
    given = settings(f"{DRIFTING} guard.stop_kl=0.1 data.val_files=null algorithm.kl_ctrl.kl_coef=0")
    metrics, _ = cases.run(given)
    under = [
        step for step in range(2, len(metrics), 2) if max(metrics[step][t] for t in ("guard/kl", "actor/ref_kl")) <= 0.1
    ]
    assert len(metrics) < 12 and metrics[-1]["guard/kl"] > 0.1 and metrics[-1]["guard/stopped_with"] == under[-1]
    assert "above guard.stop_kl=0.1, and guard.rollback_kl is null" in caplog.text
    export_checkpoint(str(tmp_path / f"run/checkpoints/step_{under[-1]}"), str(tmp_path / "good"), "actor", False)
    exported, good = (oracle.stored_tensors(tmp_path / name) for name in ("run/model", "good"))
    torch.testing.assert_close(exported, good, atol=0, rtol=0)
    with pytest.raises(UserError, match=r"the guard stopped it. At step \d+ the smoothed KL is"):
        cases.run(given)


def test_pauses_do_not_change_where_the_guard_goes_back_to(settings, tmp_path):
    overrides = f"{DRIFTING} guard.rollback_kl=0.1 guard.lr_factor=0.5 data.val_files=null"
    metrics, _ = cases.run(settings(overrides, folder="unbroken"))
    assert any(line.get("guard/rolled_back_to") for line in metrics[:-1])
    for _ in metrics:
        cases.one_step(settings(overrides))
    checks.assert_identical_folders(tmp_path / "run", tmp_path / "unbroken")
    assert len(os.listdir(tmp_path / "run/checkpoints")) <= 3


def verdicts(kls, **settings):
    """With a checkpoint after each step."""
    guard, found = Guard(Config(guard=GuardConfig(window=2, **settings))), []
    for step, kl in enumerate(kls, 1):
        verdict = guard.judge(step, {"actor/ref_kl": kl})
        found += [(step, verdict, guard.state.good)] * (verdict != "go on")
        guard.offer_checkpoint(step)
    return found


def test_the_guards_rules(caplog):
    both = {"rollback_kl": 1.0, "stop_kl": 2.0, "max_rollbacks": 1}
    assert verdicts([0, 0.2, 1.7, 0.2, 0.2], **both) == []  # one spike is smoothed away
    assert verdicts([0, 0.2, 1.7, 0.5], **both) == [(4, "roll back", 1)]  # step 3 showed that checkpoint 2 is over
    assert verdicts([0, math.nan, 1.5, 1.5, 1.5, 3], **both) == [(2, "roll back", 0), (6, "stop", 0)]
    assert caplog.text.count("No rollback is left") == 1
    assert verdicts([0, 9, 9]) == [] and caplog.text.count("Set guard.rollback_kl or guard.stop_kl") == 1


def test_a_step_of_partial_rollouts_counts_by_the_groups_that_it_trained_on():
    config = Config(guard=GuardConfig(window=3, rollback_kl=0.15))
    config.data.train_batch_size = 20
    guard = Guard(config)
    guard.state = GuardState(recent=[0.1])  # as an earlier release saved it
    steps = [{"actor/ref_kl": kl, "partial/trained_groups": groups} for kl, groups in [(0.11, 18), (0.4, 1), (0.2, 19)]]
    assert [guard.judge(step, metrics) for step, metrics in enumerate(steps, 2)] == ["go on", "go on", "roll back"]
    assert steps[1]["guard/kl"] == pytest.approx((20 * 0.1 + 18 * 0.11 + 0.4) / 39)


def test_an_update_that_is_not_finite_is_skipped_and_several_stop_the_run(settings, zoo, tmp_path):
    rows = [{"prompt": "w10", "responses": ["w11", "w12 w13"], "scores": [score, 0]} for score in (1, 1e300, 1, 1e300)]
    common = "data.val_files=null data.train_batch_size=1 data.shuffle=false trainer.total_steps=null"

    def run(name, rows):
        file = write_rows(tmp_path / f"{name}.jsonl", rows)
        return cases.run(settings(f"{common} data.train_files={file} trainer.save_freq=9", "offline_ppo", name))[0]

    metrics, _ = run("some", rows), run("none", rows[::2])
    assert [line["critic/skipped_updates"] for line in metrics] == [0, 1, 0, 1]
    assert "critic/vf_loss" not in metrics[1] and "NaN" not in (tmp_path / "some/metrics.jsonl").read_text()
    for name in ("some", "none"):
        export_checkpoint(str(tmp_path / name), str(tmp_path / f"{name}-critic"), "critic", False)
    some, none = (oracle.stored_tensors(tmp_path / f"{name}-critic") for name in ("some", "none"))
    torch.testing.assert_close(some, none, atol=0, rtol=0)
    with pytest.raises(UserError, match="critic's loss or gradient was not finite in 4 updates in a row"):
        run("all", rows[1::2] * 2)


def test_a_collapsing_run_is_warned_of(settings, caplog):
    metrics, _ = cases.run(settings("actor.optim.lr=0.3 actor.ppo_epochs=3 trainer.total_steps=7"))
    assert sum("warning/entropy" in line for line in metrics) == caplog.text.count("entropy has collapsed") == 1
    assert any("warning/clip_fraction" in line for line in metrics) and "of tokens are clipped" in caplog.text


@pytest.mark.parametrize(
    ("rewards", "scores", "warned"),
    [([1, 2, 3, 4], [5, 4, 3, 2], [3]), ([1, 2, 3, 4], [5, 4, 6, 5], []), ([4, 3, 2, 1], [5, 4, 3, 2], [])],
)
def test_reward_that_rises_while_validation_falls_is_warned_of(rewards, scores, warned):
    health, lines = (
        HealthMonitor(),
        [{"r": reward, "val/score": score} for reward, score in zip(rewards, scores, strict=True)],
    )
    for step, line in enumerate(lines, 1):
        health.check(step, line, "r")
    assert [step for step, line in enumerate(lines, 1) if "warning/validation" in line] == warned
