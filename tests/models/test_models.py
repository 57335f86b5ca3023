"""The public builders on one process, and checkpoints that must be refused."""

import math

import pytest
import torch
from transformers import AutoModelForSequenceClassification

import megarlhf
from megarlhf import Group, Layout, UserError, build_actor, build_critic, build_reward_model
from megarlhf.config.sections.roles import TrainedConfig
from megarlhf.engine.roles import Actor
from megarlhf.models.pretrained import Pretrained
from megarlhf.weights.weight_map import WeightMap
from tests.support import cases, checks, oracle
from tests.support.models import edit_model
from tests.support.oracle import GROUPS


def test_the_public_names_resolve():
    assert all(getattr(megarlhf, name).__name__ == name for name in megarlhf.__all__)


def test_log_probs_take_tensors_and_empty_responses(zoo):
    actor = build_actor(str(zoo / "llama"))
    first, empty = actor.log_probs([Group(torch.tensor([1, 5, 9]), [(4, 2), []]), Group([3], [])])
    expected, _ = oracle.log_probs_and_entropy(oracle.load(zoo / "llama"), [Group([1, 5, 9], [[4, 2]])])
    torch.testing.assert_close(first, expected)
    assert len(empty) == 0 and actor.log_probs([]) == []


@pytest.mark.parametrize(
    ("group", "message"), [(Group([], [[1]]), "empty prompt"), (Group([1], [[60]]), "token id 60.*0 to 49")]
)
def test_bad_groups_are_refused(zoo, group, message):
    with pytest.raises(UserError, match=message):
        build_actor(zoo / "llama").log_probs([group])


def test_two_logits_at_temperature_one_half(zoo):
    vocabulary = build_actor(zoo / "llama").model.vocabulary
    weight = torch.full((64, 1), -1e4).index_put((torch.tensor([0, 1, 60]),), torch.tensor([[0], [math.log(3)], [9]]))
    outputs = vocabulary.log_probs(torch.ones(1, 1), weight, torch.tensor([1]), 0.5, entropy=True)
    assert outputs[0].tolist() == pytest.approx([-0.1054, 0.3251], abs=1e-4)


def test_a_critic_starts_at_zero_and_exports_as_a_classifier(zoo, tmp_path):
    critic = build_critic(zoo / "llama_bias")
    assert [values.tolist() for values in critic.values([Group([1], [[4, 2], [7]])])] == [[0, 0], [0]]
    critic.save_pretrained(tmp_path)
    assert oracle.load(tmp_path, AutoModelForSequenceClassification).score.weight.shape == (1, 16)


@pytest.mark.parametrize(("head", "bias"), [("score", 0), ("score", 1.5), ("value_head", 0)])
def test_a_reward_head_loads_whole(zoo, tmp_path, head, bias):
    def rename(weights):
        weights[f"{head}.weight"] = weights.pop("score.weight")
        weights.update({"score.bias": torch.tensor([bias])} if bias else {})

    model = build_reward_model(edit_model(zoo / "reward", tmp_path / "in", rename))
    classifier = oracle.load(zoo / "reward", AutoModelForSequenceClassification)
    expected = classifier(torch.tensor([[1, 5, 4, 2]])).logits[0].detach() + bias
    torch.testing.assert_close(model.scores([Group([1, 5], [[4, 2]])]), expected)
    model.save_pretrained(tmp_path / "out")
    assert oracle.stored_tensors(tmp_path / "out").keys() == oracle.stored_tensors(tmp_path / "in").keys()


def store_head(offset):
    """Return an edit that stores an LM head, which differs from the embedding by `offset`."""
    return lambda weights: weights.update({"lm_head.weight": weights["model.embed_tokens.weight"] + offset})


