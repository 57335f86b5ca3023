"""The part that applies `algorithm.rollout_correction` during the actor's update."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from megarlhf.algorithms.response_spans import ResponseSpans
from megarlhf.algorithms.rollout_correction import (
    Correction,
    correct,
    importance_weights,
    staleness_weights,
    with_weight_spread,
)
from megarlhf.config.schema import Config
from megarlhf.config.sections.rollout_correction import RolloutCorrectionConfig
from megarlhf.config.tasks import Part
from megarlhf.data.group import Group
from megarlhf.tasks.batch import Batch, Metrics

log = logging.getLogger(__name__)

METRIC_PREFIX = "rollout_corr/"
_FP32_ROUNDING = 1e-4  # with the same fp32 weights, the sampler's and the trainer's log-probs are closer than this

# From a micro-batch's indices, its spans, its log-probs and its old log-probs: the log-probs that the policy loss takes
# its ratio against, and the correction.
MicroBatchCorrector = Callable[[Tensor, ResponseSpans, Tensor, Tensor], tuple[Tensor, Correction]]


class RolloutCorrector:
    """Compares the sampler with the old policy or, in bypass mode, with the current one.

    A token's weight and mask depend on its response alone, so each micro-batch works out its own. Only the mean that
    normalises the weights needs more: it is taken beforehand, over the batch or, in bypass mode, the mini-batch.

    The stale tokens of partial rollouts get importance weights even if the settings ask for none.
    """

    def __init__(self, log_probs_of: Callable[[Sequence[Group]], Tensor], dtype: torch.dtype, config: Config) -> None:
        """`log_probs_of` runs the actor's forward pass, and `dtype` is that of its weights."""
        self._log_probs_of = log_probs_of
        self._is_fp32 = dtype == torch.float32
        self._settings = config.algorithm.correction if config.has(Part.PPO_LOSS) else RolloutCorrectionConfig()
        self._normalises = self._settings.applies_weights and self._settings.rollout_is_batch_normalize
        self._mean_weight_of_batch = 1.0

    @property
    def is_bypass(self) -> bool:
        """Whether the sampler stands in for the old policy."""
        return self._settings.bypass_mode

    @property
    def normalises_over_batch(self) -> bool:
        """Whether the trainer's log-probs of the whole batch are needed before the update."""
        return self._normalises and not self.is_bypass

    def start_batch(self, batch: Batch) -> None:
        """Take the mean of the batch's weights, if they are normalised by it."""
        if self.normalises_over_batch:
            assert batch.old_log_probs is not None
            self._mean_weight_of_batch = self._mean_weight(batch, batch.old_log_probs)

    def for_mini_batch(self, mini_batch: Batch, is_on_policy: Tensor) -> MicroBatchCorrector:
        """Return the corrector of a mini-batch's micro-batches. Normalising in bypass mode costs a forward pass."""
        settings = self._settings
        mean_weight = self._mean_weight_of_batch
        is_stale = mini_batch.is_stale
        has_samplers_weights = is_on_policy if is_stale is None else is_on_policy & ~is_stale
        if self._normalises and self.is_bypass:
            trainer = mini_batch.share.of_tokens(self._log_probs_of(mini_batch.groups))
            mean_weight = self._mean_weight(mini_batch, trainer, has_samplers_weights.cpu())
        corrects = bool(settings.rollout_is or settings.rejects or self.is_bypass)
        weighs_stale_tokens = is_stale is not None and not settings.weighs_by_sampler

        def corrector(
            index: Tensor, spans: ResponseSpans, log_probs: Tensor, old_log_probs: Tensor
        ) -> tuple[Tensor, Correction]:
            if not (corrects or weighs_stale_tokens):
                return old_log_probs, Correction()
            assert mini_batch.rollout_log_probs is not None
            trainer = log_probs.detach() if self.is_bypass else old_log_probs
            sampler = self._without_rounding(mini_batch.rollout_log_probs[index], trainer, has_samplers_weights[index])
            correction = correct(trainer - sampler, spans, settings, mean_weight) if corrects else Correction()
            if self._normalises:
                factor = {"rollout_is_batch_norm_factor": torch.full_like(trainer, mean_weight)}
                correction = replace(correction, token_metrics=correction.token_metrics | factor)
            if weighs_stale_tokens:
                assert is_stale is not None
                stale = staleness_weights(trainer - sampler, is_stale[index], settings)
                correction = replace(correction, weights=stale.weights, is_truncated=stale.is_truncated)
            return (sampler if self.is_bypass else old_log_probs), correction

        return corrector

    def finish_batch(self, metrics: Metrics) -> None:
        """Move the correction's metrics out from among the actor's, and warn if it left nothing to learn from."""
        prefix = f"actor/{METRIC_PREFIX}"
        means = {tag.removeprefix(prefix): metrics.pop(tag) for tag in list(metrics) if tag.startswith(prefix)}
        metrics.update({METRIC_PREFIX + name: value for name, value in with_weight_spread(means).items()})
        rejected_all = math.isclose(means.get("rollout_rs_masked_fraction", 0), 1, rel_tol=1e-6)
        if rejected_all or (self._settings.applies_weights and means.get("rollout_is_mean") == 0):
            log.warning("Rollout correction dropped every token of this step. Widen its thresholds.")

    def _mean_weight(self, batch: Batch, trainer: Tensor, is_on_policy: Tensor | None = None) -> float:
        """Return the mean weight of a batch's tokens or responses, or 1 if that is next to 0."""
        assert batch.rollout_log_probs is not None
        sampler = batch.rollout_log_probs.cpu().double()
        if is_on_policy is not None:
            sampler = self._without_rounding(sampler, trainer, is_on_policy)
        share = batch.share
        weights = importance_weights(trainer - sampler, ResponseSpans.of(share.ragged), self._settings)
        if self._settings.rollout_is == "sequence":
            mean = float(share.gather_responses(weights[share.ragged.starts]).mean())
        else:
            mean = share.mean(weights)
        return mean if mean > 1e-8 else 1.0

    def _without_rounding(self, sampler: Tensor, trainer: Tensor, is_on_policy: Tensor) -> Tensor:
        """Return the sampler's log-probs, made exactly the trainer's where only fp32's rounding parts them.

        That rounding depends on the layout, and would decide the fate of a token at a threshold of 1.
        """
        if not self._is_fp32:
            return sampler
        return torch.where(is_on_policy & ((trainer - sampler).abs() < _FP32_ROUNDING), trainer, sampler)
