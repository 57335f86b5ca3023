"""Which fast paths run. Each has a plain fallback, which `megarlhf doctor` compares it with.

Whether a fast path can run is decided here and nowhere else, in two steps:

1. The machine: the device and the installed packages. `choose_kernels` turns each null of `kernels.*` into true or
   false by that, and `using_kernels` makes the result current for the process.
2. The model: its dtype, its kinds of layer, each of which says what it needs, and its layout. A run may have several
   models, so a layer asks one of the `uses_*` functions about its own.

A path that is null falls back silently at either step. One that is set to true is refused instead, for the same
reasons: at the first step by `choose_kernels`, and at the second by `check_required_kernels`.
"""

import os
import shutil
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict
from functools import cache, wraps
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, ParamSpec, TypeVar

import torch
from packaging.version import Version

from megarlhf.config.sections.kernels import KernelConfig
from megarlhf.errors import UserError
from megarlhf.parallel.layout import Layout
from megarlhf.parallel.world import world

if TYPE_CHECKING:
    from megarlhf.models.architecture import Architecture

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_AMPERE = (8, 0)  # its compute capability
_RECOMPILE_LIMIT = 64
_NARROWEST_COMPILED_ON_CPU = 256  # of a model's hidden states; a narrower one is a toy, whose runs take seconds
_OLDEST_FLA = Version("0.6.2")  # earlier releases ignore keyword arguments that they do not know
# The paths that only one kind of layer takes, and what has such layers.
_PATHS_OF_ONE_KIND = {"grouped_experts": "an MoE model", "flash_linear_attention": "a model with gated delta nets"}
_chosen_stack: list[KernelConfig] = []
_compiles_on_cpu = ContextVar("compiles_on_cpu", default=False)


class Unmet(NamedTuple):
    """A requirement of a fast path that does not hold."""

    need: str  # completes "it needs ..."
    remedy: str | None = None  # what the user can do to meet it, if anything


# Choosing, and refusing


def kernels() -> KernelConfig:
    """Return the current choice, in which no value is null. A role also reads it while it is being built."""
    return _chosen_stack[-1] if _chosen_stack else _default_choice()


@contextmanager
def using_kernels(chosen: KernelConfig) -> Iterator[None]:
    """Make `chosen` the result of `kernels()` within a block."""
    _chosen_stack.append(chosen)
    try:
        yield
    finally:
        _chosen_stack.pop()


def choose_kernels(settings: KernelConfig) -> KernelConfig:
    """Replace each null by whether this machine can run that path, and refuse a true that it cannot."""
    chosen = {}
    for name, setting in asdict(settings).items():
        unmet = _unmet_by_machine(name)
        if setting and unmet:
            raise _refusal(name, unmet)
        chosen[name] = unmet is None if setting is None else setting
    return KernelConfig(**chosen)


def check_required_kernels(
    settings: KernelConfig, dtype: torch.dtype, architecture: "Architecture", layout: Layout, num_ranks: int
) -> None:
    """Refuse a path that is set to true, and that the actor would run without. The other arguments are the actor's."""
    with using_kernels(choose_kernels(settings)):  # one path may depend on another
        for name, setting in asdict(settings).items():
            if not setting:
                continue
            unmet = (
                _unmet_by_dtype(name, dtype)
                or _unmet_by_architecture(name, dtype, architecture)
                or _unmet_by_layout(name, layout, num_ranks)
            )
            if unmet:
                raise _refusal(name, unmet)


def unmet_requirement(name: str, dtype: torch.dtype | None = None) -> str:
    """Return what a path needs that this machine, or this dtype, does not offer; or "" if there is nothing."""
    unmet = _unmet_by_machine(name)
    if dtype and not unmet:
        unmet = _unmet_by_dtype(name, dtype)
    return unmet.need if unmet else ""


@cache
def _default_choice() -> KernelConfig:
    return choose_kernels(KernelConfig())


def _refusal(name: str, unmet: Unmet) -> UserError:
    remedy = f"{unmet.remedy}, or leave kernels.{name} out" if unmet.remedy else "Leave it out"
    return UserError(f"kernels.{name}=true needs {unmet.need}. {remedy}.")


# What the layers, the rollout and the optimizer ask


def is_on(name: str, dtype: torch.dtype) -> bool:
    """Return whether a path is chosen and works in this dtype. Ask a `uses_*` function instead, if the path has one."""
    return bool(getattr(kernels(), name)) and not _unmet_by_dtype(name, dtype)


def uses_flash_attention(dtype: torch.dtype, architecture: "Architecture") -> bool:
    """Return whether a model's packed attention runs through FlashAttention, and not tile by tile."""
    return _runs("flash_attention", dtype, architecture)


def uses_transformer_engine(dtype: torch.dtype, architecture: "Architecture") -> bool:
    """Return whether a model trains and scores with Transformer Engine's norms and linear layers."""
    return _runs("transformer_engine", dtype, architecture)


