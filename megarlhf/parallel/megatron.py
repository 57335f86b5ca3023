"""What Megatron-core needs in order to run without its global state, and without a GPU."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from megatron.core import optimizer, parallel_state
from megatron.core.distributed import param_and_grad_buffer
from megatron.core.tensor_parallel import random

from megarlhf.parallel import gloo
from megarlhf.parallel.world import world


def prepare_megatron() -> None:
    """Call before building Megatron objects, once their modules are imported."""
    logging.getLogger("megatron").setLevel(logging.ERROR)
    if parallel_state._GLOBAL_MEMORY_BUFFER is None:
        parallel_state._set_global_memory_buffer()
    random.initialize_rng_tracker(inference_rng_tracker=True)  # tracks nothing: our models have no dropout
    if world().device.type == "cpu":
        random._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()
        random._set_cuda_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)
        param_and_grad_buffer.dist_reduce_scatter_func = gloo.reduce_scatter
        param_and_grad_buffer.dist_all_gather_func = gloo.all_gather
        # Megatron takes Transformer Engine's or Apex's Adam wherever one is installed, and those run only on GPUs.
        optimizer.Adam = torch.optim.AdamW
        optimizer.USING_PYTORCH_OPTIMIZER = True
        for name, module in list(sys.modules.items()):
            if name.startswith("megatron.") and vars(module).get("torch") is torch:
                vars(module)["torch"] = _TORCH_ON_CPU


@contextmanager
def typed_as_cuda(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """Megatron's optimizer sorts parameters by `Tensor.type()`, and knows only the names of CUDA's types."""
    on_cpu = [parameter for parameter in parameters if not parameter.is_cuda]
    for parameter in on_cpu:
        name = parameter.type().replace("torch.", "torch.cuda.")
        vars(parameter)["type"] = lambda name=name: name
    try:
        yield
    finally:
        for parameter in on_cpu:
            del vars(parameter)["type"]


@contextmanager
def unaligned_parameter_groups() -> Iterator[None]:
    """Megatron's optimizer aligns them over all ranks of the job, which only its own checkpoints need."""

    def gather(everyones: list[Any], mine: Any) -> None:
        everyones[:] = [mine]

    before = optimizer.torch
    optimizer.torch = _StandIn(before, distributed=_StandIn(torch.distributed, all_gather_object=gather))
    try:
        yield
    finally:
        optimizer.torch = before


class _StandIn:
    """A module with a few names changed. Only Megatron's modules see it; everyone else's `torch` is untouched."""

    def __init__(self, module: ModuleType, **changed: Any) -> None:
        vars(self).update(changed, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create(*args: Any, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return create


_TORCH_ON_CPU = _StandIn(
    torch,
    cuda=_StandIn(
        torch.cuda,
        current_device=lambda: torch.device("cpu"),
        current_stream=lambda: None,
        synchronize=lambda *args: None,
    ),
    **{name: _on_cpu(getattr(torch, name)) for name in ("tensor", "zeros", "ones", "empty")},
)
