"""The gated delta net on a GPU: its plain path, and flash-linear-attention's kernels or else their twin."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from megarlhf import Layout
from megarlhf.commands import doctor
from megarlhf.config.sections.kernels import KernelConfig
from megarlhf.models.kernels import choose_kernels, kernels, unmet_requirement, using_kernels
from megarlhf.models.kinds import delta_net as product
from megarlhf.rollout.sampling import SamplingParams
from tests import simulated_gpu
from tests.gpu.test_host_syncs import syncs_in_bursts
from tests.support import cases, delta_net, gpu, specimens
from tests.support.delta_net import TREES, make_kind, random_tensors

pytestmark = gpu.MARKS

KIND = make_kind(key_dim=16, value_dim=32)
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 0.03}
PATHS = [("plain", torch.float32), ("plain", torch.bfloat16), ("fast", torch.bfloat16)]
PLAIN_FUNCTIONS = ("delta_rule", "delta_rule_step")
FAST_FUNCTIONS = ("flash_delta_rule", "flash_delta_rule_step")


@pytest.fixture
def package():
    """Make the choice of kernels as on a machine that has flash-linear-attention."""
    installed = nullcontext
    if simulated_gpu.is_active():
        from tests.simulated_gpu.flash_linear_attention import installed
    with installed():
        if need := unmet_requirement("flash_linear_attention"):
            pytest.skip(f"needs {need}")
        with using_kernels(choose_kernels(KernelConfig())):
            yield


@pytest.fixture
def path(request, monkeypatch):
    """Choose a path, and take the other one away."""
    is_fast = request.param == "fast"
    if is_fast:
        request.getfixturevalue("package")
    for name in PLAIN_FUNCTIONS if is_fast else FAST_FUNCTIONS:
        monkeypatch.delattr(product, name)
    with using_kernels(replace(kernels(), flash_linear_attention=is_fast)):
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    (specimen,) = (one for one in specimens.TEXT_SPECIMENS if one.model_type == "qwen3_5_text")
    specimen = replace(specimen, config=specimen.config | {"linear_key_head_dim": 16, "linear_value_head_dim": 8})
    return specimen.save(tmp_path_factory.mktemp("delta_net") / "model", aligned=True)


@pytest.mark.parametrize(("path", "dtype"), PATHS, indirect=["path"])
@pytest.mark.parametrize("tree", TREES)
def test_outputs_and_gradients_equal_the_formula(path, dtype, tree):
    tensors = random_tensors(KIND, TREES[tree], dtype, "cuda")
    delta_net.assert_scan_equals_formula(KIND, TREES[tree], *tensors, TOLERANCES[dtype])


@pytest.mark.parametrize(("path", "dtype"), PATHS, indirect=["path"])
def test_decoding_goes_on_from_a_runs_state(path, dtype):
    delta_net.assert_decoding_equals_formula(KIND, dtype, "cuda", TOLERANCES[dtype])


@pytest.mark.parametrize("path", ["plain", "fast"], indirect=True)
def test_the_host_waits_neither_in_a_pass_nor_in_a_burst(path, model):
    segments = TREES["branches off a trunk"]
    tensors = random_tensors(KIND, segments, torch.bfloat16, "cuda")
    delta_net.scan(KIND, segments, *tensors).sum().backward()  # real kernels are autotuned at their first call
    with gpu.host_syncs() as lines:
        delta_net.scan(KIND, segments, *tensors).sum().backward()
    assert lines == []
    assert syncs_in_bursts(model, Layout()) == [(16, []), (16, [])]


@pytest.mark.parametrize("path", ["fast"], indirect=True)
def test_the_sampler_agrees_with_the_trainer_under_graphs(path, model):
    prompts = [group.prompt for group in specimens.GROUPS]
    with gpu.fast_paths_taken() as taken:
        ((rollout, trainers),) = cases.generate(model, Layout(), 1, prompts, [SamplingParams(3, 20)], "bfloat16")
    assert "graphs" in taken
    torch.testing.assert_close(rollout.log_probs, trainers, atol=0.15, rtol=0)


@pytest.mark.parametrize(("kind", "dtype"), [(KIND, torch.float32), (make_kind(7, 4), torch.bfloat16)])
def test_what_the_kernels_do_not_suit_takes_the_plain_path(package, monkeypatch, kind, dtype):
    for name in FAST_FUNCTIONS:
        monkeypatch.delattr(product, name)
    delta_net.assert_decoding_equals_formula(kind, dtype, "cuda", TOLERANCES[dtype])


def test_the_doctor_passes_the_kernels_and_finds_a_forgotten_state(package, monkeypatch, capsys):
    def forgetful(inputs, matrices, runs):
        return rule(inputs, torch.zeros_like(matrices), runs)

    name = "flash_linear_attention"
    rule = product.flash_delta_rule
    list_cases = doctor._list_cases
    monkeypatch.setattr(doctor, "_list_cases", lambda *models: {name: list_cases(*models)[name]})  # to save time
    assert doctor.doctor("bfloat16") and f"ok     {name}: log-probs" in capsys.readouterr().out
    monkeypatch.setattr(product, "flash_delta_rule", forgetful)
    assert not doctor.doctor("bfloat16") and f"FAILED {name}: log-probs" in capsys.readouterr().out
