"""What the benchmarks on CPU share: each side runs in a process of its own. Import this first."""

import ctypes
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

os.environ.update(
    CUDA_VISIBLE_DEVICES="",
    TRANSFORMERS_VERBOSITY="error",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    TRL_EXPERIMENTAL_SILENCE="1",
)

GSM8K = "hf://datasets/openai/gsm8k/main/train-00000-of-00001.parquet"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRL_ON_CPU = {
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
}


def use_peer(folder: str) -> None:
    """Make this process import a peer from the folder that `make peers` has given it, apart from all other packages."""
    path = Path(sys.prefix, folder)
    if not path.is_dir():
        raise SystemExit(f"{path} is missing. Run `make peers`.")
    sys.path.insert(0, str(path))


def processor() -> str:
    """Return the processor's name, and what matters of it here."""
    info = Path("/proc/cpuinfo").read_text()
    name, family = (info.partition(f"{key}\t")[2].split(":")[1].splitlines()[0] for key in ("model name", "cpu family"))
    extensions = [flag for flag in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if flag in info.split()]
    return f"{len(os.sched_getaffinity(0))} cores of{name}, family{family}, with {', '.join(extensions)}"


def gsm8k_rows(file: str, count: int) -> list[dict[str, Any]]:
    from megarlhf.data.files import read_rows

    return [row.columns for row in read_rows(file, "--data")[:count]]


def measure(name: str, side: Callable[..., dict[str, Any]], *arguments: Any) -> SimpleNamespace:
    """`side` returns the `seconds` of each timed step, and whatever else it likes."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        result = process.submit(_run, side, arguments).result()
    each = ", ".join(f"{seconds:.1f}" for seconds in result.seconds)
    print(f"{name}: {result.mean:.1f} s a step ({each}), peak host memory {result.gib:.1f} GiB", flush=True)
    return result


def _run(side: Callable[..., dict[str, Any]], arguments: tuple[Any, ...]) -> SimpleNamespace:
    from megarlhf.parallel.world import reuse_freed_memory

    reuse_freed_memory()  # what our trainer asks of malloc; a peer gets the same
    result = side(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return SimpleNamespace(**result, mean=fmean(result["seconds"]), gib=peak)


def resident(field: str) -> int:
    """Return one of this process's figures of memory in /proc, in bytes."""
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


@contextmanager
def measured(name: str) -> Iterator[None]:
    """Print the time of a block, and the most memory that it adds to the process's."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = resident("VmRSS"), time.perf_counter()
    yield
    seconds, peak = time.perf_counter() - start, resident("VmHWM") - before
    print(f"{name}: {seconds:.2f} s, {peak / 2**20:.0f} MiB at the peak", flush=True)


def our_steps(runner: Any, num_warm_up: int = 1) -> dict[str, Any]:
    """Time all steps of a `TaskRunner` but the first few, which warm up."""
    steps = [runner.step(step).metrics for step in range(1, runner.inputs.batches.steps + 1)][num_warm_up:]
    phases = {tag[9:]: round(fmean(s[tag] for s in steps), 1) for tag in steps[0] if tag.startswith("timing_s/")}
    return {"seconds": [step["timing_s/step"] for step in steps], "phases": phases, "steps": steps}


def trl_steps(build_trainer: Callable[..., Any], num_warm_up: int = 1) -> dict[str, Any]:
    """The same, for a trainer of TRL's."""
    from transformers import PrinterCallback, TrainerCallback

    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            ends.append(time.perf_counter())

    trainer = build_trainer(callbacks=[Clock()])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return {"seconds": [end - start for start, end in pairwise(ends[num_warm_up - 1 :])]}
