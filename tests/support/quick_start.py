"""The README's quick start, with the real model, run by a shell as it is typed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cases import read_lines
from tests.support.launch import ROOT
from tests.support.models import SMOLLM


def check(folder, env=None):
    """It must raise the reward, give a model that can add, and take about the memory that it says it will.

    Return all that it printed.
    """
    script = re.search(r"```bash\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    installation, _, commands = script.partition("\n")
    assert installation.startswith("pip install") and SMOLLM in commands
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"} | (env or {})
    done = subprocess.run(["bash", "-ec", commands], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    metrics = read_lines(folder / "first/metrics.jsonl")
    assert metrics[-1]["critic/score/mean"] > metrics[0]["critic/score/mean"] + 0.1
    assert (folder / "first/report.html").exists() and "7" in done.stdout.splitlines()[-1]
    output = done.stdout + done.stderr
    planned = max(map(float, re.search(r"^  Peak (.*)", output, re.M)[1].split()))
    assert planned == pytest.approx(max(line["perf/max_memory_allocated_gb"] for line in metrics), rel=0.25)
    return output
