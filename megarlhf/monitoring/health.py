"""Warnings about a run that is going wrong. They change nothing in it. The warning about KL is the guard's."""

import logging
import math
from dataclasses import dataclass, field
from statistics import fmean
from typing import TypeVar

from megarlhf.algorithms.equal_scores import differ_by_rounding

log = logging.getLogger(__name__)

T = TypeVar("T")

_WINDOW_STEPS = 5
_WINDOW_VALIDATIONS = 3
_COLLAPSED_ENTROPY = 0.25  # of the first step's
_HIGH_CLIP_FRACTION = 0.3
# On a model's own samples, the mean -log-prob equals the entropy. For SmolLM2-135M, other models' solutions to GSM8K
# exceed it by 0.33 nats a token, and in both cases one token's difference has a spread of 2.4.
_UNLIKELY_NATS = 0.15
_NOISE_OF_ONE_TOKEN = 3 * 2.4


@dataclass
class HealthMonitor:
    """Watches each step's metrics, whichever of them the task logs. Checkpoints store these fields by name."""

    first_entropy: float | None = None
    entropies: list[float] = field(default_factory=list)  # of the last steps
    clip_fractions: list[float] = field(default_factory=list)  # of the last steps
    rewards: list[float] = field(default_factory=list)  # of the steps since the last validation
    validations: list[list[float]] = field(default_factory=list)  # the last ones: [mean reward before it, its score]
    equal_scores: list[bool] = field(default_factory=list)  # for the last steps, whether no response stood out
    # A step of partial rollouts may finish only a few groups, so two warnings count groups over several steps.
    equal_groups_in_a_row: int = 0  # scored since the last step in which a response stood out
    dropped_groups_in_a_row: int = 0  # dropped by dynamic sampling since the last update
    standing: list[str] = field(default_factory=list)  # the names of the warnings whose cause still lasts

    def check(self, step: int, metrics: dict[str, float], reward_tag: str, num_tokens: int = 1) -> None:
        """Log a warning when its cause first appears, and add `warning/<name>` to the step's `metrics`.

        `reward_tag` names the metric that holds the training reward, and `num_tokens` counts the trained tokens.
        """
        is_first_update = self.first_entropy is None
        self._update(metrics, reward_tag)
        # Without partial rollouts this is 0, and no warning waits for more groups.
        groups_in_step = metrics.get("partial/trained_groups", 0) + metrics.get("partial/unfinished_groups", 0)
        warnings = {
            "all_dropped": self._all_dropped_warning(groups_in_step),
            "clip_fraction": self._clip_fraction_warning(),
            "entropy": self._entropy_warning(),
            "equal_scores": self._equal_scores_warning(groups_in_step),
            "out_of_rounds": _out_of_rounds_warning(metrics),
            "unlikely_log": _unlikely_log_warning(metrics, num_tokens) if is_first_update else None,
            "validation": self._validation_warning(),
        }
        for name, message in warnings.items():
            if message and name not in self.standing:
                log.warning("Step %d: %s", step, message)
                metrics[f"warning/{name}"] = 1
        self.standing = [name for name, message in warnings.items() if message]

    def _update(self, metrics: dict[str, float], reward_tag: str) -> None:
        """Add a step's metrics to the windows."""
        if "actor/entropy" in metrics:
            self.first_entropy = self.first_entropy or metrics["actor/entropy"]
            self.entropies = _slide(self.entropies, metrics["actor/entropy"], _WINDOW_STEPS)
        if "actor/pg_clipfrac" in metrics:
            self.clip_fractions = _slide(self.clip_fractions, metrics["actor/pg_clipfrac"], _WINDOW_STEPS)
        if "critic/score/min" in metrics and "critic/score/max" in metrics:
            equal_in_batch = differ_by_rounding(metrics["critic/score/min"], metrics["critic/score/max"])
            equal_in_each_group = metrics.get("critic/score/equal_groups") == 1
            self.equal_scores = _slide(self.equal_scores, equal_in_batch or equal_in_each_group, _WINDOW_STEPS)
            num_scored = int(metrics.get("filter_groups/sampled", metrics.get("partial/trained_groups", 0)))
            self.equal_groups_in_a_row = self.equal_groups_in_a_row + num_scored if self.equal_scores[-1] else 0
        if metrics.get("partial/trained_groups") == 0:
            self.dropped_groups_in_a_row += int(metrics.get("filter_groups/dropped_equal", 0))
        else:
            self.dropped_groups_in_a_row = 0
        if reward_tag in metrics:
            self.rewards.append(metrics[reward_tag])
        if "val/score" in metrics and self.rewards:
            validation = [fmean(self.rewards), metrics["val/score"]]
            self.validations = _slide(self.validations, validation, _WINDOW_VALIDATIONS)
            self.rewards = []

    def _entropy_warning(self) -> str | None:
        """Return a warning if the policy has lost most of its entropy."""
        if not self.first_entropy:
            return None
        entropy = fmean(self.entropies)
        if entropy < _COLLAPSED_ENTROPY * self.first_entropy:
            return (
                f"entropy has collapsed from {self.first_entropy:.3g} to {entropy:.3g}. "
                "If that is not wanted, raise actor.entropy_coeff or the KL penalty."
            )
        return None

    def _clip_fraction_warning(self) -> str | None:
        """Return a warning if the policy loss clips many tokens."""
        if not self.clip_fractions:
            return None
        clip_fraction = fmean(self.clip_fractions)
        if clip_fraction > _HIGH_CLIP_FRACTION:
            return f"{clip_fraction:.0%} of tokens are clipped. Lower actor.optim.lr or actor.ppo_epochs."
        return None

    def _all_dropped_warning(self, groups_in_step: float) -> str | None:
        """Return a warning if partial rollouts have finished a batch of groups, and dynamic sampling has kept none."""
        if self.dropped_groups_in_a_row < max(groups_in_step, 1):
            return None
        return (
            f"none of the last {self.dropped_groups_in_a_row} finished groups differs in "
            "algorithm.filter_groups.metric, so their steps had no update. The prompts may be too hard or too easy. "
            "Change them, or raise rollout.n."
        )

    def _equal_scores_warning(self, groups_in_step: float) -> str | None:
        """Return a warning if the scores of the last steps give nothing to learn from."""
        if self.equal_scores and all(self.equal_scores) and self.equal_groups_in_a_row >= groups_in_step:
            return (
                "no response scored differently from the others to its prompt, so none can be preferred. "
                "Read the responses, and check the reward and data.max_response_length."
            )
        return None

    def _validation_warning(self) -> str | None:
        """Return a warning if validation fell twice in a row while the training reward rose, as when it is hacked."""
        if len(self.validations) != _WINDOW_VALIDATIONS:
            return None
        (first_reward, first_score), (middle_reward, middle_score), (last_reward, last_score) = self.validations
        reward_rose = first_reward < last_reward and middle_reward < last_reward
        if reward_rose and first_score > middle_score > last_score:
            return (
                f"reward has risen from {first_reward:.3g} to {last_reward:.3g} while validation fell "
                f"from {first_score:.3g} to {last_score:.3g}. Read the responses for hacks."
            )
        return None


