"""Partial rollouts: which groups train when, the loss on stale tokens, episodes, checkpoints, and layouts."""

import copy
import json
import math
import shutil
from collections import Counter

import pytest
import torch

from megarlhf import Group, UserError
from megarlhf.commands.export import export_checkpoint
from megarlhf.monitoring.health import HealthMonitor
from tests.support import cases, checks, oracle, partial
from tests.support.launch import on_ranks
from tests.support.plain import adamw, descend
from tests.support.small_run import steps_saved

FROZEN = "actor.optim.lr=0"
WHOLE = "rollout.tokens_per_step=null"
ONE_EPOCH = "trainer.total_steps=null trainer.total_epochs=1"
RUNS = {"turns": partial.settings, "episodes": partial.episode_settings, "filter": partial.filter_settings}
BROKEN = """
calls = []

def always(**rest):
    raise ValueError

def at_first(**rest):
    calls.append(1)
    return 1 / (len(calls) > 2)

class Env:
    def __init__(self, ground_truth, extra_info): ...
    def step(self, message): raise ValueError
"""


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return partial.build_world(tmp_path_factory.mktemp("world"))


def groups_of(lines):
    numbers = sorted({line["group"] for line in lines})
    return [[line for line in lines if line["group"] == number] for number in numbers]


def steps_needed(group, tokens_per_step=4):
    return math.ceil(max(sum(line["response_mask"]) for line in group) / tokens_per_step)


def without(prefixes, run):
    metrics, rollouts = run
    return [{tag: x for tag, x in line.items() if not tag.startswith(prefixes)} for line in metrics], rollouts


@pytest.mark.parametrize("name", RUNS)
def test_a_limit_above_the_longest_response_changes_nothing(world, tmp_path, name):
    limited, plain = (
        cases.run(RUNS[name](world, tmp_path / limit, f"rollout.tokens_per_step={limit} trainer.total_steps=2"))
        for limit in ("70", "null")
    )
    checks.assert_same_run(without("partial/", limited), plain)
    if name != "episodes":  # there the tools' pace decides who shares a batch, and so the rounding
        assert without(("timing_s/", "perf/", "partial/"), limited) == without(("timing_s/", "perf/"), plain)
    assert [line["partial/unfinished_groups"] for line in limited[0]] == [0, 0]


@pytest.mark.parametrize(("name", "limit"), [("turns", 4), ("turns", 1), ("episodes", 9), ("episodes", 2)])
def test_under_the_same_weights_a_group_is_what_one_step_would_sample(world, tmp_path, name, limit):
    _, (expected,) = cases.run(RUNS[name](world, tmp_path / "whole", f"{WHOLE} trainer.total_steps=1"))
    last_step = max(steps_needed(group, limit) for group in groups_of(expected))
    overrides = f"{FROZEN} rollout.tokens_per_step={limit} trainer.total_steps={last_step}"
    _, rollouts = cases.run(RUNS[name](world, tmp_path / "partial", overrides))
    assert last_step > 2
    for group in groups_of(expected):
        trained = groups_of(rollouts[steps_needed(group, limit) - 1])
        assert [line | {"group": 0} for line in group] in [[line | {"group": 0} for line in one] for one in trained]


