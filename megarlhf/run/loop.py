"""The training loop, from start to end: check the inputs, resume, step, guard, validate, record, save and export."""

import logging
import shlex
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from megarlhf import __version__
from megarlhf.config.schema import DEFAULTS, Config, leaves
from megarlhf.config.sections.algorithm import KLControlConfig
from megarlhf.config.tasks import Part
from megarlhf.config.text import to_override
from megarlhf.errors import SharedError
from megarlhf.models.export_config import files_beside_config
from megarlhf.models.kernels import choose_kernels, using_kernels
from megarlhf.monitoring import samples
from megarlhf.monitoring.health import HealthMonitor
from megarlhf.monitoring.profiling import check_profile, profiled
from megarlhf.monitoring.recorder import Recorder
from megarlhf.output.staging import staged
from megarlhf.parallel.activity import START, activity
from megarlhf.parallel.world import reuse_freed_memory, world
from megarlhf.run.best import Validation, is_better, validation_of
from megarlhf.run.checkpoint_format import Checkpoint, DamagedCheckpointError
from megarlhf.run.checkpoints import restore_roles
from megarlhf.run.folder import RunFolder
from megarlhf.run.guard import Guard, GuardState, Verdict
from megarlhf.run.inputs import Inputs, read_inputs
from megarlhf.run.rollout_records import best_and_worst_records, rollout_records
from megarlhf.run.saver import Saver
from megarlhf.run.task_runner import TaskRunner
from megarlhf.run.unfinished_files import read_unfinished_groups, write_unfinished_groups
from megarlhf.tasks.batch import Metrics

log = logging.getLogger(__name__)

# A resume discards the unfinished groups if one of these settings has changed.
_SETTINGS_OF_UNFINISHED = ("rollout.n", "data.max_response_length", "actor.moe.replay_routing")
# It also does if one of these has another file name or class. The folder may change.
_FILES_OF_UNFINISHED = ("rollout.env", "rollout.tools")


def train(config: Config) -> Path:
    """Run or resume the training that `config` describes, and return its output folder. Every rank calls this."""
    activity.enter(START, step=0)
    with using_kernels(world().sync_errors(lambda: choose_kernels(config.kernels))), RunFolder.opened(config) as folder:
        inputs = read_inputs(config, folder.checkpoint)
        if folder.checkpoint:
            inputs.batches.resume(folder.checkpoint.step, folder.checkpoint.state["rows"])
        world().sync_errors(lambda: check_profile(config.profile, inputs.batches.most_steps))
        if folder.admit(inputs.identity, inputs.batches.steps):  # false if the run in the folder has nothing left to do
            folder.start(files_beside_config(inputs.models["actor"]))
            _log_start(config, inputs, folder.path)
            reuse_freed_memory()
            TrainingLoop(config, TaskRunner(config, inputs), folder).run()
        return folder.path


def _log_start(config: Config, inputs: Inputs, output_dir: Path) -> None:
    log.info(
        "%s%d steps on %d prompts, with %d for validation; %d %s ranks; writing to %s",
        _length_qualifier(config) if inputs.batches.is_length_open else "",
        inputs.batches.steps,
        len(inputs.train),
        len(inputs.val),
        world().size,
        world().device.type,
        output_dir,
    )
    if config.has(Part.LOGGED_REWARDS):
        log.info("Logged responses are rewarded by algorithm.offline.reward=%s", config.algorithm.offline.reward)
    if inputs.batches.steps:
        _warn_of_default_lr_for_lora(config, inputs)
    has_default_penalty = config.algorithm.kl_ctrl.kl_coef == KLControlConfig.kl_coef and not config.actor.kl_loss_coef
    if config.has(Part.OFFLINE_PPO_LOSS) and has_default_penalty and inputs.batches.steps:
        log.warning(
            "algorithm.kl_ctrl.kl_coef=%g, the default, hardly holds offline PPO near the reference, where its log is "
            "of use. Set algorithm.kl_ctrl.kl_coef=0.3 to start with.",
            KLControlConfig.kl_coef,
        )


def _length_qualifier(config: Config) -> str:
    """Return how the steps of a run that is measured in epochs will differ from those of whole batches."""
    if not config.rollout.tokens_per_step:
        return "Up to "
    return "Some " if config.filters_groups else "At least "


def _warn_of_default_lr_for_lora(config: Config, inputs: Inputs) -> None:
    for role in ("actor", "critic"):
        key = f"{role}.optim.lr"
        if role in inputs.models and inputs.models[role].lora and config.get(key) == DEFAULTS[key]:
            log.warning("%s=%g, the default, suits all weights. LoRA needs about ten times that.", key, DEFAULTS[key])


