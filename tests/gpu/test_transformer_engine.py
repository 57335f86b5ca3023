"""Training with Transformer Engine's layers and FusedAdam. `make test-te` runs this on simulated GPUs."""

from importlib.util import find_spec
from typing import Any, NamedTuple

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from megarlhf import Layout
from megarlhf.commands.doctor import doctor
from tests.support import cases, checks, gpu, models, oracle
from tests.support.launch import on_one_cpu, on_ranks

pytestmark = [
    *gpu.MARKS,
    pytest.mark.skipif(not find_spec("transformer_engine"), reason="needs Transformer Engine; run `make test-te`"),
]

LAYERS = {"LayerNormLinear", "Linear"}
OPTIMIZER = {"FusedAdam"}
WITHOUT_TF32 = {"NVIDIA_TF32_OVERRIDE": "0"}  # so that its fp32 products can be held to fp32's tolerances

DENSE_MODELS = ["llama", "llama_bias", "qwen2", "qwen3", "qwen3_no_bias", "reward"]
MODELS_WITH_OUR_LAYERS = ["deepseek"]  # experts and latent attention
LAYOUTS = {
    "tp=2": Layout(tp=2),
    "tp=2 without sequence parallelism": Layout(tp=2, sequence_parallel=False),
    "dp=2": Layout(),
    "pp=2": Layout(pp=2),
    "cp=2": Layout(cp=2),
    "fsdp2": Layout(strategy="fsdp2"),
}
TWO_RANK_CASES = [*(("qwen2", layout) for layout in LAYOUTS), ("llama_bias", "tp=2"), ("qwen3_no_bias", "tp=2")]


class Watched(NamedTuple):
    result: Any
    classes: set[str]  # the names of Transformer Engine's layers that ran, and of its optimizers that took a step


def watch(function, *arguments):
    """Run a case, and note which of Transformer Engine's classes do its work."""
    classes = set()

    def note(layer_or_optimizer, *unused):
        theirs = [base for base in type(layer_or_optimizer).__mro__ if base.__module__.startswith("transformer_engine")]
        if theirs:
            classes.add(theirs[0].__name__)

    with register_module_forward_hook(note), register_optimizer_step_post_hook(note):
        return Watched(function(*arguments), classes)


def learn_in_bf16(path, layout):
    return cases.learn(path, layout, oracle.GROUPS, dtype=torch.bfloat16, recompute=True, offload=True)


@pytest.fixture(scope="module")
def model_folders(zoo, tmp_path_factory):
    """The small models, with one that is laid out as Qwen3's releases are: norms on its heads, and no biases."""
    no_bias = models.save_model(tmp_path_factory.mktemp("qwen3_no_bias"), "qwen3", attention_bias=False)
    return {folder.name: folder for folder in zoo.iterdir()} | {"qwen3_no_bias": no_bias}


@pytest.fixture(scope="module")
def one_rank(model_folders):
    plan = {}
    for name in DENSE_MODELS + MODELS_WITH_OUR_LAYERS:
        plan[name] = watch, cases.learn, model_folders[name], Layout(), oracle.GROUPS
    for name in DENSE_MODELS:
        plan[name, "bf16"] = watch, learn_in_bf16, model_folders[name], Layout()
    return {key: watched for key, (watched,) in on_ranks(1, plan, env=WITHOUT_TF32).items()}


@pytest.fixture(scope="module")
def two_ranks(model_folders):
    plan = {}
    for name, layout in TWO_RANK_CASES:
        plan[name, layout] = watch, cases.learn, model_folders[name], LAYOUTS[layout], oracle.GROUPS
    for layout in LAYOUTS:
        plan["bf16", layout] = watch, learn_in_bf16, model_folders["qwen2"], LAYOUTS[layout]
    return on_ranks(2, plan, env=WITHOUT_TF32)


def classes_at(layout):
    """FSDP2 has PyTorch's AdamW, and every other layout Megatron's distributed optimizer."""
    return LAYERS if LAYOUTS[layout].fsdp else LAYERS | OPTIMIZER


