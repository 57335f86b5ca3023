"""One suite for every registered family, and for one from a user's file, against Transformers and one process."""

from unittest.mock import patch

import pytest
import torch

from megarlhf import Layout
from megarlhf.models.families import FAMILIES
from megarlhf.rollout.decoder import BURST
from tests.support import cases, checks, families, lora, oracle
from tests.support.families import SPECIMENS, with_users_file
from tests.support.launch import on_ranks

each_family = pytest.mark.parametrize("name", SPECIMENS)

# On two ranks. Experts are split wherever DP or CP leaves ranks for that.
LAYOUTS = {
    "tp": lambda ep: Layout(tp=2),
    "pp": lambda ep: Layout(pp=2),
    "cp-ep": lambda ep: Layout(cp=2, ep=ep),
}
RESUMED = "actor.parallel.tp=2", "actor.parallel.pp=2 rollout.tp=1"  # a run's layout in its first step, and its second


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return families.save_all(tmp_path_factory.mktemp("families"))


def learn_with_lora(path, layout, folder):
    return with_users_file(lora.learn, path, adapter_of(path), layout, folder, (1, 1))


def adapter_of(path):
    return path.with_name(f"{path.name}-adapter")


@pytest.fixture(scope="module")
def two_ranks(root):
    """Each rank's results, by family and case."""
    plan = {}
    for name in SPECIMENS:
        path = root / name
        ep = 2 if families.has_experts(path) else 1
        for key, layout_for in LAYOUTS.items():
            plan[name, key] = families.learn, path, layout_for(ep), key == "pp"
        settings = [*families.ppo_settings(path, root / f"{name}-resumed")]
        plan[name, "paused"] = cases.one_step, [*settings, *RESUMED[0].split()]
        plan[name, "resumed"] = cases.run, [*settings, *RESUMED[1].split(), f"rollout.ep={ep}"]
        with_users_file(lora.save_random, path, adapter_of(path))
        plan[name, "lora"] = learn_with_lora, path, Layout(tp=2), root / f"{name}-lora"
    return on_ranks(2, plan)


def assert_learned_as_transformers(by_rank, path):
    log_probs, gradients = families.learned_by_transformers(path)
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm().item()
    for result in by_rank:
        torch.testing.assert_close(result["outputs"], log_probs, atol=2e-5, rtol=0)
        assert result["updates"][0]["grad_norm"] == pytest.approx(norm, rel=1e-4)
    if "gradients" in by_rank[0]:
        checks.assert_slices_match([result["gradients"] for result in by_rank], gradients, families.rounding(gradients))


def test_every_registered_family_has_a_specimen_and_the_users_is_not_registered():
    assert SPECIMENS.keys() - {"lfm2"} == FAMILIES.keys()


@each_family
def test_log_probs_and_gradients_are_transformers(root, name):
    assert_learned_as_transformers([families.learn(root / name, Layout())], root / name)


@each_family
def test_cached_decoding_agrees_with_the_trainer_through_bursts_and_replies_and_past_the_window(root, name):
    with patch.dict(BURST, cpu=3):
        rollout, trainers = families.play(root / name)
    torch.testing.assert_close(rollout.log_probs, trainers, atol=1e-4, rtol=0)
    responses = [response for group in rollout.groups for response in group.responses]
    assert any(len(response) > 20 and response.loss_mask is not None for response in responses)


@pytest.mark.slow
@each_family
@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_ranks_have_transformers_log_probs_and_gradients(root, two_ranks, name, layout):
    assert_learned_as_transformers(two_ranks[name, layout], root / name)


@pytest.mark.slow
@each_family
def test_ppo_that_resumes_at_another_layout_equals_one_process_and_its_export_loads(root, two_ranks, name):
    alone = root / f"{name}-alone"
    expected = cases.run(families.ppo_settings(root / name, alone))
    assert [line["step"] for line in two_ranks[name, "paused"][0][0]] == [1]
    checks.assert_same_run(two_ranks[name, "resumed"][0], expected)
    assert expected[0][-1]["actor/grad_norm"] > 0

    export = root / f"{name}-resumed" / "model"
    trained = oracle.stored_tensors(export)
    torch.testing.assert_close(trained, oracle.stored_tensors(alone / "model"), atol=2e-4, rtol=0)
    torch.testing.assert_close(trained, oracle.stored_tensors(root / name), atol=3e-3, rtol=0)  # two steps of 1e-3
    oracle.load(export)


@pytest.mark.slow
@each_family
def test_lora_has_pefts_gradients_and_generates_and_exports_with_its_merged_weights(root, two_ranks, name):
    path = root / name
    expected = lora.by_peft(path, adapter_of(path))
    by_rank = two_ranks[name, "lora"]
    torch.testing.assert_close(by_rank[0]["outputs"], expected["outputs"], atol=2e-5, rtol=0)
    gradients = expected["gradients"]
    checks.assert_slices_match([result["gradients"] for result in by_rank], gradients, families.rounding(gradients))
    generates_with = [result["generates_with"] for result in by_rank]
    merged = {tensor: expected["merged"][tensor] for found, _ in generates_with for tensor, _, _ in found}
    checks.assert_slices_match(generates_with, merged, atol=1e-6)
    exported = oracle.load(root / f"{name}-lora" / "model")
    torch.testing.assert_close(lora.outputs_of(exported, path), by_rank[0]["outputs_after"], atol=2e-5, rtol=0)