class TrainingLoop:
    """Takes a task's steps, and does all that lies between them. Every rank runs it, and reaches the same decisions."""

    def __init__(self, config: Config, runner: TaskRunner, folder: RunFolder) -> None:
        self._config = config
        self._runner = runner
        self._inputs = runner.inputs
        self._folder = folder
        self._checkpoints = folder.checkpoints
        self._guard = Guard(config)
        self._health = HealthMonitor()
        self._best: Validation = {}  # the best validation so far, whose checkpoint is kept
        self._best_at_good: Validation = {}  # the best as it was at the guard's last good checkpoint
        self._step = 0  # the last step that was begun
        self._saver = Saver(folder.checkpoints, runner.trained_roles)

    @property
    def _last_step(self) -> int:
        """The step with which the run ends. It moves when steps take more or fewer rows than a batch has."""
        return self._inputs.batches.steps

    def run(self) -> None:
        """Train until the last step, until the guard stops the run, or until a pause is asked for."""
        trainer = self._config.trainer
        resumed = self._folder.checkpoint
        validates_first = bool(self._inputs.val) and not resumed and (trainer.val_before_train or trainer.val_only)
        needs_baseline = self._inputs.val and self._inputs.rewards and self._inputs.rewards.needs_baseline
        if needs_baseline and not validates_first:
            self._runner.validate()  # a judge compares later responses with these, which are the starting model's
        if resumed:
            self._resume(resumed)

        verdict = Verdict.GO_ON
        with self._saver, Recorder(self._folder.files, self._config, self._step, self._last_step) as recorder:
            if validates_first:
                recorder.record(0, *self._validate(recorder))
            activity.pausable = True
            while self._step < self._last_step:
                self._step += 1
                metrics, verdict = self._take_step(recorder)
                if verdict == Verdict.STOP:
                    break
                paused_by = self._folder.pause_cause() if self._step < self._last_step else ""
                self._save_if_due(recorder, metrics, pausing=bool(paused_by))
                if paused_by:
                    self._pause(paused_by)
                    return
            recorder.flush()
        self._finish(verdict)

    def _take_step(self, recorder: Recorder) -> tuple[Metrics, Verdict]:
        """Run the task's step, ask the guard about it, validate if that is due, and record it all."""
        step = self._step
        trainer = self._config.trainer
        activity.enter("step", step)
        with profiled(self._config.profile, step, self._folder.files):
            batch = self._runner.step(step)
        metrics = batch.metrics
        self._saver.check()
        verdict = self._ask_guard(metrics)

        shown_samples = []
        if self._config.is_online:
            shown_samples = samples.pick_from_training(step, best_and_worst_records(batch.examples, batch.scores))
        is_final = step == self._last_step or verdict == Verdict.STOP
        if self._inputs.val and (is_final or _is_due(step, trainer.test_freq)):
            validation_metrics, validation_samples = self._validate(recorder)
            metrics |= validation_metrics
            shown_samples += validation_samples

        self._health.check(step, metrics, recorder.reward_tag(metrics), batch.ragged.num_tokens)
        if trainer.save_rollouts:
            recorder.record_rollouts("rollouts", step, rollout_records(batch.examples, batch.scores))
        recorder.set_total_steps(self._inputs.batches.expected_steps(step))
        recorder.record(step, metrics, shown_samples)
        return metrics, verdict

    def _validate(self, recorder: Recorder) -> tuple[Metrics, list[samples.SampleLine]]:
        """Return a validation's metrics and the samples to show, and store its responses if a setting asks for them."""
        trainer = self._config.trainer
        result = self._runner.validate()
        examples = result.sampled or list(self._inputs.val)  # the logged responses, if it sampled none
        if trainer.save_val_rollouts:
            recorder.record_rollouts("val_rollouts", self._step, rollout_records(examples, result.scores))
        if trainer.save_rollouts and trainer.val_only:
            recorder.record_rollouts("rollouts", self._step, rollout_records(examples, result.scores))
        return result.metrics, samples.pick_from_validation(self._step, rollout_records(result.sampled, result.scores))

    def _pause(self, paused_by: str) -> None:
        """Mark the run as paused, and say how to resume it. Its checkpoint has been saved."""
        self._folder.set_status("paused", self._step, f"Asked by {paused_by}")
        setting = f"trainer.output_dir={to_override(str(self._folder.path))}"
        log.info("Paused by %s. To resume, add %s", paused_by, shlex.quote(setting))

    def _finish(self, verdict: Verdict) -> None:
        """Export the model, mark the run as finished or stopped, and remove the checkpoints that it no longer needs."""
        self._leave_unfinished_groups()
        if self._last_step:
            self._export(stopped=verdict == Verdict.STOP)
        if verdict == Verdict.STOP:
            self._folder.set_status("stopped", self._step, self._guard.reason, good_step=self._guard.state.good)
        else:
            self._folder.set_status("finished", self._step)
        world().on_rank_zero(self._checkpoints.remove_temporary)
        world().on_rank_zero(self._pruning())

    def _leave_unfinished_groups(self) -> None:
        """Say what becomes of the groups that partial rollouts have not finished by `trainer.total_steps`."""
        partial_rollouts = self._runner.partial_rollouts
        if not partial_rollouts.unfinished:
            return
        if self._saver.saved_step == self._step:
            log.info("The unfinished groups (%d) go on if you ask for more steps.", len(partial_rollouts.unfinished))
        else:
            log.info("The unfinished groups (%d) are not trained on.", partial_rollouts.discard())

    def _save_if_due(self, recorder: Recorder, metrics: Metrics, pausing: bool) -> None:
        """Save a checkpoint if the settings, a best validation, a pause, the end or the clock call for one."""
        step = self._step
        trainer = self._config.trainer
        validation = validation_of(step, metrics, self._config)
        is_best = trainer.save_freq > 0 and is_better(validation, self._best)
        if is_best:
            self._best = validation

        # Only the checkpoints that every run would have can be the guard's, or a pause or the clock would change a run.
        is_planned = _is_due(step, trainer.save_freq) or (is_best and _is_due(step, trainer.test_freq))
        if is_planned:
            self._guard.offer_checkpoint(step)
        if is_planned or pausing or (step == self._last_step and self._leaves_checkpoints()):
            recorder.flush()
            self._save(training_goes_on=not pausing and step < self._last_step)
        elif step < self._last_step and self._interval_has_passed():
            recorder.flush()
            self._save(training_goes_on=True, temporary=True)

    def _leaves_checkpoints(self) -> bool:
        """Return whether the run leaves checkpoints behind, of which the newest must then be of its last step."""
        self._saver.wait()
        return self._config.trainer.save_freq > 0 or world().on_rank_zero(self._checkpoints.has_permanent)

    def _interval_has_passed(self) -> bool:
        """Return whether `trainer.save_interval` has passed since the last save, by rank 0's clock."""
        interval = self._config.trainer.save_interval
        return interval is not None and world().on_rank_zero(lambda: self._saver.seconds_since_save() >= interval)

    def _export(self, stopped: bool) -> None:
        """Write `model/` and, under LoRA, `adapter/`.

        If that fails, keep the training in a checkpoint, from which the same command exports.
        """
        actor = self._runner.trained_roles["actor"]
        try:
            if actor.weight_map.lora:
                with activity.during("export"), staged(self._folder.files, "adapter", replace=True) as folder:
                    actor.save_adapter(folder)
                log.info("The adapter is in %s", self._folder.path / "adapter")
            with activity.during("export"), staged(self._folder.files, "model", replace=True) as folder:
                actor.save_pretrained(folder)
        except SharedError as error:
            if not stopped and self._saver.saved_step < self._step:
                self._save(training_goes_on=False, temporary=True)
            if self._saver.saved_step < self._step:
                raise
            raise SharedError(f"{error} The training is in a checkpoint, which the same command exports.") from None
        log.info("The %s model is in %s", "last good" if stopped else "trained", self._folder.path / "model")
        log.info("To see how it went: megarlhf report %s", shlex.quote(str(self._folder.path)))
        if not stopped and not actor.progress.updates:
            log.warning("That model equals the starting one: the actor has had no update. Train for more steps.")

    def _ask_guard(self, metrics: Metrics) -> Verdict:
        """Ask the KL guard about the step, and go back to the last good model if it says so."""
        good_before = self._guard.state.good
        verdict = self._guard.judge(self._step, metrics)
        if self._guard.state.good != good_before:
            self._best_at_good = self._best
        if verdict != Verdict.GO_ON:
            self._restore_last_good(verdict, metrics)
            self._best = self._best_at_good
        return verdict

    def _restore_last_good(self, verdict: Verdict, metrics: Metrics) -> None:
        """Load the guard's last good checkpoint or, if there is none or it is damaged, the starting model."""
        self._saver.wait()
        state = self._guard.state
        checkpoint = None
        try:
            if state.good:
                checkpoint = Checkpoint.open_and_verify(self._checkpoints.path(state.good))
        except DamagedCheckpointError as error:
            log.warning("%s The starting model takes its place.", error)
            self._checkpoints.damaged.add(state.good)
            self._guard.forget_good_checkpoint()
            self._best_at_good = {}

        target = f"the checkpoint of step {state.good}" if checkpoint else "the starting model"
        if verdict == Verdict.STOP:
            log.warning(
                "%s. The run stops, with %s. Lower actor.optim.lr, or raise the KL penalty.", self._guard.reason, target
            )
            metrics["guard/stopped_with"] = state.good
        else:
            log.warning(
                "%s. Rollback %d of %d goes back to %s, at %g times actor.optim.lr.",
                self._guard.reason,
                state.rollbacks,
                self._config.guard.max_rollbacks,
                target,
                state.lr_scale,
            )
            metrics["guard/rolled_back_to"] = state.good
        with activity.during("rollback"):
            restore_roles(self._runner.trained_roles, checkpoint)
            if num_discarded := self._runner.partial_rollouts.discard():  # the rejected weights have sampled them
                log.warning("The unfinished groups (%d) are discarded.", num_discarded)
                metrics["partial/discarded_groups"] = num_discarded
        self._runner.scale_actor_lr(state.lr_scale)

    def _save(self, training_goes_on: bool, temporary: bool = False) -> None:
        """Save the trained roles, with all else that `_resume` needs. A temporary checkpoint goes when the run ends."""
        state = {
            "release": __version__,
            "step": self._step,
            "temporary": temporary,
            "rows": self._inputs.batches.rows_consumed(self._step),
            "task": self._runner.state_dict(),
            "guard": asdict(self._guard.state),
            "health": asdict(self._health),
            "best": self._best,
            "best_at_good": self._best_at_good,
            "identity": self._inputs.identity,
            "settings": {key: value for key, value, _ in leaves(self._config)},
        }
        write_unfinished = partial(write_unfinished_groups, list(self._runner.partial_rollouts.unfinished))
        in_background = training_goes_on and self._config.trainer.async_save
        self._saver.save(state, write_unfinished, self._pruning(), in_background)

    def _pruning(self) -> Callable[[], None]:
        """Return rank 0's work of deleting the checkpoints that the run, as it is now, no longer needs."""
        guard = self._guard.state
        needed = self._best.get("step"), self._best_at_good.get("step"), guard.good, guard.candidate
        return partial(self._checkpoints.prune, self._step, self._config.trainer.keep_checkpoints, needed)

    def _resume(self, checkpoint: Checkpoint) -> None:
        """Load the roles and the loop's own state from a checkpoint, and say which settings have changed since."""
        state = checkpoint.state
        # An earlier release did not know every setting, and ran as the new ones' defaults do.
        saved = DEFAULTS | state["settings"] | {"trainer.output_dir": self._config.trainer.output_dir}
        changes = [f"{key} from {saved[key]} to {now}" for key, now, _ in leaves(self._config) if saved[key] != now]
        log.info("Resuming from %s%s", checkpoint.folder, f", and changing {', '.join(changes)}" if changes else "")

        restore_roles(self._runner.trained_roles, checkpoint)
        self._runner.load_state_dict(state["task"])
        self._guard.state = GuardState(**state["guard"])
        self._runner.scale_actor_lr(self._guard.state.lr_scale)
        self._health = HealthMonitor(**state["health"])
        self._step = checkpoint.step
        self._saver.saved_step = checkpoint.step
        self._resume_unfinished_groups(checkpoint, saved)
        self._best = state["best"]
        best_is_good = self._best.get("step", 0) <= self._guard.state.good
        self._best_at_good = state.get("best_at_good", self._best if best_is_good else {})  # format 1 does not say

    def _resume_unfinished_groups(self, checkpoint: Checkpoint, saved_settings: dict[str, Any]) -> None:
        """Take up the groups that a checkpoint's step left unfinished, unless they no longer fit the settings."""
        groups = world().sync_errors(lambda: read_unfinished_groups(checkpoint.folder, self._inputs.train))
        changed = [key for key in _SETTINGS_OF_UNFINISHED if saved_settings[key] != self._config.get(key)]
        changed += [
            key
            for key in _FILES_OF_UNFINISHED
            if Path(saved_settings[key] or "").name != Path(self._config.get(key) or "").name
        ]
        partial_rollouts = self._runner.partial_rollouts
        partial_rollouts.unfinished = groups
        if groups and changed:
            partial_rollouts.discard()
            log.warning(
                "The checkpoint's unfinished groups (%d) are discarded, since %s has changed.", len(groups), changed[0]
            )


def _is_due(step: int, every: int) -> bool:
    """Return whether something that happens every so many steps happens at this one. 0 and -1 mean never."""
    return every > 0 and step % every == 0