@pytest.mark.parametrize("name", DENSE_MODELS)
def test_training_matches_transformers(model_folders, one_rank, name):
    expected, exact, rough = (
        checks.learned_by_transformers(model_folders[name], 3),
        one_rank[name],
        one_rank[name, "bf16"],
    )
    assert exact.classes == rough.classes == LAYERS | OPTIMIZER
    checks.assert_learned_alike([exact.result], expected)
    checks.assert_learned_roughly_alike(rough.result, expected)


@pytest.mark.parametrize("name", MODELS_WITH_OUR_LAYERS)
def test_a_model_that_its_layers_do_not_suit_takes_only_its_optimizer(model_folders, one_rank, name):
    assert one_rank[name].classes == OPTIMIZER
    checks.assert_learned_alike([one_rank[name].result], checks.learned_by_transformers(model_folders[name], 3))


@gpu.needs_gpus(2)
@pytest.mark.parametrize(("name", "layout"), TWO_RANK_CASES)
def test_two_ranks_match_transformers(model_folders, two_ranks, name, layout):
    results, classes = zip(*two_ranks[name, layout], strict=True)
    assert classes == (classes_at(layout),) * 2
    checks.assert_learned_alike(results, checks.learned_by_transformers(model_folders[name], 3))


@gpu.needs_gpus(2)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_ranks_come_near_transformers_in_bf16_with_recompute_and_offload(model_folders, two_ranks, layout):
    for result, classes in two_ranks["bf16", layout]:
        assert classes == classes_at(layout)
        checks.assert_learned_roughly_alike(result, checks.learned_by_transformers(model_folders["qwen2"], 3))


@gpu.needs_gpus(2)
def test_a_run_resumes_in_another_layout_and_on_a_cpu(zoo, tmp_path):
    """Each checkpoint is written from FusedAdam's state. The CPU's ranks must do without Transformer Engine."""
    unbroken, to_dp, to_cpu = (cases.ppo_settings(zoo, tmp_path / name) for name in ("unbroken", "to_dp", "to_cpu"))
    gpu_plan = {
        "pause at tp=2": (watch, cases.one_step, [*to_dp, "actor.parallel.tp=2"]),
        "resume at dp=2": (watch, cases.run, [*to_dp, "actor.offload=true"]),
        "pause at dp=2": (watch, cases.one_step, to_cpu),
    }
    on_gpus = on_ranks(2, gpu_plan, env=WITHOUT_TF32)
    on_cpu = on_one_cpu({"unbroken": (watch, cases.run, unbroken), "resume": (watch, cases.run, to_cpu)})
    assert all(rank.classes == LAYERS | OPTIMIZER for ranks in on_gpus.values() for rank in ranks)
    assert not on_cpu["unbroken"].classes and not on_cpu["resume"].classes
    for pause in ("pause at tp=2", "pause at dp=2"):
        metrics, _ = on_gpus[pause][0].result
        assert metrics[-1]["step"] == 1
    checks.assert_same_run(on_gpus["resume at dp=2"][0].result, on_cpu["unbroken"].result)
    checks.assert_same_run(on_cpu["resume"].result, on_cpu["unbroken"].result)


def test_fp32_is_not_rounded_to_tf32(zoo, monkeypatch):
    """Its layers would do that unless the environment forbids it, so fp32 then keeps ours."""
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    result, classes = watch(cases.learn, zoo / "qwen2", Layout(), oracle.GROUPS)
    checks.assert_learned_alike([result], checks.learned_by_transformers(zoo / "qwen2", 3))
    assert classes == OPTIMIZER


def test_the_doctor_finds_all_well(capsys):
    assert watch(doctor, "bfloat16") == (True, LAYERS | OPTIMIZER)
    report = capsys.readouterr().out
    assert "optimizer from transformer_engine" in report and "ok     transformer_engine:" in report
