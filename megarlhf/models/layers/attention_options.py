"""How one layer's attention differs from the plain causal one, and attention by its formula, which can do all that."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class AttentionOptions(NamedTuple):
    """What a layer passes to an attention function besides its queries, keys and values."""

    window: int | None = None  # a token attends to so many tokens at most, itself among them
    softcap: float | None = None  # the scores become `cap * tanh(scores / cap)`
    sinks: Tensor | None = None  # `[heads]`: a further score in each head's softmax, which has no value

    @property
    def has_plain_softmax(self) -> bool:
        """Whether the probabilities are the softmax of the masked scores, which is all that SDPA computes."""
        return self.softcap is None and self.sinks is None

    def cap(self, scores: Tensor) -> Tensor:
        """Apply any soft cap to scores, before they are masked."""
        return (scores / self.softcap).tanh() * self.softcap if self.softcap else scores

    def softmax(self, scores: Tensor) -> Tensor:
        """Return the probabilities of masked scores, `[..., heads, queries, keys]`. With sinks they sum to under 1."""
        if self.sinks is None:
            return scores.softmax(-1)
        log_total = torch.logaddexp(scores.logsumexp(-1, keepdim=True), self.sinks.to(scores.dtype)[:, None, None])
        return (scores - log_total).exp()


PLAIN_ATTENTION = AttentionOptions()


def explicit_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, options: AttentionOptions) -> Tensor:
    """Attend from `[..., heads, queries, head_dim]` to `[..., kv_heads, keys, head_dim]`, in fp32 at least.

    `visible` broadcasts to the scores, `[..., heads, queries, keys]`, and must take account of any window.
    """
    dtype = torch.promote_types(query.dtype, torch.float32)
    *batch, num_kv_heads, num_keys, head_dim = key.shape
    grouped = query.to(dtype).reshape(*batch, num_kv_heads, -1, head_dim) / math.sqrt(head_dim)
    scores = (grouped @ key.to(dtype).mT).view(*query.shape[:-1], num_keys)
    probs = options.softmax(options.cap(scores).masked_fill(~visible, -math.inf))
    output = probs.view(*batch, num_kv_heads, -1, num_keys) @ value.to(dtype)
    return output.view(query.shape).to(query.dtype)
