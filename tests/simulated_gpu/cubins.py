"""The real Inductor and Triton on the simulated device: they compile kernels for an H100, and launch none."""

import re
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._triton import has_triton
from triton.backends.compiler import GPUTarget

from tests.simulated_gpu.cuda_api import do_nothing

H100 = GPUTarget("cuda", 90, 32)


@dataclass(frozen=True)
class Cubin:
    """A compiled kernel, and what a launch of it needs."""

    name: str
    architecture: str
    shared_bytes: int  # of a block
    stack_bytes: int  # of a thread; this is where registers spill to

    @classmethod
    def of(cls, kernel):
        """Read what Triton has compiled with NVIDIA's `cuobjdump`, which comes with Triton."""
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            cuobjdump = triton.knobs.nvidia.cuobjdump.path
            listing = subprocess.check_output([cuobjdump, "--list-elf", file.name], text=True)
            usage = subprocess.check_output([cuobjdump, "--dump-resource-usage", file.name], text=True)
        architecture = re.search(r"\.(sm_\d+)a?\.cubin", listing)[1]
        stack_bytes = int(re.search(r"STACK:(\d+)", usage)[1])
        return cls(kernel.name, architecture, kernel.metadata.shared, stack_bytes)


@contextmanager
def compiling_for_h100():
    """Give a list that gets a `Cubin` for each kernel that a compiled function or a Triton launch needs.

    No kernel runs, so their outputs are undefined. Of Inductor's kernels, each configuration that it would time is
    compiled.
    """
    cubins = []

    def precompile(autotuner, *args, **kwargs):
        cubins.extend(Cubin.of(autotuner._precompile_config(config).kernel) for config in autotuner.configs)

    def launcher(kernel, grid):
        return lambda *args, **kwargs: cubins.append(Cubin.of(kernel.warmup(*args, grid=grid, **kwargs)))

    with ExitStack() as stack:
        for change in (*_driver_stand_ins(), *_uncached_inductor()):
            stack.enter_context(change)
        stack.enter_context(patch.multiple(CachingAutotuner, precompile=precompile, run=do_nothing))
        stack.enter_context(patch.object(triton.JITFunction, "__getitem__", launcher))
        # No code is taken over from before, and none that computes nothing is left behind.
        for forget in (has_triton.cache_clear, torch.compiler.reset):
            forget()
            stack.callback(forget)
        yield cubins


def _uncached_inductor():
    """Yield the contexts under which every compiled function goes through all of Inductor, in this thread."""
    yield torch.compiler.set_stance("default", force_backend="inductor")
    yield torch._inductor.config.patch(compile_threads=1, fx_graph_cache=False, use_static_cuda_launcher=False)
    yield torch._functorch.config.patch(enable_autograd_cache=False)
    yield torch.autograd.set_multithreading_enabled(False)  # backward's own thread would not see those settings


def _driver_stand_ins():
    """Yield the patches that answer what Triton and Inductor ask of the CUDA driver and of PyTorch's CUDA build."""
    driver = SimpleNamespace(
        get_current_target=lambda: H100, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    yield patch.object(triton.runtime.driver, "_active", driver)
    yield patch.object(triton_helpers, "set_driver_to_gpu", do_nothing)
    # Dynamo took these from `torch.cuda` before that was simulated.
    queries = ("is_available", "is_bf16_supported", "current_device", "device_count", "get_device_properties")
    yield patch.multiple(CudaInterface, **{name: staticmethod(getattr(torch.cuda, name)) for name in queries})
    # The Python code that Inductor writes around its kernels calls these.
    yield patch.object(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, create=True)
    yield patch.object(torch._C._dynamo.guards, "_empty_strided_cuda", _empty_strided)


def _empty_strided(size, stride, dtype):
    return torch.empty_strided(size, stride, dtype=dtype, device="cuda")
