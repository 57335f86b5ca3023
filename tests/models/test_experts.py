"""MoE models on one process: FP8 checkpoints, bf16, grouped products, and replayed routing."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from megarlhf import Group, UserError, build_actor
from megarlhf.models.kernels import kernels, using_kernels
from megarlhf.parallel.layout import ceil_div
from megarlhf.rollout.decoder import BURST
from tests.support import cases, mixtures, oracle
from tests.support.cases import block_bytes
from tests.support.models import edit_model

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [4, 8]}


def quantise(weights, restored):
    """Store the projections in FP8 as DeepSeek's release does, in blocks that the last rows and columns do not fill.

    Their dequantised values go into `restored`.
    """
    for key in [key for key in weights if "proj" in key]:
        weight = weights[key]
        scales = torch.rand(ceil_div(weight.shape[0], 4), ceil_div(weight.shape[1], 8)) + 0.5
        element_scales = torch.kron(scales, torch.ones(4, 8))[: weight.shape[0], : weight.shape[1]] / 100
        weights[key] = (weight / element_scales).to(torch.float8_e4m3fn)
        weights[f"{key}_scale_inv"] = scales / 100
        restored[key] = weights[key].float() * element_scales
    weights["model.layers.4.eh_proj.weight"] = torch.zeros(3, 3)


@pytest.fixture(scope="module")
def fp8(zoo, tmp_path_factory):
    """A checkpoint in FP8 with a layer for multi-token prediction, and the same model without either."""
    folder = tmp_path_factory.mktemp("fp8")
    restored = {}
    code = {"auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}}
    edit_model(zoo / "deepseek", folder / "in", lambda w: quantise(w, restored), quantization_config=FP8, **code)
    return folder / "in", edit_model(zoo / "deepseek", folder / "plain", lambda weights: weights.update(restored))


def test_fp8_is_dequantised_and_exported_without_its_mtp_layer(fp8, tmp_path, caplog):
    actor = build_actor(fp8[0])
    assert "1 tensors of multi-token prediction are not loaded" in caplog.text
    expected, _ = oracle.log_probs_and_entropy(oracle.load(fp8[1]), oracle.GROUPS)
    torch.testing.assert_close(torch.cat(actor.log_probs(oracle.GROUPS)), expected)
    actor.save_pretrained(tmp_path)
    torch.testing.assert_close(oracle.stored_tensors(tmp_path), oracle.stored_tensors(fp8[1]), atol=0, rtol=0)
    config = json.loads((tmp_path / "config.json").read_text())
    assert not {"quantization_config", "auto_map"} & config.keys() and config["num_nextn_predict_layers"] == 0
    oracle.load(tmp_path)


def test_a_slice_of_an_fp8_weight_takes_the_scales_of_its_own_blocks(fp8):
    source = build_actor(fp8[0]).pretrained
    key = "model.layers.0.mlp.down_proj.weight"
    box = source.read(key, (12, 37), (range(3, 10), range(19, 37)))
    assert torch.equal(box, oracle.stored_tensors(fp8[1])[key][3:10, 19:])


@pytest.mark.parametrize(
    ("tensors", "config"),
    [
        (lambda weights: weights.pop("model.layers.0.mlp.up_proj.weight_scale_inv"), {}),
        (None, {"quantization_config": FP8 | {"weight_block_size": [8, 8]}}),
        (None, {"quantization_config": None}),
    ],
)
def test_fp8_without_its_scales_is_refused(fp8, tmp_path, tensors, config):
    with pytest.raises(UserError, match=r"is stored in FP8, and needs .*_scale_inv"):
        build_actor(edit_model(fp8[0], tmp_path / "model", tensors, **config))


def test_in_bf16_the_routing_bias_stays_fp32_through_export(zoo, tmp_path):
    def as_released(weights):
        weights.update({key: tensor.bfloat16() for key, tensor in weights.items() if not key.endswith("bias")})

    source = edit_model(zoo / "deepseek", tmp_path / "in", as_released)
    build_actor(source, dtype="bfloat16").save_pretrained(tmp_path / "out")
    torch.testing.assert_close(oracle.stored_tensors(tmp_path / "out"), oracle.stored_tensors(source), atol=0, rtol=0)


def test_the_cache_holds_the_latent_alone(zoo):
    assert block_bytes(build_actor(zoo / "deepseek").model) == 4 * 16 * (10 + 8) * 4  # layers, tokens, width, bytes


def test_grouped_experts_equal_the_loop():
    mixtures.check_grouped_products("cpu")


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek"])
def test_the_rollout_records_the_experts_that_transformers_chooses(zoo, name):
    _, rollout = mixtures.sampled_with_routes(zoo / name, torch.float32)
    expected = torch.stack(
        [chosen for _, chosen in mixtures.routed(oracle.load(zoo / name), rollout.groups).values()], 1
    )
    recorded = [
        routes
        for group in rollout.groups
        for response in group.response_routes
        for routes in (group.prompt_routes, response)
    ]
    assert np.array_equal(np.sort(np.concatenate(recorded)), expected.sort().values)


def test_training_takes_the_given_routes_and_its_own_weights(zoo):
    """Each choice is moved on by one expert, here and in Transformers."""
    actor, rollout = mixtures.sampled_with_routes(zoo / "qwen3_moe", torch.float32, n=2)
    group = rollout.groups[0]
    moved = replace(
        group,
        responses=group.responses[:1],
        prompt_routes=(group.prompt_routes + 1) % 6,
        response_routes=[(group.response_routes[0] + 1) % 6],
    )
    routes = torch.from_numpy(np.concatenate([moved.prompt_routes, *moved.response_routes, moved.prompt_routes[:1]]))
    model = oracle.load(zoo / "qwen3_moe")
    for number, layer in enumerate(layer for layer in model.model.layers if hasattr(layer.mlp, "gate")):

        def forced(router, inputs, outputs, chosen=routes[:, number].long()):  # noqa: B008
            weights = outputs[0].softmax(1).gather(1, chosen)
            return outputs[0], weights / weights.sum(1, keepdim=True), chosen

        layer.mlp.gate.register_forward_hook(forced)
    expected, _ = oracle.log_probs_and_entropy(model, [moved])
    torch.testing.assert_close(actor.forward([moved], actor.head(1.0)), expected)
    assert (actor.forward([Group(moved.prompt, moved.responses)], actor.head(1.0)) - expected).abs().max() > 1e-3


@pytest.mark.parametrize("burst", [1, 2, 3, 7, 16])
def test_responses_that_are_cut_within_a_burst_replay_their_own_experts(zoo, monkeypatch, burst):
    monkeypatch.setitem(BURST, "cpu", burst)
    mixtures.check_replay_of_cut_responses(zoo / "qwen3_moe")


def test_replay_closes_the_gap_between_rollout_and_training_in_bf16(zoo):
    with using_kernels(replace(kernels(), grouped_experts=True)):
        unreplayed, replayed = (mixtures.gap_to_sampler(zoo / "aligned", replay) for replay in (False, True))
    assert replayed < 2**-4 and replayed < unreplayed / 4  # two steps of bf16, at a log-prob near -4


@pytest.mark.parametrize("task", ["dpo", "reward_model", "sft", "offline_ppo"])
def test_the_tasks_on_logged_data_train_an_moe_model(zoo, tmp_path, task):
    overrides = [f"model.path={zoo / 'deepseek'}", "actor.moe.aux_loss_coef=0.01", "trainer.total_steps=2"]
    metrics, _ = cases.run([*cases.task_settings(task, zoo, tmp_path / "run"), *overrides])
    assert metrics[-1]["actor/grad_norm"] > 0 and metrics[-1]["actor/expert_load/max"] > 1
    trained = oracle.stored_tensors(tmp_path / "run/model")
    start = oracle.stored_tensors(zoo / "deepseek")
    assert all(torch.equal(trained[key], start[key]) == key.endswith("bias") for key in start if ".mlp.gate." in key)
