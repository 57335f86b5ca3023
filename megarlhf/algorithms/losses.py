"""PPO's losses, per token. Weights from the whole mini-batch make their sum independent of how it is split."""

import torch
from torch import Tensor

from megarlhf.algorithms.ragged import Ragged


def token_weights(ragged: Ragged, mode: str) -> Tensor:
    """The weight of each token's loss under a `loss_agg_mode`."""
    lengths = ragged.lengths.double()
    if mode == "seq-mean-token-mean":
        return ragged.spread(1 / (lengths * len(lengths)))
    return ragged.spread(torch.ones_like(lengths) / (lengths.sum() if mode == "token-mean" else len(lengths)))


def policy_loss(
    log_probs: Tensor, old: Tensor, advantages: Tensor, clip: float, cap: float, high: float | None = None
) -> tuple[Tensor, Tensor]:
    """The clipped surrogate, with the ratio capped under a negative advantage; and where it was clipped."""
    ratio = (log_probs - old).clamp(-20, 20).exp()
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + (high or clip))
    losses = torch.maximum(plain, clipped)
    return torch.where(advantages < 0, torch.minimum(losses, -advantages * cap), losses), clipped > plain


def value_loss(values: Tensor, old: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Half the squared error, or that of the value held near its old one if larger; and where it was."""
    plain, clipped = (values - returns).square(), (values.clamp(old - clip, old + clip) - returns).square()
    return torch.maximum(plain, clipped) / 2, clipped > plain
