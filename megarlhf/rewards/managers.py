"""Reward managers: from a prompt's responses, and their scores by the function and the model, to their rewards."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import torch

from megarlhf.algorithms.ranking import distill, tally
from megarlhf.config.schema import Config, WeightsConfig
from megarlhf.data import labels
from megarlhf.data.messages import Content
from megarlhf.errors import UserError, first_line
from megarlhf.rewards.user_code import load

_ROW_KEYWORDS = ("data_source", "ground_truth", "extra_info")


@dataclass(frozen=True)
class ResponseGroup:
    """One prompt and its responses. Each list has an entry for each response."""

    prompt: Content  # raw text, or messages
    responses: list[str]
    lengths: list[int]  # in the actor's tokens, EOS included
    truncated: list[bool]
    data_source: str
    ground_truth: Any
    extra_info: Any
    function_scores: list[float] | None  # None unless `reward.function` is set
    model_scores: list[float] | None  # None unless `reward.model.path` is set
    images: Sequence[Any] = ()  # the prompt's, as PIL images


class AbstractRewardManager(ABC):
    """Subclass this, and name the class as `reward.manager=file.py:Class`. Each group is scored on one rank."""

    @abstractmethod
    def score(self, group: ResponseGroup) -> Sequence[float | dict[str, float]]:
        """For each response its reward, or a dict with that under `score` and other numbers to log."""


def distill_ranking(
    size: int,
    *,
    ranks: Sequence[float] | None = None,
    wins: Sequence[Sequence[int]] = (),
    ties: Sequence[Sequence[int]] = (),
    prior: float = 0.1,
) -> list[float]:
    """Bradley-Terry rewards of `size` responses, from their ranks (0 is best), from pairs, or from both."""
    if not (size > 0 and prior >= 1e-6):
        raise UserError(f"size must be above 0 and prior at least 1e-6, not {size} and {prior}.")
    counts = tally(size, labels.pairs(list(wins), size, "wins"), labels.pairs(list(ties), size, "ties"))
    if ranks is not None:
        checked = labels.numbers(list(ranks), size, "ranks")
        counts += tally(size, *labels.pairs_by_score([-rank for rank in checked]))
    return distill([counts], prior)[0].tolist()


class SumManager(AbstractRewardManager):
    """`function`, `model` and `mix`: the weighted sum of those scores that are there."""

    def __init__(self, weights: WeightsConfig) -> None:
        self._weights = weights

    def score(self, group: ResponseGroup) -> list[float]:
        if group.function_scores is None or group.model_scores is None:
            return group.function_scores or group.model_scores or []
        pairs = zip(group.function_scores, group.model_scores, strict=True)
        return [self._weights.function * one + self._weights.model * other for one, other in pairs]


class Judge:
    """A user's function that says how likely the first of two responses is the better."""

    def __init__(self, name: str) -> None:
        self._name, self._function = name, load("reward.judge", name)
        signature = inspect.signature(self._function)
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        self._keywords = [key for key in _ROW_KEYWORDS if takes_all or key in signature.parameters]
        self._keywords += ["images"] * ("images" in signature.parameters)
        try:
            signature.bind("", "", "", **dict.fromkeys(self._keywords))
        except TypeError as error:
            raise UserError(f"reward.judge={name} must take a prompt and two responses ({error}).") from None

    def tally(self, group: ResponseGroup, texts: Sequence[str]) -> torch.Tensor:
        """Each pair is put in both orders, so that a liking for the first or the second place cancels out."""
        firsts = torch.zeros(len(texts), len(texts), dtype=torch.float64)
        for one, other in permutations(range(len(texts)), 2):
            firsts[one, other] = 0.5 if texts[one] == texts[other] else self._ask(group, texts[one], texts[other])
        return ((firsts + 1 - firsts.T) / 2).fill_diagonal_(0)

    def _ask(self, group: ResponseGroup, first: str, second: str) -> float:
        answer = self._function(group.prompt, first, second, **{key: getattr(group, key) for key in self._keywords})
        if not (hasattr(answer, "__float__") and 0 <= float(answer) <= 1):
            raise UserError(
                f"reward.judge={self._name} returned {repr(answer)[:80]}. It must return 1 if the first response is "
                "better, 0 if the second is, 0.5 for a tie, or a probability."
            )
        return float(answer)


class RankingManager(AbstractRewardManager):
    """Only the order counts: the judge's if there is one, else that of the scores."""

    def __init__(self, scores: SumManager, judge: Judge | None, prior: float) -> None:
        self.scores, self.judge, self._prior = scores, judge, prior

    def score(self, group: ResponseGroup) -> list[float]:
        if self.judge:
            counts = self.judge.tally(group, group.responses)
        else:
            counts = tally(len(group.responses), *labels.pairs_by_score(self.scores.score(group)))
        return distill([counts], self._prior)[0].tolist()


def build_manager(config: Config) -> AbstractRewardManager:
    reward = config.reward
    if reward.manager == "ranking":
        judge = Judge(reward.judge) if reward.judge else None
        return RankingManager(SumManager(reward.weights), judge, config.algorithm.ranking_prior)
    if not reward.manager or ".py:" not in reward.manager:
        return SumManager(reward.weights)
    kind: Callable[..., Any] = load("reward.manager", reward.manager)
    if not (isinstance(kind, type) and issubclass(kind, AbstractRewardManager)):
        raise UserError(f"reward.manager={reward.manager} must be a subclass of megarlhf.AbstractRewardManager.")
    try:
        return kind(**reward.manager_kwargs or {})
    except TypeError as error:
        raise UserError(
            f"reward.manager={reward.manager} cannot be made ({first_line(error)}). It needs a method `score`, and "
            "gets reward.manager_kwargs as its arguments."
        ) from None
