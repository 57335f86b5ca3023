"""Every family on a GPU, in bf16 and with the fast paths, against Transformers in fp32 on the CPU."""

import pytest
import torch

from megarlhf import Layout
from tests.support import families, gpu
from tests.support.families import SPECIMENS

pytestmark = gpu.MARKS


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return families.save_all(tmp_path_factory.mktemp("families"), aligned=True)


@pytest.mark.parametrize("name", SPECIMENS)
def test_training_comes_near_transformers_and_decoding_near_the_trainer(root, name):
    path = root / name
    with gpu.fast_paths_taken() as taken:
        result = families.learn(path, Layout(), dtype=torch.bfloat16)
        rollout, trainers = families.play(path, dtype=torch.bfloat16)
    log_probs, gradients = families.learned_by_transformers(path)
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm().item()
    torch.testing.assert_close(result["outputs"], log_probs, atol=0.15, rtol=0)
    assert result["updates"][0]["grad_norm"] == pytest.approx(norm, rel=0.03)
    torch.testing.assert_close(rollout.log_probs, trainers, atol=0.15, rtol=0)
    assert {"paged attention", "graphs"} <= taken and ("flash attention" in taken) == (name != "gemma2")
    assert ("grouped experts" in taken) == families.has_experts(path)