@pytest.mark.parametrize(
    ("build", "model", "tensors", "config", "message"),
    [
        (build_reward_model, "llama", None, {}, "lacks score.weight"),
        (build_reward_model, "reward", lambda w: w.update({"v.w": w.pop("score.weight")}), {}, "no use for v.w"),
        (build_critic, "reward", lambda w: w.update({"score.weight": torch.ones(2, 36)}), {}, r"shape \(2, 36\)"),
        (build_actor, "reward", None, {}, "no use for score.weight"),
        (build_actor, "llama", lambda w: w.pop("model.norm.weight"), {}, "lacks model.norm.weight"),
        (build_actor, "llama", None, {"tie_word_embeddings": False}, "lacks lm_head.weight"),
        (build_actor, "llama", store_head(1), {}, "Set tie_word_embeddings to false"),
        (build_actor, "llama", None, {"intermediate_size": 38}, "gate_proj.weight has shape"),
        (build_actor, "llama", None, {"model_type": "gpt2"}, "'gpt2' is not supported.* llama, .*docs/families.md"),
        (build_actor, "llama", None, {"rope_parameters": {"rope_type": "odd"}}, "default, linear, llama3, yarn"),
        (build_actor, "llama", None, {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope type 'dynamic'"),
        (build_actor, "llama", None, {"hidden_act": "gelu"}, "Supported: silu"),
        (build_actor, "llama", None, {"is_causal": False}, "is_causal=false.*cannot generate"),
        (build_actor, "deepseek", None, {"n_group": 7, "topk_group": 1}, "do not make 7 equal groups"),
        (build_actor, "llama", None, {"quantization_config": {"quant_method": "gptq"}}, "quantised"),
        (build_actor, "deepseek", None, {"scoring_func": "softmax"}, "scoring_func=softmax is not supported"),
        (build_actor, "qwen3_moe", None, {"use_sliding_window": True, "sliding_window": -4}, "a window of -4"),
        (build_actor, "qwen3", None, {"layer_types": ["sliding_attention"] * 7}, "no sliding_window is in force"),
        (build_actor, "qwen3", None, {"layer_types": ["chunked_attention"] * 7}, "layer type 'chunked_attention'"),
    ],
)  # fmt: skip
def test_a_checkpoint_that_cannot_load_whole_is_refused(zoo, tmp_path, build, model, tensors, config, message):
    with pytest.raises(UserError, match=message):
        build(edit_model(zoo / model, tmp_path / "model", tensors, **config))


def test_damaged_and_missing_weight_files_are_named(zoo, tmp_path):
    shard = sorted(edit_model(zoo / "qwen2", tmp_path / "model").glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(UserError, match=f"{shard.name} is damaged"):
        build_actor(shard.parent)
    shard.unlink()
    with pytest.raises(UserError, match=f"{shard.name} is missing"):
        build_actor(shard.parent)


def test_an_impossible_layout_lists_the_valid_ones():
    with pytest.raises(UserError, match=r"multiple of 3 ranks, and this job has 4.*: 1x1, 1x2, 2x1, 2x2, 4x1\."):
        Layout(3).check(num_ranks=4, num_layers=3)
    with pytest.raises(UserError, match="more stages than"):
        Layout(1, 4).check(num_ranks=4, num_layers=3)


@pytest.mark.parametrize(("tp", "generation_tp"), [(a, b) for a in (1, 2, 3, 4, 6) for b in (1, 2, 3, 4, 12)])
def test_generation_coords_form_whole_replicas(tp, generation_tp):
    coords = Layout(tp, ep=2).rank_coords_for_generation(Layout(generation_tp, ep=2), 24)
    replicas = range(24 // generation_tp)
    assert sorted((p.dp_rank, p.tp_rank) for p in coords) == [(r, s) for r in replicas for s in range(generation_tp)]
    assert sorted((p.dp_rank // 2, p.expert_rank) for p in coords) == [divmod(n, 2 * generation_tp) for n in range(24)]


def test_a_tied_head_on_disk_is_exported_too_and_an_older_export_is_replaced(zoo, tmp_path):
    source = edit_model(zoo / "llama", tmp_path / "in", store_head(0))
    build_actor(zoo / "qwen2").save_pretrained(tmp_path / "out")
    cases.round_trip(source, Layout(), tmp_path / "out", 50_000)
    torch.testing.assert_close(oracle.stored_tensors(tmp_path / "out"), oracle.stored_tensors(source), atol=0, rtol=0)


def test_small_updates_to_a_bf16_checkpoint_survive_export(zoo, tmp_path):
    actor = Actor(Pretrained(zoo / "bf16"), Layout(), torch.float32, 99, training=TrainedConfig())
    actor.optimizer_step(GROUPS, actor.head(1.0), lambda outputs, index: (outputs[:, 0].sum(), {}), lr=1e-5)
    actor.save_pretrained(tmp_path)
    torch.testing.assert_close(build_actor(tmp_path).model.weights, actor.model.weights, atol=0, rtol=0)


@pytest.mark.parametrize("offload", [False, True])
def test_bf16_training_follows_fp32(zoo, offload):
    result = cases.learn(zoo / "qwen3", Layout(), GROUPS, dtype=torch.bfloat16, offload=offload)
    checks.assert_learned_roughly_alike(result, checks.learned_by_transformers(zoo / "qwen3", 3))


def test_master_weights_add_up_steps_too_small_for_bf16(zoo):
    actor = Actor(Pretrained(zoo / "bf16"), Layout(), torch.bfloat16, 99, offload=True, training=TrainedConfig())
    moved = []
    for _ in range(20):  # a norm's weight is near 1, where bf16 moves in steps of 1/256 or more
        actor.optimizer_step(GROUPS, actor.head(1.0), lambda outputs, index: (outputs[:, 0].sum(), {}), lr=5e-4)
        with actor.weight_offload.on_device():
            moved.append(actor.model.weights["decoder.final_layernorm.weight"].detach().clone())
    assert torch.equal(moved[0], moved[1]) and not torch.equal(moved[0], moved[-1])


def test_a_gradient_that_is_not_finite_changes_no_weight(zoo):
    actor = Actor(Pretrained(zoo / "llama"), Layout(), torch.float32, 99, training=TrainedConfig())
    done = actor.optimizer_step(GROUPS, actor.head(1.0), lambda outputs, index: (outputs.sum() * math.nan, {}), lr=1.0)
    assert done is None
    checks.assert_slices_match([cases.slices(actor.model)], oracle.stored_tensors(zoo / "llama"), atol=0)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Qwen2-7B-Instruct", 7_615_616_512),
        ("Llama-3.1-8B", 8_030_261_248),
        ("Qwen3-0.6B", 596_049_920),
        ("Qwen3-30B-A3B", 30_532_122_624),
        ("DeepSeek-V3", 671_026_419_200),
    ],
)
def test_the_map_counts_real_models(shared_data, name, parameters):
    assert WeightMap(Pretrained(shared_data / "model_configs" / name).architecture).num_elements == parameters
