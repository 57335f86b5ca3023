"""The delta net's convolution and rule on packed trees of segments, against a loop over each unpacked sequence."""

from importlib.util import find_spec

import pytest
import torch

from megarlhf.models.kinds import delta_net as product
from megarlhf.models.layers.recurrence import PackedScan
from megarlhf.models.layers.segments import Segment
from tests.support import delta_net
from tests.support.delta_net import TREES, make_kind, random_tensors

KIND = make_kind(key_dim=7, value_dim=5)
STRONG_DECAYS = (0, 6)  # of `A_log`: one token multiplies a matrix by anything from a half to zero


@pytest.mark.parametrize("tree", TREES)
def test_outputs_and_gradients_equal_the_formula(tree):
    tensors = random_tensors(KIND, TREES[tree], torch.float64)
    delta_net.assert_scan_equals_formula(KIND, TREES[tree], *tensors, tolerance=1e-12)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 3e-6)])
def test_strong_decays_lose_no_digits(dtype, tolerance):
    segments = [Segment(70), Segment(5, range(70))]
    tensors = random_tensors(KIND, segments, dtype, a_log=STRONG_DECAYS)
    delta_net.assert_scan_equals_formula(KIND, segments, *tensors, tolerance)


def test_a_chunk_of_one_repeated_token_loses_no_digits():
    """Equal keys that are written in full, with nothing forgotten, are the worst case of a chunk's system."""
    segments = [Segment(128)]
    (qkv, rates), weights = random_tensors(KIND, segments, torch.float32, a_log=(-9, -5))
    inputs = (qkv[:1] + qkv / 100).detach().requires_grad_(), (rates + 5).detach().requires_grad_()
    delta_net.assert_scan_equals_formula(KIND, segments, inputs, weights, tolerance=1e-4)


@pytest.mark.parametrize("conv_size", [1, 2, 4])
def test_decoding_goes_on_from_a_runs_state(conv_size):
    delta_net.assert_decoding_equals_formula(make_kind(conv_size=conv_size), torch.float64, "cpu", tolerance=1e-12)


@pytest.mark.parametrize(("tree", "num_calls"), list(zip(TREES, (2, 3, 6), strict=True)))
def test_each_token_is_computed_once_in_one_call_for_each_depth(tree, num_calls):
    seen = []

    class Noting(product.ConvolutionAndRule):
        def run(self, inputs, weights, state, runs):
            seen.append(inputs[0])
            return super().run(inputs, weights, state, runs)

    inputs, weights = random_tensors(KIND, TREES[tree], torch.float64)
    PackedScan(TREES[tree])(0, Noting(KIND), inputs, weights)
    assert len(seen) == num_calls
    assert sorted(torch.cat(seen)[:, 0, 0].tolist()) == sorted(inputs[0][:, 0, 0].tolist())


def test_backward_keeps_only_the_inputs():
    segments = TREES["prompts and responses"]
    inputs, weights = random_tensors(KIND, segments, torch.float32)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.nbytes), lambda _: None):
        delta_net.scan(KIND, segments, inputs, weights)
    assert sum(saved) == sum(tensor.nbytes for tensor in (*inputs, *weights))


@pytest.mark.skipif(not find_spec("fla"), reason="needs flash-linear-attention; run `make test-fla`")
class TestFlashLinearAttention:
    """That package's own kernels, under Triton's interpreter. It has no bf16 arithmetic, so this is in fp32."""

    @pytest.fixture(autouse=True)
    def interpreted_kernels(self, monkeypatch):
        import triton
        from triton.runtime.autotuner import Autotuner

        if not triton.knobs.runtime.interpret:
            pytest.skip("needs Triton's interpreter; run `make test-fla`")
        monkeypatch.setattr(Autotuner, "_bench", lambda *args, **kwargs: [0.0])  # timing them would need a GPU
        # In a compiled kernel a loop's variable is a tensor, as this module assumes. The interpreter gives it an int.
        monkeypatch.setattr(
            "fla.ops.common.chunk_delta_h.range",
            lambda *bounds: (triton.language.full([], index, triton.language.int32) for index in range(*bounds)),
            raising=False,
        )
        monkeypatch.setattr(product, "uses_flash_linear_attention", lambda *args: True)
        for plain_path in ("delta_rule", "delta_rule_step"):
            monkeypatch.delattr(product, plain_path)

    @pytest.mark.parametrize("tree", TREES)
    def test_outputs_and_gradients_equal_the_formula(self, tree):
        tensors = random_tensors(make_kind(), TREES[tree], torch.float32)
        delta_net.assert_scan_equals_formula(make_kind(), TREES[tree], *tensors, tolerance=1e-4)

    def test_decoding_goes_on_from_a_runs_state(self):
        delta_net.assert_decoding_equals_formula(make_kind(), torch.float32, "cpu", tolerance=1e-5)
