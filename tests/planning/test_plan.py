"""`megarlhf plan`, the shipped recipes at their real sizes, and one rank of 512. test_scale.py has the real runs."""

import copy
import json
import logging
import re
import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from megarlhf import Layout, cli
from megarlhf.config.experiments import CONF
from megarlhf.config.load import load_config
from megarlhf.config.tasks import TASKS, Part, TaskSpec
from megarlhf.models.pretrained import Pretrained
from megarlhf.planning.machine import GIB, Machine
from megarlhf.planning.plan import Plan
from megarlhf.planning.report import open_models
from megarlhf.planning.speed import step_seconds
from megarlhf.run import inputs
from megarlhf.weights.param_spec import ParamSpec
from megarlhf.weights.reshard_plan import Holders, Resharding
from tests.support import cases
from tests.support.launch import ROOT
from tests.support.models import write_rows

RECIPES = {  # the model, and the GPUs
    **{file.stem: ("Qwen2-7B-Instruct", 8) for file in CONF.glob("experiment/qwen7b*.yaml")},
    "qwen7b_lora": ("Qwen2-7B-Instruct", 1),
    "qwen0_5b": ("Qwen2.5-0.5B-Instruct", 1),
    "qwen3_8b_tool": ("Qwen3-8B", 8),
    "qwen3_30b_a3b": ("Qwen3-30B-A3B", 32),
    "deepseek_v3": ("DeepSeek-V3", 512),
}
QWEN2_72B = {  # where its config differs from Qwen2-7B's
    **{"hidden_size": 8192, "intermediate_size": 29568, "num_hidden_layers": 80, "max_window_layers": 80},
    **{"num_attention_heads": 64, "num_key_value_heads": 8},
}


@pytest.fixture
def settings(shared_data, tmp_path):
    def settings_of(recipe, *overrides):
        path = shared_data / "model_configs" / RECIPES[recipe][0]
        reward_model = [f"reward.model.path={path}"] if recipe == "qwen7b_ranking" else []
        teacher = []
        if recipe == "qwen7b_distill":
            (tmp_path / "config.json").write_text(
                json.dumps(json.loads((path / "config.json").read_text()) | QWEN2_72B)
            )
            teacher = [f"teacher.path={tmp_path}"]
        return [f"+experiment={recipe}", f"model.path={path}", *reward_model, *teacher, *overrides]

    return settings_of


