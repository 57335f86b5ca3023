"""A role: one model of a run, in its own layout and on its own ranks, with its forward pass and its optimizer step.

Every rank holds the whole batch as token ids. Each data-parallel replica packs its share into micro-batches, and runs
them through Megatron's pipeline schedule.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from megatron.core.tensor_parallel import reduce_from_tensor_model_parallel_region
from torch import Tensor

from megarlhf.config.roles import Purpose
from megarlhf.config.sections.roles import MoEConfig, TrainedConfig
from megarlhf.data.group import Group, responses_of
from megarlhf.engine.frozen_weights import frozen_weights_of
from megarlhf.engine.offload import Offload
from megarlhf.engine.optim.distributed_optimizer import DistributedOptimizer
from megarlhf.engine.optim.fsdp import FSDPOptimizer, drop_gathered, load_sharded
from megarlhf.engine.optim.optimizer import Optimizer
from megarlhf.engine.packing import MicroBatch, Packer
from megarlhf.engine.pipeline import forward_backward
from megarlhf.engine.routing import ExpertLoad, Routing
from megarlhf.models.adapter_export import export_adapter
from megarlhf.models.export import export
from megarlhf.models.layers.segments import indices_of
from megarlhf.models.pretrained import Pretrained
from megarlhf.models.transformer import Transformer
from megarlhf.parallel.activity import activity
from megarlhf.parallel.device import to_device, token_alignment
from megarlhf.parallel.layout import Layout
from megarlhf.parallel.mesh import Mesh
from megarlhf.parallel.rank_group import RankGroup
from megarlhf.parallel.world import world

# From the hidden states at a micro-batch's `logit_indices`, and the tokens that they predict: the role's outputs, as
# `[outputs, columns]` in fp32. The first column is the log-prob, the value or the score.
Head = Callable[[Tensor, Tensor], Tensor]
# From a micro-batch's outputs, and their indices among the outputs of all groups that were passed with it: the
# micro-batch's share of the loss, and its share of each metric. The shares of all micro-batches are summed.
MicroBatchLoss = Callable[[Tensor, Tensor], tuple[Tensor, dict[str, Tensor]]]

_LOSS_KEY = ""  # the loss travels among the metrics, under a name that no metric has


@dataclass
class TrainingProgress:
    """How far a role's training has got. Checkpoints store these fields by name."""

    updates: int = 0  # the number of optimizer steps taken
    skipped: int = 0  # optimizer steps in a row, up to the last, that were not finite
    untrained: bool = True  # whether the weights are still exactly those that it was built from


class ComputingRanks(NamedTuple):
    """The numbers of the responses whose outputs a rank sees in a pass, by the rank's number in the job."""

    of_loss: dict[int, np.ndarray]  # all ranks of the last stage
    of_outputs: dict[int, np.ndarray]  # one rank of each replica, which reports them


class OwnOutputs:
    """The first column of the outputs that one rank reports of a pass. Most ranks report none."""

    def __init__(self) -> None:
        self._by_first_output: dict[int, Tensor] = {}  # each response's, on the device

    def add(self, micro_batch: MicroBatch, values: Tensor) -> None:
        """Keep a micro-batch's outputs."""
        by_response = values.split([len(outputs.logit_indices) for outputs in micro_batch.outputs])
        for outputs, own_values in zip(micro_batch.outputs, by_response, strict=True):
            self._by_first_output[outputs.first_output] = own_values

    @property
    def indices(self) -> Tensor:
        """The indices of the outputs in the batch, in rising order."""
        in_order = sorted(self._by_first_output.items())
        return torch.from_numpy(indices_of(range(first, first + len(values)) for first, values in in_order))

    @property
    def values(self) -> Tensor:
        """The outputs, in that order and in host memory."""
        in_order = [self._by_first_output[first] for first in sorted(self._by_first_output)]
        return torch.cat(in_order).cpu() if in_order else torch.zeros(0)


