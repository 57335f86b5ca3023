"""Which fast paths this process takes. Each has a plain twin, which `megarlhf doctor` compares it with."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache, wraps
from importlib.util import find_spec
from typing import ParamSpec, TypeVar

import torch
from megatron.core.extensions.transformer_engine import HAVE_TE

from megarlhf.config.schema import KernelConfig
from megarlhf.errors import UserError
from megarlhf.parallel.world import world

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_RECOMPILE_LIMIT = 64
_chosen: list[KernelConfig] = []


def kernels() -> KernelConfig:
    """With no value null. A role reads them when it is built, too."""
    return _chosen[-1] if _chosen else _automatic()


@contextmanager
def using(chosen: KernelConfig) -> Iterator[None]:
    _chosen.append(chosen)
    try:
        yield
    finally:
        _chosen.pop()


def choose(settings: KernelConfig) -> KernelConfig:
    """Null becomes whether a path can run here. One that is asked for and cannot is refused."""
    chosen = {}
    for name, wanted in asdict(settings).items():
        if wanted and (need := lacks(name)):
            raise UserError(f"kernels.{name}=true needs {need}. Leave it out.")
        chosen[name] = not lacks(name) if wanted is None else wanted
    return KernelConfig(**chosen)


def lacks(name: str) -> str:
    """What a path needs and does not find here."""
    if name == "onednn":
        return "" if world().device.type == "cpu" and torch.backends.mkldnn.is_available() else "CPU ranks with oneDNN"
    if world().device.type != "cuda":
        return "" if name == "paged_attention" else "a GPU"
    if name in ("flash_attention", "paged_attention", "grouped_experts") and torch.cuda.get_device_capability() < (
        8,
        0,
    ):
        return "an Ampere GPU or a later one"
    if name in ("compile", "paged_attention"):
        compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
        return "" if find_spec("triton") and compiler else "Triton, and a C compiler for its launchers"
    return "the extra `te`" if name == "transformer_engine" and not HAVE_TE else ""


@cache
def _automatic() -> KernelConfig:
    return choose(KernelConfig())


def fused(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A function of tensors that `kernels.compile` turns into few kernels."""

    @cache
    def compiled() -> Callable[Arguments, Result]:
        _raise_recompile_limit()
        return torch.compile(function)

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return (compiled() if kernels().compile else function)(*args, **kwargs)

    return call


def _raise_recompile_limit() -> None:
    """Let Dynamo keep more versions of a function: training, scoring and decoding each need several, as sizes vary.

    From torch 2.13 on, a value that is assigned holds only in its own thread, and CUDA runs backward in another. So
    this changes the default, which also covers Megatron's compiled functions.
    """
    entry = torch._dynamo.config._config["recompile_limit"]  # type: ignore[attr-defined]
    entry.default = max(entry.default, _RECOMPILE_LIMIT)
