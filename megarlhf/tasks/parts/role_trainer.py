"""A step's optimizer steps for one role: mini-batches, epochs, the learning rate, and their metrics."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from megarlhf.algorithms.ragged import Ragged
from megarlhf.algorithms.schedule import learning_rate
from megarlhf.config.schema import Config
from megarlhf.config.sections.roles import TrainedConfig
from megarlhf.data.examples import Example
from megarlhf.data.order import Batches, mini_batches
from megarlhf.engine.base_role import Head, MicroBatchLoss, OwnOutputs, Role, TrainingProgress
from megarlhf.errors import SharedError
from megarlhf.monitoring.speed import forward_flops
from megarlhf.parallel.device import to_device
from megarlhf.parallel.world import world
from megarlhf.tasks.batch import Batch, Metrics
from megarlhf.tasks.parts.pending import Pending, start_on_role
from megarlhf.tasks.share import NO_RESPONSES, ResponsesByRank, Share

log = logging.getLogger(__name__)


class Objective(Protocol):
    """What a role is trained to minimise."""

    head: Head  # turns hidden states into the outputs that the loss reads

    def for_mini_batch(self, mini_batch: Batch) -> MicroBatchLoss:
        """Return the loss of each of a mini-batch's micro-batches. Their sum is the mini-batch's loss.

        The loss gets indices into the mini-batch's per-token fields, which are of this rank's share of it.
        """


@dataclass(frozen=True)
class _UpdateResult:
    """What a role's ranks tell all ranks after an update."""

    metrics: list[Metrics | None]  # of each optimizer step; None if it was skipped
    progress: TrainingProgress


class _MiniBatchInputs(NamedTuple):
    """What this rank needs for one optimizer step, in host memory."""

    examples: list[Example]
    responses: np.ndarray  # the numbers of those whose loss this rank computes, within the mini-batch
    per_token: dict[str, Tensor]  # the batch's fields, for those responses
    reporting_ranks: ResponsesByRank  # the ranks that will report outputs, with the responses' numbers in the batch


