"""A run from start to end: check the inputs, resume, step, guard, validate, record, save and export."""

import logging
import shlex
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from megarlhf import __version__
from megarlhf.config.schema import Config, leaves
from megarlhf.errors import SharedError
from megarlhf.models.kernels import choose, using
from megarlhf.monitoring import samples
from megarlhf.monitoring.guard import Guard, GuardState, Verdict
from megarlhf.monitoring.health import Health
from megarlhf.monitoring.profiling import check_profile, profiled
from megarlhf.monitoring.recorder import Recorder
from megarlhf.parallel.activity import START, activity
from megarlhf.parallel.world import reuse_freed_memory, world
from megarlhf.trainers.checkpoints import Checkpoint, Checkpoints, restore
from megarlhf.trainers.dpo import DPO
from megarlhf.trainers.folder import RunFolder
from megarlhf.trainers.offline_ppo import OfflinePPO
from megarlhf.trainers.ppo import PPO
from megarlhf.trainers.reward_model import RewardModelling
from megarlhf.trainers.setup import Inputs, read_inputs
from megarlhf.trainers.sft import SFT
from megarlhf.trainers.task import Metrics, Task

log = logging.getLogger(__name__)

TASKS: dict[str, Callable[[Config, Inputs], Task]] = {
    "ppo": PPO,
    "offline_ppo": OfflinePPO,
    "reward_model": RewardModelling,
    "dpo": DPO,
    "sft": SFT,
}
_BEST_BY = {"val/score": 1, "val/preference_accuracy": 1, "val/nll": -1}  # the first that is there, and its sign


def train(config: Config) -> Path:
    """Returns the output folder."""
    activity.enter(START, step=0)
    with using(world().together(lambda: choose(config.kernels))), RunFolder(config) as folder:
        inputs = read_inputs(config)
        if folder.checkpoint:
            inputs.batches.resume(folder.checkpoint.step, folder.checkpoint.state["rows"])
        world().together(lambda: check_profile(config.profile, inputs.batches.steps))
        if folder.admit(inputs.identity, inputs.batches.steps):
            folder.start()
            log.info(
                "%d steps on %d prompts, with %d for validation; %d %s ranks; writing to %s",
                *(inputs.batches.steps, len(inputs.train), len(inputs.val)),
                *(world().size, world().device.type, folder.path),
            )
            if config.task == "offline_ppo":
                log.info(
                    "Logged responses are rewarded by algorithm.offline.reward=%s", config.algorithm.offline.reward
                )
            reuse_freed_memory()
            Run(config, TASKS[config.task](config, inputs), folder).run()
        return folder.path


