"""A plan in words: for `megarlhf plan`, and at the start of a run."""

import logging
import math
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

from megarlhf.config.roles import REWARD_ROLE, roles_of
from megarlhf.config.schema import Config
from megarlhf.errors import UserError
from megarlhf.models.adapted import Adapted, with_adapters
from megarlhf.models.families import use_family_file
from megarlhf.models.pretrained import Pretrained
from megarlhf.planning.lengths import Lengths, read_lengths
from megarlhf.planning.machine import GIB, Machine
from megarlhf.planning.plan import Plan
from megarlhf.planning.rollout_plan import RolloutPlan
from megarlhf.planning.search import Candidate, best_layouts
from megarlhf.planning.speed import step_seconds
from megarlhf.weights.weight_map import ScalarHead, WeightMap

log = logging.getLogger(__name__)

_NUM_LAYOUTS_SHOWN = 5


def print_plan(config: Config, machine: Machine) -> None:
    """Print the plan of the settings as they are, and the best layouts that fit.

    If the settings' own layout is impossible, it is refused after the best ones are listed.
    """
    models = open_models(config)
    itemsize = 4 if config.model.dtype == "float32" else 2
    print(
        f"task={config.task} on {machine.world_size} GPUs of {machine.device_memory / GIB:g} GiB, "
        f"{machine.ranks_per_node} in a node."
    )
    lengths = _read_lengths_or_limits(config)
    plan = None
    try:
        plan = Plan.of(config, models, machine, itemsize, lengths)
        print("\n".join(describe(plan)))
    finally:
        _print_candidates(best_layouts(config, models, machine, itemsize, lengths)[:_NUM_LAYOUTS_SHOWN], plan)


def announce(plan: Plan) -> None:
    """Log a starting run's plan. Warn only if its exact part overflows, which makes a failure sure."""
    machine = plan.machine
    log.info("%s", "\n".join(describe(plan)))
    phase, peak = max(plan.phases.items(), key=lambda item: item[1].state)
    advice = "The run will fail. `megarlhf plan` lists layouts that fit."
    if peak.state > machine.device_memory:
        log.warning(
            "In %s, weights, gradients and optimizers alone take %s GiB on a rank, which has %s. %s",
            phase,
            _gib(peak.state),
            _gib(machine.device_memory),
            advice,
        )
    if plan.offloaded_bytes > machine.host_memory:
        log.warning(
            "Offloading takes %s GiB on a node, which has %s. %s",
            _gib(plan.offloaded_bytes),
            _gib(machine.host_memory),
            advice,
        )


def open_models(config: Config) -> dict[str, WeightMap]:
    """Return each role's weight map, from its model's `config.json` alone. An unreadable reward model is left out."""
    use_family_file(config.model.family)
    models = {}
    pretrained_by_path: dict[str, Pretrained] = {}
    for name, role in roles_of(config).items():
        path = config.get(role.path_key)
        if path not in pretrained_by_path:
            try:
                pretrained_by_path[path] = Pretrained(path, role.path_key, config_only=True)
            except UserError as error:
                if name != REWARD_ROLE:
                    raise
                print(f"The reward model is left out. {error}")
                continue
        scalar_head = None if role.purpose == "policy" else ScalarHead()
        model = with_adapters(config, name, pretrained_by_path[path])
        models[name] = WeightMap(model.architecture, scalar_head, model.lora)
        if isinstance(model, Adapted):
            model.check_stored_adapter(models[name])
    return models


def describe(plan: Plan) -> Iterator[str]:
    """Yield the lines of a plan: memory by role and by phase, generation, host memory, and whether it fits."""
    lengths = plan.lengths
    group = f"{lengths.prompt:,} + {lengths.num_responses} x {lengths.response:,} tokens"
    yield f"Memory by estimate, in GiB on the fullest rank, for a prompt and its responses of {group}:"
    yield from _role_table(plan)
    yield from _describe_frozen_weights(plan)
    yield from _phase_table(plan)
    if plan.rollout:
        yield from _describe_rollout(plan.rollout)
    yield (
        f"Host memory: {_gib(plan.host_bytes)} GiB a node, for what is offloaded and for the step's batch. "
        f"{_gib(plan.pinned_bytes)} of it is pinned."
    )
    if shortfall := plan.shortfall():
        yield f"It does not fit: {shortfall}."
    else:
        yield f"It fits, with {_gib(plan.machine.usable_memory - plan.peak_bytes)} GiB to spare."


def _read_lengths_or_limits(config: Config) -> Lengths:
    try:
        return read_lengths(config)
    except UserError as error:
        print(f"Lengths are taken from their limits: {error}")
        return Lengths.at_limits(config)


