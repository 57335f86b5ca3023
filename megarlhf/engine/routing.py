"""The MoE routers in training: replaying the sampler's choice of experts, measuring their load, and balancing it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megarlhf.data.group import Group
from megarlhf.engine.packing import MicroBatch
from megarlhf.models.architecture import MoESpec
from megarlhf.models.layers.layer_inputs import RoutingHook
from megarlhf.models.transformer import Transformer
from megarlhf.parallel.device import to_device
from megarlhf.parallel.world import world


@dataclass(frozen=True)
class RoutedGroup(Group):
    """A group with the experts that the sampler chose, as `[input tokens, this stage's MoE layers, top_k]` arrays."""

    prompt_routes: np.ndarray
    response_routes: list[np.ndarray]


class Routing:
    """Hooks into the routers for one pass over a batch.

    A token counts once for each response that it belongs to, so the load does not depend on how prompts were packed.
    `aux_loss_grad` is the gradient of the auxiliary loss by each expert's router probability, `[MoE layers, experts]`.
    """

    def __init__(self, model: Transformer, replay: bool, aux_loss_grad: Tensor | None = None) -> None:
        moe = model.pretrained.architecture.moe
        assert moe
        self._model = model
        self._top_k = moe.top_k
        self._moe_layers = moe.layers
        self._replay = replay
        self._aux_loss_grad = aux_loss_grad
        self._stage_layers = moe_layers_of_stage(model, model.mesh.coords.pp_rank)
        # The two fields of `ExpertLoad` in one tensor, so that one all-reduce sums both.
        self._sums = torch.zeros(2, len(moe.layers), moe.num_experts, dtype=torch.float64, device=world().device)

    def hook_for(self, micro_batch: MicroBatch) -> RoutingHook:
        """Return the function that each MoE layer calls with its router's scores and choices for a micro-batch."""
        token_counts = self._own_tokens(_responses_per_token(micro_batch)).float()
        replayed = None
        if self._replay and micro_batch.group_slices and isinstance(micro_batch.group_slices[0].group, RoutedGroup):
            replayed = self._own_tokens(_sampler_routes(micro_batch))
        counted_layers = set()

        def route(layer_index: int, scores: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
            layer = self._moe_layers.index(layer_index)
            if replayed is not None:
                chosen = replayed[:, self._stage_layers.index(layer)].long()
            with torch.set_grad_enabled(torch.is_grad_enabled() and self._aux_loss_grad is not None):
                prob_sums = token_counts @ (scores / scores.sum(1, keepdim=True))
            if layer not in counted_layers:  # a recomputed layer comes twice
                counted_layers.add(layer)
                counts = token_counts.double().repeat_interleave(chosen.shape[1])
                self._sums[0, layer].index_add_(0, chosen.flatten(), counts)
                self._sums[1, layer] += prob_sums.detach()
            if self._aux_loss_grad is not None:
                scores = _AttachAuxLoss.apply(scores, prob_sums @ self._aux_loss_grad[layer])
            return scores, chosen

        return route

    def finish(self) -> "ExpertLoad":
        """Return the load of the whole batch, summed over the role's ranks."""
        dist.all_reduce(self._sums, group=self._model.mesh.role_group)
        return ExpertLoad(self._sums[0], self._sums[1], self._top_k)

    def _own_tokens(self, per_token: np.ndarray) -> Tensor:
        """Return the part of a micro-batch's per-token array that this rank's routers see under CP and TP."""
        layout = self._model.mesh.layout
        coords = self._model.mesh.coords
        return to_device(np.split(per_token, layout.token_multiple)[coords.cp_rank * layout.tp + coords.tp_rank])


@dataclass(frozen=True)
class ExpertLoad:
    """How a batch used the experts. Both tensors are `[MoE layers, experts]`."""

    tokens: Tensor  # the tokens that were routed to each expert
    prob_sums: Tensor  # the sum over all tokens of each expert's normalised router score
    top_k: int

    def aux_loss_grad(self) -> Tensor:
        """Return the gradient by `prob_sums` of the auxiliary loss, which is linear in them.

        The loss is the Switch Transformer's, averaged over layers: experts * sum(share of tokens * mean probability).
        """
        num_layers, num_experts = self.tokens.shape
        num_tokens = (self.tokens[0].sum() / self.top_k).clamp(min=1)
        return self.tokens * num_experts / (num_layers * num_tokens**2 * self.top_k)

    def metrics(self) -> dict[str, float]:
        """Return the auxiliary loss, and statistics of each expert's load relative to its layer's mean."""
        relative = self.tokens / self.tokens.mean(1, keepdim=True).clamp(min=1e-30)
        return {
            "expert_load/max": float(relative.max()),
            "expert_load/std": float(relative.std(1, correction=0).mean()),
            "expert_load/idle": float((self.tokens == 0).double().mean()),
            "aux_loss": float((self.aux_loss_grad() * self.prob_sums).sum()),
        }

    def update_router_biases(self, model: Transformer, rate: float) -> None:
        """Balance as DeepSeek-V3 does: raise the bias of an expert below the mean load, and lower it above."""
        moe_layers = model.pretrained.architecture.expert_layers
        weights = model.weights
        steps = rate * (self.tokens.sum(1, keepdim=True) - self.tokens * self.tokens.shape[1]).sign()
        for name, spec in model.param_specs.items():
            if spec.is_router_bias:
                weights[name] += steps[moe_layers.index(spec.layer)].float()


def route_dtype(experts: MoESpec) -> torch.dtype:
    """Return the shortest type that holds an expert's index."""
    return torch.uint8 if experts.num_experts <= 256 else torch.int16


def moe_layers_of_stage(model: Transformer, stage: int) -> list[int]:
    """Return a pipeline stage's MoE layers, numbered among the model's MoE layers."""
    architecture = model.pretrained.architecture
    stage_layers = model.mesh.layout.layers(architecture.num_layers, stage)
    return [number for number, layer in enumerate(architecture.expert_layers) if layer in stage_layers]


def _responses_per_token(micro_batch: MicroBatch) -> np.ndarray:
    """Return how many responses each token belongs to: a prompt's token to all of its group, and padding to none."""
    shared_length = micro_batch.shared_prefix_length
    counts = [sum(len(group_slice.responses) for group_slice in micro_batch.group_slices)]
    lengths = [shared_length]
    for group, responses, num_tokens in micro_batch.group_slices:
        counts += [len(responses), 1]
        lengths += [len(group.prompt) - shared_length, num_tokens - len(group.prompt)]
    padding = micro_batch.num_tokens - sum(lengths)
    return np.repeat([*counts, 0], [*lengths, padding])


def _sampler_routes(micro_batch: MicroBatch) -> np.ndarray:
    """Return the sampler's experts for each token. The shared prefix and the padding take the first prompt's."""
    groups: list[Any] = [group_slice.group for group_slice in micro_batch.group_slices]
    shared_length = micro_batch.shared_prefix_length
    routes = [groups[0].prompt_routes[:shared_length]]
    for group, group_slice in zip(groups, micro_batch.group_slices, strict=True):
        routes.append(group.prompt_routes[shared_length:])
        routes += [group.response_routes[response.index_in_group] for response in group_slice.responses]
    padding = micro_batch.num_tokens - sum(map(len, routes))
    return np.concatenate([*routes, groups[0].prompt_routes[:1].repeat(padding, 0)])


class _AttachAuxLoss(torch.autograd.Function):
    """Passes `scores` on. When backward reaches them, it also starts from `loss`, on whichever stage that is."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, loss: Tensor) -> Tensor:
        return scores.view_as(scores)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return grad, grad.new_ones(())
