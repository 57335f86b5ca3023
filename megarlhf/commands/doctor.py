"""`megarlhf doctor`: what is installed, whether the ranks can talk, and whether each fast path equals the plain one."""

import json
import platform
import random
import socket
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import optimizer
from torch import Tensor

from megarlhf.config.sections.kernels import KernelConfig
from megarlhf.config.sections.optim import OptimConfig
from megarlhf.config.sections.roles import TrainedConfig
from megarlhf.data.group import Group
from megarlhf.engine.roles import Actor
from megarlhf.errors import first_line
from megarlhf.models.kernels import is_on, kernels, unmet_requirement, using_kernels
from megarlhf.models.pretrained import Pretrained
from megarlhf.parallel.activity import activity
from megarlhf.parallel.layout import Layout
from megarlhf.parallel.megatron import prepare_megatron
from megarlhf.parallel.world import world
from megarlhf.rollout.engine import HybridEngine, Rollout
from megarlhf.rollout.sampling import SamplingParams
from megarlhf.run.watchdog import Watchdog

PLAIN = KernelConfig(**dict.fromkeys(asdict(KernelConfig()), False))  # every fast path is off

_TIMEOUT_SECONDS = 600
_PACKAGES = ("megarlhf", "torch", "megatron-core", "transformers", "triton", "transformer-engine", "apex", "fla-core")
_DENSE_CONFIG = {
    "model_type": "qwen2",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
    "initializer_range": 0.12,  # large enough that attention which goes wrong shows in the log-probs
    "eos_token_id": [0, 1, 2, 3, 4, 5, 6, 7],
}
_MOE_CONFIG = _DENSE_CONFIG | {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 64,
    "n_routed_experts": 4,
    "num_experts_per_tok": 4,  # every token takes all experts, so that no rounding changes its route
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
    "q_lora_rank": 48,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}
_DELTA_NET_CONFIG = _DENSE_CONFIG | {  # its attention has an output gate, and rotates a part of each head
    "model_type": "qwen3_5_text",
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": ["full_attention", "linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
}
_WINDOW = {"head_dim": 32, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 19}
_SINKS_CONFIG = {
    **_DENSE_CONFIG,
    **_WINDOW,
    "model_type": "gpt_oss",
    "intermediate_size": 64,
    "num_local_experts": 2,
    "num_experts_per_tok": 2,
}
_SOFT_CAPS_CONFIG = {
    **_DENSE_CONFIG,
    **_WINDOW,
    "model_type": "gemma2",
    "query_pre_attn_scalar": 32,
    "attn_logit_softcapping": 2.0,  # low enough to matter
    "final_logit_softcapping": 3.0,
}
_CONFIGS = {
    "dense": _DENSE_CONFIG,
    "experts and latent attention": _MOE_CONFIG,
    "a delta net": _DELTA_NET_CONFIG,
    "a window and sinks": _SINKS_CONFIG,
    "a window and soft caps": _SOFT_CAPS_CONFIG,
}
_WIDE_CONFIG = _DENSE_CONFIG | {"model_type": "llama", "hidden_size": 256, "initializer_range": 0.08}
# The fast paths that the dense model does not take, and a model that does.
_MODEL_FOR_PATH = {"grouped_experts": "experts and latent attention", "flash_linear_attention": "a delta net"}
_TWO_RANK_LAYOUTS = {
    "tp=2 pp=1": Layout(tp=2),
    "tp=1 pp=2": Layout(pp=2),
    "ep=2": Layout(ep=2),
    "cp=2 with fsdp2": Layout(cp=2, strategy="fsdp2"),
}


class _Tolerance(NamedTuple):
    """How far a fast path may be from the plain one."""

    log_prob_gap: float  # the most, on average
    grad_norm_gap: float  # the most, as a share of the norm
    equal_first_tokens: float  # the least share of the responses


_TOLERANCES = {torch.float32: _Tolerance(1e-4, 1e-3, 0.95), torch.bfloat16: _Tolerance(0.05, 0.05, 0.75)}


class _Case(NamedTuple):
    """A model, and the fast paths and the layout with which to run it."""

    model: Pretrained
    fast_paths: KernelConfig
    layout: Layout = Layout()


class _CaseOutputs(NamedTuple):
    """What one case has sampled and computed."""

    actor: Actor
    rollout: Rollout
    log_probs: Tensor
    grad_norms: list[float]


