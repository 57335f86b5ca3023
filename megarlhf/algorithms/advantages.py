"""The values of `algorithm.adv_estimator`. Each is one function; `config/estimators.py` says what it needs of a run.

Most of them divide by a standard deviation. Where the scores are all equal, only the KL penalty and rounding are left
in that, and the division would make full-size advantages of them. So there it is left out.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from megarlhf.algorithms.equal_scores import are_equal
from megarlhf.algorithms.ragged import Ragged
from megarlhf.algorithms.returns import discounted_sums, lambda_returns
from megarlhf.config.sections.algorithm import AlgorithmConfig


@dataclass(frozen=True)
class AdvantageInputs:
    """The rewards of some whole groups, in host memory. A user's estimator gets all of the batch's."""

    token_rewards: Tensor  # for each trained token: the KL penalty, and the score where it was earned
    scores: Tensor  # for each response
    ragged: Ragged
    values: Tensor | None = None  # the critic's, for each trained token
    # From a value for each of these responses to one for each of the whole batch's. It is internal.
    gather: Callable[[Tensor], Tensor] = torch.as_tensor

    def total_rewards_by_group(self) -> tuple[Tensor, ...]:
        """Return, for each group, the sum of the token rewards of each of its responses."""
        return self.ragged.sum_by_response(self.token_rewards).split(self.ragged.group_sizes)


@dataclass(frozen=True)
class AdvantageOutputs:
    """An advantage for each trained token."""

    advantages: Tensor
    # Only for `critic/vf_explained_var`. The critic trains before the estimator runs, always towards λ-returns.
    returns_for_metrics: Tensor | None = None


Estimator = Callable[[AdvantageInputs, AlgorithmConfig], AdvantageOutputs]

ADVANTAGE_ESTIMATORS: dict[str, Estimator] = {}


def register_estimator(name: str) -> Callable[[Estimator], Estimator]:
    """Return a decorator that makes a function the estimator of `algorithm.adv_estimator=<name>`."""

    def register(function: Estimator) -> Estimator:
        ADVANTAGE_ESTIMATORS[name] = function
        return function

    return register


@register_estimator("gae")
def gae_advantages(inputs: AdvantageInputs, config: AlgorithmConfig) -> AdvantageOutputs:
    """Generalized advantage estimation from the critic's values, whitened over the batch."""
    assert inputs.values is not None
    ragged = inputs.ragged
    returns = lambda_returns(
        inputs.token_rewards, inputs.values, ragged.tokens_left(), ragged.max_length, config.gamma, config.lam
    )
    return AdvantageOutputs(whiten(returns - inputs.values, inputs), returns)


@register_estimator("grpo")
def grpo_advantages(inputs: AdvantageInputs, config: AlgorithmConfig) -> AdvantageOutputs:
    """GRPO: a response's total reward less its group's mean, divided by the group's standard deviation."""
    advantages = []
    scores_by_group = inputs.scores.split(inputs.ragged.group_sizes)
    for totals, scores in zip(inputs.total_rewards_by_group(), scores_by_group, strict=True):
        if config.norm_adv_by_std_in_grpo and not are_equal(scores):
            advantages.append(_subtract_mean(totals) / (totals.std() + 1e-6))
        else:
            advantages.append(_subtract_mean(totals))
    return AdvantageOutputs(_to_tokens(advantages, inputs))


@register_estimator("rloo")
def rloo_advantages(inputs: AdvantageInputs, config: AlgorithmConfig) -> AdvantageOutputs:
    """RLOO: a response's total reward less the mean of the other responses in its group."""
    advantages = [
        _subtract_mean(totals) * len(totals) / (len(totals) - 1) for totals in inputs.total_rewards_by_group()
    ]
    return AdvantageOutputs(_to_tokens(advantages, inputs))


@register_estimator("reinforce")
def reinforce_advantages(inputs: AdvantageInputs, config: AlgorithmConfig) -> AdvantageOutputs:
    """REINFORCE: a response's total reward, with no baseline."""
    return AdvantageOutputs(inputs.ragged.to_tokens(inputs.ragged.sum_by_response(inputs.token_rewards)))


@register_estimator("reinforce_plus_plus")
def reinforce_plus_plus_advantages(inputs: AdvantageInputs, config: AlgorithmConfig) -> AdvantageOutputs:
    """REINFORCE++: each token's discounted return, whitened over the batch."""
    ragged = inputs.ragged
    returns = discounted_sums(inputs.token_rewards, ragged.tokens_left(), ragged.max_length, config.gamma)
    return AdvantageOutputs(whiten(returns, inputs))


def whiten(per_token: Tensor, inputs: AdvantageInputs) -> Tensor:
    """Give a batch's per-token values zero mean and unit variance. If its scores are all equal, never scale them up."""
    deviations, variance = _deviations_and_variance(per_token, inputs, correction=1)
    if are_equal(inputs.gather(inputs.scores)):
        variance = variance.clamp(min=1)
    return deviations * torch.rsqrt(variance + 1e-8)


def explained_variance(returns: Tensor, inputs: AdvantageInputs) -> float:
    """Return the share of the batch's variance of returns that the critic's values explain."""
    assert inputs.values is not None
    _, unexplained = _deviations_and_variance(returns - inputs.values, inputs, correction=0)
    _, total = _deviations_and_variance(returns, inputs, correction=0)
    return 1 - float(unexplained / (total + 1e-5))


def _deviations_and_variance(per_token: Tensor, inputs: AdvantageInputs, correction: int) -> tuple[Tensor, Tensor]:
    """Return per-token values less their mean over the whole batch, and their variance. Equal ones give exact zeros."""
    ragged = inputs.ragged
    num_tokens = int(inputs.gather(ragged.lengths).sum())
    offsets = per_token - inputs.gather(per_token[ragged.starts])[0]
    deviations = offsets - inputs.gather(ragged.sum_by_response(offsets)).sum() / num_tokens
    squares = inputs.gather(ragged.sum_by_response(deviations.square())).sum()
    return deviations, squares / max(num_tokens - correction, 1)


def _to_tokens(by_group: list[Tensor], inputs: AdvantageInputs) -> Tensor:
    """Return each response's value for each of its tokens. A rank may have no groups at all."""
    return inputs.ragged.to_tokens(torch.cat([inputs.token_rewards[:0], *by_group]))


def _subtract_mean(values: Tensor) -> Tensor:
    """Subtract the mean. Equal values give exact zeros, which they would not if the mean of their sum were taken."""
    offsets = values - values[0]
    return offsets - offsets.mean()
