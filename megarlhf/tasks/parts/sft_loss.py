"""The loss of supervised fine-tuning."""

from torch import Tensor

from megarlhf.config.schema import Config
from megarlhf.engine.base_role import MicroBatchLoss
from megarlhf.tasks.batch import Batch
from megarlhf.tasks.parts.actor import ActorTrainer


class SFTLoss:
    """The negative log-likelihood of the trained tokens."""

    def __init__(self, actor: ActorTrainer, config: Config) -> None:
        self.head = actor.head()
        self._loss_agg_mode = config.actor.loss_agg_mode
        self._scale_factor = config.actor.scale_factor(config)

    def for_mini_batch(self, mini_batch: Batch) -> MicroBatchLoss:
        """Return a micro-batch's loss, from the actor's outputs for its tokens and their `index` in `mini_batch`."""
        weights = mini_batch.token_weights(self._loss_agg_mode, self._scale_factor)

        def loss(outputs: Tensor, index: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            log_probs = outputs[:, 0]
            total = -log_probs @ weights[index]
            return total, {"loss": total}

        return loss
