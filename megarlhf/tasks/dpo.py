"""Direct preference optimisation, on all pairs of a ranking."""

from dataclasses import dataclass

from megarlhf.tasks.batch import Batch
from megarlhf.tasks.parts.actor import ActorTrainer
from megarlhf.tasks.parts.ranking_loss import DPOLoss
from megarlhf.tasks.parts.reference_cache import CachedReference
from megarlhf.tasks.task import Task


@dataclass
class DPO(Task):
    """`task=dpo`."""

    cached_reference: CachedReference
    actor: ActorTrainer
    dpo_loss: DPOLoss

    def step(self, batch: Batch) -> Batch:
        """Make the preferred responses more likely than the others, relative to the reference."""
        batch.ref_log_probs = batch.share.of_tokens(self.cached_reference.log_probs(batch))
        self.actor.update(batch, self.dpo_loss)
        return batch
