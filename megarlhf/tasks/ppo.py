"""Online PPO with a KL penalty. With an advantage estimator that needs no critic, it is GRPO, RLOO or REINFORCE++."""

from dataclasses import dataclass

from megarlhf.tasks.batch import Batch
from megarlhf.tasks.parts.actor import ActorTrainer
from megarlhf.tasks.parts.advantage_estimator import AdvantageEstimator
from megarlhf.tasks.parts.critic import CriticTrainer, NoCritic
from megarlhf.tasks.parts.generator import Generator
from megarlhf.tasks.parts.group_filter import GroupFilter, NoGroupFilter
from megarlhf.tasks.parts.kl_penalty import KLPenalty
from megarlhf.tasks.parts.ppo_loss import PPOLoss
from megarlhf.tasks.parts.reference import NoReference, Reference
from megarlhf.tasks.parts.rewards import RolloutRewards, token_rewards_of
from megarlhf.tasks.task import Task


@dataclass
class PPO(Task):
    """`task=ppo`."""

    generator: Generator
    group_filter: GroupFilter | NoGroupFilter
    rewards: RolloutRewards
    reference: Reference | NoReference
    kl_penalty: KLPenalty
    advantage_estimator: AdvantageEstimator
    critic: CriticTrainer | NoCritic
    actor: ActorTrainer
    ppo_loss: PPOLoss

    def step(self, prompts: Batch) -> Batch:
        """Sample responses to the prompts, score them, and update the critic and the actor on them."""
        batch = self.generator.generate(prompts)
        batch = self.group_filter.refill(batch)  # if asked to, DAPO replaces the groups whose responses all score alike
        if not batch.examples:  # partial rollouts have finished no group
            return batch

        # A role on a subset of the ranks starts now, and the other ranks go on. A role on all ranks works in `wait`.
        pending_scores = self.rewards.start_scoring(batch)
        pending_values = self.critic.start_values(batch)
        pending_old_policy = self.actor.start_old_policy(batch)
        pending_ref = self.reference.start_log_probs(batch, pending_old_policy)
        batch.old_log_probs, batch.old_policy_versions = pending_old_policy.wait()
        batch.ref_log_probs = pending_ref.wait()
        batch.scores = pending_scores.wait()

        kl = self.kl_penalty.measure(batch)
        batch.token_rewards = token_rewards_of(batch, penalties=self.kl_penalty.coef * kl)
        self.kl_penalty.adapt_coef(kl, batch)

        # A critic that shares a rank with the actor trains here, first. One on disjoint ranks trains beside the actor.
        critic_update = self.critic.prepare_update(batch, pending_values)
        batch.values = critic_update.values_before
        batch.advantages = self.advantage_estimator.estimate(batch)
        self.actor.update(batch, self.ppo_loss, beside=critic_update)
        return batch
