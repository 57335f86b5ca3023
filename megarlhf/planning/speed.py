"""A rough model of a step's time, to rank layouts by. Its constants are guesses for H100 nodes, never measured."""

from megarlhf.parallel.layout import Layout
from megarlhf.planning.machine import Machine
from megarlhf.planning.plan import Plan
from megarlhf.planning.role_plan import RolePlan
from megarlhf.planning.rollout_plan import RolloutPlan

_FLOPS_PER_SECOND = 450e12

# Bytes a second, for one GPU.
_MEMORY_BANDWIDTH = 2.5e12
_INTRA_NODE_BANDWIDTH = 200e9
_INTER_NODE_BANDWIDTH = 40e9
_HOST_BANDWIDTH = 20e9

# The least time, in seconds, that a layer and a collective take in a decoding step.
_LAYER_LATENCY = 60e-6
_INTRA_NODE_LATENCY = 15e-6
_INTER_NODE_LATENCY = 60e-6


def step_seconds(plan: Plan) -> float:
    """Estimate one training step: generation, and then the work of the busiest rank. Roles on other ranks overlap."""
    seconds = training_seconds(plan)
    if plan.rollout and plan.config.is_online:  # other tasks generate only in validation
        seconds += _generation_seconds(plan.rollout)
    return seconds


def training_seconds(plan: Plan) -> float:
    """Estimate all of a step but generation."""
    role_seconds = {name: _role_seconds(plan, role) for name, role in plan.roles.items()}
    first_ranks = {role.ranks[0] for role in plan.roles.values()}
    return max(
        sum(role_seconds[name] for name, role in plan.roles.items() if rank in role.ranks) for rank in first_ranks
    )


