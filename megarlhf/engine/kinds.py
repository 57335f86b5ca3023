"""The roles, which differ only in their heads, and the public functions that build them."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from megarlhf.data.group import Group
from megarlhf.engine.role import Head, Role
from megarlhf.errors import UserError
from megarlhf.models.pretrained import Pretrained
from megarlhf.parallel.layout import Layout
from megarlhf.parallel.world import world

AnyRole = TypeVar("AnyRole", bound=Role)


class Actor(Role):
    """A language model: the policy, or its frozen reference."""

    purpose = "policy"

    def head(self, temperature: float, entropy: bool = False) -> Head:
        """Two columns: log-prob and, if asked for, entropy."""
        return lambda hidden, targets: self.model.vocabulary.log_probs(
            hidden, self.model.head_weight, targets, temperature, entropy
        )

    def log_probs(self, groups: Sequence[Group], *, temperature: float = 1.0) -> list[Tensor]:
        """For each response, in order, the log-prob of each of its tokens."""
        if not temperature > 0:
            raise UserError(f"temperature must be above 0, not {temperature}.")
        return self._per_response(groups, self.head(temperature))


class _Scalar(Role):
    def head(self) -> Head:
        return lambda hidden, targets: self.model.scalars(hidden)


class Critic(_Scalar):
    purpose = "value"

    def values(self, groups: Sequence[Group]) -> list[Tensor]:
        """For each response, in order, the value of the state before each of its tokens."""
        return self._per_response(groups, self.head())


class RewardModel(_Scalar):
    purpose = "reward"

    def scores(self, groups: Sequence[Group]) -> Tensor:
        """One score for each response, in order, read at its last token."""
        return torch.cat([torch.zeros(0), *self._per_response(groups, self.head())])


def build_actor(path: str | Path, layout: Layout = Layout(), *, dtype: str = "auto", max_tokens: int = 16384) -> Actor:
    """A language model from a hub name or folder. `max_tokens` bounds a micro-batch."""
    return _build(Actor, path, layout, dtype, max_tokens)


def build_critic(
    path: str | Path, layout: Layout = Layout(), *, dtype: str = "auto", max_tokens: int = 16384
) -> Critic:
    """A value model: from a reward model, with its head, or from a language model, with a head of zeros."""
    return _build(Critic, path, layout, dtype, max_tokens)


def build_reward_model(
    path: str | Path, layout: Layout = Layout(), *, dtype: str = "auto", max_tokens: int = 16384
) -> RewardModel:
    """A reward model, from a checkpoint that has a head with one output."""
    return _build(RewardModel, path, layout, dtype, max_tokens)


def _build(kind: type[AnyRole], path: str | Path, layout: Layout, dtype: str, max_tokens: int) -> AnyRole:
    return kind(Pretrained(path), layout, world().dtype(dtype), max_tokens)
