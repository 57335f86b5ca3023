"""A run's settings, metrics and samples, read back from its output folder. The run may still be going."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import yaml
from omegaconf.errors import OmegaConfBaseException

from megarlhf.config.saved import read_saved_config
from megarlhf.config.schema import Config
from megarlhf.config.tasks import TASKS
from megarlhf.errors import UserError, first_line
from megarlhf.monitoring import journal, samples
from megarlhf.monitoring.panels import KL_TAG, MEAN_REWARD_TAG, kl_limits, reward_tags

# Tags that mark an event at their step, and its text. The metric's value fills any braces.
_EVENT_TEXTS = {
    "guard/rolled_back_to": "The guard rolled back to step {}",
    "guard/stopped_with": "The guard stopped the run, with the model of step {}",
    "warning/all_dropped": "Dynamic sampling dropped all groups that were finished",
    "warning/entropy": "Entropy collapsed",
    "warning/clip_fraction": "Many tokens are clipped",
    "warning/equal_scores": "No response scored differently from the others to its prompt",
    "warning/out_of_rounds": "Dynamic sampling ran out of rounds, and equal groups filled the batch",
    "warning/validation": "Validation fell while the training reward rose",
}
# Tags that count something that went wrong, and the text after their total.
_COUNT_TEXTS = {
    "actor/skipped_updates": "updates of the actor were skipped as not finite",
    "critic/skipped_updates": "updates of the critic were skipped as not finite",
    "reward_function/timeouts": "responses timed out in the reward function",
    "reward_function/failures": "responses made the reward function fail",
    "reward_judge/timeouts": "comparisons timed out in the judge",
    "reward_judge/failures": "comparisons made the judge fail",
}
_UNREADABLE_FILE_ERRORS = (
    OSError,
    ValueError,
    KeyError,
    TypeError,
    RecursionError,
    yaml.YAMLError,
    OmegaConfBaseException,
)


class RunEvent(NamedTuple):
    """A rollback, a warning or a failure, as the report lists it."""

    step: int
    text: str


class Series(NamedTuple):
    """One metric over the steps that logged it."""

    steps: list[int]
    values: list[float]  # NaN where it was not finite


@dataclass
class History:
    """What one run has recorded so far."""

    folder: Path
    config: Config
    status: str  # from `run.json`; empty without that file
    metrics: list[journal.Line]  # one line for each step
    samples: list[samples.SampleLine]

    @classmethod
    def read(cls, name: str) -> "History":
        """Read the output folder that the user has named. Raise a `UserError` if it holds no run with a step."""
        folder = Path(name).expanduser()
        if not (folder / journal.METRICS).is_file():
            runs_inside = sorted(file.parent for file in folder.glob(f"*/{journal.METRICS}"))
            hint = f"such as {runs_inside[-1]}" if runs_inside else "its trainer.output_dir"
            raise UserError(f"{name} has no {journal.METRICS}. Name a run's folder, {hint}.")
        metrics = journal.read(folder / journal.METRICS)
        if not metrics:
            raise UserError(f"{name} has not logged a step yet. Try again when it has.")
        try:
            config = read_saved_config(folder / "config.yaml")
            status = json.loads((folder / "run.json").read_bytes())["status"] if (folder / "run.json").exists() else ""
        except _UNREADABLE_FILE_ERRORS as error:
            raise UserError(
                f"{name}: config.yaml or run.json cannot be read ({first_line(error)}). Copy them with the metrics."
            ) from None
        _add_missing_kl_limits(metrics, config)
        return cls(folder, config, status, metrics, _read_samples(folder, config))

    def series(self, tag: str) -> Series:
        """Return a metric's series. That of the mean reward is empty if the mean is zero by construction."""
        if tag == MEAN_REWARD_TAG and tag not in reward_tags(self.config):
            return Series([], [])
        lines = [line for line in self.metrics if tag in line]
        values = [math.nan if line[tag] is None else float(line[tag]) for line in lines]
        return Series([line["step"] for line in lines], values)

    def tags(self) -> list[str]:
        """Return the tags that any step has logged, in the order in which they first appear."""
        return list(dict.fromkeys(tag for line in self.metrics for tag in line))

    @property
    def reward_tag(self) -> str:
        """The tag of the training reward that shows this run's progress; empty if it has none."""
        return next((tag for tag in reward_tags(self.config) if self.series(tag).steps), "")

    def events(self) -> Iterator[RunEvent]:
        """Yield the run's rollbacks, warnings and failures, in no particular order."""
        for line in self.metrics:
            for tag, text in _EVENT_TEXTS.items():
                if tag in line:
                    yield RunEvent(line["step"], text.format(line[tag]))

        threshold = self.config.kl_warning_threshold
        for line in self.metrics:
            has_guard = "guard/rollbacks" in line
            if (line.get("guard/kl") or 0) > threshold and not has_guard:
                yield RunEvent(line["step"], f"The smoothed KL passed {threshold:g}, and no guard was set")
                break

        for tag, text in _COUNT_TEXTS.items():
            lines = [line for line in self.metrics if line.get(tag)]
            if lines:
                yield RunEvent(lines[0]["step"], f"From here on, {sum(line[tag] for line in lines):g} {text}")


def _add_missing_kl_limits(metrics: list[journal.Line], config: Config) -> None:
    """Add the KL limits to the lines of an earlier release, which did not log them."""
    limits = kl_limits(config)
    for line in metrics:
        if KL_TAG in line and not any(tag in line for tag in limits):
            line.update(limits)


def _read_samples(folder: Path, config: Config) -> list[samples.SampleLine]:
    """Return the lines of `samples.jsonl`. Without that file, pick them from the first and the last rollouts."""
    if (folder / journal.SAMPLES).exists():
        return journal.read(folder / journal.SAMPLES)
    if config.task not in TASKS or not config.is_online:  # a folder may be of a task that this installation lacks
        return []
    files_by_step = {}
    for file in folder.glob("rollouts/step_*.jsonl"):
        step = file.stem.removeprefix("step_")
        if step.isdecimal():
            files_by_step[int(step)] = file
    steps = sorted({min(files_by_step), max(files_by_step)}) if files_by_step else []
    return [sample for step in steps for sample in samples.pick_from_training(step, journal.read(files_by_step[step]))]
