"""The critic as a task sees it: its values, its update, and its loss."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from megarlhf.algorithms.losses import clipped_value_loss
from megarlhf.algorithms.returns import lambda_returns
from megarlhf.config.schema import Config
from megarlhf.engine.base_role import MicroBatchLoss
from megarlhf.engine.roles import Critic
from megarlhf.parallel.device import to_device
from megarlhf.tasks.batch import Batch
from megarlhf.tasks.parts.pending import Pending, start_forward
from megarlhf.tasks.parts.role_trainer import RoleTrainer


@dataclass(frozen=True)
class CriticUpdate:
    """An update of the critic. It is done, or else ready to run on the critic's ranks, beside the actor's."""

    values_before: Tensor | None  # each trained token's value before the update; None if the run has no critic
    start: Callable[[], Pending[Tensor | None]] = lambda: Pending.ready(None)  # starts what is left of it


class ValueLoss:
    """PPO's clipped value loss, against λ-returns. It computes those itself, whatever the advantage estimator is."""

    def __init__(self, critic: Critic, config: Config) -> None:
        self.head = critic.head()
        self._settings = config.critic
        self._scale_factor = config.critic.scale_factor(config)
        self._algorithm = config.algorithm

    def for_mini_batch(self, mini_batch: Batch) -> MicroBatchLoss:
        """Return the loss of a micro-batch. That holds whole responses, so it can work out their returns by itself."""
        weights = mini_batch.token_weights(self._settings.loss_agg_mode, self._scale_factor)
        tokens_left = mini_batch.share.ragged.moved(to_device).tokens_left()
        max_length = mini_batch.ragged.max_length
        num_tokens = mini_batch.ragged.num_tokens

        def loss(outputs: Tensor, index: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            assert mini_batch.token_rewards is not None
            values = outputs[:, 0]
            old_values = values.detach() if mini_batch.values is None else mini_batch.values[index]
            rewards = mini_batch.token_rewards[index]
            returns = lambda_returns(
                rewards, old_values, tokens_left[index], max_length, self._algorithm.gamma, self._algorithm.lam
            )
            losses, is_clipped = clipped_value_loss(values, old_values, returns, self._settings.cliprange_value)
            total = losses @ weights[index]
            return total, {"vf_loss": total, "vf_clipfrac": is_clipped.sum() / num_tokens}

        return loss


class CriticTrainer:
    """Trains the value model.

    It saves a forward pass where it can. If its update is one optimizer step, that step's forward pass computes the
    very values that the advantages need. So the critic is updated before the advantages are estimated, and hands them
    the earlier values. On ranks disjoint from the actor's it takes the extra pass, and both train at once.
    """

    def __init__(self, role: Critic, trainer: RoleTrainer, loss: ValueLoss, shares_ranks_with_actor: bool) -> None:
        self._role = role
        self._trainer = trainer
        self._loss = loss
        self._shares_ranks_with_actor = shares_ranks_with_actor

    def start_values(self, batch: Batch) -> Pending[Tensor | None]:
        """Start on the value of each trained token. The result is None if the update will compute the values."""
        left_to_update = self._shares_ranks_with_actor and self._trainer.takes_one_optimizer_step(batch)
        return start_forward(self._role, self._role.head(), "values", batch, is_needed=not left_to_update)

    def prepare_update(self, batch: Batch, pending_values: Pending[Tensor | None]) -> CriticUpdate:
        """Prepare to train the critic towards the returns of `batch.token_rewards`, given `start_values`' result.

        If it shares ranks with the actor, the update is done when this returns.
        """
        values = pending_values.wait()
        start = self._trainer.prepare_update(replace(batch, values=values), self._loss, keep_outputs=values is None)
        if not self._shares_ranks_with_actor:
            return CriticUpdate(values, start)
        values_from_update = start().wait()
        return CriticUpdate(values_from_update if values is None else values)


class NoCritic:
    """Takes the critic's place under an advantage estimator that needs none, such as GRPO."""

    def start_values(self, batch: Batch) -> Pending[Tensor | None]:
        """Return no values."""
        return Pending.ready(None)

    def prepare_update(self, batch: Batch, pending_values: Pending[Tensor | None]) -> CriticUpdate:
        """Return an update that does nothing."""
        return CriticUpdate(None)
