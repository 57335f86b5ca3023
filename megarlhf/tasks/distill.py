"""On-policy distillation: the student samples, a teacher scores each token, and reverse KL is the token's advantage."""

from dataclasses import dataclass

from megarlhf.tasks.batch import Batch
from megarlhf.tasks.parts.actor import ActorTrainer
from megarlhf.tasks.parts.generator import Generator
from megarlhf.tasks.parts.ppo_loss import PPOLoss
from megarlhf.tasks.parts.reference import NoReference, Reference
from megarlhf.tasks.parts.rewards import token_rewards_of
from megarlhf.tasks.parts.teacher import Teacher
from megarlhf.tasks.ppo import PPO
from megarlhf.tasks.task import Task


@dataclass
class Distill(Task):
    """`task=distill`. The student is the actor. Only a KL loss or a limit of the KL guard brings in a reference."""

    generator: Generator
    teacher: Teacher
    reference: Reference | NoReference
    actor: ActorTrainer
    ppo_loss: PPOLoss

    def step(self, prompts: Batch) -> Batch:
        """Sample responses, and move the student towards the tokens that the teacher finds likelier than it does."""
        batch = self.generator.generate(prompts)
        if not batch.examples:  # partial rollouts have finished no group
            return batch

        pending_old_policy = self.actor.start_old_policy(batch)
        pending_teacher = self.teacher.start_log_probs(batch, pending_old_policy)
        pending_ref = self.reference.start_log_probs(batch, pending_old_policy)
        batch.old_log_probs, batch.old_policy_versions = pending_old_policy.wait()
        batch.teacher_log_probs = pending_teacher.wait()
        batch.ref_log_probs = pending_ref.wait()

        batch.advantages = self.teacher.advantages(batch)
        self.actor.update(batch, self.ppo_loss)
        return batch


@dataclass
class DistillWithRewards(PPO):
    """`task=distill` with `algorithm.distill.use_task_rewards`: PPO's step, with the teacher's advantages added."""

    teacher: Teacher

    def step(self, prompts: Batch) -> Batch:
        """Sample responses, and update the student on their rewards and on the teacher's view of each token."""
        batch = self.generator.generate(prompts)
        batch = self.group_filter.refill(batch)
        if not batch.examples:  # partial rollouts have finished no group
            return batch

        pending_scores = self.rewards.start_scoring(batch)
        pending_values = self.critic.start_values(batch)
        pending_old_policy = self.actor.start_old_policy(batch)
        pending_teacher = self.teacher.start_log_probs(batch, pending_old_policy)
        pending_ref = self.reference.start_log_probs(batch, pending_old_policy)
        batch.old_log_probs, batch.old_policy_versions = pending_old_policy.wait()
        batch.teacher_log_probs = pending_teacher.wait()
        batch.ref_log_probs = pending_ref.wait()
        batch.scores = pending_scores.wait()

        kl = self.kl_penalty.measure(batch)
        batch.token_rewards = token_rewards_of(batch, penalties=self.kl_penalty.coef * kl)
        self.kl_penalty.adapt_coef(kl, batch)

        # The teacher's term comes after the estimator, so no critic learns it and no baseline or whitening changes it.
        critic_update = self.critic.prepare_update(batch, pending_values)
        batch.values = critic_update.values_before
        batch.advantages = self.advantage_estimator.estimate(batch) + self.teacher.advantages(batch)
        self.actor.update(batch, self.ppo_loss, beside=critic_update)
        return batch