class Run:
    """Every rank runs the same lines, and reaches the same decisions."""

    def __init__(self, config: Config, task: Task, folder: RunFolder) -> None:
        self._config, self._task, self._folder = config, task, folder
        self._checkpoints, self._guard, self._health = Checkpoints(folder.path), Guard(config), Health()
        self._best: dict[str, Any] = {}  # its step, tag and value
        self._step, self._last = 0, task.inputs.batches.steps

    def run(self) -> None:
        task, trainer, resumed = self._task, self._config.trainer, self._folder.checkpoint
        validates_first = bool(task.inputs.val) and not resumed and (trainer.val_before_train or trainer.val_only)
        if task.inputs.val and task.inputs.rewards and task.inputs.rewards.needs_baseline and not validates_first:
            task.validate()
        if resumed:
            self._resume(resumed)
        verdict: Verdict = "go on"
        with Recorder(self._folder.path, self._config, self._step, self._last) as recorder:
            if validates_first:
                recorder.record(0, task.validate(), samples.of_validation(0, task.validated.records()))
            activity.pausable = True
            while self._step < self._last and verdict != "stop":
                verdict, pause = self._advance(recorder)
                if pause:
                    self._folder.set_status("paused", self._step, f"Asked by {pause}")
                    log.info("Paused by %s. To resume, add trainer.output_dir=%s", pause, self._folder.path)
                    return
        if self._last:
            with activity.during("export"):
                task.actor.save_pretrained(self._folder.path / "model")
            log.info(
                "The %s model is in %s", "last good" if verdict == "stop" else "trained", self._folder.path / "model"
            )
            log.info("To see how it went: megarlhf report %s", shlex.quote(str(self._folder.path)))
        ending = ("stopped", self._step, self._guard.reason) if verdict == "stop" else ("finished", self._step, "")
        self._folder.set_status(*ending)

    def _advance(self, recorder: Recorder) -> tuple[Verdict, str]:
        """One step and all that follows it. Returns the guard's verdict, and what asked for a pause."""
        task, trainer = self._task, self._config.trainer
        step = self._step = self._step + 1
        activity.enter("step", step)
        with profiled(self._config.profile, step, self._folder.path):
            metrics, trained = task.step(step)
        if (verdict := self._guard.judge(step, metrics)) != "go on":
            self._go_back(verdict, metrics)
        ends = step == self._last or verdict == "stop"
        shown = samples.of_training(step, trained.records()) if self._config.task == "ppo" else []
        if task.inputs.val and (ends or _due(step, trainer.test_freq)):
            metrics |= task.validate()
            shown += samples.of_validation(step, task.validated.records())
        self._health.check(step, metrics, recorder.reward_tag(metrics))
        if trainer.save_rollouts:
            recorder.record_rollouts(step, trained.records())
        recorder.record(step, metrics, shown)
        if verdict == "stop":
            return verdict, ""

        # Only the checkpoints that an unbroken run would also have can be the guard's, or a pause would change a run.
        improves = trainer.save_freq > 0 and self._improves(metrics)
        planned = _due(step, trainer.save_freq) or (improves and _due(step, trainer.test_freq))
        pause = "" if ends else self._folder.asked_to_pause()
        if planned:
            self._guard.offer(step)
        if planned or pause or (ends and (trainer.save_freq > 0 or self._folder.checkpoint)):
            recorder.flush()
            self._save()
        return verdict, pause

    def _improves(self, metrics: Metrics) -> bool:
        """Whether this step validates best so far, which is then noted."""
        order = {"val/nll": -1} | _BEST_BY if self._config.task == "sft" and "val/score" not in metrics else _BEST_BY
        for tag, sign in order.items():
            if tag in metrics:
                if self._best.get("tag") == tag and not sign * metrics[tag] > sign * self._best["value"]:
                    return False
                self._best = {"step": self._step, "tag": tag, "value": metrics[tag]}
                return True
        return False

    def _go_back(self, verdict: Verdict, metrics: Metrics) -> None:
        state, good = self._guard.state, None
        try:
            good = world().once(lambda: Checkpoint.open(self._checkpoints.path(state.good)) if state.good else None)
        except SharedError as error:
            log.warning("%s The starting model takes its place.", error)
            state.good, state.recent, state.recent_at_good = 0, [], []
        target = f"the checkpoint of step {state.good}" if good else "the starting model"
        if verdict == "stop":
            log.warning(
                "%s. The run stops, with %s. Lower actor.optim.lr, or raise the KL penalty.", self._guard.reason, target
            )
        else:
            log.warning(
                "%s. Rollback %d of %d goes back to %s, at %g times actor.optim.lr.",
                *(self._guard.reason, state.rollbacks, self._config.guard.max_rollbacks, target, state.lr_scale),
            )
        with activity.during("rollback"):
            restore(self._task.trained, good)
        self._task.lr_scale = state.lr_scale
        metrics["guard/stopped_with" if verdict == "stop" else "guard/rolled_back_to"] = state.good

    def _save(self) -> None:
        task, start = self._task, time.perf_counter()
        state = {
            "release": __version__,
            "step": self._step,
            "rows": task.inputs.batches.taken(self._step),
            "task": task.state(),
            "guard": asdict(self._guard.state),
            "health": asdict(self._health),
            "best": self._best,
            "identity": task.inputs.identity,
            "settings": {key: value for key, value, _ in leaves(self._config)},
        }
        with activity.during("save"):
            self._checkpoints.save(task.trained, state)
            keep, also = self._config.trainer.keep_checkpoints, (self._best.get("step"), self._guard.state.good)
            world().once(lambda: self._checkpoints.prune(self._step, keep, also))
        log.info("Saved %s in %.1f s", self._checkpoints.path(self._step), time.perf_counter() - start)

    def _resume(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.state
        was = state["settings"] | {"trainer.output_dir": self._config.trainer.output_dir}
        changes = [
            f"{key} from {was[key]} to {now}" for key, now, _ in leaves(self._config) if was.get(key, now) != now
        ]
        log.info("Resuming from %s%s", checkpoint.folder, f", and changing {', '.join(changes)}" * bool(changes))
        restore(self._task.trained, checkpoint)
        self._task.resume(state["task"])
        self._guard.state, self._health = GuardState(**state["guard"]), Health(**state["health"])
        self._step, self._best, self._task.lr_scale = checkpoint.step, state["best"], self._guard.state.lr_scale


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