class RoleTrainer:
    """Trains the role whose settings are under the key `name`. It takes no update in the first `waiting_steps` steps.

    An *update* here is all that a role learns from one batch: an optimizer step on each mini-batch of each epoch. In
    settings, metrics and checkpoints (`skipped_updates`, `updates`), the word means one optimizer step.
    """

    def __init__(self, name: str, role: Role, config: Config, batches: Batches, waiting_steps: int = 0) -> None:
        self.name = name
        self.role = role
        self.lr_scale = 1.0  # the KL guard lowers the actor's after a rollback
        self.flops_of_last_update = 0
        self._settings: TrainedConfig = config.get(name)
        self._seed = config.trainer.seed
        self._max_skipped_updates = config.guard.max_skipped_updates
        self._batches = batches
        self._waiting_steps = waiting_steps

    def waits_at(self, step: int) -> bool:
        """Return whether the role takes no update in a step, as the actor takes none during the critic's warm-up."""
        return step <= self._waiting_steps

    def takes_one_optimizer_step(self, batch: Batch) -> bool:
        """Return whether an update on this batch is one epoch over one mini-batch."""
        mini_batch_size = self._settings.ppo_mini_batch_size or math.inf
        return self._settings.ppo_epochs == 1 and mini_batch_size >= len(batch.examples)

    def update(self, batch: Batch, objective: Objective) -> None:
        """Take an optimizer step on each mini-batch of each epoch."""
        start = self.prepare_update(batch, objective)
        start().wait()

    def prepare_update(
        self, batch: Batch, objective: Objective, keep_outputs: bool = False
    ) -> Callable[[], Pending[Tensor | None]]:
        """Send the role's ranks what they need of a batch, and return the function that starts the update.

        All ranks take part in the sending, so roles that are to train at once are all prepared before any starts. The
        means of the optimizer steps' metrics are logged. With `keep_outputs`, the result is the role's per-token
        outputs from before the update. Only the first mini-batch sees those weights, so the others' tokens hold NaN.
        """
        if self.waits_at(batch.step):
            return lambda: Pending.ready(None)
        total_steps = self._batches.expected_steps(batch.step)
        lr = self.lr_scale * learning_rate(
            self._settings.optim, batch.step - self._waiting_steps, total_steps - self._waiting_steps
        )
        # Backward costs one forward pass for the activations' gradients, and one for those of weights that are trained.
        passes = (2 if self.role.weight_map.lora else 3) * self._settings.ppo_epochs
        self.flops_of_last_update = passes * forward_flops(self.role.weight_map, batch.groups)

        settings = self._settings
        order = mini_batches(
            len(batch.examples), settings.ppo_mini_batch_size, settings.ppo_epochs, self._seed, batch.step
        )
        inputs = [self._fetch_inputs(batch, indices) for indices in order]
        outputs_before = OwnOutputs() if keep_outputs else None

        def finish(result: _UpdateResult) -> Tensor | None:
            self.role.progress = result.progress  # so that ranks without the role know it too
            self._log_update(result.metrics, lr, batch.metrics)
            return batch.collect(outputs_before.values, inputs[0].reporting_ranks) if outputs_before else None

        work = partial(self._update, inputs, batch.step, objective, lr, outputs_before)
        return lambda: start_on_role(self.role, f"update_{self.name}", batch.metrics, work).then(finish)

    def _fetch_inputs(self, batch: Batch, indices: list[int]) -> _MiniBatchInputs:
        """Return what this rank needs of the mini-batch of the examples at `indices`. Every rank calls this."""
        examples = [batch.examples[index] for index in indices]
        computing = self.role.computing_ranks([example.group for example in examples])
        numbers_in_batch = batch.ragged.responses_of(indices).numpy()
        of_loss, of_outputs = ({rank: numbers_in_batch[own] for rank, own in ranks.items()} for ranks in computing)
        responses = computing.of_loss.get(world().rank, NO_RESPONSES)
        return _MiniBatchInputs(examples, responses, batch.fetch(of_loss), of_outputs)

    def _update(
        self,
        all_inputs: list[_MiniBatchInputs],
        step: int,
        objective: Objective,
        lr: float,
        outputs_before: OwnOutputs | None,
    ) -> _UpdateResult:
        """Take the optimizer steps. Only the role's own ranks run this."""
        metrics: list[Metrics | None] = []
        with self.role.training():
            for inputs in all_inputs:
                mini_batch = self._mini_batch(inputs, step)
                loss = _with_own_indices(objective.for_mini_batch(mini_batch), mini_batch.share)
                reported = None if metrics else outputs_before
                metrics.append(self.role.optimizer_step(mini_batch.groups, objective.head, loss, lr, reported))
                self._check_skipped_updates()
        return _UpdateResult(metrics, self.role.progress)

    def _mini_batch(self, inputs: _MiniBatchInputs, step: int) -> Batch:
        """Return a mini-batch, whose share is the responses of this rank's loss, with its fields on the device."""
        mini_batch = Batch(inputs.examples, step)
        for name, values in inputs.per_token.items():
            setattr(mini_batch, name, to_device(values))
        count_outputs = self.role.packer.count_outputs  # a reward model has one for each response
        outputs = Ragged([list(map(count_outputs, group.responses)) for group in mini_batch.groups])
        mini_batch.share = Share(outputs, inputs.responses, is_first_copy=self.role.mesh.is_output_rank)
        return mini_batch

    def _check_skipped_updates(self) -> None:
        skipped = self.role.progress.skipped
        if skipped > self._max_skipped_updates:
            raise SharedError(
                f"The {self.name}'s loss or gradient was not finite in {skipped} updates in a row, and "
                f"guard.max_skipped_updates is {self._max_skipped_updates}. Lower {self.name}.optim.lr, or check the "
                "size of the rewards."
            )

    def _log_update(self, of_each_step: list[Metrics | None], lr: float, metrics: Metrics) -> None:
        """Add the means over the optimizer steps that were taken to `metrics`, and count those that were skipped."""
        taken = [step_metrics for step_metrics in of_each_step if step_metrics]
        num_skipped = len(of_each_step) - len(taken)
        for _ in range(num_skipped):
            log.warning("The %s's loss or gradient is not finite, so this update is skipped.", self.name)
        if taken:
            for tag in taken[0]:
                metrics[f"{self.name}/{tag}"] = fmean(step_metrics[tag] for step_metrics in taken)
        metrics[f"{self.name}/lr"] = lr
        metrics[f"{self.name}/skipped_updates"] = num_skipped


def _with_own_indices(loss: MicroBatchLoss, share: Share) -> MicroBatchLoss:
    """Return a loss that takes indices among all outputs of a mini-batch, from one that takes them within `share`."""
    return lambda outputs, index: loss(outputs, share.own_indices(index))
