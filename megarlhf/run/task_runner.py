"""A task as the training loop sees it: steps by number, validation, and the state that checkpoints hold."""

from dataclasses import replace
from typing import Any

from megarlhf.config.schema import Config
from megarlhf.config.tasks import Part
from megarlhf.engine.base_role import Role
from megarlhf.monitoring.speed import peak_flops, peak_memory, timed
from megarlhf.parallel.world import world
from megarlhf.run.inputs import Inputs
from megarlhf.run.parts import Parts
from megarlhf.tasks.batch import Batch, Metrics
from megarlhf.tasks.parts.validator import ValidationResult


class TaskRunner:
    """Builds a run's task, which loads its models, and feeds it the run's data."""

    def __init__(self, config: Config, inputs: Inputs) -> None:
        self.inputs = inputs
        self.parts = Parts(config, inputs)
        self.task = self.parts.build_task()
        self.partial_rollouts = self.parts.partial_rollouts
        self._has_kl_controller = config.has(Part.KL_PENALTY, Part.OFFLINE_KL_PENALTY)

    @property
    def trained_roles(self) -> dict[str, Role]:
        """The roles that checkpoints hold, by the key of their settings. `actor` is the model that is exported."""
        return {name: trainer.role for name, trainer in self.parts.trainers.items()}

    def step(self, step: int) -> Batch:
        """Run one step, counted from 1. The returned batch has its responses and its metrics."""
        metrics: Metrics = {}
        with timed(metrics, "step"):
            rows = self.inputs.batches.take_first_round(step, len(self.partial_rollouts.unfinished))
            batch = self.task.step(Batch([self.inputs.train[row] for row in rows], step, rows, metrics))
        for tag, value in batch.length_metrics().items():
            metrics.setdefault(tag, value)  # dynamic sampling has logged those of all that it sampled
        metrics.update(self.partial_rollouts.metrics(batch) | self._speed_and_memory(batch))
        return batch

    def validate(self) -> ValidationResult:
        """Run the task's validation. The result's metrics have their full names, such as `val/score`."""
        timing: Metrics = {}
        with timed(timing, "testing"):
            result = self.task.validate(list(self.inputs.val))
        return replace(result, metrics=timing | {f"val/{name}": value for name, value in result.metrics.items()})

    def scale_actor_lr(self, scale: float) -> None:
        """Multiply the actor's scheduled learning rate by `scale` from now on."""
        self.parts.trainers["actor"].lr_scale = scale

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint must hold of the task, besides its trained roles."""
        return self.parts.kl_controller.state_dict() if self._has_kl_controller else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` returned."""
        if self._has_kl_controller and state:  # distillation has none until it takes up the task's rewards
            self.parts.kl_controller.load_state_dict(state)

    def _speed_and_memory(self, batch: Batch) -> Metrics:
        """Return a finished step's throughput and memory. All of the batch's tokens count, trained or not."""
        seconds = batch.metrics["timing_s/step"]
        groups = batch.groups
        num_tokens = sum(len(group.prompt) + len(response) for group in groups for response in group.responses)
        metrics = {
            "perf/time_per_step": seconds,
            "perf/total_num_tokens": num_tokens,
            "perf/throughput": num_tokens / seconds / world().size,
            "perf/max_memory_allocated_gb": max(world().all_gather(peak_memory())) / 2**30,
        }
        if "timing_s/update_actor" in batch.metrics:
            trainer = self.parts.trainers["actor"]
            peak = len(trainer.role.rank_group.ranks) * peak_flops(trainer.role.dtype)
            metrics["perf/mfu/actor"] = trainer.flops_of_last_update / (batch.metrics["timing_s/update_actor"] * peak)
        return metrics