@pytest.fixture
def command(capsys, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(cli, "set_up_output", lambda rank: None)
        cli.main(["plan", *map(str, arguments)])
        return capsys.readouterr().out

    return run


def plan_of(overrides, gpus):
    config = load_config(overrides, needs_data=False)
    return Plan.of(config, open_models(config), Machine(gpus, 8, 80 * GIB), 2)


@pytest.mark.parametrize("recipe", sorted(RECIPES))
def test_each_recipe_fits_and_reshards_what_the_manual_says(recipe, settings):
    plan = plan_of(settings(recipe), RECIPES[recipe][1])
    assert not plan.shortfall()
    (row,) = (line for line in (ROOT / "docs/planning.md").read_text().splitlines() if f"| `{recipe}` |" in line)
    assert f"| {plan.peak_bytes / GIB:.0f} | {plan.host_bytes / GIB:.0f} |" in row
    if plan.rollout:
        received, full = plan.rollout.reshard_bytes()
        assert received <= 0.3 * full and f"| {received / max(full, 1):.1%} |" in row


PUBLISHED = {  # every config among the test data, with GPUs that suffice for PPO
    **dict.fromkeys(("Qwen2.5-0.5B-Instruct", "Qwen3-0.6B"), 1),
    **dict.fromkeys(("Llama-3.1-8B", "Qwen2-7B-Instruct", "Qwen3-8B"), 8),
    **dict.fromkeys(("Qwen2.5-VL-3B-Instruct", "Qwen3-VL-8B-Instruct"), 8),
    **dict.fromkeys(("Mixtral-8x7B-v0.1", "Qwen3-30B-A3B", "Qwen3.5-27B", "Qwen3.5-35B-A3B"), 32),
    "gpt-oss-120b": 64,
    **dict.fromkeys(("DeepSeek-V3", "Kimi-K2-Instruct"), 512),
}


def count_by_transformers(folder):
    """Count the parameters of a config's language model and head, on the meta device."""
    raw = json.loads((folder / "config.json").read_text())
    config = AutoConfig.for_model(**raw | {"model_type": raw["model_type"].replace("kimi_k2", "deepseek_v3")})
    with torch.device("meta"):
        model = (AutoModelForImageTextToText if "vision_config" in raw else AutoModelForCausalLM).from_config(config)
    return sum(weight.numel() for name, weight in model.named_parameters() if ".visual." not in name)


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_has_transformers_parameters_and_a_layout_that_fits(shared_data, command, name):
    folder = shared_data / "model_configs" / name
    assert {path.name for path in folder.parent.iterdir()} == PUBLISHED.keys()
    given = [f"model.path={folder}"]
    output = command(*given, "--gpus", PUBLISHED[name])
    (_, overrides), *_ = re.findall(r"^  \d\.\d\d +(\S+) +\S+  (.*)", output, re.M)
    plan = plan_of([*given, *(word for word in overrides.split() if "=" in word)], PUBLISHED[name])
    assert not plan.shortfall()
    assert plan.roles["actor"].weight_map.num_parameters == count_by_transformers(folder)


def test_the_recipe_for_one_gpu_fits_a_card_of_24_gb(settings, command):
    """Such a card has between 22 and 24 GiB."""
    assert "It fits" in command(*settings("qwen0_5b"), "--gpus", 1, "--gpu-memory", 22)


@pytest.mark.parametrize(
    ("model", "ranks", "training", "generation"),
    [
        ("llama", 8, Layout(2, 2), Layout(4)),
        ("qwen3", 6, Layout(3, strategy="fsdp2"), Layout(2)),
        ("qwen3_moe", 8, Layout(1, 2, ep=4), Layout(2, ep=2)),
        ("deepseek", 8, Layout(2, ep=2, strategy="fsdp2"), Layout(1, ep=8)),
    ],
)
def test_the_bytes_of_a_reshard_are_those_of_its_moves(zoo, model, ranks, training, generation):
    holders = Holders(Pretrained(zoo / model).weight_map("policy"), training, training.rank_coords(ranks))
    plan = Resharding(holders, generation)
    for rank in range(ranks):
        moves = [
            move
            for other in set(range(ranks)) - {rank}
            for move in holders.moves(other, rank, plan.wanted_slices(rank))
        ]
        assert plan.received_bytes(rank, 2) == sum(holders.box_bytes(move.held.tensor, move.box, 2) for move in moves)


@pytest.mark.parametrize("strategy", ["megatron", "fsdp2"])
def test_deepseek_on_1024_gpus_is_planned_without_listing_each_ranks_shard_slices(shared_data, monkeypatch, strategy):
    model = f"model.path={shared_data}/model_configs/DeepSeek-V3"
    plan = plan_of([model, f"actor.strategy={strategy}"], 1024)
    shard_slices = ParamSpec.shard_slices
    listed = []

    def counting_shard_slices(*arguments):
        slices = shard_slices(*arguments)
        listed.append(len(slices))
        return slices

    monkeypatch.setattr(ParamSpec, "shard_slices", counting_shard_slices)
    received, full = plan.rollout.reshard_bytes()
    assert received == full == pytest.approx((strategy == "fsdp2") * 1023 * 2 * 671.03e9, rel=1e-4)
    assert sum(listed) < 2 * len(plan.roles["actor"].weight_map.tensors)


def test_a_plan_takes_its_lengths_from_a_local_file_and_else_from_the_limits(zoo, command, tmp_path):
    model = f"model.path={zoo / 'llama'}", "rollout.n=3", "data.max_response_length=40"
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "w8 " * words} for words in (2, 9, 4)])
    template = 6  # tokens
    assert f"of {9 + template} + 3 x 40 tokens" in command(*model, f"data.train_files={rows}")
    output = command(*model, f"data.train_files={tmp_path / 'elsewhere.jsonl'}")
    assert "Lengths are taken from their limits" in output and "of 512 + 3 x 40 tokens" in output
    rankings = write_rows(tmp_path / "rankings.jsonl", [{"prompt": "w8", "chosen": "w9 w9 w9", "rejected": "w10"}])
    assert f"of {1 + template} + 2 x 4 tokens" in command(model[0], "task=dpo", f"data.train_files={rankings}")


@pytest.mark.parametrize(("tp", "pp", "share"), [(2, 2, 1 / 3), (4, 2, 1 / 7), (2, 1, 0)])
def test_a_reshard_is_the_least_that_it_can_be(settings, tp, pp, share):
    """A rank holds 1 / (tp pp) of the model and needs 1 / tp."""
    plan = plan_of(settings("qwen7b", f"actor.parallel.tp={tp}", f"actor.parallel.pp={pp}"), 8)
    received, full = plan.rollout.reshard_bytes()
    assert received / full == pytest.approx(share, abs=1e-4)


