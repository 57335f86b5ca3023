"""Images on a GPU, with a tower whose features are also added after the language model's first layers."""

import pytest
import torch

from megarlhf import Layout
from tests.support import gpu, vision

pytestmark = gpu.MARKS


def test_qwen3_vl_scores_samples_and_learns_as_transformers_does(tmp_path):
    """In bfloat16, against float32 on the CPU."""
    (specimen,) = (specimen for specimen in vision.VISION_SPECIMENS if specimen.model_type == "qwen3_vl")
    path = specimen.save(tmp_path / "model", aligned=True)
    result = vision.look(path, Layout(), folder=tmp_path)
    log_probs, grad_norm = vision.log_probs_and_grad_norm(path)
    torch.testing.assert_close(result["log_probs"], log_probs, atol=0.1, rtol=0)
    assert result["update"]["grad_norm"] == pytest.approx(grad_norm, rel=0.03)
    assert result["gap"] < 0.1