def _role_seconds(plan: Plan, role: RolePlan) -> float:
    """Estimate a role's passes in one step, with the traffic of its weights and gradients."""
    layout = role.layout
    num_epochs = getattr(role.settings, "ppo_epochs", 1)
    step_tokens = plan.config.data.train_batch_size * plan.lengths.group_tokens
    seconds = _compute_seconds(plan.machine, role, step_tokens * num_epochs / role.dp_size / layout.cp)

    state = role.states[0]
    dp_cp_size = len(role.ranks) // (layout.tp * layout.pp)
    dp_bandwidth = _bandwidth(plan.machine, len(role.ranks) // layout.pp)
    num_updates = max(step_tokens / role.batch_tokens, 1) * num_epochs
    if layout.fsdp:  # every micro-batch gathers the weights, and reduces the gradients
        seconds_per_byte = (dp_cp_size - 1) / dp_bandwidth
        if role.offload:
            seconds_per_byte += 1 / _HOST_BANDWIDTH
        return seconds + num_updates * role.num_micro_batches * 2 * state.weights * seconds_per_byte

    if role.trained:
        seconds += num_updates * (state.gradients + state.weights - state.frozen) * (1 - 1 / dp_cp_size) / dp_bandwidth
    num_host_copies = 2 if role.trained else 1  # to the device, and back if it has changed
    copied = state.frozen + (state.weights - state.frozen + state.optimizer) * num_host_copies if role.offload else 0
    return seconds + copied / _HOST_BANDWIDTH


def _compute_seconds(machine: Machine, role: RolePlan, num_tokens: float) -> float:
    """Estimate forward and backward over one rank's tokens, with the layers' collectives and the pipeline's bubble."""
    layout = role.layout
    model = role.weight_map.architecture
    forward_equivalents = 3 if role.trained else 1  # backward costs twice as much as forward
    if role.trained and role.weight_map.lora:  # half of which is for the frozen weights' gradients
        forward_equivalents -= 1
    if role.recompute:
        forward_equivalents += 1

    # A stage's work, as a share of that of all layers.
    first_stage = len(layout.layers(model.num_layers, 0)) / model.num_layers
    last_stage = len(layout.layers(model.num_layers, layout.pp - 1)) / model.num_layers
    if not role.weight_map.scalar_head:
        last_stage += model.embedding_rows * model.hidden_size / role.weight_map.num_active_elements
    slowest_stage = max(first_stage, last_stage)

    # The collectives of TP, CP and EP, for one token in one layer.
    hidden_bytes = model.hidden_size * role.itemsize
    collectives = 4 * hidden_bytes * (1 - 1 / layout.tp) / _bandwidth(machine, layout.tp)
    collectives += 4 * hidden_bytes / layout.tp * (1 - 1 / layout.cp) / _bandwidth(machine, layout.tp * layout.cp)
    if model.moe:
        num_expert_ranks = layout.tp * layout.ep
        dispatched_bytes = 2 * model.moe.top_k * hidden_bytes / layout.tp * (1 - 1 / num_expert_ranks)
        collectives += dispatched_bytes / _bandwidth(machine, num_expert_ranks)

    token_seconds = _flops_per_token(role, layout) / _FLOPS_PER_SECOND + model.num_layers * collectives
    bubble = (layout.pp - 1) / (role.num_micro_batches * layout.vpp)
    return num_tokens * forward_equivalents * slowest_stage * token_seconds * (1 + bubble)


def _generation_seconds(rollout: RolloutPlan) -> float:
    """Estimate the reshard, the prefills and the decoding of one step's sequences."""
    num_prompt_tokens = rollout.num_seqs / rollout.config.rollout.n * rollout.actor.lengths.prompt
    response_length = rollout.config.data.max_response_length
    # On average, a running sequence is half done.
    decoding = response_length * decoding_seconds(rollout, rollout.num_seqs, response_length / 2)
    return start_seconds(rollout, num_prompt_tokens) + decoding


def start_seconds(rollout: RolloutPlan, num_tokens: float) -> float:
    """Estimate the reshard, and a DP rank's prefill of so many tokens."""
    reshard = (rollout.weight_bytes - rollout.shared_bytes(0)) / _bandwidth(rollout.machine, len(rollout.actor.ranks))
    compute = num_tokens * _flops_per_token(rollout.actor, rollout.layout) / _FLOPS_PER_SECOND
    return reshard + compute + _generation_collectives_seconds(rollout, num_tokens)


def decoding_seconds(rollout: RolloutPlan, num_seqs: float, mean_length: float) -> float:
    """Estimate one more token for each of a DP rank's sequences, whose responses have this mean length so far."""
    actor = rollout.actor
    size = rollout.cache_size
    cached_tokens_per_seq = actor.lengths.prompt / rollout.config.rollout.n + mean_length
    most_seqs = min(rollout.num_running, rollout.cache.num_states, rollout.cache_tokens / cached_tokens_per_seq)
    batch_size = min(num_seqs, most_seqs)
    cache_bytes_per_seq = (actor.lengths.prompt + mean_length) * size.per_token + size.per_sequence
    bytes_read = rollout.weight_bytes + batch_size * cache_bytes_per_seq
    flops = _flops_per_token(actor, rollout.layout)
    decoding_step = (
        max(bytes_read / _MEMORY_BANDWIDTH, batch_size * flops / _FLOPS_PER_SECOND)
        + actor.weight_map.architecture.num_layers * _LAYER_LATENCY
        + _generation_collectives_seconds(rollout, batch_size)
    )
    return decoding_step * num_seqs / max(batch_size, 1e-9)


def _generation_collectives_seconds(rollout: RolloutPlan, num_tokens: float) -> float:
    """Estimate the collectives of one forward pass in generation: in each layer, two for TP and two for EP."""
    layout = rollout.layout
    model = rollout.actor.weight_map.architecture
    hidden_bytes = model.hidden_size * rollout.actor.itemsize
    layer_seconds = 0.0
    if layout.tp > 1:
        layer_seconds += 2 * _collective_seconds(rollout.machine, layout.tp, 2 * num_tokens * hidden_bytes)
    if layout.ep > 1:
        num_bytes = num_tokens * layout.ep * hidden_bytes
        layer_seconds += 2 * _collective_seconds(rollout.machine, layout.tp * layout.ep, num_bytes)
    return model.num_layers * layer_seconds


def _flops_per_token(role: RolePlan, layout: Layout) -> float:
    """Return one TP rank's forward FLOPs. Attention gains nothing from TP beyond its KV heads."""
    return 2 * role.weight_map.active_elements_per_rank(layout.tp)


def _bandwidth(machine: Machine, num_ranks: int) -> float:
    """Return the bandwidth within a group that spans `num_ranks` neighbouring ranks."""
    return _INTRA_NODE_BANDWIDTH if num_ranks <= machine.ranks_per_node else _INTER_NODE_BANDWIDTH


def _collective_seconds(machine: Machine, num_ranks: int, num_bytes: float) -> float:
    latency = _INTRA_NODE_LATENCY if num_ranks <= machine.ranks_per_node else _INTER_NODE_LATENCY
    return latency + num_bytes / _bandwidth(machine, num_ranks)
