"""`benchmarks/gpu.py`, at a small size."""

import json

from tests.support import gpu
from tests.support.processes import python

pytestmark = gpu.MARKS

SMALL = "--models=small", "--layers=1", "--prompts=4", "--prompt-tokens=12", "--tokens=8"


def run(output, *arguments):
    """Return the benchmark's exit status, and the figures that are in its file by then, by part."""
    command = "benchmarks/gpu.py", *SMALL, f"--output={output}", *arguments
    status, _ = python(*command, env=gpu.without_tracing(), fresh=True)
    by_part = {}
    for line in map(json.loads, output.read_text().splitlines()):
        by_part.setdefault(line["part"], []).append(line)
    return status, by_part


def test_a_part_that_fails_loses_no_other_figure_and_can_be_run_again_alone(tmp_path):
    status, first = run(tmp_path / "results.jsonl", "--parts", "step", "decode", "--max-tokens=24")
    assert status == 1 and "ppo_max_token_len_per_gpu" in first["step"][-1]["error"]
    _, uneven, even = first["decode"]
    assert uneven["shortest"] < 8 < uneven["longest"] <= 24 and "share_of_limit" in even

    status, second = run(tmp_path / "results.jsonl", "--parts", "step", "peer")
    assert status == 0 and second["decode"] == first["decode"]
    *_, last_step, extrapolated = second["step"]
    assert (
        last_step["step"] == 3 and 0 < extrapolated["extrapolated_tokens_per_second"] < last_step["tokens_per_second"]
    )
    (comparison,), peer = second["comparison"], second["peer"][-1]
    assert comparison["speed_over_transformers"] == last_step["tokens_per_second"] / peer["tokens_per_second"]
