"""KL to the reference as a penalty, on sampled and on logged responses."""

import torch
from torch import Tensor

from megarlhf.algorithms.kl import KLController, estimate_kl
from megarlhf.config.schema import Config
from megarlhf.tasks.batch import Batch
from megarlhf.tasks.parts.actor import ActorTrainer


class KLPenalty:
    """Charges each token its KL to the reference, times a coefficient that `algorithm.kl_ctrl` may adapt."""

    def __init__(self, controller: KLController, actor: ActorTrainer, config: Config) -> None:
        self._controller = controller
        self._actor = actor
        self._is_on = config.algorithm.kl_ctrl.kl_coef > 0
        self._estimator = config.algorithm.kl_penalty
        self._has_critic_warmup = config.trainer.critic_warmup > 0

    @property
    def coef(self) -> float:
        """What a token pays for each unit of KL."""
        return self._controller.coef

    def measure(self, batch: Batch) -> Tensor:
        """Return each trained token's KL from the old policy to the reference, or zeros if the penalty is off."""
        assert batch.old_log_probs is not None
        if not self._is_on:
            return torch.zeros_like(batch.old_log_probs)
        assert batch.ref_log_probs is not None
        kl = estimate_kl(batch.old_log_probs, batch.ref_log_probs, self._estimator)
        batch.metrics["actor/reward_kl_penalty"] = batch.share.mean(kl)
        batch.metrics["actor/reward_kl_penalty_coeff"] = self.coef
        return kl

    def adapt_coef(self, kl: Tensor, batch: Batch) -> None:
        """Give the controller the KL that was measured on a batch, for the next step's coefficient."""
        # While only the critic learns, KL is 0 whatever the coefficient, and the controller would keep lowering it.
        is_warming_up = self._has_critic_warmup and self._actor.version == 0
        if self._is_on and not is_warming_up:
            self._controller.update(batch.share.mean(kl), num_responses=len(batch.ragged.lengths))


class OfflineKLPenalty:
    """Holds the actor near the reference on logged responses, by a term in its loss or, if `in_reward`, in the reward.

    In the reward, a token pays for its log-ratio to the reference. A response's advantage then falls to zero once its
    log-ratio accounts for its score, whichever policy wrote it.
    """

    def __init__(self, controller: KLController, in_reward: bool) -> None:
        self.in_reward = in_reward
        self._controller = controller

    @property
    def coef_in_loss(self) -> float:
        """The weight of the KL term in the actor's loss."""
        return 0.0 if self.in_reward else self._controller.coef

    def reward_penalties(self, batch: Batch) -> Tensor | None:
        """Return what each trained token's reward pays, or None if the penalty is in the loss."""
        if not self.in_reward:
            return None
        assert batch.old_log_probs is not None and batch.ref_log_probs is not None
        return self._controller.coef * (batch.old_log_probs - batch.ref_log_probs)

    def adapt_coef(self, batch: Batch) -> None:
        """Give the controller the KL that the actor's update measured. There is none during the critic's warm-up."""
        kl = batch.metrics.get("actor/ref_kl")
        if kl is not None and self._controller.coef:
            batch.metrics["actor/reward_kl_penalty"] = kl
            batch.metrics["actor/reward_kl_penalty_coeff"] = self._controller.coef
            self._controller.update(kl, num_responses=len(batch.ragged.lengths))
