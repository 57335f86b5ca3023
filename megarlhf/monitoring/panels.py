"""Which metrics are shown together in one chart, in the report and in TensorBoard."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from megarlhf.config.schema import Config
from megarlhf.config.tasks import TASKS, Part


@dataclass(frozen=True)
class Panel:
    """One chart. The report draws it if a run has logged any of its lines.

    TensorBoard's layout is written before the first step, so there the task's parts decide whether it is shown.
    """

    title: str
    lines: Mapping[str, str]  # each metric's tag, and its name in the legend
    limits: Mapping[str, str] = field(default_factory=dict)  # the same for thresholds, which are drawn dashed
    parts: tuple[Part, ...] = ()  # a task with any of these may log it; with none given, every task may
    needs_episodes: bool = False
    needs_group_filter: bool = False
    needs_partial_rollouts: bool = False

    def applies_to(self, config: Config) -> bool:
        """Return whether a run's task may log this panel's metrics."""
        if self.needs_episodes and not config.runs_episodes:
            return False
        if self.needs_group_filter and not config.filters_groups:
            return False
        if self.needs_partial_rollouts and not config.rollout.tokens_per_step:
            return False
        return not self.parts or config.has(*self.parts)


MEAN_REWARD_TAG = "critic/score/mean"  # verl's name, with or without a critic
KL_TAG = "actor/ref_kl"
TEACHER_KL_TAG = "actor/teacher_kl"
# The metrics that can stand for the training reward, in order of preference, and their short names.
REWARD_NAMES = {MEAN_REWARD_TAG: "reward", "reward/function": "function", "reward/model": "model"}
# The phases of a step, whose seconds are logged as `timing_s/<phase>`.
PHASES = ("gen", "reward", "old_log_prob", "teacher", "ref", "values", "adv", "update_critic", "update_actor")

_POLICY_GRADIENT_LOSSES = (Part.PPO_LOSS, Part.OFFLINE_PPO_LOSS)
_KL_CONTROL = (Part.KL_PENALTY, Part.OFFLINE_KL_PENALTY)

REWARD_PANEL = Panel("Reward", {**REWARD_NAMES, MEAN_REWARD_TAG: "training", "val/score": "validation"})
KL_PANEL = Panel(
    "KL per token",
    {KL_TAG: "each step", "guard/kl": "smoothed"},
    limits={"actor/target_kl": "target", "guard/rollback_kl": "rollback", "guard/stop_kl": "stop"},
    parts=(Part.REFERENCE, *_KL_CONTROL),
)
PANELS = (
    REWARD_PANEL,
    Panel(
        "KL per token to the teacher",
        {TEACHER_KL_TAG: "training", "val/teacher_kl": "validation"},
        parts=(Part.TEACHER,),
    ),
    Panel(
        "Loss",
        {"actor/loss": "training", "val/loss": "validation"},
        parts=(Part.RANKING_LOSS, Part.DPO_LOSS, Part.SFT_LOSS),
    ),
    Panel(
        "Agreement with preferences",
        {"actor/accuracy": "training", "val/preference_accuracy": "validation"},
        limits={"val/length_baseline": "longer wins"},
        parts=(Part.LOGGED_REWARDS, Part.RANKING_LOSS, Part.DPO_LOSS),
    ),
    Panel(
        "Share of groups with equal scores",
        {"critic/score/equal_groups": "training"},
        parts=(Part.REWARDS, Part.LOGGED_REWARDS),
    ),
    Panel(
        "Groups in dynamic sampling",
        {
            "filter_groups/sampled": "sampled",
            "filter_groups/dropped_equal": "dropped as equal",
            "filter_groups/dropped_surplus": "dropped as surplus",
            "filter_groups/kept_equal": "kept though equal",
        },
        needs_group_filter=True,
    ),
    Panel(
        "Groups in partial rollouts",
        {"partial/trained_groups": "trained", "partial/unfinished_groups": "unfinished"},
        needs_partial_rollouts=True,
    ),
    KL_PANEL,
    Panel("Entropy", {"actor/entropy": "training"}, parts=_POLICY_GRADIENT_LOSSES),
    Panel(
        "Clip fraction", {"actor/pg_clipfrac": "policy", "critic/vf_clipfrac": "value"}, parts=_POLICY_GRADIENT_LOSSES
    ),
    Panel("Response length", {"response_length/mean": "training", "val/response_length": "validation"}),
    Panel("Share of responses cut", {"response_length/clip_ratio": "training", "val/clip_ratio": "validation"}),
    Panel(
        "Turns in an episode",
        {"episodes/num_turns/mean": "training", "val/episodes/num_turns/mean": "validation"},
        needs_episodes=True,
    ),
    Panel("Tool calls", {"tools/calls": "all", "tools/errors": "with an error"}, needs_episodes=True),
    Panel("KL coefficient", {"actor/reward_kl_penalty_coeff": "coefficient"}, parts=_KL_CONTROL),
    Panel("Gradient norm", {"actor/grad_norm": "actor", "critic/grad_norm": "critic"}),
    Panel("Variance that the critic explains", {"critic/vf_explained_var": "share"}, parts=(Part.CRITIC,)),
)


def reward_tags(config: Config) -> list[str]:
    """Return the tags of the training rewards that can show a run's progress, in order of preference."""
    if config.rewards_come_from_rankings:  # their mean is always zero
        return [tag for tag in REWARD_NAMES if tag != MEAN_REWARD_TAG]
    return list(REWARD_NAMES)


def kl_limits(config: Config) -> dict[str, float]:
    """Return the KL panel's limits that are in force. They are logged at each step, since a resume may change them."""
    control = config.algorithm.kl_ctrl
    limits = {}
    has_controller = config.task not in TASKS or config.has(*_KL_CONTROL)  # a report may be of a task that is not here
    if has_controller and control.type == "adaptive" and control.kl_coef and control.target_kl:
        limits["actor/target_kl"] = control.target_kl
    if config.guard.rollback_kl:
        limits["guard/rollback_kl"] = config.guard.rollback_kl
    if config.guard.stop_kl:
        limits["guard/stop_kl"] = config.guard.stop_kl
    return limits