def uses_compile(dtype: torch.dtype, architecture: "Architecture") -> bool:
    """Return whether a model's passes run compiled code."""
    return _runs("compile", dtype, architecture)


def uses_grouped_experts(dtype: torch.dtype, hidden_size: int, ffn_hidden_size: int) -> bool:
    """Return whether experts of these sizes run as one grouped product, and not in a loop."""
    return is_on("grouped_experts", dtype) and not unmet_by_expert_sizes(hidden_size, ffn_hidden_size)


def uses_flash_linear_attention(dtype: torch.dtype, key_dim: int, value_dim: int) -> bool:
    """Return whether a gated delta net with heads of these sizes runs on flash-linear-attention's kernels."""
    return is_on("flash_linear_attention", dtype) and not unmet_by_delta_net_heads(key_dim, value_dim)


def uses_overlap_grad_reduce(layout: Layout, num_ranks: int) -> bool:
    """Return whether a role on `num_ranks` ranks reduces its gradients during backward."""
    return bool(kernels().overlap_grad_reduce) and not _unmet_by_layout("overlap_grad_reduce", layout, num_ranks)


def can_capture_decoding(dtype: torch.dtype, architecture: "Architecture") -> bool:
    """Return whether a model's decoding step never waits for the host, as a CUDA graph requires."""
    return not _unmet_by_architecture("cuda_graphs", dtype, architecture)


def _runs(name: str, dtype: torch.dtype, architecture: "Architecture") -> bool:
    return is_on(name, dtype) and not _unmet_by_architecture(name, dtype, architecture)


# The requirements. Each function returns the first of a path's that does not hold, or None.


def _unmet_by_machine(name: str) -> Unmet | None:
    device_type = world().device.type
    if name == "onednn":
        if device_type == "cpu" and torch.backends.mkldnn.is_available():
            return None
        return Unmet("CPU ranks with oneDNN")
    if device_type != "cuda" and name == "compile":
        if shutil.which(cpp_compiler()) and Path(sysconfig.get_path("include"), "Python.h").exists():
            return None
        return Unmet("a GPU, or a C++ compiler and Python's headers", "Install g++ and python3-dev")
    if device_type != "cuda":
        return None if name == "paged_attention" else Unmet("a GPU")  # on CPU, it runs as sparse products

    needs_ampere = name in ("flash_attention", "paged_attention", "grouped_experts", "flash_linear_attention")
    if needs_ampere and torch.cuda.get_device_capability() < _AMPERE:
        return Unmet("an Ampere GPU or a later one")
    if name in ("compile", "paged_attention", "flash_linear_attention"):
        has_compiler = shutil.which(os.environ.get("CC", "gcc")) or shutil.which("clang")
        if not (find_spec("triton") and has_compiler):
            return Unmet("Triton, and a C compiler for its launchers", "Install them")
    if name == "transformer_engine" and not _has_transformer_engine():
        return Unmet("the extra `te`", "Install it")
    if name == "flash_linear_attention":
        version = _flash_linear_attention_version()
        if version is None or version < _OLDEST_FLA:
            return Unmet(f"the extra `fla`, which is fla-core {_OLDEST_FLA} or later", "Install it")
    return None


def cpp_compiler() -> str:
    """Return the command of the compiler that PyTorch's own uses on a CPU."""
    return os.environ.get("CXX", "g++")


def _flash_linear_attention_version() -> Version | None:
    """Return the version of that project's kernels, without the seconds that importing them takes."""
    return next((Version(found.version) for found in metadata.distributions(name="fla-core")), None)


def _has_transformer_engine() -> bool:
    from megatron.core.extensions.transformer_engine import HAVE_TE  # not at the top: planning needs no Megatron

    return HAVE_TE


def _unmet_by_dtype(name: str, dtype: torch.dtype) -> Unmet | None:
    if name in ("flash_attention", "grouped_experts") and dtype != torch.bfloat16:
        return Unmet("bfloat16", "Set model.dtype=bfloat16")
    if name == "flash_linear_attention" and dtype != torch.bfloat16:
        return Unmet("bfloat16, since it rounds float32 to TF32", "Set model.dtype=bfloat16")
    if name == "onednn" and dtype != torch.float32 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return Unmet("float32 on this processor", "Set model.dtype=float32")
    # A short run in fp32, which is the default there, would spend more on compiling than that saves.
    if name == "compile" and dtype != torch.bfloat16 and world().device.type == "cpu":
        return Unmet("bfloat16 on CPU ranks", "Set model.dtype=bfloat16")
    # PyTorch has its sparse products in no shorter type.
    if name == "paged_attention" and dtype != torch.float32 and world().device.type == "cpu":
        return Unmet("float32 on CPU ranks", "Set model.dtype=float32")
    # Its fp32 products round to TF32, whatever PyTorch's setting is. Only NVIDIA's own variable stops that.
    if name == "transformer_engine" and dtype == torch.float32 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0":
        return Unmet("bfloat16, since it rounds float32 to TF32", "Set model.dtype=bfloat16 or NVIDIA_TF32_OVERRIDE=0")
    return None


