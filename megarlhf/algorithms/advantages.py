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
    returns = lambda_returns(rewards, values, ragged.tokens_left(), ragged.longest, gamma, lam)
    return whiten(returns - values), returns


def lambda_returns(rewards: Tensor, values: Tensor, left: Tensor, longest: int, gamma: float, lam: float) -> Tensor:
    """For any whole responses, on any device. `left` counts the tokens that follow each in its response."""
    errors = rewards + gamma * _ahead(values, left, 1) - values
    return _discounted_sums(errors, left, longest, gamma * lam) + values


def without_critic(estimator: str, rewards: Tensor, ragged: Ragged, gamma: float, by_std: bool = True) -> Tensor:
    """Advantages by `grpo`, `rloo` or `reinforce_plus_plus`. `by_std` is of the first."""
    if estimator == "reinforce_plus_plus":
        return whiten(_discounted_sums(rewards, ragged.tokens_left(), ragged.longest, gamma))
    advantages = []
    for totals in ragged.sums(rewards).split(ragged.group_sizes):
        spread = totals.std() + 1e-6 if by_std else 1
        scale = 1 / spread if estimator == "grpo" else len(totals) / (len(totals) - 1)
        advantages.append((totals - totals.mean()) * scale)
    return ragged.spread(torch.cat(advantages))


def explained_variance(values: Tensor, returns: Tensor) -> float:
    return 1 - float((returns - values).var(correction=0) / (returns.var(correction=0) + 1e-5))


def _discounted_sums(terms: Tensor, left: Tensor, longest: int, discount: float) -> Tensor:
    """Each round doubles the number of terms in a sum."""
    for power in range((longest - 1).bit_length()):
        terms = terms + discount ** (2**power) * _ahead(terms, left, 2**power)
    return terms


def _ahead(values: Tensor, left: Tensor, distance: int) -> Tensor:
    """The value so many tokens on, or zero past the response's end."""
    return values.roll(-distance).masked_fill(left < distance, 0)
