"""The MoE layer, in the place of a layer's MLP. No token is ever dropped, so no layout can change a result.

Whole experts are split over the TP x EP ranks. The router gives each token `top_k` experts, and each such pair of a
token and an expert is an *assignment*. A rank runs its experts on their assignments, sorted by expert. Tokens reach
their experts in one of two ways, which Megatron calls token dispatchers:

    all-to-all    in training and scoring: each assignment travels to its expert's rank, and its output travels back
    all-gather    in generation: every rank gets all tokens, so no size depends on the routing, as CUDA graphs require

Megatron's own MoE layer has grouped products only with Transformer Engine or a further package, and cannot replay a
given routing.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megarlhf.errors import UserError
from megarlhf.models.kernels import Unmet, unmet_by_expert_sizes, unmet_by_experts_in_graph
from megarlhf.models.kinds.kind import ActivationBytes, LayerKind, PassSizes, RoutingSpec
from megarlhf.models.kinds.mlp import MLP, activation_copies
from megarlhf.models.layers.activations import GatedActivation, activation_named, swiglu
from megarlhf.models.layers.layer_inputs import LayerInputs
from megarlhf.models.layers.local_experts import LocalExperts
from megarlhf.models.layers.module_builder import ModuleBuilder
from megarlhf.parallel import tensor_parallel
from megarlhf.parallel.layout import Layout, ceil_div
from megarlhf.weights.param_spec import ParamSpec
from megarlhf.weights.spec_builder import SpecBuilder

_IMBALANCE = 1.25  # the load of the busiest rank's experts, over the mean, as the planner assumes it

# A `RoutingHook` that knows its layer: from the router's scores and chosen expert ids to those that are used.
_LayerRoutingHook = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True, kw_only=True)
class Experts(LayerKind):
    """An MoE layer: a router that sends each token to `top_k` of `num_experts` gated MLPs, and any shared expert."""

    name: str = "mlp"
    num_experts: int
    top_k: int
    ffn_hidden_size: int  # of one routed expert
    activation: GatedActivation = swiglu
    bias: bool = False  # in the routed experts' linear layers
    router_name: str = "gate"  # in Hugging Face's layer
    router_bias: bool = False  # a trained bias of the router's logits
    sigmoid: bool = False  # the router's scores are sigmoids, and a balancing bias steers its choice; else a softmax
    norm_topk_prob: bool = True  # a token's routing weights are divided by their sum
    routed_scaling_factor: float = 1.0  # multiplies the routing weights, after that
    # Group-limited routing: the experts form `num_groups` groups, and a token chooses within its best `group_top_k`.
    num_groups: int = 1
    group_top_k: int = 1
    shared_expert: MLP | None = None  # all tokens pass through it, and TP splits it
    shared_expert_gate: bool = False  # the sigmoid of one number for each token multiplies its output

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_k > self.num_experts:
            raise UserError(f"a token cannot choose {self.top_k} of {self.num_experts} experts. Check config.json.")
        chooses_groups = self.group_top_k < self.num_groups
        if chooses_groups and (self.num_experts % self.num_groups or self.num_experts < 2 * self.num_groups):
            raise UserError(
                f"{self.num_experts} experts do not make {self.num_groups} equal groups of two or more. "
                "Check config.json."
            )

    @classmethod
    def from_config(cls, config: Any, **features: Any) -> "Experts":
        """Read `top_k` and the activation under their usual names. `features` are the other fields."""
        if "activation" not in features:
            features["activation"] = activation_named(config.hidden_act)
        return cls(top_k=config.num_experts_per_tok, **features)

    @property
    def routing(self) -> RoutingSpec:
        return RoutingSpec(self.num_experts, self.top_k, has_balancing_bias=self.sigmoid)

    @property
    def fast_paths(self) -> frozenset[str]:
        return frozenset({"grouped_experts"})

    def param_specs(self, specs: SpecBuilder) -> Iterator[ParamSpec]:
        count = self.num_experts
        hidden_size = specs.hidden_size
        size = self.ffn_hidden_size

        router = specs.within("router", self.router_name)
        yield router.replicated("weight", "weight", (count, hidden_size))
        if self.router_bias:
            yield router.replicated("bias", "bias", (count,))
        if self.sigmoid:
            yield replace(router.replicated("balancing_bias", "e_score_correction_bias", (count,)), is_router_bias=True)

        experts = specs.within("experts", "experts")
        yield experts.stacked_by_expert("gate_up", ("gate_proj.weight", "up_proj.weight"), (size, hidden_size), count)
        yield experts.stacked_by_expert("down", ("down_proj.weight",), (hidden_size, size), count)
        if self.bias:
            yield experts.stacked_by_expert("gate_up_bias", ("gate_proj.bias", "up_proj.bias"), (size,), count)
            yield experts.stacked_by_expert("down_bias", ("down_proj.bias",), (hidden_size,), count)

        if self.shared_expert:
            yield from self.shared_expert.param_specs(specs.within("shared_experts", self.shared_expert.name))
        if self.shared_expert_gate:
            yield specs.replicated_linear("shared_expert_gate", "shared_expert_gate", 1)

    def build(self, modules: ModuleBuilder) -> nn.Module:
        return MoELayer(self, modules)

    def activation_bytes(self, sizes: PassSizes) -> ActivationBytes:
        tp = sizes.layout.tp
        hidden_size = sizes.hidden_size
        num_expert_ranks = tp * sizes.layout.ep
        routed_column = self.top_k * sizes.column / tp * (_IMBALANCE if num_expert_ranks > 1 else 1)
        saved = sizes.num_tokens * torch.float32.itemsize * (hidden_size + self.num_experts) / tp  # the router's
        activation_width = activation_copies(self.activation, sizes) * self.ffn_hidden_size
        saved += (hidden_size + activation_width + 3 * sizes.lora_rank) * routed_column
        if self.shared_expert:
            saved += self.shared_expert.activation_bytes(sizes).saved
        if self.shared_expert_gate:
            saved += sizes.residual

        # Backward passes through two copies of the routed tokens, the activation, and then the weights' gradients.
        num_local_experts = ceil_div(self.num_experts, num_expert_ranks)
        down_proj = num_local_experts * hidden_size * (sizes.lora_rank or self.ffn_hidden_size) * sizes.itemsize
        temporary = max(
            2 * hidden_size * routed_column,
            2 * self.ffn_hidden_size * routed_column + down_proj,
            3 * down_proj,
        )
        return ActivationBytes(saved, temporary)

    def layout_problem(self, layout: Layout) -> str | None:
        if layout.tp > 1 and not layout.sequence_parallel:
            return "has experts and TP, which need sequence_parallel. Set it to true"
        return None

    def unmet_need(self, fast_path: str, dtype: torch.dtype, hidden_size: int) -> Unmet | None:
        if fast_path == "grouped_experts":
            return unmet_by_expert_sizes(hidden_size, self.ffn_hidden_size)
        if fast_path == "cuda_graphs":
            return unmet_by_experts_in_graph(dtype, hidden_size, self.ffn_hidden_size)
        return super().unmet_need(fast_path, dtype, hidden_size)


class MoELayer(nn.Module):
    """The router of an `Experts`, this rank's routed experts, and its part of any shared expert."""

    def __init__(self, kind: Experts, modules: ModuleBuilder) -> None:
        super().__init__()
        self._mesh = modules.mesh
        self._layer_index = modules.layer_index
        self._decodes = modules.decodes
        self._num_expert_ranks = modules.tp * modules.mesh.layout.ep

        hidden_size = modules.hidden_size
        num_local_experts = ceil_div(kind.num_experts, self._num_expert_ranks)
        self.router = Router(kind, hidden_size)
        self.experts = LocalExperts(num_local_experts, hidden_size, kind.ffn_hidden_size, kind.activation, kind.bias)
        self.shared_experts = kind.shared_expert.build(modules) if kind.shared_expert else None
        self.shared_expert_gate = nn.Linear(hidden_size, 1, bias=False) if kind.shared_expert_gate else None

    def forward(self, hidden: Tensor, inputs: LayerInputs) -> Tensor:
        hook = partial(inputs.route, self._layer_index) if inputs.route else None
        dispatch = self._forward_all_gather if self._decodes else self._forward_all_to_all
        output = dispatch(hidden[:, 0], hook)[:, None]
        if not self.shared_experts:
            return output
        shared_output = self.shared_experts(hidden, inputs)
        if self.shared_expert_gate:
            shared_output = shared_output * self.shared_expert_gate(hidden).sigmoid()
        return output + shared_output

    def _forward_all_to_all(self, hidden: Tensor, hook: _LayerRoutingHook | None) -> Tensor:
        """Return the routed experts' output in training, where each token is on one rank only."""
        expert_ids, routing_weights = self.router(hidden, hook)
        top_k = expert_ids.shape[1]
        by_expert = expert_ids.flatten().argsort(stable=True)
        tokens_per_expert = _bincount(expert_ids, self._num_expert_ranks * self.experts.num_experts)
        copies = hidden[:, None].expand(-1, top_k, -1)  # one for each assignment
        run_experts = self._run_on_expert_ranks if self._num_expert_ranks > 1 else self.experts
        outputs = run_experts(
            copies.flatten(0, 1).index_select(0, by_expert), routing_weights.flatten()[by_expert], tokens_per_expert
        )
        return outputs.index_select(0, by_expert.argsort()).unflatten(0, expert_ids.shape).sum(1)

    def _run_on_expert_ranks(self, states: Tensor, routing_weights: Tensor, tokens_per_expert: Tensor) -> Tensor:
        """Send assignments, sorted by expert, to their experts' ranks, and return their outputs in the same order.

        `states` is rebound at each step, which frees the previous copy.
        """
        group = self._mesh.tp_ep_group
        send_counts = tokens_per_expert.view(self._num_expert_ranks, -1)  # `[rank, that rank's expert]`
        receive_counts = tensor_parallel.all_to_all(group, send_counts)  # `[rank, this rank's expert]`
        send_sizes, receive_sizes = torch.stack([send_counts.sum(1), receive_counts.sum(1)]).tolist()
        states = tensor_parallel.all_to_all(group, states, receive_sizes, send_sizes)
        routing_weights = tensor_parallel.all_to_all(group, routing_weights, receive_sizes, send_sizes)

        # They arrive sorted by sender and then by expert, and the experts want them by expert alone.
        local_ids = torch.arange(self.experts.num_experts, device=states.device).repeat(self._num_expert_ranks)
        by_expert = local_ids.repeat_interleave(receive_counts.flatten(), output_size=len(states)).argsort(stable=True)
        states = states.index_select(0, by_expert)
        states = self.experts(states, routing_weights[by_expert], receive_counts.sum(0))
        states = states.index_select(0, by_expert.argsort())
        return tensor_parallel.all_to_all(group, states, send_sizes, receive_sizes)

    def _forward_all_gather(self, hidden: Tensor, hook: _LayerRoutingHook | None) -> Tensor:
        """Return the routed experts' output in generation: each rank adds its own experts' part for all tokens."""
        mesh = self._mesh
        num_local_experts = self.experts.num_experts
        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, group=mesh.ep_group)
        expert_ids, routing_weights = self.router(hidden, hook)
        top_k = expert_ids.shape[1]

        # Assignments to other ranks' experts get an id that sorts last. Some stay in, to keep the size fixed.
        remote_id = num_local_experts
        local_ids = expert_ids.flatten() - mesh.coords.expert_rank * num_local_experts
        local_ids = local_ids.masked_fill((local_ids < 0) | (local_ids >= num_local_experts), remote_id)
        max_local_assignments = len(hidden) * min(num_local_experts, top_k)
        by_expert = local_ids.argsort(stable=True)[:max_local_assignments]
        token_indices = by_expert // top_k
        tokens_per_expert = _bincount(local_ids, num_local_experts + 1)[:num_local_experts]
        outputs = self.experts(hidden[token_indices], routing_weights.flatten()[by_expert], tokens_per_expert)
        outputs = outputs.masked_fill_((local_ids[by_expert] == remote_id)[:, None], 0)

        output = torch.zeros_like(hidden, dtype=torch.float32).index_add_(0, token_indices, outputs.float())
        output = output.to(hidden.dtype)
        output = tensor_parallel.reduce_scatter_to_sequence_parallel_region(output, group=mesh.ep_group)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(output, group=mesh.tp_group)


