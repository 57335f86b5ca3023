"""The LM head: log-probs and entropy over a vocabulary that is split among the TP ranks.

The logits of all tokens never exist at once. Each rank takes a chunk of tokens at a time, and reduces its shard of
their logits to four numbers per token. One all-gather of those gives every rank the softmax over the whole vocabulary.
Backward computes each chunk's logits again.

A *raw* logit is the product of a hidden state and the head, in the model's dtype. A *logit* is that in fp32, under any
soft cap, and divided by the temperature.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megarlhf.models.kernels import fused
from megarlhf.models.layers.linear import project
from megarlhf.parallel.device import token_alignment
from megarlhf.parallel.layout import GEMM_ALIGNMENT
from megarlhf.parallel.mesh import Mesh
from megarlhf.weights.limits import CHUNK_LOGITS


@dataclass(frozen=True)
class Vocabulary:
    """One TP rank's shard of the vocabulary: the real tokens among its rows of the head. There may be none.

    Products take all of the head's rows, whose number suits the tensor cores, and the spare rows' logits are dropped.
    """

    mesh: Mesh
    start: int  # the id of its first token
    size: int  # its number of tokens
    total: int  # the size of the whole vocabulary
    softcap: float | None = None  # a logit becomes `cap * tanh(logit / cap)`, before the temperature

    def logits(self, hidden: Tensor, weight: Tensor, temperature: float) -> Tensor:
        """Return this rank's logits for a decoding step, `[tokens, size]` in fp32."""
        raw_logits = project(_pad_tokens(hidden), weight)
        return _from_raw(raw_logits[: len(hidden), : self.size], temperature, self.softcap)

    def log_probs(self, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, entropy: bool) -> Tensor:
        """Return `[tokens, 2]`: each target's log-prob, and the entropy at its position, or zero without `entropy`."""
        padded = _LogProbs.apply(_pad_tokens(hidden), weight, _pad_tokens(targets), self, temperature, entropy)
        return padded[: len(hidden)]

    def token_chunks(self, hidden: Tensor) -> Iterator[slice]:
        """Yield slices of the tokens, each with about `CHUNK_LOGITS` logits at most. An empty shard yields none."""
        if not self.size:
            return
        max_tokens = CHUNK_LOGITS[hidden.device.type] // self.size
        chunk_size = max(max_tokens // GEMM_ALIGNMENT, 1) * GEMM_ALIGNMENT
        for start in range(0, len(hidden), chunk_size):
            yield slice(start, start + chunk_size)


class _LogProbs(torch.autograd.Function):
    """The head and its vocabulary-parallel softmax as one operation, which saves no logits for backward."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        vocab: Vocabulary,
        temperature: float,
        with_entropy: bool,
    ) -> Tensor:
        local_targets = targets - vocab.start
        owns_target = ((local_targets >= 0) & (local_targets < vocab.size)).float()
        local_targets = local_targets.clamp(0, max(vocab.size - 1, 0))[:, None]

        # `_softmax_statistics` of this rank's shard. These starting values are right for an empty shard.
        statistics = torch.zeros(4, len(hidden), device=hidden.device)
        max_logit, _, _, target_logit = statistics
        max_logit.fill_(torch.finfo(torch.float32).min)
        for chunk in vocab.token_chunks(hidden):
            raw_logits = project(hidden[chunk], weight)[:, : vocab.size]
            statistics[:, chunk] = _softmax_statistics(
                raw_logits, local_targets[chunk], temperature, with_entropy, vocab.softcap
            )
            del raw_logits  # before the next chunk's are made
        target_logit *= owns_target

        # Combine the shards. From here on the four are `[tp, tokens]`, and `shift` rescales each to the global maximum.
        max_logit, sum_exp, sum_exp_logit, target_logit = vocab.mesh.all_gather_tp(statistics).unbind(1)
        global_max = max_logit.amax(0)
        shift = max_logit - global_max
        global_sum_exp = (sum_exp * shift.exp()).sum(0)
        mean_logit = ((sum_exp_logit + sum_exp * shift) * shift.exp()).sum(0) / global_sum_exp  # less the maximum
        log_sum_exp = global_sum_exp.log()
        entropies = log_sum_exp - mean_logit
        log_probs = target_logit.sum(0) - global_max - log_sum_exp

        ctx.save_for_backward(hidden, weight, local_targets, owns_target, global_max + log_sum_exp, entropies)
        ctx.settings = (vocab, temperature, with_entropy)
        return torch.stack([log_probs, entropies if with_entropy else torch.zeros_like(entropies)], 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        hidden, weight, local_targets, owns_target, log_normalizer, entropies = ctx.saved_tensors
        vocab, temperature, with_entropy = ctx.settings
        grad_log_prob, grad_entropy = (grad / temperature).T[:, :, None]
        grad_hidden = torch.zeros_like(hidden)  # this shard's part of it; `Transformer.forward` sums the TP ranks'
        grad_weight = None
        for chunk in vocab.token_chunks(hidden):
            grad_logits = _logits_gradient(
                project(hidden[chunk], weight),
                temperature,
                log_normalizer[chunk, None],
                local_targets[chunk],
                grad_log_prob[chunk],
                owns_target[chunk, None],
                entropy=(entropies[chunk, None], grad_entropy[chunk]) if with_entropy else None,
                softcap=vocab.softcap,
            )
            grad_logits[:, vocab.size :] = 0
            grad_hidden[chunk] = project(grad_logits, weight.T)
            if ctx.needs_input_grad[1]:
                grad_weight = _add_in_fp32(grad_weight, project(grad_logits.T, hidden[chunk].T))
            del grad_logits
        if ctx.needs_input_grad[1] and grad_weight is None:  # there is no token, or this shard is empty
            grad_weight = torch.zeros_like(weight)
        return grad_hidden, None if grad_weight is None else grad_weight.to(weight.dtype), None, None, None, None


def _add_in_fp32(total: Tensor | None, part: Tensor) -> Tensor:
    """Add to a running sum, which is None at first. A sum of one part stays in that part's dtype."""
    return part if total is None else total.float().add_(part)


def _pad_tokens(per_token: Tensor) -> Tensor:
    """Append zeros along the first dimension, up to a number of tokens that suits the device's products."""
    padding = -len(per_token) % token_alignment()
    if not padding:
        return per_token
    return torch.cat([per_token, per_token.new_zeros(padding, *per_token.shape[1:])])


def _from_raw(raw_logits: Tensor, temperature: float, softcap: float | None) -> Tensor:
    """Return logits from raw ones, which it may overwrite. Every log-prob in the library starts here."""
    logits = raw_logits.float()
    if softcap:
        logits = logits.div_(softcap).tanh_().mul_(softcap)
    return logits if temperature == 1 else logits.div_(temperature)


@fused
def _softmax_statistics(
    raw_logits: Tensor, targets: Tensor, temperature: float, entropy: bool, softcap: float | None = None
) -> Tensor:
    """Reduce a shard of the logits to `[4, tokens]`. It may overwrite `raw_logits`.

    With m for the largest logit, the four are m, the sum of exp(logit - m), that sum weighted by (logit - m), and the
    target's logit. The third is zero without `entropy`.
    """
    logits = _from_raw(raw_logits, temperature, softcap)
    max_logit = logits.amax(1)
    target_logit = logits.gather(1, targets)[:, 0]
    logits.sub_(max_logit[:, None])
    exps = logits.exp() if entropy else logits.exp_()
    sum_exp = exps.sum(1)
    sum_exp_logit = exps.mul_(logits).sum(1) if entropy else torch.zeros_like(sum_exp)
    return torch.stack([max_logit, sum_exp, sum_exp_logit, target_logit])


@fused
def _logits_gradient(
    raw_logits: Tensor,
    temperature: float,
    log_normalizer: Tensor,
    targets: Tensor,
    grad_log_prob: Tensor,
    owns_target: Tensor,
    entropy: tuple[Tensor, Tensor] | None,
    softcap: float | None = None,
) -> Tensor:
    """Return the gradient of a shard of the raw logits, which it may overwrite. All other tensors are `[tokens, 1]`.

    `entropy` is the entropies and their gradients, if there are any. Both gradients are divided by the temperature
    already. By a logit of probability p, a log-prob's derivative is [it is the target] - p, and the entropy's is
    -p (log p + entropy).
    """
    logits = _from_raw(raw_logits, temperature, softcap)
    cap_slopes = 1 - (logits * (temperature / softcap)).square() if softcap else None
    log_probs = logits.sub_(log_normalizer)
    if entropy:
        entropies, grad_entropy = entropy
        probs = log_probs.exp()
        grad_logits = log_probs.add_(entropies).mul_(-grad_entropy).sub_(grad_log_prob).mul_(probs)
    else:
        grad_logits = log_probs.exp_().mul_(-grad_log_prob)
    grad_target = grad_log_prob * owns_target
    if torch.compiler.is_compiling():  # a comparison fuses with the rest, where a scatter would not
        is_target = torch.arange(raw_logits.shape[1], device=raw_logits.device) == targets
        grad_logits = grad_logits + is_target * grad_target
    else:
        grad_logits.scatter_add_(1, targets, grad_target)
    if cap_slopes is not None:
        grad_logits *= cap_slopes
    return grad_logits.to(raw_logits.dtype)
