"""The actor as a task sees it: its log-probs, and its update."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megarlhf.algorithms.kl import forward_kl
from megarlhf.config.schema import Config
from megarlhf.config.tasks import Part
from megarlhf.data.group import Group
from megarlhf.engine.base_role import Head
from megarlhf.engine.roles import Actor
from megarlhf.parallel.world import world
from megarlhf.tasks.batch import Batch, Metrics
from megarlhf.tasks.parts.critic import CriticUpdate
from megarlhf.tasks.parts.pending import Pending, start_forward
from megarlhf.tasks.parts.role_trainer import Objective, RoleTrainer
from megarlhf.tasks.parts.rollout_corrector import RolloutCorrector


class OldPolicy(NamedTuple):
    """The policy that PPO's ratio is taken against, at each trained token of a batch."""

    log_probs: Tensor | None  # None if they are left to the update's own forward pass
    versions: Tensor  # the number of optimizer steps that this policy had taken


class ActorTrainer:
    """Trains the policy, which is the actor's softmax at `temperature`."""

    def __init__(
        self, role: Actor, trainer: RoleTrainer, temperature: float, starts_as_reference: bool, config: Config
    ) -> None:
        self._config = config
        self._starts_as_reference = starts_as_reference
        self.role = role
        self.temperature = temperature
        self._trainer = trainer
        self.corrector = RolloutCorrector(self.log_probs, role.dtype, config)

    @property
    def equals_reference(self) -> bool:
        """Whether the weights are still the reference's. KL to it is then exactly 0, and needs no pass."""
        return self._starts_as_reference and self.role.progress.untrained

    @property
    def version(self) -> int:
        """The number of optimizer steps taken."""
        return self.role.progress.updates

    def head(self, entropy: bool = False) -> Head:
        """Return the head that gives each token's log-prob and, if asked, entropy."""
        return self.role.head(self.temperature, entropy)

    def log_probs(self, groups: Sequence[Group]) -> Tensor:
        """Run a forward pass, and return the log-prob of each trained token."""
        return self.role.forward(groups, self.head()).double()

    def start_old_policy(self, batch: Batch) -> Pending[OldPolicy]:
        """Start on the old log-probs of sampled responses.

        The sampler runs the actor's own weights, so its log-probs usually serve, and there is no forward pass.
        """

        def finish(recomputed: Tensor | None) -> OldPolicy:
            if recomputed is not None:
                batch.metrics.update(_rollout_mismatch(batch, recomputed))
                return OldPolicy(recomputed, self._present_versions(batch))
            if self.corrector.is_bypass:
                return OldPolicy(batch.rollout_log_probs, batch.stored_policy_versions())
            return OldPolicy(batch.rollout_log_probs, self._present_versions(batch))

        recomputes = self._recomputes_old_log_probs(batch)
        return start_forward(self.role, self.head(), "old_log_prob", batch, recomputes).then(finish)

    def _recomputes_old_log_probs(self, batch: Batch) -> bool:
        """Return whether the sampler's log-probs will not do, so that a forward pass must compute them again."""
        if self._trainer.waits_at(batch.step):
            return True  # no update will measure how far the sampler is from the trainer
        has_stale_tokens = batch.is_stale is not None
        if has_stale_tokens and (self._config.has(Part.TEACHER) or self._config.guard.kl_limit is not None):
            return True  # the teacher's advantages and the guard's verdict must be about the actor as it is now
        if self.corrector.is_bypass or (self.role.dtype == torch.float32 and not has_stale_tokens):
            return False
        # In bfloat16 the sampler and the trainer round differently, and older weights have sampled any stale tokens.
        # Either would show in PPO's ratio. The first optimizer step sets that to 1, so only later ones need this pass.
        # Without it the difference stays in KL.
        return not self._trainer.takes_one_optimizer_step(batch) or self.corrector.normalises_over_batch

    def old_policy_of_logged(self, batch: Batch, kl_in_reward: bool) -> OldPolicy:
        """Return the actor as it is now, as the old policy of logged responses. It reads `batch.ref_log_probs`.

        There is no forward pass if the actor still equals the reference. Nor is there one if its update is one
        optimizer step, which computes the same log-probs, unless `kl_in_reward` needs them before the update.
        """
        log_probs = None
        if kl_in_reward or not self._trainer.takes_one_optimizer_step(batch):
            log_probs = start_forward(self.role, self.head(), "old_log_prob", batch, not self.equals_reference).wait()
        return OldPolicy(batch.ref_log_probs if self.equals_reference else log_probs, self._present_versions(batch))

    def _present_versions(self, batch: Batch) -> Tensor:
        return torch.full([batch.share.ragged.num_tokens], self.version, dtype=torch.int32)

    def is_on_policy(self, mini_batch: Batch) -> Tensor:
        """Return, for each token, whether its old log-prob is of the weights that the actor has right now."""
        assert mini_batch.old_policy_versions is not None
        return (mini_batch.old_policy_versions == self.version) | self.role.progress.untrained

    def update(self, batch: Batch, objective: Objective, beside: CriticUpdate | None = None) -> None:
        """Take an optimizer step on each mini-batch of each epoch. A critic on other ranks trains at the same time."""
        # Unless the old log-probs were recomputed, the update's forward pass is the first to check the sampler's.
        checks_sampler = batch.is_sampled and not self._recomputes_old_log_probs(batch)
        self.corrector.start_batch(batch)
        start = self._trainer.prepare_update(batch, objective, keep_outputs=checks_sampler)
        pending_critic = beside.start() if beside else Pending.ready(None)
        trainer_log_probs = start().wait()
        pending_critic.wait()
        self.corrector.finish_batch(batch.metrics)
        if trainer_log_probs is not None:
            batch.metrics.update(_rollout_mismatch(batch, trainer_log_probs))


def _rollout_mismatch(batch: Batch, trainer_log_probs: Tensor) -> Metrics:
    """Return how far the sampler's log-probs are from the trainer's, where both have one from the same weights."""
    assert batch.rollout_log_probs is not None
    is_left_out = trainer_log_probs.isnan() if batch.is_stale is None else trainer_log_probs.isnan() | batch.is_stale
    gaps = (trainer_log_probs.exp() - batch.rollout_log_probs.exp()).abs().masked_fill(is_left_out, 0)
    kl = forward_kl(trainer_log_probs - batch.rollout_log_probs).masked_fill(is_left_out, 0)
    num_compared = batch.share.sum(~is_left_out) or torch.nan
    largest_gap = max(world().all_gather(float(gaps.max()) if len(gaps) else 0.0))
    return {
        "training/rollout_probs_diff_mean": batch.share.sum(gaps) / num_compared,
        "training/rollout_probs_diff_max": largest_gap if num_compared > 0 else torch.nan,
        "training/rollout_kl": batch.share.sum(kl) / num_compared,
    }