@pytest.mark.parametrize(("recipe", "size"), [("qwen7b", "7.6B"), ("qwen3_30b_a3b", "30.5B")])
def test_the_listed_layouts_fit_as_they_are_typed(settings, command, recipe, size):
    gpus = RECIPES[recipe][1]
    given = settings(recipe, "critic.parallel.tp=4")
    output = command(*given, "--gpus", gpus, "--gpu-memory", "80GB")
    assert re.search(rf"^  actor +{size}", output, re.M) and "It fits" in output
    listed = re.findall(r"^  \d\.\d\d +(\S+) +\S+  (.*)", output, re.M)
    assert len(listed) == 5
    for peak, overrides in listed:
        plan = plan_of([*given, *overrides.split()], gpus)
        assert not plan.shortfall() and f"{plan.peak_bytes / GIB:.1f}" == peak


@pytest.mark.slow
def test_a_teacher_gets_sizes_of_its_own_in_the_listed_layouts(settings, command):
    given = settings("qwen7b_distill", "teacher.ranks=8-15", "actor.ranks=0-7")
    output = command(*given, "--gpus", 16)
    assert re.search(r"^  teacher +72\.7B +8-15", output, re.M) and re.search(r"Phase +gen +teacher +update", output)
    listed = re.findall(r"^  \d\.\d\d +(\S+) +\S+  (.*)", output, re.M)
    plans = [plan_of([*given, *overrides.split()], 16) for _, overrides in listed]
    assert [f"{plan.peak_bytes / GIB:.1f}" for plan in plans] == [peak for peak, _ in listed]
    assert not any(plan.shortfall() for plan in plans)
    assert any(plan.roles["teacher"].layout.tp > plan.roles["actor"].layout.tp for plan in plans)


def test_dynamic_sampling_is_planned_for_a_whole_round(settings):
    assert plan_of(settings("qwen7b_dapo"), 8).rollout.num_seqs == 384 * 16 / 4


def test_a_new_task_is_planned_from_its_parts(zoo, monkeypatch):
    """Rejection sampling has the roles and the work of GRPO without KL."""
    parts = Part.GENERATOR, Part.REWARDS, Part.ACTOR, Part.SFT_LOSS
    monkeypatch.setitem(TASKS, "rejection_sampling", TaskSpec("unused.Unused", *parts))
    grpo = "algorithm.adv_estimator=grpo", "algorithm.kl_ctrl.kl_coef=0", "rollout.n=3"
    expected = plan_of([f"model.path={zoo / 'llama'}", *grpo], 8)
    config = copy.deepcopy(expected.config)
    config.task = "rejection_sampling"
    plan = Plan.of(config, open_models(config), expected.machine, 2)
    assert list(plan.roles) == ["actor"] and plan.lengths.num_responses == 3
    assert plan.phases == expected.phases and step_seconds(plan) == step_seconds(expected)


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
    monkeypatch.setattr(inputs, "Machine", lambda ranks, per_node, _, *rest: Machine(ranks, per_node, memory, *rest))
    with caplog.at_level(logging.INFO, "megarlhf"):
        inputs.read_inputs(load_config(cases.ppo_settings(zoo, tmp_path)))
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
    whole = 7168 * (1536 + 576 + 256)
    split = 128 * (1536 * 192 + 512 * 256 + 128 * 7168) + expert // 2
    kept = 4 * (8 * expert + 2 * whole + 2 * split // 8)
    assert plan.rollout.weight_bytes - received == pytest.approx(kept, abs=2**18)  # and the norms
    assert sent > 15 * 4 * 8 * expert  # to the other stages


@pytest.mark.parametrize(
    ("overrides", "copies"),
    [
        ("", 1),
        ("actor.strategy=fsdp2", 1 / 2),
        ("actor.strategy=fsdp2 ref.strategy=megatron", 1 + 1 / 2),
        ("ref.parallel.tp=2 ref.offload=false", 1 + 1 / 2),
        ("ref.offload=true critic.offload=true", 1),
    ],
)
def test_under_lora_the_roles_that_are_placed_alike_hold_one_copy_of_the_base(settings, overrides, copies):
    plan = plan_of(settings("qwen7b_lora", "actor.lora.rank=1", "critic.lora.rank=1", *overrides.split()), 2)
    assert plan.phases["update_actor"].state == pytest.approx(copies * 2 * 7_615_616_512, rel=0.01)
    assert plan.offloaded_bytes == 0
