"""The README's quick start, with the real SmolLM2-135M, on one GPU."""

import pytest

from tests.support import gpu, quick_start

pytestmark = [*gpu.MARKS, pytest.mark.slow]


def test_the_quick_start_raises_its_reward_on_one_gpu(tmp_path):
    assert "1 cuda ranks" in quick_start.check(tmp_path, gpu.without_tracing())