def _out_of_rounds_warning(metrics: dict[str, float]) -> str | None:
    """Return a warning if dynamic sampling has used all its rounds, and found too few groups that differ."""
    if not metrics.get("filter_groups/out_of_rounds"):
        return None
    return (
        f"too few of {metrics['filter_groups/sampled']} sampled groups differ in algorithm.filter_groups.metric, so "
        f"{metrics['filter_groups/kept_equal']} equal ones fill the batch. The prompts may be too hard or too easy. "
        "Change them, or raise rollout.n, data.gen_batch_size or algorithm.filter_groups.max_num_gen_batches."
    )


def _unlikely_log_warning(metrics: dict[str, float], num_tokens: int) -> str | None:
    """Return a warning if offline PPO's logged tokens are less likely under the starting model than its own are."""
    if "actor/nll" not in metrics:
        return None
    nll = metrics["actor/nll"]
    entropy = metrics["actor/entropy"]
    if nll - entropy <= _UNLIKELY_NATS + _NOISE_OF_ONE_TOKEN / math.sqrt(num_tokens):
        return None
    return (
        f"the log is unlikely under the starting model: {nll:.2f} nats a token, where its own samples would have "
        f"{entropy:.2f}. Offline PPO is sound only near the policy that wrote the log. Check the chat template and "
        "rollout.temperature, or first train on the log with task=sft."
    )


def _slide(window: list[T], newest: T, size: int) -> list[T]:
    """Return a window with one more value at its end, and no more than `size` in all."""
    return [*window, newest][-size:]
