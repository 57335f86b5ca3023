"""`kernels.compile` on CPU ranks, in bf16: the C++ products and attention, and whole compiled layers."""

from dataclasses import replace

import pytest
import torch

from megarlhf import Layout
from megarlhf.models.kernels import compiling_on_cpu, unmet_requirement
from megarlhf.models.layers import linear
from megarlhf.models.layers.attention_options import AttentionOptions
from megarlhf.models.layers.cpp_packed_attention import CppAttention
from megarlhf.rollout import compiled_layers
from megarlhf.rollout.cpp_attention import attend_in_place
from tests.support import families
from tests.support.attention import SEGMENTS, heads, kept_for_backward, plain_attention, plain_softmax
from tests.support.specimens import TextSpecimen

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(unmet_requirement("compile")), reason="needs a C++ compiler")]


def draw(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).bfloat16()


@pytest.mark.parametrize("num_rows", [108, 112])  # only the second suits the product for AVX-512
@pytest.mark.parametrize("num_tokens", [1, 3, 4, 7, 8, 9, 16, 17, 64, 65, 512])
def test_a_product_is_the_exact_one_rounded_once(num_tokens, num_rows):
    inputs, weight = draw(1, num_tokens, 160)[0], draw(num_rows, 160)
    if num_tokens < 512:  # as in decoding
        linear.prepack_for_onednn([weight])
    with compiling_on_cpu(True):
        outputs = linear.project(inputs, weight)
    torch.testing.assert_close(outputs.double(), inputs.double() @ weight.double().T, atol=1e-5, rtol=2**-8)


@pytest.mark.parametrize(("softcap", "has_sinks"), [(None, False), (0.7, True)])
def test_paged_attention_equals_the_formula(softcap, has_sinks):
    query, kv = draw(5, 6, 48), draw(2, 2, 90, 48)
    slots = torch.randperm(85, generator=torch.Generator().manual_seed(0)).view(5, 17)
    slots[:, 1:][slots[:, 1:] % 3 == 0] = -1
    sinks = draw(6) if has_sinks else None
    keys, values = kv.double()[:, :, slots].repeat_interleave(3, 1)  # `[heads, seqs, length, head_dim]`
    scores = torch.einsum("shd,hsld->hsl", query.double(), keys) / 48**0.5
    expected = torch.einsum("hsl,hsld->shd", plain_softmax(scores, slots >= 0, softcap, sinks), values)
    found = attend_in_place(query, kv, slots, AttentionOptions(None, softcap, sinks))
    torch.testing.assert_close(found.double(), expected, atol=1e-5, rtol=2**-8)


@pytest.mark.parametrize("sharpness", [1, 32])  # at 32, most scores are too low for their exponential to count
@pytest.mark.parametrize("window", [None, 1, 5, 128, 155])
def test_packed_attention_and_its_gradients_are_the_exact_ones_rounded_once(window, sharpness):
    query, key, value = heads("cpu", torch.bfloat16)
    inputs = [query * sharpness, key, value]
    exact_inputs = [states.double() for states in inputs]
    grad = draw(1, *query.shape)[0]
    found = CppAttention(SEGMENTS, window)(0, *inputs)
    expected = plain_attention(*exact_inputs, AttentionOptions(window))
    torch.testing.assert_close(found.double(), expected, atol=1e-4, rtol=2**-8)
    torch.testing.assert_close(
        [gradient.double() for gradient in torch.autograd.grad(found, inputs, grad)],
        list(torch.autograd.grad(expected, exact_inputs, grad.double())),
        atol=1e-4 * sharpness,
        rtol=2**-8,
    )


def test_packed_attention_passes_a_nan_on_and_keeps_only_its_inputs():
    query, key, value = (states.detach() for states in heads("cpu", torch.bfloat16))
    key[302, 1, 0] = torch.nan  # in a response, which ends with token 304
    is_nan = CppAttention(SEGMENTS)(0, query, key, value).isnan().all(2)
    assert is_nan.nonzero().tolist() == [[token, head] for token in (302, 303, 304) for head in (3, 4, 5)]
    kept, _ = kept_for_backward(lambda segments, *_: CppAttention(segments), "cpu", torch.bfloat16)
    assert kept == query.nbytes + key.nbytes + value.nbytes


def test_training_comes_near_transformers_and_compiled_decoding_near_the_trainer(tmp_path, monkeypatch):
    sizes = {"hidden_size": 256, "head_dim": 16, "intermediate_size": 64, "use_sliding_window": True}
    specimen = TextSpecimen("qwen3", sizes | {"sliding_window": 5, "max_window_layers": 2})
    monkeypatch.setattr("tests.support.specimens.randomize", lambda model: model)  # its spread suits narrow models
    path = replace(specimen, config=specimen.config | {"initializer_range": 0.06}).save(tmp_path / "model")
    compiled_calls = []
    step = compiled_layers._compiled_step
    monkeypatch.setattr(compiled_layers, "_compiled_step", lambda: compiled_calls.append(1) or step())

    kernels_run = set()
    run_kernel = CppAttention.run_kernel
    monkeypatch.setattr(CppAttention, "run_kernel", lambda *call: kernels_run.add(call[1]) or run_kernel(*call))

    result = families.learn(path, Layout(), dtype=torch.bfloat16)
    rollout, trainers = families.play(path, dtype=torch.bfloat16)
    log_probs, gradients = families.learned_by_transformers(path)
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm().item()
    torch.testing.assert_close(result["outputs"], log_probs, atol=0.1, rtol=0)
    assert result["updates"][0]["grad_norm"] == pytest.approx(norm, rel=0.01)
    torch.testing.assert_close(rollout.log_probs, trainers, atol=0.1, rtol=0)
    assert len(compiled_calls) == 3 * rollout.decoding_steps and log_probs.std() > 0.5
    assert kernels_run == {"attention_forward", "attention_backward"}