class Role:
    """A Megatron model with its packer and, if it is trained, its optimizer.

    Every rank of the job constructs it, but only the members of its `rank_group` hold a `model`. All members call each
    method together, with the same arguments. `forward`, `computing_ranks` and the two `save_` methods may be called by
    all ranks of the job; the others are for members only, within work that `rank_group` runs.
    """

    purpose: Purpose

    def __init__(
        self,
        pretrained: Pretrained,
        layout: Layout,
        dtype: torch.dtype,
        max_micro_batch_tokens: int,
        offload: bool = False,
        training: TrainedConfig | None = None,
        ranks: Sequence[int] | None = None,
    ) -> None:
        """The token limit holds for each CP rank. With no `training` the role is frozen; `ranks` None is all ranks."""
        self.pretrained = pretrained
        self.dtype = dtype
        self.max_micro_batch_tokens = max_micro_batch_tokens
        self.rank_group = RankGroup(ranks)
        pretrained.architecture.check(layout, len(self.rank_group.ranks))
        self.weight_map = pretrained.weight_map(self.purpose, training is not None)
        self.mesh = Mesh(layout, self.rank_group)
        self.packer = Packer(
            layout,
            self.mesh.dp_size,
            max_micro_batch_tokens,
            per_token=self.purpose != "reward",
            alignment=token_alignment(),
        )
        self._moe_settings = training.moe if training else MoEConfig()
        self.replays_routing = bool(getattr(self._moe_settings, "replay_routing", False))  # only an actor has the key
        self.progress = TrainingProgress()
        self.optimizer: Optimizer | None = None
        if self.rank_group.is_member:
            self._load(offload, training)

    def _load(self, offload: bool, training: TrainedConfig | None) -> None:
        """Build this rank's part of the model, read its weights, and build its optimizer."""
        recompute = bool(training and training.recompute)
        self.model = Transformer(self.pretrained, self.weight_map, self.mesh, self.dtype, recompute)
        trainable = training is not None
        fsdp = self.mesh.layout.fsdp
        self._frozen = frozen_weights_of(self.model, trainable, offload)
        offload = self._frozen.waits_in_host
        shareable = self.model.shareable_names(trainable)
        loaded = {name: self._frozen.tensors[name] for name in shareable if name in self._frozen.tensors}
        with self._frozen.offload.on_device(changes=True):
            if fsdp:
                load_sharded(self.model, trainable, offload, loaded)
                self.optimizer = FSDPOptimizer(self.model, training) if training else None
            else:
                self.model.load(trainable, loaded)
                self.optimizer = DistributedOptimizer(self.model, training, offload) if training else None
            weights = self.model.weights
            self._frozen.tensors.update({name: weights.pop(name).detach() for name in shareable})
        own_weights = [weight for name, weight in weights.items() if not self.model.param_specs[name].is_router_bias]
        # FSDP2 does its own offloading.
        self.weight_offload = Offload(lambda: own_weights, offload and not fsdp, shared=self._frozen.offload)

    def save_pretrained(self, folder: str | Path) -> None:
        """Write the model, with any adapters merged in, and its tokenizer as a Hugging Face folder."""
        self._export(export, folder)

    def save_adapter(self, folder: str | Path) -> None:
        """Write the LoRA adapters, and any scalar head, in PEFT's format."""
        self._export(export_adapter, folder)

    def _export(self, write: Callable[[Transformer, Path], None], folder: str | Path) -> None:
        def save() -> None:
            with self.weight_offload.on_device():
                write(self.model, Path(folder).expanduser())

        self.rank_group.run(save)

    def forward(self, groups: Sequence[Group], head: Head) -> Tensor:
        """Return the first column of the head's outputs for all groups: flat, in host memory, on every rank."""

        def run_on_members() -> Tensor:
            own = self.forward_own(groups, head)
            outputs = torch.zeros(sum(self.packer.count_outputs(response) for response in responses_of(groups)))
            outputs[own.indices] = own.values
            return world().sum(outputs)  # each entry is zero on all ranks but one, so the sum is exact

        return self.rank_group.run(run_on_members)

    def forward_own(self, groups: Sequence[Group], head: Head) -> OwnOutputs:
        """Run a forward pass, and return only the outputs that this rank reports."""
        return self._forward(groups, head, self._new_routing() if self.replays_routing else None)

    def computing_ranks(self, groups: Sequence[Group]) -> ComputingRanks:
        """Return which ranks get to see the outputs of which responses in a pass. Any rank of the job may ask."""
        by_replica = self.packer.responses_by_replica(groups)
        members = list(zip(self.rank_group.ranks, self.mesh.all_coords, strict=True))
        return ComputingRanks(
            {rank: by_replica[coords.dp_rank] for rank, coords in members if self.mesh.runs_head(coords)},
            {rank: by_replica[coords.dp_rank] for rank, coords in members if self.mesh.reports_outputs(coords)},
        )

    @torch.no_grad()
    def _forward(self, groups: Sequence[Group], head: Head, routing: Routing | None) -> OwnOutputs:
        outputs = OwnOutputs()
        with self.weight_offload.on_device():
            self._run_micro_batches(groups, head, _no_loss, routing, outputs, forward_only=True)
        drop_gathered(self.model)
        return outputs

    @contextmanager
    def training(self) -> Iterator[Optimizer]:
        """Hold the weights and optimizer state on the device. Around several optimizer steps, they move only once."""
        assert self.optimizer, "this role is frozen"
        with self.weight_offload.on_device(changes=True), self.optimizer.on_device():
            yield self.optimizer

    def optimizer_step(
        self,
        groups: Sequence[Group],
        head: Head,
        loss: MicroBatchLoss,
        lr: float,
        outputs_before: OwnOutputs | None = None,
    ) -> dict[str, float] | None:
        """Take one optimizer step on the sum of the micro-batches' losses. Return their metrics' sums and `grad_norm`.

        If the loss or the gradient is not finite, no rank changes anything, and all return None. Either way
        `outputs_before` is filled with what `forward_own` would have returned before the step.

        Until the role's first gradient that is not zero, the step leaves its weights as they are, whatever `lr` is.
        """
        with self.training() as optimizer:
            routing = self._routing_for_training(groups, head)
            optimizer.zero_grad()
            micro_batch_metrics = self._run_micro_batches(groups, head, loss, routing, outputs_before)
            metrics = self._sum_over_replicas(micro_batch_metrics)
            grad_norm = optimizer.reduce_gradients()  # even after a loss that is not finite: backward may have begun it
            expert_load = routing.finish() if routing else None

            is_finite = math.isfinite(metrics.pop(_LOSS_KEY) + grad_norm)
            if is_finite:
                self._apply_gradients(optimizer, lr, grad_norm, expert_load)
            else:
                self.progress.skipped += 1
        if not is_finite:
            return None
        return metrics | (expert_load.metrics() if expert_load else {}) | {"grad_norm": grad_norm}

    def _apply_gradients(
        self, optimizer: Optimizer, lr: float, grad_norm: float, expert_load: ExpertLoad | None
    ) -> None:
        """Step the optimizer, and the routers' biases.

        The learning rate is 0 until the first gradient that is not zero, which holds back weight decay. So an actor
        stays exactly equal to its reference, and KL holds no rounding noise for Adam to turn into full-size steps.
        """
        progress = self.progress
        if grad_norm > 0:
            progress.untrained = False
        optimizer.step(0.0 if progress.untrained else lr, grad_norm)
        if expert_load and self._moe_settings.bias_update_rate:
            expert_load.update_router_biases(self.model, self._moe_settings.bias_update_rate)
            progress.untrained = False
        progress.updates += 1
        progress.skipped = 0

    def _new_routing(self, aux_loss_grad: Tensor | None = None) -> Routing | None:
        """Return the hook into the MoE routers for one pass, or None for a dense model."""
        return Routing(self.model, self.replays_routing, aux_loss_grad) if self.pretrained.architecture.moe else None

    def _routing_for_training(self, groups: Sequence[Group], head: Head) -> Routing | None:
        """Return the routing of an optimizer step. An auxiliary loss costs a pass, for the whole batch's load."""
        routing = self._new_routing()
        if routing and self._moe_settings.aux_loss_coef:
            self._forward(groups, head, routing)
            return self._new_routing(self._moe_settings.aux_loss_coef * routing.finish().aux_loss_grad().float())
        return routing

    def _run_micro_batches(
        self,
        groups: Sequence[Group],
        head: Head,
        loss: MicroBatchLoss,
        routing: Routing | None,
        reported: OwnOutputs | None,
        forward_only: bool = False,
    ) -> list[dict[str, Tensor]]:
        """Run this replica's micro-batches through the pipeline. The last stage returns each one's metrics.

        One rank of the replica also adds their outputs to `reported`.
        """
        model = self.model.train(not forward_only)
        mesh = self.mesh
        micro_batches = self.packer.micro_batches(groups, mesh.coords.dp_rank)
        model_inputs = model.input_builder(micro_batch.tokens for micro_batch in micro_batches)

        def forward_step(micro_batch: MicroBatch, chunk: int) -> tuple[Tensor, Callable[[Tensor], Any]]:
            """Megatron's `forward_step_func`: run one model chunk on this CP rank's part of a micro-batch."""
            activity.heartbeat()
            length = micro_batch.num_tokens // mesh.layout.cp
            own_tokens = slice(mesh.coords.cp_rank * length, (mesh.coords.cp_rank + 1) * length)
            logit_indices = micro_batch.logit_indices - own_tokens.start
            own_outputs = np.flatnonzero((logit_indices >= 0) & (logit_indices < length))
            route = routing.hook_for(micro_batch) if routing else None
            hidden = model(
                **model_inputs(micro_batch, own_tokens),
                logit_indices=to_device(logit_indices[own_outputs]),
                chunk=chunk,
                route=route,
            )
            return hidden, partial(loss_func, micro_batch, own_outputs)

        def loss_func(micro_batch: MicroBatch, own_outputs: np.ndarray, hidden: Tensor) -> tuple[Tensor, int, Any]:
            """Megatron's `loss_func`, which the last stage calls: run the head, and then the loss."""
            outputs = head(hidden, to_device(micro_batch.targets[own_outputs]))
            index = to_device(micro_batch.output_indices)
            if mesh.layout.cp > 1:
                # A loss needs whole responses. Each CP rank computes all of it, for the gradient of its own outputs.
                whole = outputs.new_zeros(len(index), outputs.shape[1])
                whole = whole.index_copy(0, to_device(own_outputs), outputs)
                outputs = reduce_from_tensor_model_parallel_region(whole, group=mesh.cp_group)
            if reported and mesh.is_output_rank:
                reported.add(micro_batch, outputs[:, 0].detach())
            value, metrics = loss(outputs, index)
            detached = {name: metric.detach() for name, metric in {**metrics, _LOSS_KEY: value}.items()}
            # Our loss is already weighted. Under `calculate_per_token_loss` Megatron leaves it so, and ignores this.
            num_tokens = 0
            return value, num_tokens, detached

        return forward_backward(model, micro_batches, forward_step, forward_only)

    def _sum_over_replicas(self, micro_batch_metrics: list[dict[str, Tensor]]) -> dict[str, float]:
        """Return each metric's sum over the micro-batches of all replicas, on every rank of the role."""
        own = _sum_by_name(_metrics_to_host(micro_batch_metrics)) if self.mesh.is_output_rank else {}
        return _sum_by_name(world().all_gather(own))


def _sum_by_name(all_metrics: list[dict[str, float]]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for metrics in all_metrics:
        for name, value in metrics.items():
            totals[name] += value
    return dict(totals)


def _no_loss(outputs: Tensor, index: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss of a pass that only computes outputs."""
    return outputs.new_zeros(()), {}


def _metrics_to_host(micro_batch_metrics: list[dict[str, Tensor]]) -> list[dict[str, float]]:
    """Bring all micro-batches' metrics to the host, with one wait for the device."""
    stacked = torch.stack([value.double() for metrics in micro_batch_metrics for value in metrics.values()])
    values = iter(stacked.tolist())
    return [{name: next(values) for name in metrics} for metrics in micro_batch_metrics]
