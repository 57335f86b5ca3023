"""`megarlhf plan`, the shipped recipes at their real sizes, and one rank of 512. test_scale.py has the real runs."""

import logging
import re
import subprocess
import sys

import pytest

from megarlhf import cli
from megarlhf.config.load import CONF, load_config
from megarlhf.planning.plan import GIB, Machine, Plan
from megarlhf.planning.report import open_models
from megarlhf.trainers import setup
from tests.support import cases
from tests.support.launch import ROOT

RECIPES = {  # the model, and the GPUs
    **{file.stem: ("Qwen2-7B-Instruct", 8) for file in CONF.glob("experiment/qwen7b*.yaml")},
    "qwen3_30b_a3b": ("Qwen3-30B-A3B", 32),
    "deepseek_v3": ("DeepSeek-V3", 512),
}


@pytest.fixture
def settings(shared_data):
    def of(recipe, *overrides):
        path = shared_data / "model_configs" / RECIPES[recipe][0]
        scored = [f"reward.model.path={path}"] * (recipe == "qwen7b_ranking")
        return [f"+experiment={recipe}", f"model.path={path}", *scored, *overrides]

    return of


@pytest.fixture
def command(capsys, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(cli, "_set_up_output", lambda rank: None)
        cli.main(["plan", *map(str, arguments)])
        return capsys.readouterr().out

    return run


def plan_of(overrides, gpus):
    config = load_config(overrides)
    return Plan.of(config, open_models(config), Machine(gpus, 8, 80 * GIB), 2)


@pytest.mark.parametrize("recipe", sorted(RECIPES))
def test_each_recipe_fits_and_reshards_what_the_manual_says(recipe, settings):
    plan = plan_of(settings(recipe), RECIPES[recipe][1])
    assert not plan.shortfall()
    if plan.generation:
        received, full = plan.reshard_bytes()
        (row,) = (line for line in (ROOT / "docs/planning.md").read_text().splitlines() if f"| `{recipe}` |" in line)
        assert received <= 0.3 * full and f"| {received / full:.1%} |" in row


@pytest.mark.parametrize(("tp", "pp", "share"), [(2, 2, 1 / 3), (4, 2, 1 / 7), (2, 1, 0)])
def test_a_reshard_is_the_least_that_it_can_be(settings, tp, pp, share):
    """A rank holds 1 / (tp pp) of the model and needs 1 / tp."""
    received, full = plan_of(
        settings("qwen7b", f"actor.parallel.tp={tp}", f"actor.parallel.pp={pp}"), 8
    ).reshard_bytes()
    assert received / full == pytest.approx(share, abs=1e-4)


@pytest.mark.parametrize(("recipe", "size"), [("qwen7b", "7.6B"), ("qwen3_30b_a3b", "30.5B")])
def test_the_listed_layouts_fit_as_they_are_typed(settings, command, recipe, size):
    gpus, given = RECIPES[recipe][1], settings(recipe, "critic.parallel.tp=4")
    output = command(*given, "--gpus", gpus, "--gpu-memory", "80GB")
    assert re.search(rf"^  actor +{size}", output, re.M) and "It fits" in output
    listed = re.findall(r"^  \d\.\d\d +(\S+) +\S+  (.*)", output, re.M)
    assert len(listed) == 5
    for peak, overrides in listed:
        plan = plan_of([*given, *overrides.split()], gpus)
        assert not plan.shortfall() and f"{max(plan.phases.values()).total / GIB:.1f}" == peak


def test_what_does_not_fit_is_told_why(settings, command):
    output = command(*settings("qwen7b", "actor.offload=false"), "--gpu-memory", 40, "--host-memory", 500)
    assert "It does not fit: update_actor needs" in output and "actor.offload=true" in output
    output = command(*settings("qwen7b"), "--host-memory", 100)
    assert "a node needs 3" in output and "actor.offload=false" in output and "actor.offload=true" not in output
    assert "No layout fits" in command(*settings("qwen3_30b_a3b", "actor.parallel.pp=1", "rollout.ep=1"), "--gpus", 2)


def test_an_impossible_layout_is_refused_after_the_possible_ones_are_listed(settings, command, capsys):
    with pytest.raises(SystemExit, match="2"):
        command(*settings("qwen7b_3d"), "--gpus", 4)
    output = capsys.readouterr()
    assert "The best layouts" in output.out and "needs a multiple of 8 ranks" in output.err


def test_planning_needs_no_data_and_no_megatron(zoo):
    program = f"import sys; from megarlhf.cli import main; main(['plan', 'model.path={zoo / 'deepseek'}'])"
    output = subprocess.check_output(
        [sys.executable, "-c", f"{program}; assert 'megatron' not in sys.modules"], text=True
    )
    assert "It fits" in output


@pytest.mark.parametrize("memory", [2**30, 10**6])
def test_training_prints_the_estimate_and_warns_of_a_sure_overflow(zoo, tmp_path, monkeypatch, caplog, memory):
    monkeypatch.setattr(setup, "Machine", lambda ranks, per_node, _, *rest: Machine(ranks, per_node, memory, *rest))
    with caplog.at_level(logging.INFO, "megarlhf"):
        setup.read_inputs(load_config(cases.ppo_settings(zoo, tmp_path)))
    assert "Memory by estimate" in caplog.text and ("The run will fail" in caplog.text) == (memory == 10**6)


@pytest.mark.slow
def test_one_rank_of_deepseek_on_512_is_built_and_plans_its_reshard(settings):
    command = [sys.executable, ROOT / "benchmarks/scale.py", *settings("deepseek_v3", "data.train_batch_size=256")]
    output = subprocess.check_output(command, text=True)
    held, received, sent = (int(re.search(rf"It {verb} (\d+)", output)[1]) for verb in ("holds", "receives", "sends"))
    plan = plan_of(settings("deepseek_v3"), 512)
    expert = 3 * 7168 * 2048 * 2  # bytes
    assert held == plan.roles["actor"].states[301 // 32].weights > 4 * 32 * expert  # 32 experts in each of 4 layers
    # Of each of its own layers it already has 8 experts, the latents' projections, the router and 1/8 of the rest.
    whole, split = 7168 * (1536 + 576 + 256), 128 * (1536 * 192 + 512 * 256 + 128 * 7168) + expert // 2
    kept = 4 * (8 * expert + 2 * whole + 2 * split // 8)
    assert plan.generation_state.weights - received == pytest.approx(kept, abs=2**18)  # and the norms
    assert sent > 15 * 4 * 8 * expert  # to the other stages
