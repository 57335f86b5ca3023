"""The actor's loss in online and offline PPO: the policy loss, less an entropy bonus, plus KL."""

import torch
from torch import Tensor

from megarlhf.algorithms.custom_loss import get_policy_loss
from megarlhf.algorithms.kl import estimate_kl, forward_kl
from megarlhf.algorithms.losses import weights_after_rejection, with_known_value
from megarlhf.algorithms.policy_losses import PolicyLoss, PolicyLossInputs
from megarlhf.algorithms.response_spans import ResponseSpans
from megarlhf.algorithms.rollout_correction import Correction, truncated_weights
from megarlhf.config.policy_losses import spec_of_policy_loss
from megarlhf.config.schema import Config
from megarlhf.engine.base_role import MicroBatchLoss
from megarlhf.parallel.device import to_device
from megarlhf.tasks.batch import Batch
from megarlhf.tasks.parts.actor import ActorTrainer
from megarlhf.tasks.parts.kl_penalty import OfflineKLPenalty
from megarlhf.tasks.parts.rollout_corrector import METRIC_PREFIX


class PPOLoss:
    """The loss on responses that the actor sampled, with any weights and masks of `algorithm.rollout_correction`."""

    def __init__(self, actor: ActorTrainer, config: Config) -> None:
        self.head = actor.head(entropy=True)
        self._actor = actor
        self._config = config
        self._policy_loss = get_policy_loss(config.actor.policy_loss_in_effect(config))

    def for_mini_batch(self, mini_batch: Batch) -> MicroBatchLoss:
        """Return a micro-batch's loss, from the actor's outputs for its tokens and their `index` in `mini_batch`."""
        settings = self._config.actor
        terms = _LossTerms(mini_batch, self._policy_loss, self._config, settings.kl_loss_coef)
        is_on_policy = self._actor.is_on_policy(mini_batch)
        correct = self._actor.corrector.for_mini_batch(mini_batch, is_on_policy)
        kl_is_to_old_policy = settings.kl_loss_against == "old" or self._actor.equals_reference

        def loss(outputs: Tensor, index: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            assert mini_batch.old_log_probs is not None
            log_probs, entropy = outputs.unbind(1)
            # On policy the ratio is exactly 1. The stored log-probs differ by rounding, which depends on the layout.
            old_log_probs = torch.where(is_on_policy[index], log_probs.detach(), mini_batch.old_log_probs[index])

            kl = None
            if settings.kl_loss_coef and kl_is_to_old_policy:
                kl = estimate_kl(log_probs, old_log_probs, settings.kl_loss_type)
            elif settings.kl_loss_coef:
                assert mini_batch.ref_log_probs is not None
                kl = estimate_kl(log_probs, mini_batch.ref_log_probs[index], settings.kl_loss_type)

            old_log_probs, correction = correct(index, terms.spans.select(index), log_probs, old_log_probs)
            return terms.combine(index, log_probs, old_log_probs, entropy, correction, kl)

        return loss


class OfflinePPOLoss:
    """The loss on responses that another policy wrote.

    Importance weights correct for that. With the KL penalty in the reward, the policy loss has its optimum in the same
    place under any policy's responses, and takes none.
    """

    def __init__(self, actor: ActorTrainer, kl_penalty: OfflineKLPenalty, config: Config) -> None:
        self.head = actor.head(entropy=True)
        self._actor = actor
        self._config = config
        self._policy_loss = get_policy_loss(config.actor.policy_loss)
        self._kl_penalty = kl_penalty
        self._max_importance_weight = config.algorithm.offline.max_weight

    def for_mini_batch(self, mini_batch: Batch) -> MicroBatchLoss:
        """Return a micro-batch's loss, from the actor's outputs for its tokens and their `index` in `mini_batch`."""
        kl_coef = self._kl_penalty.coef_in_loss + self._config.actor.kl_loss_coef
        terms = _LossTerms(mini_batch, self._policy_loss, self._config, kl_coef)
        is_on_policy = self._actor.is_on_policy(mini_batch)

        def loss(outputs: Tensor, index: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            assert mini_batch.ref_log_probs is not None and mini_batch.rollout_log_probs is not None
            log_probs, entropy = outputs.unbind(1)
            ref_log_probs = mini_batch.ref_log_probs[index]
            behaviour_log_probs = mini_batch.rollout_log_probs[index]
            old_log_probs = log_probs.detach() if mini_batch.old_log_probs is None else mini_batch.old_log_probs[index]
            log_probs = torch.where(is_on_policy[index], with_known_value(log_probs, old_log_probs), log_probs)

            to_old_policy = Correction()
            if not self._kl_penalty.in_reward:
                to_old_policy = truncated_weights(old_log_probs - behaviour_log_probs, self._max_importance_weight)
            to_reference = (ref_log_probs - behaviour_log_probs).exp().clamp(max=self._max_importance_weight)
            kl = to_reference * forward_kl(log_probs - ref_log_probs)
            total, metrics = terms.combine(index, log_probs, old_log_probs, entropy, to_old_policy, kl)
            metrics["ref_kl"] = terms.share_of_mean(to_reference * forward_kl(old_log_probs - ref_log_probs))
            metrics["nll"] = terms.share_of_mean(-old_log_probs)
            metrics["log_ratio"] = terms.share_of_mean(old_log_probs - ref_log_probs)
            return total, metrics

        return loss


class _LossTerms:
    """Weighs, adds and logs the terms of the actor's loss on one mini-batch, online or offline."""

    def __init__(self, mini_batch: Batch, policy_loss: PolicyLoss, config: Config, kl_coef: float) -> None:
        assert mini_batch.advantages is not None
        settings = config.actor
        ragged = mini_batch.ragged
        self.spans = ResponseSpans.of(mini_batch.share.ragged, to_device)
        self._advantages = mini_batch.advantages
        self._num_tokens = ragged.num_tokens
        self._num_responses = len(ragged.lengths)
        self._policy_loss = policy_loss
        self._settings = settings
        self._kl_coef = kl_coef
        self._mode = settings.loss_agg_mode
        self._policy_mode = spec_of_policy_loss(settings.policy_loss_in_effect(config)).loss_agg_mode or self._mode
        self._weights_by_mode = {
            mode: mini_batch.token_weights(mode, settings.scale_factor(config))
            for mode in dict.fromkeys([self._mode, self._policy_mode])
        }
        # In bypass mode the mask follows the current policy, and a token that has drifted must still be pulled back.
        self._masks_entropy_and_kl = not config.algorithm.correction.bypass_mode

    def combine(
        self,
        index: Tensor,
        log_probs: Tensor,
        old_log_probs: Tensor,
        entropy: Tensor,
        correction: Correction,
        kl: Tensor | None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return a micro-batch's share of the mini-batch's loss and of its metrics, from per-token terms."""
        spans = self.spans.select(index).keeping(correction.is_kept)
        inputs = PolicyLossInputs(log_probs, old_log_probs, self._advantages[index], spans)
        policy = self._policy_loss(inputs, self._settings)
        policy_losses = policy.losses if correction.weights is None else policy.losses * correction.weights
        policy_weights = self._weights_by_mode[self._policy_mode][index]
        weights = self._weights_by_mode[self._mode][index]
        metrics = {
            "pg_loss": policy_losses @ weights_after_rejection(policy_weights, spans, self._policy_mode),
            "entropy": entropy @ weights,
        }

        if self._masks_entropy_and_kl:
            weights = weights_after_rejection(weights, spans, self._mode)
        total = metrics["pg_loss"] - self._settings.entropy_coeff * (entropy @ weights)
        if kl is not None:
            metrics["kl_loss"] = kl @ weights
            total = total + self._kl_coef * metrics["kl_loss"]

        per_token_metrics = policy.metrics | {"ppo_kl": old_log_probs - log_probs}
        metrics |= {name: self.share_of_mean(values) for name, values in per_token_metrics.items()}
        return total, metrics | self._correction_metrics(correction, spans)

    def share_of_mean(self, per_token: Tensor) -> Tensor:
        """Return what a micro-batch's values add to their mean over the mini-batch's trained tokens."""
        return per_token.sum() / self._num_tokens

    def _correction_metrics(self, correction: Correction, spans: ResponseSpans) -> dict[str, Tensor]:
        """Return a micro-batch's share of each of a correction's metrics."""
        metrics = {}
        if correction.weights is not None and correction.is_truncated is not None:
            metrics["weight/mean"] = self.share_of_mean(correction.weights)
            metrics["weight/truncated"] = self.share_of_mean(correction.is_truncated)
        for name, values in correction.token_metrics.items():
            metrics[METRIC_PREFIX + name] = self.share_of_mean(values.double())
        for name, values in correction.response_metrics.items():
            metrics[METRIC_PREFIX + name] = (values.double() / spans.lengths).sum() / self._num_responses
        return metrics
