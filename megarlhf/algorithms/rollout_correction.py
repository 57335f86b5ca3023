"""Importance weights and rejection masks, from each token's log-ratio: log(trainer's probability / sampler's).

The functions take whole responses, on any device, and never make the host wait.
"""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from megarlhf.algorithms.response_spans import ResponseSpans
from megarlhf.config.sections.rollout_correction import RejectionRule, RolloutCorrectionConfig

_MAX_LOG_RATIO = 20.0  # keeps `exp` finite in fp32
_MEAN_SQUARE_WEIGHT = "rollout_is_mean_square"


@dataclass(frozen=True)
class Correction:
    """What a correction does to each token of a micro-batch."""

    weights: Tensor | None = None  # multiplies the policy loss
    is_truncated: Tensor | None = None  # whether the weight met its bounds
    is_kept: Tensor | None = None  # False where the token is rejected; None if no token can be
    # Values for each token, which are logged as their mean over tokens, or as the mean of each response's mean.
    token_metrics: dict[str, Tensor] = field(default_factory=dict)
    response_metrics: dict[str, Tensor] = field(default_factory=dict)


def truncated_weights(log_ratios: Tensor, max_weight: float) -> Correction:
    """Return the correction that weighs each token by its ratio, up to `max_weight`."""
    weights = log_ratios.exp().clamp(max=max_weight)
    return Correction(weights, weights >= max_weight)


def correct(
    log_ratios: Tensor, spans: ResponseSpans, config: RolloutCorrectionConfig, mean_weight: float = 1.0
) -> Correction:
    """Return the weights and the mask that `config` asks for. The weights are divided by `mean_weight`."""
    token_metrics, response_metrics = _mismatch_metrics(log_ratios, spans)

    weights = None
    is_truncated = None
    if config.rollout_is is not None:
        ratios = _ratios(log_ratios, spans, config)
        bounded, is_truncated = _bound(ratios, config)
        lower, upper = config.weight_bounds
        token_metrics["rollout_is_mean"] = bounded
        token_metrics[_MEAN_SQUARE_WEIGHT] = bounded.double().square()
        at_level = token_metrics if config.rollout_is == "token" else response_metrics
        at_level["rollout_is_ratio_fraction_high"] = ratios > upper
        at_level["rollout_is_ratio_fraction_low"] = ratios < (lower or 1 / upper)
        if lower is not None:
            token_metrics["rollout_is_oob_ratio"] = is_truncated
        if config.applies_weights:
            weights = bounded / mean_weight

    is_kept = None
    if config.rejects:
        rejections = {f"rollout_rs_{rule.mode}": _breaks(rule, log_ratios, spans) for rule in config.rejection_rules}
        if config.rollout_token_veto_threshold is not None:
            rejections["rollout_rs_veto"] = _anywhere(log_ratios < math.log(config.rollout_token_veto_threshold), spans)
        is_kept = ~torch.stack(list(rejections.values())).any(0)
        for name, is_rejected in (rejections | {"rollout_rs": ~is_kept}).items():
            token_metrics[f"{name}_masked_fraction"] = is_rejected
            response_metrics[f"{name}_seq_masked_fraction"] = _anywhere(is_rejected, spans)
    return Correction(weights, is_truncated, is_kept, token_metrics, response_metrics)


def staleness_weights(log_ratios: Tensor, is_stale: Tensor, config: RolloutCorrectionConfig) -> Correction:
    """Return the correction that weighs each stale token by its ratio, within the bounds, and the others by 1."""
    weights, is_truncated = _bound(_clamped(log_ratios).exp(), config)
    return Correction(torch.where(is_stale, weights, 1), is_truncated & is_stale)


def importance_weights(log_ratios: Tensor, spans: ResponseSpans, config: RolloutCorrectionConfig) -> Tensor:
    """Return each token's importance weight within its bounds, before any normalisation."""
    return _bound(_ratios(log_ratios, spans, config), config)[0]


def with_weight_spread(means: dict[str, float]) -> dict[str, float]:
    """Return the means of a correction's metrics, with the weights' mean square turned into two measures of spread."""
    if _MEAN_SQUARE_WEIGHT not in means:
        return means
    metrics = dict(means)
    mean_square = metrics.pop(_MEAN_SQUARE_WEIGHT)
    squared_mean = metrics["rollout_is_mean"] ** 2
    metrics["rollout_is_std"] = math.sqrt(max(mean_square - squared_mean, 0))
    metrics["rollout_is_eff_sample_size"] = squared_mean / mean_square if mean_square else 0.0
    return metrics


def _ratios(log_ratios: Tensor, spans: ResponseSpans, config: RolloutCorrectionConfig) -> Tensor:
    """Return each token's importance weight before its bounds: its own ratio, or the product over its response."""
    if config.rollout_is == "sequence":
        log_ratios = spans.sum(log_ratios)
    return _clamped(log_ratios).exp()


def _bound(ratios: Tensor, config: RolloutCorrectionConfig) -> tuple[Tensor, Tensor]:
    """Return the weights, truncated at an upper bound or zeroed outside two bounds, and where that happened."""
    lower, upper = config.weight_bounds
    if lower is None:
        return ratios.clamp(max=upper), ratios >= upper
    is_outside = (ratios < lower) | (ratios > upper)
    return ratios.masked_fill(is_outside, 0), is_outside


def _breaks(rule: RejectionRule, log_ratios: Tensor, spans: ResponseSpans) -> Tensor:
    """Return whether a rejection rule takes each token out of the loss."""
    level, _, estimator = rule.mode.rpartition("_")
    estimates = _estimate_kl(log_ratios, estimator)
    if level != "token":
        estimates = {"seq_sum": spans.sum, "seq_mean": spans.mean, "seq_max": spans.max}[level](estimates)
    return (estimates < rule.lowest) | (estimates > rule.highest)


def _estimate_kl(log_ratios: Tensor, estimator: str) -> Tensor:
    """Estimate KL(sampler || trainer) at each token. Unlike that of the KL loss, this k3 has no cap."""
    log_ratios = _clamped(log_ratios)
    if estimator == "k1":
        return -log_ratios
    if estimator == "k2":
        return log_ratios.square() / 2
    return log_ratios.expm1() - log_ratios


def _mismatch_metrics(log_ratios: Tensor, spans: ResponseSpans) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the token metrics and the response metrics of how far the two policies are apart."""
    token_metrics = {
        "kl": -log_ratios,
        "k3_kl": _estimate_kl(log_ratios, "k3"),
        "chi2_token": (2 * _clamped(log_ratios)).expm1(),
    }
    sums = spans.sum(log_ratios)
    response_metrics = {
        "log_ppl_diff": -sums / spans.lengths,
        "log_ppl_abs_diff": sums.abs() / spans.lengths,
        "chi2_seq": (2 * _clamped(sums)).expm1(),
    }
    return token_metrics, response_metrics


def _anywhere(flags: Tensor, spans: ResponseSpans) -> Tensor:
    """Return whether any token of each token's response is flagged."""
    return spans.sum(flags.long()) > 0


def _clamped(log_ratios: Tensor) -> Tensor:
    return log_ratios.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
