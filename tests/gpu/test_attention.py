"""The attention kernels on a GPU, against the plain formula."""

import pytest
import torch

from megarlhf.models.layers.flash_attention import VarlenAttention
from megarlhf.models.layers.tiled_attention import TiledAttention
from tests.support import gpu, paged
from tests.support.attention import FEATURES, assert_equals_formula, kept_for_backward

pytestmark = gpu.MARKS


@pytest.mark.parametrize("features", [features for features in FEATURES if "softcap" not in features], ids=str)
def test_flash_attention_equals_the_formula(features):
    assert_equals_formula(VarlenAttention, "cuda", torch.bfloat16, 0.06, **features)


@pytest.mark.parametrize("features", [FEATURES[0], FEATURES[-1]], ids=str)
def test_tiled_attention_equals_the_formula(features):
    assert_equals_formula(TiledAttention, "cuda", torch.float32, 1e-4, **features)


@pytest.mark.parametrize("attention", [VarlenAttention, TiledAttention])
@pytest.mark.parametrize("window", [None, 155])
def test_backward_keeps_no_copy_of_a_prompts_keys(attention, window):
    kept, inputs_and_output = kept_for_backward(attention, "cuda", torch.bfloat16, window)
    assert kept <= 1.1 * inputs_and_output


@pytest.mark.parametrize("case", paged.CASES + paged.LATENT_CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.03), (torch.float32, 1e-5)])
def test_the_paged_kernel_equals_the_formula(case, dtype, tolerance):
    paged.check(case, "cuda", dtype, tolerance)
