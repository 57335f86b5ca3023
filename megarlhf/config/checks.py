"""What the settings alone can rule out: bad values, contradictions, and settings without effect."""

import math
import operator
from collections.abc import Iterator

from megarlhf.config.schema import Config, TrainedConfig, leaves
from megarlhf.errors import UserError

_BOUNDS = {
    "least": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "most": (operator.le, "at most"),
    "below": (operator.lt, "below"),
}


def check_values(config: Config) -> None:
    """Refuse a value outside its choices or bounds."""
    for key, value, entry in leaves(config):
        valid = entry.metadata["valid"]
        if "choices" in valid:
            if value not in valid["choices"]:
                raise UserError(f"{key}={value} is not valid. Choose from: {', '.join(valid['choices'])}.")
        elif valid and value is not None:
            for number in value if isinstance(value, list) else [value]:
                if not (math.isfinite(number) and all(_BOUNDS[kind][0](number, at) for kind, at in valid.items())):
                    rule = " and ".join(f"{_BOUNDS[kind][1]} {at}" for kind, at in valid.items())
                    raise UserError(f"{key}={value} is not valid: it must be {rule}.")


def check_combinations(config: Config) -> None:
    """Refuse settings that are missing, or that cannot hold together."""
    for key in ("model.path", "data.train_files"):
        if not config.get(key):
            raise UserError(f"{key} is not set. Set it, or start from a recipe such as +experiment=tiny.")
    if config.reward.function and config.reward.model.path:
        raise UserError("reward.function and reward.model.path are both set. Set one of them to null.")
    if config.algorithm.adv_estimator in ("grpo", "rloo") and config.rollout.n < 2:
        raise UserError(
            f"algorithm.adv_estimator={config.algorithm.adv_estimator} compares the responses to one prompt. "
            "Set rollout.n to 2 or more."
        )
    control, responses = config.algorithm.kl_ctrl, config.data.train_batch_size * config.rollout.n
    if control.kl_coef and control.type == "adaptive" and responses >= 5 * control.horizon:
        raise UserError(
            f"algorithm.kl_ctrl.horizon={control.horizon} would take the KL coefficient to zero or below in one step "
            f"of {responses} responses. Set it above {responses // 5}."
        )
    longest = config.data.max_prompt_length + config.data.max_response_length
    for name, role in config.roles().items():
        needed = math.ceil(longest / role.parallel.tp) * role.parallel.tp
        if role.ppo_max_token_len_per_gpu < needed:
            raise UserError(
                f"{name}.ppo_max_token_len_per_gpu={role.ppo_max_token_len_per_gpu} cannot hold one prompt and "
                f"response. Raise it to {needed}, or lower data.max_prompt_length or data.max_response_length."
            )
        if isinstance(role, TrainedConfig):
            if len(role.optim.betas) != 2:
                raise UserError(f"{name}.optim.betas takes two numbers, such as [0.9,0.999].")
            if role.optim.min_lr > role.optim.lr:
                raise UserError(f"{name}.optim.min_lr is above {name}.optim.lr. Lower it.")


def without_effect(config: Config) -> Iterator[tuple[str, str]]:
    """Each key or section that the other settings leave without effect, and why."""
    algorithm, roles = config.algorithm, config.roles()
    if "critic" not in roles:
        reason = f"algorithm.adv_estimator={algorithm.adv_estimator} has no critic"
        yield from ((key, reason) for key in ("critic", "algorithm.lam", "trainer.critic_warmup"))
    if algorithm.adv_estimator in ("grpo", "rloo"):
        yield "algorithm.gamma", f"algorithm.adv_estimator={algorithm.adv_estimator} does not discount"
    if "ref" not in roles:
        yield "ref", "no KL term uses the reference"
    steering = ("algorithm.kl_ctrl.target_kl", "algorithm.kl_ctrl.horizon")
    if not algorithm.kl_ctrl.kl_coef:
        yield from ((key, "algorithm.kl_ctrl.kl_coef is 0") for key in ("algorithm.kl_penalty", *steering))
    elif algorithm.kl_ctrl.type == "fixed":
        yield from ((key, "algorithm.kl_ctrl.type is fixed") for key in steering)
    if not config.actor.kl_loss_coef:
        yield from ((key, "actor.kl_loss_coef is 0") for key in ("actor.kl_loss_type", "actor.kl_loss_against"))
    for name, role in roles.items():
        if isinstance(role, TrainedConfig):
            if role.optim.lr_decay_style == "constant":
                yield f"{name}.optim.min_lr", f"{name}.optim.lr_decay_style is constant"
            if (role.ppo_mini_batch_size or 0) > config.data.train_batch_size:
                yield f"{name}.ppo_mini_batch_size", f"data.train_batch_size is only {config.data.train_batch_size}"
    if not config.reward.model.path:
        yield "reward.model", "reward.model.path is not set"
    if not config.data.val_files:
        yield "rollout.val_kwargs", "data.val_files is not set"
        if config.trainer.test_freq > 0:
            yield "trainer.test_freq", "data.val_files is not set"
    elif not config.rollout.val_kwargs.temperature:
        yield "rollout.val_kwargs.n", "rollout.val_kwargs.temperature is 0, so all responses would be alike"
    if config.trainer.total_steps:
        yield "trainer.total_epochs", "trainer.total_steps is set"
