"""The public functions that build roles, for a program of the user's own."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from megarlhf.config.schema import RolloutConfig, TrainedConfig
from megarlhf.data.group import Group
from megarlhf.engine.kinds import Actor, AnyRole, Critic, RewardModel
from megarlhf.errors import UserError
from megarlhf.models.pretrained import Pretrained
from megarlhf.parallel.layout import Layout
from megarlhf.parallel.world import world
from megarlhf.rollout.engine import HybridEngine
from megarlhf.rollout.sampling import Sampling


class GeneratingActor(Actor):
    _generations = 0

    @property
    def tokenizer(self) -> Any:
        return self.source.tokenizer

    @cached_property
    def _engine(self) -> HybridEngine:
        layout, share, most = self.mesh.layout, RolloutConfig.gpu_memory_utilization, RolloutConfig.max_num_seqs
        return HybridEngine(self, layout.tp, share, most, self.max_tokens, layout.ep)

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        *,
        n: int = 1,
        max_new_tokens: int = 512,
        temperature: float = 1.0,
        top_k: int = -1,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> list[Group]:
        """For each prompt, a group of `n` responses. Without a seed, each call takes the next: 0, 1, 2, …"""
        if not (n >= 1 and max_new_tokens >= 1 and 0 <= temperature < math.inf and 0 < top_p <= 1):
            raise UserError("n and max_new_tokens must be at least 1, temperature at least 0, and top_p in (0, 1].")
        checked = [group.prompt for group in self.checked([Group(prompt, []) for prompt in prompts])]
        sampling = Sampling(n, max_new_tokens, temperature, top_k, top_p, self._generations if seed is None else seed)
        self._generations += seed is None
        return self._engine.generate(checked, sampling).groups if checked else []


def build_actor(
    path: str | Path,
    layout: Layout = Layout(),
    *,
    dtype: str = "auto",
    max_tokens: int = 16384,
    trainable: bool = False,
) -> GeneratingActor:
    """A language model from a hub name or folder. `max_tokens` bounds a micro-batch."""
    return _build(GeneratingActor, path, layout, dtype, max_tokens, trainable)


def build_critic(
    path: str | Path,
    layout: Layout = Layout(),
    *,
    dtype: str = "auto",
    max_tokens: int = 16384,
    trainable: bool = False,
) -> Critic:
    """A value model: from a reward model, with its head, or from a language model, with a head of zeros."""
    return _build(Critic, path, layout, dtype, max_tokens, trainable)


def build_reward_model(
    path: str | Path,
    layout: Layout = Layout(),
    *,
    dtype: str = "auto",
    max_tokens: int = 16384,
    trainable: bool = False,
) -> RewardModel:
    """A reward model, from a checkpoint that has a head with one output. A trainable one may start without."""
    return _build(RewardModel, path, layout, dtype, max_tokens, trainable)


def _build(
    kind: type[AnyRole], path: str | Path, layout: Layout, dtype: str, max_tokens: int, trainable: bool
) -> AnyRole:
    training = TrainedConfig() if trainable else None
    torch_dtype = world().dtype(dtype)  # this joins the job first, so that a node's ranks share a download
    return kind(Pretrained(path), layout, torch_dtype, max_tokens, training=training)