def _print_candidates(candidates: list[Candidate], users_plan: Plan | None) -> None:
    """Print the candidates, with times relative to the user's own plan if that fits, and else to the fastest."""
    if not candidates:
        print("\nNo layout fits. Use more GPUs, shorter sequences, or an estimator with no critic.")
        return
    if users_plan and not users_plan.shortfall():
        baseline = "yours"
        baseline_seconds = step_seconds(users_plan)
    else:
        baseline = "the first"
        baseline_seconds = candidates[0].seconds
    print(f"\nThe best layouts that fit, with a rough estimate of time over {baseline}:")
    rows = [["Time", "Peak", "Host", "Add to the command"]]
    for seconds, peak_bytes, host_bytes, overrides in candidates:
        rows.append([f"{seconds / baseline_seconds:.2f}", _gib(peak_bytes), _gib(host_bytes), " ".join(overrides)])
    print("\n".join(_format_table(rows, left_aligned=(3,))))


def _role_table(plan: Plan) -> Iterator[str]:
    rows = [["Role", "Parameters", "Ranks", "Layout", "Weights", "Gradients", "Optimizer", "Activations", "Waits in"]]
    for name, role in plan.roles.items():
        layout = f"{role.layout.describe()}, dp={role.dp_size}"
        if role.layout.fsdp:
            layout += ", fsdp2"
        fullest_stage = max(role.states, key=sum)
        own_weights = fullest_stage.weights - role.borrowed_bytes(role.states.index(fullest_stage))
        activations = max(role.activation_bytes(pp_rank) for pp_rank in range(role.layout.pp))
        rows.append(
            [
                name,
                _format_count(role.weight_map.without_adapters.num_parameters),
                _format_ranks(role.ranks),
                layout,
                _gib(own_weights),
                _gib(fullest_stage.gradients),
                _gib(fullest_stage.optimizer),
                _gib(activations),
                "host" if role.offload else "device",
            ]
        )
    return _format_table(rows, left_aligned=(0, 2, 3, 8))


def _describe_frozen_weights(plan: Plan) -> Iterator[str]:
    """Yield a line for each role that has adapters, and for each that shares another's weights."""
    for name, role in plan.roles.items():
        if (lora := role.weight_map.lora) and role.trained:
            num_trained = sum(map(math.prod, role.weight_map.adapter_file_tensors.values()))
            yield f"The {name} trains {_format_count(num_trained)} parameters, at LoRA rank {lora.rank}."
        for lender_name, lender in plan.roles.items():
            if role.lender is lender:
                yield f"The {name} uses the {lender_name}'s frozen weights, which the table counts once."


def _phase_table(plan: Plan) -> Iterator[str]:
    phases = plan.phases
    rows = [
        ["Phase", *phases],
        ["State", *(_gib(peak.state) for peak in phases.values())],
        ["Peak", *(_gib(peak.total) for peak in phases.values())],
    ]
    return _format_table(rows, left_aligned=(0,))


def _describe_rollout(rollout: RolloutPlan) -> Iterator[str]:
    size = rollout.cache_size
    sentences = [f"Generation at {rollout.layout.describe()} holds {_gib(rollout.weight_bytes)} GiB of weights."]
    if size.per_token:
        sentences.append(
            f"The KV cache has room for {rollout.cache_tokens:,} tokens on each DP rank "
            f"({_gib(rollout.cache_tokens * size.per_token)} GiB), and can use {rollout.usable_cache_tokens:,}."
        )
    if size.per_sequence:
        sentences.append(
            f"Recurrent layers and sliding windows keep {size.per_sequence / 2**20:,.1f} MiB for each sequence, with "
            f"room for {rollout.cache.num_states:,} of the {rollout.usable_cache.num_states:,} that could run at once."
        )
    yield " ".join(sentences)
    received, full_gather = rollout.reshard_bytes()
    yield (
        f"Resharding moves {_gib(received)} GiB in all, {received / max(full_gather, 1):.1%} of a full all-gather's "
        f"{_gib(full_gather)}."
    )


def _gib(num_bytes: float) -> str:
    """Format bytes as GiB: `12.3`, or `0.012` for less than one."""
    decimals = 1 if num_bytes >= GIB or not num_bytes else 3
    return f"{num_bytes / GIB:.{decimals}f}"


def _format_count(number: int) -> str:
    """Format a number of parameters: `7.6B` or `135M`."""
    return f"{number / 1e9:.1f}B" if number >= 1e9 else f"{number / 1e6:.3g}M"


def _format_ranks(ranks: Sequence[int]) -> str:
    """Format sorted ranks as the setting takes them: `0-3,8`."""
    spans = []
    for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0]):  # constant along consecutive ranks
        first, *rest = (rank for _, rank in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(spans)


def _format_table(rows: list[list[str]], left_aligned: Collection[int]) -> Iterator[str]:
    """Yield the indented lines of a table. Columns are aligned right, but for those numbered in `left_aligned`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [
            cell.ljust(widths[column]) if column in left_aligned else cell.rjust(widths[column])
            for column, cell in enumerate(row)
        ]
        yield f"  {'  '.join(cells)}".rstrip()
