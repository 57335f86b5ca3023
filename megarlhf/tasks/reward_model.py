"""Training a reward model on rankings."""

from dataclasses import dataclass

from megarlhf.tasks.batch import Batch
from megarlhf.tasks.parts.ranking_loss import RewardModelLoss
from megarlhf.tasks.parts.role_trainer import RoleTrainer
from megarlhf.tasks.task import Task


@dataclass
class RewardModelling(Task):
    """`task=reward_model`."""

    reward_model: RoleTrainer
    ranking_loss: RewardModelLoss

    def step(self, batch: Batch) -> Batch:
        """Raise the scores of the preferred responses above those of the others."""
        self.reward_model.update(batch, self.ranking_loss)
        return batch
