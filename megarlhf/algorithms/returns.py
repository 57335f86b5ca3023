"""From a score for each response to a reward and a discounted return for each token.

The tensors hold trained tokens only. So "the next token" is the next trained one: a stretch outside the loss mask is
stepped over, with no reward and no discount.
"""

from torch import Tensor

from megarlhf.algorithms.ragged import Ragged


def token_rewards(scores: Tensor, penalties: Tensor, ragged: Ragged) -> Tensor:
    """Return each token's reward: every token pays its penalty, and a response's last token earns the score."""
    last_tokens = ragged.lengths.cumsum(0) - 1
    return (-penalties).index_add(0, last_tokens, scores.to(penalties.dtype))


def lambda_returns(
    rewards: Tensor, values: Tensor, tokens_left: Tensor, max_length: int, gamma: float, lam: float
) -> Tensor:
    """Return GAE's returns, which are its raw advantages plus the values. It takes whole responses, on any device.

    `tokens_left` counts the tokens that follow each token in its response, and no response exceeds `max_length`.
    """
    td_errors = rewards + gamma * _look_ahead(values, tokens_left, 1) - values
    return discounted_sums(td_errors, tokens_left, max_length, gamma * lam) + values


def discounted_sums(terms: Tensor, tokens_left: Tensor, max_length: int, discount: float) -> Tensor:
    """Return, for each token, the discounted sum of the terms from it to the end of its response.

    It is a parallel scan: each round doubles the number of terms in every sum, so there is no loop over tokens.
    """
    for power in range((max_length - 1).bit_length()):
        distance = 2**power
        terms = terms + discount**distance * _look_ahead(terms, tokens_left, distance)
    return terms


def _look_ahead(per_token: Tensor, tokens_left: Tensor, distance: int) -> Tensor:
    """Return the value `distance` tokens later, or zero past the end of the response."""
    return per_token.roll(-distance).masked_fill(tokens_left < distance, 0)
