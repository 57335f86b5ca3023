"""`algorithm.rollout_correction.*`: importance weights and rejection masks for the gap between sampler and trainer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from megarlhf.config.sections.base import Section, Unused, setting
from megarlhf.errors import UserError

if TYPE_CHECKING:
    from megarlhf.config.schema import Config

_KEY = "algorithm.rollout_correction"

# A mode is a level and a KL estimator. A `k1` threshold bounds sampler / trainer, the inverse of an importance weight.
REJECTION_MODES = (
    *(f"{level}_{k}" for level in ("token", "seq_sum", "seq_mean") for k in ("k1", "k2", "k3")),
    "seq_max_k2",
    "seq_max_k3",
)


class Bounds(NamedTuple):
    """A threshold that is written as `UPPER` or as `LOWER_UPPER`."""

    lower: float | None
    upper: float


class RejectionRule(NamedTuple):
    """One of `REJECTION_MODES`, and the range in which its KL estimate must lie for a token or response to be kept."""

    mode: str
    lowest: float
    highest: float


@dataclass
class RolloutCorrectionConfig(Section):
    """The correction for tokens that the sampler drew from a policy which is not exactly the trainer's."""

    rollout_is: str | None = setting(
        None,
        "Importance weights, trainer over sampler: for each `token`, or their product over a `sequence`; null is none.",
        choices=("token", "sequence"),
    )
    # The thresholds are text, since Hydra and YAML would read `0.5_2` as the number 0.52.
    rollout_is_threshold: str = setting(
        "2.0", "Weights are truncated at this. With `LOWER_UPPER`, such as `0.5_5`, those outside become 0 (IcePop)."
    )
    rollout_is_batch_normalize: bool = setting(False, "Divide the importance weights by their mean over the batch.")
    rollout_rs: str | None = setting(
        None, "Rejection modes, such as `token_k1` or `seq_mean_k3`, with commas between them; null rejects nothing."
    )
    rollout_rs_threshold: str | None = setting(
        None, "A threshold for all rejection modes, or one for each: `UPPER`, or `LOWER_UPPER` for a `k1` mode."
    )
    rollout_token_veto_threshold: float | None = setting(
        None, "Reject a response if any token's ratio, trainer over sampler, is below this; null is no veto.", above=0
    )
    bypass_mode: bool = setting(
        False, "Take the sampler as the old policy, with no forward pass, and compare the current policy with it."
    )
    loss_type: str = setting(
        "ppo_clip",
        "The loss in bypass mode: `actor.policy_loss` with no weights, or REINFORCE with the weights of `rollout_is`.",
        choices=("ppo_clip", "reinforce"),
    )

    @property
    def weight_bounds(self) -> Bounds:
        """The bounds that `rollout_is_threshold` gives."""
        return _read_bounds("rollout_is_threshold", self.rollout_is_threshold)

    @property
    def rejection_rules(self) -> list[RejectionRule]:
        """The rules that `rollout_rs` and `rollout_rs_threshold` give. A token is kept only if it passes all."""
        if self.rollout_rs is None:
            return []
        modes = _read_modes(self.rollout_rs)
        thresholds = _split_list(self.rollout_rs_threshold or "")
        if len(thresholds) == 1:
            thresholds *= len(modes)
        if len(thresholds) != len(modes):
            raise UserError(
                f"{_KEY}.rollout_rs_threshold has {len(thresholds)} thresholds for rollout_rs={self.rollout_rs}. Give "
                "one for all modes or one for each, such as 0.5_2 for a k1 mode and 0.01 for a k2 or k3 mode."
            )
        return [_read_rule(mode, threshold) for mode, threshold in zip(modes, thresholds, strict=True)]

    @property
    def rejects(self) -> bool:
        """Whether any token can be taken out of the loss."""
        return self.rollout_rs is not None or self.rollout_token_veto_threshold is not None

    @property
    def applies_weights(self) -> bool:
        """Whether importance weights scale the loss. In bypass mode, PPO's ratio to the sampler is already one."""
        return self.rollout_is is not None and not (self.bypass_mode and self.loss_type == "ppo_clip")

    @property
    def weighs_by_sampler(self) -> bool:
        """Whether the loss has the ratio to the sampler in it: as importance weights, or as PPO's own ratio."""
        return self.rollout_is is not None or (self.bypass_mode and self.loss_type == "ppo_clip")

    def unused(self, config: "Config", key: str) -> Iterator[Unused]:
        if self.rollout_is is None and not config.rollout.tokens_per_step:
            yield Unused(f"{key}.rollout_is_threshold", f"{key}.rollout_is is null")
        in_effect = config.algorithm.correction
        if in_effect.rollout_is is None:
            yield Unused(f"{key}.rollout_is_batch_normalize", f"{key}.rollout_is is null")
        elif not in_effect.applies_weights:
            reason = "bypass mode's ppo_clip loss takes no importance weights"
            yield Unused(f"{key}.rollout_is_batch_normalize", reason, warn_only=True)
            yield Unused(f"{key}.rollout_is", f"{reason}, so they are only logged", warn_only=True)
            yield Unused("algorithm.rollout_is_threshold", f"{reason}, so they are only logged", warn_only=True)
        if self.rollout_rs is None:
            yield Unused(f"{key}.rollout_rs_threshold", f"{key}.rollout_rs is null")
        if not self.bypass_mode:
            yield Unused(f"{key}.loss_type", f"{key}.bypass_mode is false")

    def check(self, config: "Config", key: str) -> None:
        _ = self.weight_bounds, self.rejection_rules  # each raises if its settings cannot be read
        if self.rollout_is is not None and config.algorithm.rollout_is_threshold is not None:
            raise UserError(
                f"algorithm.rollout_is_threshold is short for {key}.rollout_is=token with a threshold, and "
                f"{key}.rollout_is is set too. Give the threshold as {key}.rollout_is_threshold."
            )
        if self.bypass_mode and self.loss_type == "reinforce" and config.actor.policy_loss not in ("ppo", "reinforce"):
            raise UserError(
                f"{key}.loss_type=reinforce would replace actor.policy_loss={config.actor.policy_loss}. Leave one out."
            )


