"""CUDA and NCCL. Run with `make test-gpu`; the tests of several GPUs skip where there are too few."""

import pytest
import torch

from megarlhf import Layout, build_actor
from megarlhf.config.schema import TrainedConfig
from megarlhf.engine.kinds import Actor
from megarlhf.models.flash_attention import VarlenAttention
from megarlhf.models.pretrained import Pretrained
from megarlhf.models.tiled_attention import TiledAttention
from megarlhf.rollout.decoder import Decoder
from megarlhf.rollout.engine import HybridEngine
from megarlhf.rollout.sampling import Sampling, gumbel
from megarlhf.trainers.doctor import doctor
from tests.support import cases, checks, mixtures, oracle, paged, vision
from tests.support.attention import SEGMENTS, heads, plain_attention
from tests.support.launch import on_ranks

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

PROMPTS = [group.prompt for group in oracle.GROUPS]
LOGGED_TASKS = ["offline_ppo", "reward_model", "dpo", "sft"]
MODELS = ["llama", "llama_bias", "qwen2", "qwen3"]


@pytest.mark.parametrize(
    ("attention", "dtype", "tolerance"),
    [(VarlenAttention, torch.bfloat16, 0.06), (TiledAttention, torch.float32, 1e-4)],
)
def test_attention_equals_the_formula(attention, dtype, tolerance):
    """For flash attention, this shows that causal masks align at the bottom right."""
    inputs = heads("cuda", dtype)
    mixed, expected = attention(SEGMENTS, torch.device("cuda"))(0, *inputs).double(), plain_attention(*inputs)
    torch.testing.assert_close(mixed, expected, atol=tolerance, rtol=0)
    gradients = [torch.autograd.grad(output.sin().sum(), inputs) for output in (mixed, expected)]
    torch.testing.assert_close(*gradients, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("case", paged.CASES + paged.LATENT_CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.03), (torch.float32, 1e-5)])
def test_the_paged_kernel_equals_the_formula(case, dtype, tolerance):
    paged.check(case, "cuda", dtype, tolerance)


def test_the_doctor_finds_all_well():
    assert doctor("auto")


@pytest.mark.parametrize("name", ["qwen2", "aligned"])
def test_a_burst_of_graph_replays_never_waits_for_the_device(zoo, monkeypatch, name):
    run, watched = Decoder.run, []

    def strictly(decoder, cursors, keys, patient):
        if len(cursors.tokens) in decoder._graphs and not patient:
            watched.append(len(keys))
            torch.cuda.set_sync_debug_mode("error")
        try:
            return run(decoder, cursors, keys, patient)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    actor = build_actor(zoo / name)
    if not actor.model.capturable:
        pytest.skip("this GPU's grouped product waits for the host")
    actor.model.source.eos_ids = frozenset()
    monkeypatch.setattr(Decoder, "run", strictly)
    HybridEngine(actor, 1, 0.1, 64, 99).generate(PROMPTS, Sampling(4, 48, top_p=0.9))
    assert watched == [16, 16]


def test_the_noise_is_that_of_the_cpu():
    keys, tokens = torch.arange(-50, 50) * 2**55, torch.arange(5000)
    torch.testing.assert_close(gumbel(keys.cuda(), tokens.cuda()).cpu(), gumbel(keys, tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [*MODELS, "reward"])
def test_training_matches_transformers(zoo, name):
    expected = checks.learned_by_transformers(zoo / name, 3)
    checks.assert_learned_alike([cases.learn(zoo / name, Layout(), oracle.GROUPS)], expected)
    result = cases.learn(zoo / name, Layout(), oracle.GROUPS, dtype=torch.bfloat16, recompute=True, offload=True)
    checks.assert_learned_roughly_alike(result, expected)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.15)])
