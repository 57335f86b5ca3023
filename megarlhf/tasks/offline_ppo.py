"""PPO on logged responses, with no generation. docs/algorithms.md derives the objective."""

from dataclasses import dataclass

import torch

from megarlhf.tasks.batch import Batch
from megarlhf.tasks.parts.actor import ActorTrainer
from megarlhf.tasks.parts.advantage_estimator import AdvantageEstimator
from megarlhf.tasks.parts.critic import CriticTrainer, NoCritic
from megarlhf.tasks.parts.kl_penalty import OfflineKLPenalty
from megarlhf.tasks.parts.ppo_loss import OfflinePPOLoss
from megarlhf.tasks.parts.reference_cache import CachedReference
from megarlhf.tasks.parts.rewards import LoggedRewards, token_rewards_of
from megarlhf.tasks.task import Task


@dataclass
class OfflinePPO(Task):
    """`task=offline_ppo`."""

    logged_rewards: LoggedRewards
    cached_reference: CachedReference
    offline_kl_penalty: OfflineKLPenalty
    advantage_estimator: AdvantageEstimator
    critic: CriticTrainer | NoCritic
    actor: ActorTrainer
    offline_ppo_loss: OfflinePPOLoss

    def step(self, batch: Batch) -> Batch:
        """Score the logged responses, and update the critic and the actor on them."""
        batch.scores = self.logged_rewards.score(batch)
        batch.ref_log_probs = batch.share.of_tokens(self.cached_reference.log_probs(batch))

        # A response that was logged without its log-probs is taken to be the reference's.
        logged_log_probs = batch.stored_log_probs()
        batch.rollout_log_probs = torch.where(logged_log_probs.isnan(), batch.ref_log_probs, logged_log_probs)

        pending_values = self.critic.start_values(batch)
        kl_penalty = self.offline_kl_penalty
        batch.old_log_probs, batch.old_policy_versions = self.actor.old_policy_of_logged(batch, kl_penalty.in_reward)
        batch.token_rewards = token_rewards_of(batch, kl_penalty.reward_penalties(batch))

        critic_update = self.critic.prepare_update(batch, pending_values)
        batch.values = critic_update.values_before
        batch.advantages = self.advantage_estimator.estimate(batch)
        self.actor.update(batch, self.offline_ppo_loss, beside=critic_update)

        kl_penalty.adapt_coef(batch)
        return batch