@pytest.mark.parametrize("epochs", [1, 2])
def test_the_loss_weighs_each_stale_token_by_its_ratio_to_the_weights_that_wrote_it(world, tmp_path, epochs):
    plain = "algorithm.adv_estimator=reinforce algorithm.kl_ctrl.kl_coef=0"
    plain += " algorithm.rollout_correction.rollout_is_threshold=1.05"
    metrics, rollouts = cases.run(partial.settings(world, tmp_path, f"{plain} actor.ppo_epochs={epochs}"))
    model = oracle.load(world / "model")
    optimizer = adamw(model.parameters(), eps=1e-6)
    model_at_step = {}

    def log_probs(of, line):
        return oracle.log_probs_and_entropy(of, [Group(line["prompt_ids"], [line["response_ids"]])], 0.9)[0]

    for step, (logged, lines) in enumerate(zip(metrics, rollouts, strict=True), 1):
        model_at_step[step] = copy.deepcopy(model).requires_grad_(False)
        if not lines:
            assert "actor/pg_loss" not in logged
            continue
        sampler = []
        for group in groups_of(lines):
            first_step = step + 1 - steps_needed(group)
            for line in group:
                starts = range(0, len(line["response_ids"]), 4)
                sampler += [log_probs(model_at_step[first_step + at // 4], line)[at : at + 4] for at in starts]
        old = torch.cat([log_probs(model_at_step[step], line) for line in lines])
        weights = (old - torch.cat(sampler)).exp().clamp(max=1.05)
        advantages = torch.tensor([line["score"] for line in lines for _ in line["response_ids"]])
        terms = []
        for _ in range(epochs):
            ratios = (torch.cat([log_probs(model, line) for line in lines]) - old).exp()
            losses = torch.maximum(-advantages * ratios, -advantages * ratios.clamp(0.8, 1.2))
            loss = (weights * losses).mean()
            terms.append([loss.item(), float(descend(optimizer, loss))])
        found = [logged["actor/pg_loss"], logged["actor/grad_norm"]]
        assert found == pytest.approx(torch.tensor(terms).mean(0).tolist(), rel=1e-3, abs=1e-5)
        assert logged.get("actor/weight/mean", 1) == pytest.approx(float(weights.mean()), rel=1e-4)
        assert logged["training/rollout_probs_diff_max"] < 1e-5
    assert any(line.get("partial/stale_tokens", 0) > 0.3 and line["actor/weight/truncated"] > 0 for line in metrics)


@pytest.mark.parametrize("staleness", [0, 1, "null"])
def test_a_run_of_epochs_trains_on_every_row_once_in_each(world, tmp_path, staleness):
    overrides = f"{ONE_EPOCH} trainer.total_epochs=3 rollout.max_staleness={staleness}"
    metrics, rollouts = cases.run(partial.settings(world, tmp_path, overrides))
    prompts = Counter(group[0]["prompt"] for lines in rollouts for group in groups_of(lines))
    assert list(prompts.values()) == [3] * 7 and metrics[-1]["partial/unfinished_groups"] == 0
    assert all(line["partial/trained_groups"] + line["partial/unfinished_groups"] == 4 for line in metrics[:-1])
    assert max(line.get("partial/staleness/max", 0) for line in metrics) == (3 if staleness == "null" else staleness)
    if staleness == "null":
        assert max(line["perf/decoding_steps"] for line in metrics[:-1]) <= 2 * 4  # five sequences at a time


def test_dynamic_sampling_counts_every_row_and_keeps_the_places_of_unfinished_groups(world, tmp_path):
    metrics, _ = cases.run(partial.filter_settings(world, tmp_path, f"{ONE_EPOCH} trainer.total_epochs=6"))
    fates = "partial/trained_groups", "filter_groups/dropped_equal", "filter_groups/dropped_surplus"
    assert sum(line[tag] for line in metrics for tag in fates) == 6 * 7
    assert max(line["partial/unfinished_groups"] for line in metrics) in (4, 5, 6)
    assert any(line["filter_groups/num_gen_batches"] > 1 and line["partial/unfinished_groups"] for line in metrics)


def test_each_environment_is_made_once_and_closed_once_also_if_it_is_left_unfinished(
    world, tmp_path, monkeypatch, caplog
):
    caplog.set_level("INFO", "megarlhf")
    monkeypatch.setenv("EPISODE_LOG", str(tmp_path / "log"))
    metrics, _ = cases.run(partial.episode_settings(world, tmp_path / "run", "rollout.tokens_per_step=7"))
    events = Counter((tmp_path / "log").read_text().split())
    assert events["open"] == events["close"] > 2 * sum(line["partial/trained_groups"] for line in metrics) + 1
    assert f"unfinished groups ({metrics[-1]['partial/unfinished_groups']}) are not trained on" in caplog.text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def __init__(self, a, b): self.lock = threading.Lock()", "^rollout.env=.*pickling raised TypeError.*lock"),
        ("def __setstate__(self, state): raise OSError('gone')", "^rollout.env=.*unpickling raised OSError"),
        ("async def step(self, text): self.lock = threading.Lock(); return 'w25', 0", r"^On .*train.jsonl.*pickling"),
    ],
    ids=["at once", "when loaded", "after a step"],
)
def test_an_environment_that_cannot_be_pickled_is_refused(world, tmp_path, source, message):
    code = tmp_path / "stuck.py"
    code.write_text(f"{(world / 'user_code.py').read_text()}\nimport threading\nclass Stuck(Game):\n    {source}\n")
    with pytest.raises(UserError, match=f"(?s){message}.*`__getstate__`"):
        cases.run(partial.episode_settings(world, tmp_path / "run", f"rollout.env={code}:Stuck"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{WHOLE} rollout.max_staleness=2", "rollout.max_staleness.*rollout.tokens_per_step is null"),
        ("rollout.tokens_per_step=0", "rollout.tokens_per_step.*at least 1"),
        ("actor.moe.replay_routing=true", "replay_routing needs each response from one set of weights"),
    ],
)
def test_settings_that_cannot_work_are_refused(world, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        cases.run(partial.settings(world, tmp_path, overrides))


def test_episodes_go_on_from_a_checkpoint_after_their_file_is_moved_and_edited(world, tmp_path):
    expected = cases.run(partial.episode_settings(world, tmp_path / "straight"))
    cases.one_step(partial.episode_settings(world, tmp_path / "resumed"))
    groups = json.loads((tmp_path / "resumed/checkpoints/step_1/unfinished/groups.json").read_text())
    assert any(episode.get("workers", {}).get("env") for group in groups for episode in group["episodes"])
    moved = shutil.copytree(world, tmp_path / "moved")
    with (moved / "user_code.py").open("a") as file:
        file.write("# edited\n")
    checks.assert_same_run(cases.run(partial.episode_settings(moved, tmp_path / "resumed")), expected)
    assert any(line.get("partial/stale_tokens") for line in expected[0])


def test_a_run_resumes_bit_for_bit_from_a_checkpoint_that_was_written_in_the_background(world, tmp_path):
    every_third = "trainer.save_freq=3"
    cases.run(partial.settings(world, tmp_path / "straight", every_third))
    shutil.copytree(tmp_path / "straight/checkpoints/step_3", tmp_path / "resumed/checkpoints/step_3")
    assert (tmp_path / "resumed/checkpoints/step_3/unfinished").exists()
    cases.run(partial.settings(world, tmp_path / "resumed", every_third))
    weights = [oracle.stored_tensors(tmp_path / name / "model") for name in ("straight", "resumed")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_a_resume_without_the_limit_finishes_the_groups_and_one_with_another_n_discards_them(world, tmp_path, caplog):
    ((first,), _) = cases.one_step(partial.settings(world, tmp_path / "whole", "trainer.total_steps=2"))
    shutil.copytree(tmp_path / "whole", tmp_path / "other")
    _, (_, lines) = cases.run(partial.settings(world, tmp_path / "whole", f"{WHOLE} trainer.total_steps=2"))
    assert first["partial/unfinished_groups"] > 0 and len(groups_of(lines)) == 4
    cases.run(partial.settings(world, tmp_path / "other", "rollout.n=3 trainer.total_steps=2"))
    assert f"unfinished groups ({first['partial/unfinished_groups']}) are discarded, since rollout.n" in caplog.text


def test_a_resume_with_another_environment_discards_the_episodes_even_if_their_file_is_gone(world, tmp_path, caplog):
    old = tmp_path / "old.py"
    shutil.copy(world / "user_code.py", old)
    settings = partial.episode_settings(world, tmp_path / "run", f"rollout.env={old}:Game")
    ((first,), _) = cases.one_step(settings)
    assert '"env": "' in (tmp_path / "run/checkpoints/step_1/unfinished/groups.json").read_text()
    new = old.rename(tmp_path / "new.py")
    metrics, rollouts = cases.run(partial.episode_settings(world, tmp_path / "run", f"rollout.env={new}:Game"))
    assert f"unfinished groups ({first['partial/unfinished_groups']}) are discarded, since rollout.env" in caplog.text
    assert metrics[1].get("partial/staleness/max", 0) == 0
    endings = {line["ending"] for lines in rollouts for line in lines}
    assert endings and "env_error" not in endings


def test_a_run_that_finishes_no_group_says_that_it_has_not_trained(world, tmp_path, caplog):
    metrics, _ = cases.run(partial.settings(world, tmp_path, "rollout.tokens_per_step=1 trainer.total_steps=1"))
    assert metrics[-1]["partial/trained_groups"] == 0 and "the actor has had no update" in caplog.text


@pytest.mark.parametrize("name", ["equal_scores", "all_dropped"])
def test_a_warning_about_equal_groups_waits_for_a_batch_of_them(name):
    def warns(finished, score_spread):
        dropped = finished if name == "all_dropped" and not score_spread else 0
        metrics = {"partial/trained_groups": finished - dropped, "partial/unfinished_groups": 8 - finished + dropped}
        if name == "all_dropped":
            metrics["filter_groups/dropped_equal"] = dropped
        elif finished:
            metrics |= {"critic/score/min": 0, "critic/score/max": score_spread}
        health.check(1, metrics, "critic/score/mean")
        return f"warning/{name}" in metrics

    health = HealthMonitor()
    assert [warns(finished, 0) for finished in (1, 0, 6, 1, 3)] == [False, False, False, True, False]
    assert not warns(2, 1) and not health.standing and not warns(7, 0)


def test_a_rollback_discards_the_unfinished_groups(world, tmp_path):
    limits = "actor.optim.lr=5e-2 guard.rollback_kl=0.05 guard.window=1 rollout.tokens_per_step=7"
    metrics, _ = cases.run(partial.settings(world, tmp_path, limits))
    at, line = next((at, line) for at, line in enumerate(metrics) if "guard/rolled_back_to" in line)
    assert line["partial/discarded_groups"] == line["partial/unfinished_groups"] > 0
    assert metrics[at + 1].get("partial/staleness/max", 0) == 0


def test_the_guard_judges_the_present_weights_however_stale_the_tokens_are(world, tmp_path):
    settings = partial.settings(world, tmp_path, "guard.stop_kl=9 trainer.save_freq=1 trainer.keep_checkpoints=null")
    metrics, rollouts = cases.run(settings)
    line = max(metrics, key=lambda line: line.get("partial/stale_tokens", 0))
    export_checkpoint(str(tmp_path / f"checkpoints/step_{line['step'] - 1}"), str(tmp_path / "then"), "actor", False)
    groups = [Group(one["prompt_ids"], [one["response_ids"]]) for one in rollouts[line["step"] - 1]]
    now, reference = (
        oracle.log_probs_and_entropy(oracle.load(path), groups, 0.9)[0] for path in (tmp_path / "then", world / "model")
    )
    assert line["partial/stale_tokens"] > 0.3
    assert line["actor/ref_kl"] == pytest.approx((now - reference).mean().item(), abs=1e-5)


def test_a_pause_in_a_step_without_an_update_keeps_the_checkpoint_that_the_guard_has_yet_to_judge(world, tmp_path):
    overrides = "guard.stop_kl=9 trainer.save_freq=2 trainer.keep_checkpoints=1 rollout.tokens_per_step=1"
    for _ in range(3):
        metrics, _ = cases.one_step(partial.settings(world, tmp_path, f"{overrides} rollout.n=5"))
    assert not metrics[-1]["partial/trained_groups"] and steps_saved(tmp_path) == [2, 3]


def test_one_failed_group_is_no_failed_batch_but_a_reward_or_an_environment_that_never_works_stops_it(world, tmp_path):
    code = tmp_path / "broken.py"
    code.write_text(BROKEN)
    tolerant = "rollout.n=1 data.train_batch_size=7 reward.max_failure_share=0.5 rollout.tokens_per_step=2"
    metrics, _ = cases.run(partial.settings(world, tmp_path / "once", f"{tolerant} reward.function={code}:at_first"))
    assert next(line for line in metrics if line["partial/trained_groups"])["reward_function/failures"] > 0
    with pytest.raises(UserError, match="failed on more of the"):
        cases.run(partial.settings(world, tmp_path / "always", f"{tolerant} reward.function={code}:always"))
    with pytest.raises(UserError, match=r"failed in all \d+ episodes"):
        overrides = f"rollout.env={code}:Env rollout.tools=null rollout.tokens_per_step=3 trainer.total_steps=30"
        cases.run(partial.episode_settings(world, tmp_path / "env", overrides))


@pytest.mark.slow
def test_one_process_tp2_pp2_and_dp3_agree_also_across_a_resume_at_another_layout(world, tmp_path):
    def settings(name, folder, overrides=""):
        return RUNS[name](world, tmp_path / f"{name}-{folder}", overrides)

    sharded = "actor.parallel.tp=2 actor.parallel.pp=2"
    first_half = "trainer.total_steps=2 trainer.save_freq=2"
    on_four = on_ranks(
        4,
        {
            **{name: (cases.run, settings(name, "sharded", sharded)) for name in RUNS},
            **{(name, "begun"): (cases.run, settings(name, "resumed", f"{sharded} {first_half}")) for name in RUNS},
        },
    )
    on_three = on_ranks(
        3, {(name, folder): (cases.run, settings(name, folder)) for name in RUNS for folder in ("dp", "resumed")}
    )
    for name in RUNS:
        expected = cases.run(settings(name, "alone"))
        assert any(line.get("partial/stale_tokens") for line in expected[0]), name
        assert on_four[name, "begun"][0][0][-1]["partial/unfinished_groups"] > 0
        for by_rank in (on_four[name], on_three[name, "dp"], on_three[name, "resumed"]):
            checks.assert_same_run(by_rank[0], expected)