class _CheckResult(NamedTuple):
    """Whether a check passed, and what it measured. A failure sorts before a pass."""

    passed: bool
    detail: str


def run_doctor(dtype_name: str) -> None:
    """Run the checks under the watchdog, and exit with 1 if any fails."""
    with Watchdog(_TIMEOUT_SECONDS):
        all_passed = doctor(dtype_name)
    sys.exit(0 if all_passed else 1)


def doctor(dtype_name: str) -> bool:
    """Describe the installation, run every check, and return whether all passed."""
    dtype = world().dtype(dtype_name)
    for line in _describe_installation(dtype):
        _print_on_rank_zero(line)

    @cache
    def plain_outputs(model: Pretrained) -> _CaseOutputs:
        return _train_and_sample(_Case(model, PLAIN), dtype)

    def check_case(case: _Case) -> _CheckResult:
        return _compare(_train_and_sample(case, dtype), plain_outputs(case.model))

    passed = [_run_check("collectives", _check_collectives)]
    with tempfile.TemporaryDirectory() as folder:
        models = {name: _random_model(Path(folder), config) for name, config in _CONFIGS.items()}
        for name, case in _list_cases(models, _random_model(Path(folder), _WIDE_CONFIG)).items():
            passed.append(_run_check(name, partial(check_case, case)))
    if all(passed):
        _print_on_rank_zero("All is well.")
    else:
        _print_on_rank_zero("Turn a path that failed off with kernels.NAME=false, and report it.")
    return all(passed)


def _list_cases(models: dict[str, Pretrained], wide: Pretrained) -> dict[str, _Case]:
    """Return the cases by name: each fast path alone, and all of them together, in each model and at each layout."""
    cases = {"plain paths": _Case(models["dense"], PLAIN)}
    for name, is_available in asdict(kernels()).items():
        if is_available:
            cases[name] = _Case(models[_MODEL_FOR_PATH.get(name, "dense")], replace(PLAIN, **{name: True}))
    if "compile" in cases and world().device.type == "cpu":  # which compiles no narrower model
        cases["compile"] = cases["compile"]._replace(model=wide)
    for name, model in models.items():
        cases["all that are on" if name == "dense" else f"the same with {name}"] = _Case(model, kernels())
    if world().size % 2 == 0:
        for name, layout in _TWO_RANK_LAYOUTS.items():
            model = models["experts and latent attention" if layout.ep > 1 else "dense"]
            cases[f"the same at {name}"] = _Case(model, kernels(), layout)
    return cases


def _random_model(parent: Path, config: dict[str, Any]) -> Pretrained:
    """Write a `config.json` into a new folder under `parent`, and open that as a model with random weights."""
    folder = parent / config["model_type"]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return Pretrained(folder, seed=0)


def _describe_installation(dtype: torch.dtype) -> Iterator[str]:
    """Yield lines on the ranks' packages and hardware, the backend, and each fast path."""
    device = world().device
    versions = [f"Python {platform.python_version()}", *(f"{name} {_version_of(name)}" for name in _PACKAGES)]
    hardware = f"CPU, {torch.get_num_threads()} threads"
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        hardware = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
        versions.append(f"CUDA {torch.version.cuda}")
    yield from sorted(set(world().all_gather(", ".join(versions))))
    for node, num_ranks in Counter(world().all_gather(f"{socket.gethostname()}: {hardware}")).items():
        yield f"{node} (ranks: {num_ranks})"
    prepare_megatron()  # on CPU, it changes Megatron's choice of optimizer
    yield f"Backend {dist.get_backend()}, {dtype}, optimizer from {optimizer.Adam.__module__.partition('.')[0]}"
    for name in asdict(kernels()):
        state = "on" if is_on(name, dtype) else f"off; it needs {unmet_requirement(name, dtype)}"
        yield f"kernels.{name}: {state}"


def _version_of(package: str) -> str:
    if package == "torch":  # its metadata can omit the build, +cpu or +cu130, which tells why no GPU is found
        return torch.__version__
    return next((found.version for found in metadata.distributions(name=package)), "not installed")


