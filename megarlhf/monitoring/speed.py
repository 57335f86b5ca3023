"""The time of a step's phases, its peak memory, and the FLOPs from which its MFU follows."""

import resource
import time
import timeit
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch

from megarlhf.data.group import Group, responses_of
from megarlhf.engine.packing import shared_prefix
from megarlhf.models.layers.linear import project
from megarlhf.parallel.activity import activity
from megarlhf.parallel.world import world
from megarlhf.weights.weight_map import WeightMap

# Dense bf16 TFLOP/s from NVIDIA's data sheets; the first name that matches counts.
_RATED_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


@contextmanager
def timed(metrics: dict[str, float], phase: str) -> Iterator[None]:
    """Store the seconds of the code within, and of the device's work that it queued, as `timing_s/<phase>`."""
    start = time.perf_counter()
    with activity.during(phase):
        yield
        world().synchronize()
    metrics[f"timing_s/{phase}"] = time.perf_counter() - start


def peak_memory() -> int:
    """Return the peak bytes of this rank's GPU tensors since the last call. On CPU, return its peak RSS so far."""
    if world().device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak


def forward_flops(weights: WeightMap, groups: Sequence[Group]) -> int:
    """Return the FLOPs of one forward pass over some groups, without padding.

    Each prompt counts once for all its responses, and the prefix that all prompts share counts once in all.
    """
    model = weights.architecture
    mixing_macs = cache(model.mixing_macs)
    multiply_adds = 0

    def layer_macs(context_length: int, length: int) -> int:
        """Return the layers' multiply-accumulates for `length` tokens that follow `context_length` others."""
        return weights.num_active_elements * length + mixing_macs(context_length + length) - mixing_macs(context_length)

    for group in groups:
        prompt_length = len(group.prompt)
        multiply_adds += layer_macs(0, prompt_length)
        for response in responses_of([group]):
            multiply_adds += layer_macs(prompt_length, response.trunk_length - 1)
            for fork, span in response.branch_spans():
                multiply_adds += layer_macs(prompt_length + fork, span.stop - span.start - 1)
            if not weights.scalar_head:
                multiply_adds += model.embedding_rows * model.hidden_size * response.num_trained

    prefix_length = len(shared_prefix([group.prompt for group in groups]))
    multiply_adds -= (len(groups) - 1) * layer_macs(0, prefix_length)
    return 2 * multiply_adds


@cache
def peak_flops(dtype: torch.dtype) -> float:
    """Return the rated FLOP/s of this rank's GPU or, on other hardware, what a large matrix product reaches."""
    device = world().device
    if device.type == "cuda" and dtype == torch.bfloat16:
        for name, tflops in _RATED_TFLOPS.items():
            if name in torch.cuda.get_device_name():
                return tflops * 1e12
    return _measure_flops(device, dtype)


def _measure_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the best FLOP/s of a few large matrix products."""
    size = 4096 if device.type == "cuda" else 768
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    seconds: list[float] = []
    while len(seconds) < 10 and sum(seconds) < 1:  # ten tries, or as many as start within a second
        seconds.append(timeit.timeit(lambda: project(matrix, matrix)[0, 0].item(), number=1))
    return 2 * size**3 / min(seconds)
