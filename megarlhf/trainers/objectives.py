"""What the actor and the critic minimise in PPO, as losses that the engine can run row by row."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from megarlhf.algorithms.kl import estimate_kl
from megarlhf.algorithms.losses import policy_loss, token_weights, value_loss
from megarlhf.algorithms.ragged import Ragged
from megarlhf.config.schema import ActorConfig, CriticConfig
from megarlhf.data.group import Group, response_lengths
from megarlhf.engine.role import Loss
from megarlhf.parallel.world import world


@dataclass
class Experience:
    """Groups, and by name the flat tensors that hold a number for each of their response tokens."""

    groups: list[Group]
    columns: dict[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.ragged = Ragged(response_lengths(self.groups))

    def select(self, groups: list[int]) -> "Experience":
        """A mini-batch, on the device."""
        tokens = self.ragged.tokens_of(groups)
        columns = {name: _on_device(column[tokens]) for name, column in self.columns.items()}
        return Experience([self.groups[group] for group in groups], columns)


def actor_loss(batch: Experience, config: ActorConfig, on_policy: bool) -> Loss:
    """`on_policy` says that the actor has not changed since `old_log_probs` were taken."""
    weights = _on_device(token_weights(batch.ragged, config.loss_agg_mode))

    def loss(outputs: Tensor, index: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        log_probs, entropy = outputs.unbind(1)
        old, advantages = batch.columns["old_log_probs"][index], batch.columns["advantages"][index]
        if on_policy:  # the two differ by rounding alone, which differs by layout and must not steer a gradient
            log_probs = old + (log_probs - log_probs.detach())
        surrogate, clipped = policy_loss(log_probs, old, advantages, config.clip_ratio, config.clip_ratio_c)
        terms = {"pg_loss": surrogate @ weights[index], "entropy": entropy @ weights[index]}
        total = terms["pg_loss"] - config.entropy_coeff * terms["entropy"]
        if config.kl_loss_coef:
            anchor = batch.columns[f"{config.kl_loss_against}_log_probs"][index]
            terms["kl_loss"] = estimate_kl(log_probs, anchor, config.kl_loss_type) @ weights[index]
            total = total + config.kl_loss_coef * terms["kl_loss"]
        tokens = len(weights)
        return total, {**terms, "pg_clipfrac": clipped.sum() / tokens, "ppo_kl": (old - log_probs).sum() / tokens}

    return loss


def critic_loss(batch: Experience, config: CriticConfig) -> Loss:
    weights = _on_device(token_weights(batch.ragged, config.loss_agg_mode))

    def loss(outputs: Tensor, index: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        old, returns = batch.columns["values"][index], batch.columns["returns"][index]
        errors, clipped = value_loss(outputs[:, 0], old, returns, config.cliprange_value)
        total = errors @ weights[index]
        return total, {"vf_loss": total, "vf_clipfrac": clipped.sum() / len(weights)}

    return loss


def _on_device(values: Tensor) -> Tensor:
    return values.to(world().device, torch.float32)