class Router(nn.Module):
    """Chooses each token's `top_k` experts. It computes in fp32 in any model."""

    balancing_bias: Tensor  # of a sigmoid router: it steers the choice, and is not in the routing weights

    def __init__(self, kind: Experts, hidden_size: int) -> None:
        super().__init__()
        self._kind = kind
        self.weight = nn.Parameter(torch.empty(kind.num_experts, hidden_size))
        self.bias = nn.Parameter(torch.empty(kind.num_experts)) if kind.router_bias else None
        self.register_buffer("balancing_bias", torch.empty(kind.num_experts) if kind.sigmoid else None)

    def forward(self, hidden: Tensor, hook: _LayerRoutingHook | None) -> tuple[Tensor, Tensor]:
        """Return each token's expert ids and routing weights, `[tokens, top_k]`. `hook` may replace scores and ids."""
        moe = self._kind
        logits = F.linear(hidden.float(), self.weight.float(), None if self.bias is None else self.bias.float())
        scores = logits.sigmoid() if moe.sigmoid else logits.softmax(1)
        expert_ids = self._top_k_experts(scores.detach())
        if hook:
            scores, expert_ids = hook(scores, expert_ids)
        routing_weights = scores.gather(1, expert_ids)
        if moe.norm_topk_prob:
            routing_weights = routing_weights / (routing_weights.sum(1, keepdim=True) + 1e-20)
        return expert_ids, routing_weights * moe.routed_scaling_factor

    def _top_k_experts(self, scores: Tensor) -> Tensor:
        """Return the ids of each token's best experts, by their biased scores and within its best groups."""
        moe = self._kind
        if moe.sigmoid:
            scores = scores + self.balancing_bias
        if moe.group_top_k < moe.num_groups:
            grouped = scores.unflatten(1, (moe.num_groups, -1))
            group_scores = grouped.topk(2).values.sum(2)  # a group is as good as its two best experts
            best_groups = group_scores.topk(moe.group_top_k).indices
            is_excluded = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best_groups, False)
            scores = grouped.masked_fill(is_excluded[..., None], -math.inf).flatten(1)
        return scores.topk(moe.top_k).indices


def _bincount(ids: Tensor, num_bins: int) -> Tensor:
    """Count how often each id occurs. Unlike `torch.bincount`, this does not wait for the device."""
    return ids.new_zeros(num_bins).index_add_(0, ids.flatten(), torch.ones_like(ids).flatten())
