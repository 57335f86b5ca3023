"""Pieces of losses: how per-token losses are averaged, and the critic's loss."""

import torch
from torch import Tensor

from megarlhf.algorithms.ragged import Ragged
from megarlhf.algorithms.response_spans import ResponseSpans


def response_weights(ragged: Ragged, loss_agg_mode: str, scale_factor: float | None = None) -> Tensor:
    """Return, for each response of a mini-batch, the weight of each of its tokens' losses.

    The weights come from the whole mini-batch, so the weighted sum does not depend on how it is cut into micro-batches.
    Only `seq-mean-token-sum-norm` reads `scale_factor`.
    """
    lengths = ragged.lengths.double()
    num_responses = len(lengths)
    if loss_agg_mode == "token-mean":
        per_response = torch.ones_like(lengths) / lengths.sum()
    elif loss_agg_mode == "seq-mean-token-mean":
        per_response = 1 / (lengths * num_responses)
    elif loss_agg_mode == "seq-mean-token-sum-norm":
        assert scale_factor is not None
        per_response = torch.ones_like(lengths) / (num_responses * scale_factor)
    elif loss_agg_mode == "token-sum":
        per_response = torch.ones_like(lengths)
    else:  # seq-mean-token-sum
        per_response = torch.ones_like(lengths) / num_responses
    return per_response


def weights_after_rejection(weights: Tensor, spans: ResponseSpans, loss_agg_mode: str) -> Tensor:
    """Return the weights of a micro-batch's tokens, with 0 for the tokens that `spans` does not keep.

    A response's own mean is over its kept tokens. The mini-batch's counts of tokens and responses stay as they were.
    """
    if spans.is_kept is None:
        return weights
    if loss_agg_mode == "seq-mean-token-mean":
        weights = weights * spans.lengths / spans.count().clamp(min=1)
    return weights.masked_fill(~spans.is_kept, 0)


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Return PPO's value loss for each token, and whether it was clipped there.

    The loss is half the squared error of the value or, if that is larger, of the value held within `clip` of the old.
    """
    unclipped = (values - returns).square()
    clipped = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    return torch.maximum(unclipped, clipped) / 2, clipped > unclipped


def with_known_value(computed: Tensor, known: Tensor) -> Tensor:
    """Return `known`, with the gradient of `computed`, where the two are equal but for rounding.

    Rounding depends on the layout. Left in a difference that should be zero, it would steer the gradient.
    """
    return known + (computed - computed.detach())