def _unmet_by_architecture(name: str, dtype: torch.dtype, model: "Architecture") -> Unmet | None:
    if name in _PATHS_OF_ONE_KIND and not any(name in kind.fast_paths for kind in model.kinds):
        return Unmet(_PATHS_OF_ONE_KIND[name])
    if name == "compile" and world().device.type == "cpu" and model.hidden_size < _NARROWEST_COMPILED_ON_CPU:
        return Unmet(f"a hidden size of {_NARROWEST_COMPILED_ON_CPU} or more on CPU ranks")
    unmet_by_kind = (kind.unmet_need(name, dtype, model.hidden_size) for kind in model.kinds)
    if unmet := next(filter(None, unmet_by_kind), None):
        return unmet
    if name == "transformer_engine" and model.common_pre_norm_eps is None:  # its norms are part of its linear layers
        return Unmet("a model with the same norm before attention and before the MLP, in all layers")
    return None


def unmet_by_head_size(head_dim: int) -> Unmet | None:
    """Return why flash attention cannot take heads of this size, or None if it can."""
    if head_dim % 8 or head_dim > 256:
        return Unmet(f"a head size that is a multiple of 8 and at most 256, and the model's is {head_dim}")
    return None


def unmet_by_delta_net_heads(key_dim: int, value_dim: int) -> Unmet | None:
    """Return why flash-linear-attention cannot take heads of these sizes, or None if it can."""
    # Its source reports that Triton compiles such kernels wrongly for odd sizes in 16 bits.
    if key_dim > 256 or key_dim % 2 or value_dim % 2:
        return Unmet(f"heads of even sizes with keys of at most 256, and the model's are {key_dim} x {value_dim}")
    return None


def unmet_by_experts_in_graph(dtype: torch.dtype, hidden_size: int, ffn_hidden_size: int) -> Unmet | None:
    """Return why a CUDA graph cannot capture experts of these sizes, or None if it can."""
    # The loop over experts asks the host for their sizes. So does PyTorch's grouped product, before Hopper.
    if not uses_grouped_experts(dtype, hidden_size, ffn_hidden_size):
        return Unmet("kernels.grouped_experts for an MoE model", "Set that to true to see what it needs")
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        return Unmet("a Hopper or Blackwell GPU (sm_9x or sm_10x) for an MoE model")
    return None


def unmet_by_expert_sizes(hidden_size: int, ffn_hidden_size: int) -> Unmet | None:
    """Return why experts of these sizes cannot run as a grouped product, or None if they can."""
    if hidden_size % 8 or ffn_hidden_size % 8:  # PyTorch's grouped product wants rows that start at 16-byte bounds
        return Unmet(f"experts whose sizes are multiples of 8, and the model's are {hidden_size} x {ffn_hidden_size}")
    return None


def _unmet_by_layout(name: str, layout: Layout, num_ranks: int) -> Unmet | None:
    if name == "overlap_grad_reduce":
        if layout.fsdp:  # it schedules its own reductions
            return Unmet("Megatron's distributed optimizer", "Set actor.strategy=megatron")
        if num_ranks == layout.tp * layout.pp:
            return Unmet("several DP or CP ranks to reduce over", "Add ranks or lower actor.parallel.tp or pp")
    return None


# kernels.compile


def fused(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a function of tensors, so that it runs through `torch.compile` while `is_fusing`."""
    compiled = cache(lambda: compile_function(function))

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not torch.compiler.is_compiling() and is_fusing():
            return compiled()(*args, **kwargs)
        return function(*args, **kwargs)

    return call


def is_fusing() -> bool:
    """Return whether `fused` functions are compiled now: on a GPU always, and on a CPU in the passes of some models."""
    return bool(kernels().compile) and (world().device.type == "cuda" or _compiles_on_cpu.get())


@contextmanager
def compiling_on_cpu(is_on: bool) -> Iterator[None]:
    """Run a model's passes, for which `uses_compile` has said `is_on`. A CPU runs backward in the same thread."""
    token = _compiles_on_cpu.set(is_on)
    try:
        yield
    finally:
        _compiles_on_cpu.reset(token)


def compile_function(function: Callable[Arguments, Result], **options: bool) -> Callable[Arguments, Result]:
    """Return `torch.compile` of a function, with these of Inductor's options."""
    _raise_recompile_limit()
    return torch.compile(function, options=dict(options)) if options else torch.compile(function)


def _raise_recompile_limit() -> None:
    """Let Dynamo keep more versions of a function: training, scoring and decoding each need several, as sizes vary.

    From torch 2.13 on, a value that is assigned holds only in its own thread, and CUDA runs backward in another. So
    this changes the default, which also covers Megatron's compiled functions.
    """
    entry = torch._dynamo.config._config["recompile_limit"]  # type: ignore[attr-defined]
    entry.default = max(entry.default, _RECOMPILE_LIMIT)