def test_the_sampler_agrees_with_the_trainer(zoo, name, dtype, tolerance):
    ((rollout, trainers),) = cases.generate(zoo / name, Layout(), 1, PROMPTS, [Sampling(4, 20, top_p=0.9)], dtype)
    torch.testing.assert_close(rollout.log_probs, trainers, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek", "moe_reward"])
@pytest.mark.parametrize("strategy", ["megatron", "fsdp2"])
def test_mixtures_match_transformers(zoo, name, strategy):
    result = cases.learn(zoo / name, Layout(strategy=strategy), oracle.GROUPS, offload=True)
    checks.assert_learned_alike([result], checks.learned_by_transformers(zoo / name, 3))


def test_grouped_experts_equal_the_loop():
    mixtures.check_grouped_products("cuda")


def test_replay_closes_the_gap_between_sampler_and_trainer_in_bf16(zoo):
    assert mixtures.gap_to_sampler(zoo / "aligned", replay=True) < 2**-4


def test_offload_and_generation_give_their_memory_back(zoo):
    def work(actor):
        actor.optimize(oracle.GROUPS, actor.head(1.0), lambda outputs, index: (outputs[:, 0].sum(), {}), lr=1e-3)
        HybridEngine(actor, 1, 0.1, 64, 99).generate(PROMPTS, Sampling(8, 40))

    roles = [Actor(Pretrained(zoo / "qwen2"), Layout(), torch.bfloat16, 99, True, TrainedConfig()) for _ in range(2)]
    work(roles[0])  # libraries make their workspaces
    before = torch.cuda.memory_allocated()
    work(roles[1])
    assert torch.cuda.memory_allocated() - before < roles[1].model.weight_map.elements
    assert all(weight.untyped_storage().nbytes() == 0 for weight in roles[1].model.parameters())


def test_import_then_export_in_bf16(zoo, tmp_path):
    build_actor(zoo / "bf16").save_pretrained(tmp_path)
    torch.testing.assert_close(oracle.stored_tensors(tmp_path), oracle.stored_tensors(zoo / "bf16"), atol=0, rtol=0)


def test_the_toy_task_is_learned_in_bf16(tmp_path):
    metrics, _ = cases.run(["+experiment=tiny", "actor.offload=true", f"trainer.output_dir={tmp_path}"])
    assert metrics[0]["val/score"] < 0.2 and metrics[-1]["val/score"] > 0.8


@pytest.mark.parametrize("task", LOGGED_TASKS)
def test_a_task_on_logged_data_in_bf16_is_near_fp32(zoo, tmp_path, task):
    exact, rough = (
        cases.run([*cases.task_settings(task, zoo, tmp_path / dtype), f"model.dtype={dtype}"])[0]
        for dtype in ("float32", "bfloat16")
    )
    assert rough[1]["actor/grad_norm"] == pytest.approx(exact[1]["actor/grad_norm"], rel=0.05)
    tag = "val/nll" if task == "offline_ppo" else "val/loss"
    assert rough[-1][tag] == pytest.approx(exact[-1][tag], abs=0.05)


@pytest.mark.parametrize("offload", ["false", "true"])
def test_a_paused_run_goes_on_as_an_unbroken_one(zoo, tmp_path, offload):
    unbroken, paused = ([*cases.ppo_settings(zoo, tmp_path / name), f"actor.offload={offload}"] for name in "ab")
    cases.one_step(paused)
    checks.assert_same_run(cases.run(paused), cases.run(unbroken))


@pytest.mark.parametrize(
    ("ranks", "layouts"), [(2, [(2, 1, 2), (2, 1, 1), (1, 2, 2), (1, 1, 2)]), (8, [(2, 2, 4), (4, 2, 2)])]
)
def test_layouts_agree_over_nccl(zoo, tmp_path, ranks, layouts):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    plan = {"bf16": (cases.learn, zoo / "qwen3", Layout(*layouts[0][:2]), oracle.GROUPS, 3, 40, torch.bfloat16)}
    for tp, pp, generation in layouts:
        overrides = f"actor.parallel.tp={tp} actor.parallel.pp={pp} rollout.tp={generation} actor.offload=true"
        plan[overrides] = cases.run, cases.ppo_settings(zoo, tmp_path / f"{tp}{pp}{generation}") + overrides.split()
    for task in LOGGED_TASKS:
        plan[task] = cases.run, [*cases.task_settings(task, zoo, tmp_path / task), "actor.parallel.tp=2"]
    plan["pause"] = cases.one_step, [*cases.ppo_settings(zoo, tmp_path / "moved"), "actor.parallel.tp=2"]
    plan["resume"] = cases.run, [*cases.ppo_settings(zoo, tmp_path / "moved"), "actor.parallel.pp=2"]
    results, expected = on_ranks(ranks, plan), cases.run(cases.ppo_settings(zoo, tmp_path / "alone"))
    del results["pause"]
    for task in LOGGED_TASKS:
        checks.assert_same_run(results.pop(task)[0], cases.run(cases.task_settings(task, zoo, tmp_path / f"{task}-1")))
    checks.assert_learned_roughly_alike(results.pop("bf16")[0], checks.learned_by_transformers(zoo / "qwen3", 3))
    for by_rank in results.values():
        checks.assert_same_run(by_rank[0], expected)


@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        ("deepseek", "actor.parallel.ep=2"),
        ("qwen3_moe", "actor.parallel.tp=2 rollout.tp=1 rollout.ep=2"),
        ("llama", "actor.parallel.cp=2 critic.parallel.cp=1 critic.parallel.pp=2 critic.parallel.vpp=2"),
        ("llama", "actor.strategy=fsdp2 critic.strategy=fsdp2 critic.offload=true"),
        ("llama", "actor.ranks=0 critic.ranks=1 ref.ranks=1"),
    ],
)
def test_experts_cp_interleaving_fsdp_and_placement_agree_over_nccl(zoo, tmp_path, model, overrides):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs 2 GPUs")
    spread, alone = ([*cases.ppo_settings(zoo, tmp_path / name), f"model.path={zoo / model}"] for name in "ab")
    checks.assert_same_run(on_ranks(2, {"run": (cases.run, spread + overrides.split())})["run"][0], cases.run(alone))


@pytest.mark.parametrize("name", ["qwen", "idefics"])
def test_images_match_transformers(tmp_path, name):
    """In bfloat16, against float32 on the CPU."""
    if name == "idefics":
        pytest.importorskip("transformers", "5.18")  # as the extra asks
    path = vision.save_vlm(tmp_path, name)
    alone = vision.look(path, Layout())
    spread = on_ranks(2, {"tp": (vision.look, path, Layout(tp=2))})["tp"] if torch.cuda.device_count() > 1 else []
    _, expected = vision.expected(path)
    for result in (alone, *spread):
        torch.testing.assert_close(result["log_probs"], expected, atol=0.1, rtol=0)
        assert result["gap"] < 0.1