def _split_list(text: str) -> list[str]:
    """Split a list that has commas between its items, and may be in brackets."""
    items = (item.strip(" '\"") for item in text.strip().removeprefix("[").removesuffix("]").split(","))
    return [item for item in items if item]


def _read_modes(text: str) -> list[str]:
    """Read `rollout_rs`. A mode that is named twice counts once."""
    modes = list(dict.fromkeys(_split_list(text)))
    if not modes or not set(modes) <= set(REJECTION_MODES):
        raise UserError(
            f"{_KEY}.rollout_rs={text} is not valid. Choose one or more, with commas between them, from: "
            f"{', '.join(REJECTION_MODES)}."
        )
    return modes


def _read_bounds(name: str, text: str) -> Bounds:
    """Read `UPPER` or `LOWER_UPPER`, from the setting `name`."""
    try:
        numbers = [float(part) for part in text.split("_")]
    except ValueError:
        numbers = []
    if len(numbers) not in (1, 2) or not all(number > 0 for number in numbers) or numbers[0] > numbers[-1]:
        raise UserError(
            f"{_KEY}.{name}={text} is not valid. Give an upper bound above 0, or a lower and an upper one, as in 0.5_2."
        )
    return Bounds(numbers[0] if len(numbers) == 2 else None, numbers[-1])


def _read_rule(mode: str, threshold: str) -> RejectionRule:
    """Return the rule of one rejection mode. A `k1` threshold bounds a ratio, and the others bound the estimate."""
    lower, upper = _read_bounds("rollout_rs_threshold", threshold)
    if not mode.endswith("k1"):
        if lower is not None:
            raise UserError(
                f"{_KEY}.rollout_rs_threshold={threshold} is not valid for {mode}, which is never negative. "
                "Give an upper bound alone."
            )
        return RejectionRule(mode, -math.inf, upper)
    if lower is None and upper < 1:
        raise UserError(
            f"{_KEY}.rollout_rs_threshold={threshold} is not valid for {mode}, which keeps the ratios from 1 / UPPER "
            "to UPPER. Give 1 or more, or both bounds, as in 0.5_2."
        )
    return RejectionRule(mode, -math.log(upper) if lower is None else math.log(lower), math.log(upper))
