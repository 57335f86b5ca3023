"""From scores to per-token rewards and advantages."""

import torch
from torch import Tensor

from megarlhf.algorithms.ragged import Ragged


def token_rewards(scores: Tensor, penalties: Tensor, ragged: Ragged) -> Tensor:
    """Every token pays its penalty, and a response's last token earns the score."""
    return (-penalties).index_add(0, ragged.lengths.cumsum(0) - 1, scores.to(penalties.dtype))


def whiten(values: Tensor) -> Tensor:
    """Zero mean and unit variance over all tokens."""
    variance = values.var() if len(values) > 1 else values.new_zeros(())
    return (values - values.mean()) * torch.rsqrt(variance + 1e-8)


def gae(rewards: Tensor, values: Tensor, ragged: Ragged, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """Whitened advantages, and the returns that the critic is to predict."""
    following = ragged.unpad(torch.nn.functional.pad(ragged.pad(values)[:, 1:], (0, 1)))
    advantages = _discounted_sums(rewards + gamma * following - values, ragged, gamma * lam)
    return whiten(advantages), advantages + values


def without_critic(estimator: str, rewards: Tensor, ragged: Ragged, gamma: float) -> Tensor:
    """Advantages by `grpo`, `rloo` or `reinforce_plus_plus`."""
    if estimator == "reinforce_plus_plus":
        return whiten(_discounted_sums(rewards, ragged, gamma))
    advantages = []
    for totals in ragged.pad(rewards).sum(1).split(ragged.group_sizes):
        scale = 1 / (totals.std() + 1e-6) if estimator == "grpo" else len(totals) / (len(totals) - 1)
        advantages.append((totals - totals.mean()) * scale)
    return ragged.spread(torch.cat(advantages))


def explained_variance(values: Tensor, returns: Tensor) -> float:
    return 1 - float((returns - values).var(correction=0) / (returns.var(correction=0) + 1e-5))


def _discounted_sums(terms: Tensor, ragged: Ragged, discount: float) -> Tensor:
    sums = ragged.pad(terms)
    for position in reversed(range(sums.shape[1] - 1)):
        sums[:, position] += discount * sums[:, position + 1]
    return ragged.unpad(sums)
