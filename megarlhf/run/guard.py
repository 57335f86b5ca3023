"""The KL guard: when to roll back, to where, and when to stop. docs/long-runs.md has the rules."""

import logging
import math
from dataclasses import dataclass, field
from enum import StrEnum
from statistics import fmean

from megarlhf.config.schema import Config

log = logging.getLogger(__name__)


class Verdict(StrEnum):
    """What the guard makes of a step."""

    GO_ON = "go on"
    ROLL_BACK = "roll back"  # to the last good checkpoint, and go on at a lower learning rate
    STOP = "stop"  # go back to the last good checkpoint, and export that


@dataclass
class GuardState:
    """What the guard remembers between steps. Checkpoints store these fields by name."""

    recent: list[float] = field(default_factory=list)  # the KL of the last `guard.window` steps
    sizes: list[float] = field(default_factory=list)  # of those steps' batches, as shares of a full one
    rollbacks: int = 0
    lr_scale: float = 1.0
    good: int = 0  # the step of the last checkpoint whose KL was within the limit; 0 is the starting model
    recent_at_good: list[float] = field(default_factory=list)
    sizes_at_good: list[float] = field(default_factory=list)
    candidate: int | None = None  # the last step's checkpoint, whose KL only the next step measures
    warned: bool = False

    def __post_init__(self) -> None:
        # The checkpoints of releases without partial rollouts have no sizes.
        self.sizes = self.sizes or [1.0] * len(self.recent)
        self.sizes_at_good = self.sizes_at_good or [1.0] * len(self.recent_at_good)


class Guard:
    """Watches the smoothed KL to the reference. Without a limit under `guard.*`, it only warns."""

    def __init__(self, config: Config) -> None:
        self.state = GuardState()
        self.reason = ""  # for the last verdict to roll back or to stop
        self._settings = config.guard
        self._batch_size = config.data.train_batch_size
        self._limit = config.guard.kl_limit
        self._warning_threshold = config.kl_warning_threshold

    def offer_checkpoint(self, step: int) -> None:
        """Note that this step is being saved. It becomes the last good checkpoint if the next step finds its KL low."""
        self.state.candidate = None if self._limit is None else step

    def forget_good_checkpoint(self) -> None:
        """Fall back to the starting model, because the last good checkpoint cannot be loaded."""
        self.state.good = 0
        self.state.recent, self.state.sizes = [], []
        self.state.recent_at_good, self.state.sizes_at_good = [], []

    def judge(self, step: int, metrics: dict[str, float]) -> Verdict:
        """Judge a step by `actor/ref_kl`, which is of the weights that it began with, and add the guard's metrics."""
        state = self.state
        if "actor/ref_kl" not in metrics:  # so the actor has had no update, and a later step can judge the candidate
            return Verdict.GO_ON
        candidate = state.candidate
        state.candidate = None

        kl = metrics["actor/ref_kl"] if math.isfinite(metrics["actor/ref_kl"]) else math.inf
        # With partial rollouts a step may train on a single group, whose KL is mostly noise.
        size = metrics.get("partial/trained_groups", self._batch_size) / self._batch_size
        recent_before, sizes_before = state.recent, state.sizes
        state.recent = [*recent_before, kl][-self._settings.window :]
        state.sizes = [*sizes_before, size][-self._settings.window :]
        smoothed_kl = fmean(state.recent, weights=state.sizes)
        if candidate and self._limit and max(kl, smoothed_kl) <= self._limit:
            state.good = candidate
            state.recent_at_good, state.sizes_at_good = recent_before, sizes_before

        verdict = self._decide(step, smoothed_kl)
        metrics["guard/kl"] = smoothed_kl
        if self._limit is not None:
            metrics["guard/rollbacks"] = state.rollbacks
            metrics["guard/lr_scale"] = state.lr_scale
        return verdict

    def _decide(self, step: int, smoothed_kl: float) -> Verdict:
        """Compare the smoothed KL with the limits. A rollback is counted here, and carried out by the caller."""
        settings = self._settings
        state = self.state
        finding = f"At step {step} the smoothed KL is {smoothed_kl:.3g}"
        if smoothed_kl > (settings.rollback_kl or math.inf) and state.rollbacks < settings.max_rollbacks:
            state.recent, state.sizes = state.recent_at_good, state.sizes_at_good
            state.warned = False
            state.rollbacks += 1
            state.lr_scale *= settings.lr_factor
            self.reason = f"{finding}, above guard.rollback_kl={settings.rollback_kl}"
            return Verdict.ROLL_BACK

        if smoothed_kl > (settings.stop_kl or math.inf):
            why_no_rollback = "no rollback is left" if settings.rollback_kl else "guard.rollback_kl is null"
            self.reason = f"{finding}, above guard.stop_kl={settings.stop_kl}, and {why_no_rollback}"
            return Verdict.STOP

        is_high = smoothed_kl > self._warning_threshold
        if is_high and not state.warned:
            advice = "No rollback is left" if self._limit else "Set guard.rollback_kl or guard.stop_kl to act on that"
            log.warning("%s, above %g. %s.", finding, self._warning_threshold, advice)
        state.warned = is_high
        return Verdict.GO_ON