def _run_check(name: str, check: Callable[[], _CheckResult]) -> bool:
    """Run a check on every rank, print the worst rank's result, and return whether it passed."""
    with activity.during(f"check of {name}"):
        try:
            result = check()
        except Exception as error:
            if world().size > 1:
                raise  # the other ranks may be waiting for this one
            traceback.print_exc()
            result = _CheckResult(False, f"{type(error).__name__}: {first_line(error)}")
        worst = min(world().all_gather(result))
    _print_on_rank_zero(f"{'ok    ' if worst.passed else 'FAILED'} {name}: {worst.detail}")
    return worst.passed


def _check_collectives() -> _CheckResult:
    """Check three collectives on a matrix of which each rank contributes one row."""
    rank = world().rank
    size = world().size
    matrix = torch.arange(size * size, dtype=torch.float32, device=world().device).view(size, size)
    own_row = matrix[rank]

    summed = own_row.clone()
    dist.all_reduce(summed)
    gathered = [torch.zeros_like(row) for row in matrix]
    dist.all_gather(gathered, own_row)
    own_column = torch.zeros_like(own_row)
    dist.all_to_all_single(own_column, own_row)

    passed = (
        torch.equal(summed, matrix.sum(0))
        and torch.equal(torch.stack(gathered), matrix)
        and torch.equal(own_column, matrix[:, rank])
    )
    return _CheckResult(passed, f"all-reduce, all-gather and all-to-all on {size} ranks")


def _train_and_sample(case: _Case, dtype: torch.dtype) -> _CaseOutputs:
    """Generate, take two optimizer steps, and compute log-probs, on the same random tokens in every case.

    The learning rate is zero, so that all outputs are of one model. The gradients' reduction overlaps with backward
    only from the second step on.
    """
    rng = random.Random(0)

    def random_tokens(max_length: int) -> list[int]:
        return [rng.randrange(8, case.model.vocab_size) for _ in range(rng.randint(1, max_length))]

    shared_prefix = random_tokens(30)
    groups = [Group(shared_prefix + random_tokens(70), [random_tokens(40) for _ in range(3)]) for _ in range(8)]
    layout = case.layout
    with using_kernels(case.fast_paths):
        actor = Actor(case.model, layout, dtype, 400, training=TrainedConfig(optim=OptimConfig(lr=0)))
        rollout = HybridEngine(actor, layout.tp, 0.1, 24, 400, layout.ep).generate(
            [group.prompt for group in groups], SamplingParams(4, 24, top_p=0.9)
        )
        head = actor.head(0.8, entropy=True)
        updates = [
            actor.optimizer_step(groups, head, lambda outputs, index: (outputs.sum(1) @ (index + 1.0).sin(), {}), lr=0)
            for _ in range(2)
        ]
        grad_norms = [update["grad_norm"] if update else float("nan") for update in updates]
        return _CaseOutputs(actor, rollout, actor.forward(groups, head), grad_norms)


def _compare(fast: _CaseOutputs, plain: _CaseOutputs) -> _CheckResult:
    """Compare a case's log-probs, gradient norms and first sampled tokens with those of the plain paths."""
    with using_kernels(PLAIN):
        plain_rollout_log_probs = plain.actor.forward(fast.rollout.groups, plain.actor.head(1.0))
    scoring_gap = float((fast.log_probs - plain.log_probs).abs().mean())
    sampling_gap = float((fast.rollout.log_probs - plain_rollout_log_probs).abs().mean())
    grad_norm_gap = float((torch.tensor(fast.grad_norms) / torch.tensor(plain.grad_norms) - 1).abs().max())
    equal_first_tokens = float((_first_tokens(fast.rollout) == _first_tokens(plain.rollout)).float().mean())

    tolerance = _TOLERANCES[plain.actor.dtype]
    passed = (
        scoring_gap <= tolerance.log_prob_gap
        and sampling_gap <= tolerance.log_prob_gap
        and grad_norm_gap <= tolerance.grad_norm_gap
        and equal_first_tokens >= tolerance.equal_first_tokens
    )
    return _CheckResult(
        passed,
        f"log-probs differ by {scoring_gap:.0e} in scoring and {sampling_gap:.0e} in sampling, the gradient's norm by "
        f"{grad_norm_gap:.0e}; {equal_first_tokens:.0%} of first tokens are the same",
    )


def _first_tokens(rollout: Rollout) -> Tensor:
    return torch.tensor([response[0] for group in rollout.groups for response in group.responses])


def _print_on_rank_zero(line: str) -> None:
    if world().rank == 0:
        print(line, flush=True)
