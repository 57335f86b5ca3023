"""Gumbel-max sampling over a vocabulary that is sharded across TP ranks.

Add independent Gumbel noise to each logit, and the argmax is a sample from the softmax. Here the noise is a hash of
seed, step, prompt, sample, position and token id. So no token depends on the layout or on what else is in the batch,
and each TP rank takes the argmax of its own shard: ranks exchange four numbers a token instead of their logits.

Top-p needs no sort. A winner outside the nucleus is rejected, with every token that is no likelier, and the same noise
decides again among the rest.
"""

import math
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megarlhf.models.kernels import fused, is_fusing
from megarlhf.models.layers.lm_head import Vocabulary

_NOISE_CHUNK = {"cpu": 2**17, "cuda": 2**25}  # elements of noise made at a time; on a CPU, what stays in its cache
_TOP_P_FAILURE_RATE = 1e-6  # about how often a fixed number of rounds may end with a rejected token

# SplitMix64's constants (Steele, Lea and Flood, 2014), as signed integers.
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - 2**64
_SECOND_MULTIPLIER = 0x94D049BB133111EB - 2**64


@dataclass(frozen=True)
class SamplingParams:
    """How to sample a batch. The names are vLLM's, but for `step` and `first_prompt`."""

    n: int  # responses to each prompt
    max_tokens: int  # of a response
    temperature: float = 1.0  # 0 is greedy
    top_k: int = -1  # -1 is off
    top_p: float = 1.0
    seed: int = 0
    step: int = 0  # of training; like the seed, it selects the noise
    stop: tuple[str, ...] = ()  # a response ends with the token that completes one of these in its text
    stop_token_ids: tuple[int, ...] = ()  # and with any of these, as with an EOS
    first_prompt: int = 0  # the number that the noise gives the batch's first prompt, if the batch continues another


class SampledTokens(NamedTuple):
    """One token for each sequence. All TP ranks get the same."""

    tokens: Tensor
    log_probs: Tensor  # in the whole softmax at the sampling temperature, before top-k and top-p
    accepted: Tensor  # False where top-p ran out of rounds: that token is outside the nucleus, and must be dropped


class _Winners(NamedTuple):
    """The token with the highest score of all TP ranks, for each sequence."""

    tokens: Tensor
    logits: Tensor
    log_normalizers: Tensor  # `[tp, num_seqs]`: the logsumexp of each rank's logits


def sample_tokens(
    logits: Tensor, keys: Tensor, vocab: Vocabulary, sampling: SamplingParams, exact_top_p: bool = True
) -> SampledTokens:
    """Sample from this rank's logits, `[num_seqs, vocab.size]`, which are already divided by the temperature.

    `keys` has one noise key for each sequence. With `exact_top_p`, rejection goes on until every token is accepted,
    and the host waits for the device in each round. Without it the host never waits: the number of rounds is fixed,
    and about one token in a million is left unaccepted.
    """
    if not vocab.size:  # this rank has only padding; one column that never wins keeps it in step with the others
        logits = F.pad(logits, (0, 1), value=-math.inf)

    greedy = not sampling.temperature
    if greedy:
        scores = logits
        log_normalizer = logits.logsumexp(1)
    else:
        scores, log_normalizer = _perturb_in_chunks(logits, keys, vocab)
        if sampling.top_k > 0:
            logits = _mask_below_top_k(logits, vocab, sampling.top_k)
            scores.masked_fill_(logits.isneginf(), -math.inf)

    rejected = torch.zeros_like(keys, dtype=torch.bool)
    for _ in count() if exact_top_p else range(_top_p_rounds(sampling.top_p)):
        winners = _argmax_across_tp(scores, logits, log_normalizer, vocab)
        if sampling.top_p == 1 or greedy:
            break
        rejected = _probability_above(logits, winners.logits, vocab) >= sampling.top_p
        if exact_top_p and not rejected.any():
            break
        scores.masked_fill_(rejected[:, None] & (logits <= winners.logits[:, None]), -math.inf)
    return SampledTokens(winners.tokens, winners.logits - winners.log_normalizers.logsumexp(0), ~rejected)


def noise_keys(counters: Tensor) -> Tensor:
    """Hash each row of a matrix of integers to one 64-bit key."""
    keys = torch.zeros_like(counters[:, 0])
    for column in counters.T:
        keys = _mix(keys + (column + 1) * _GOLDEN_GAMMA)
    return keys


def gumbel(keys: Tensor, token_ids: Tensor) -> Tensor:
    """Return standard Gumbel noise, `[keys, token_ids]`, in which an entry depends only on its key and its token id."""
    bits = _mix(keys[:, None] + (token_ids + 1) * _GOLDEN_GAMMA).bitwise_and_(2**62 - 1).bitwise_or_(1)
    uniform = bits.float().mul_(2.0**-62).clamp_(max=1 - 2.0**-24)
    # This is -log(-log(1 - u)). Large noise so comes from u near zero, where a float is finest, and very rare tokens
    # keep their true odds.
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _mix(bits: Tensor) -> Tensor:
    """Apply SplitMix64's finalizer in place."""
    _xor_shift(bits, 30).mul_(_FIRST_MULTIPLIER)
    _xor_shift(bits, 27).mul_(_SECOND_MULTIPLIER)
    return _xor_shift(bits, 31)


def _xor_shift(bits: Tensor, shift: int) -> Tensor:
    return bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (64 - shift) - 1))  # `>>` alone would copy the sign


@fused
def _perturb(logits: Tensor, keys: Tensor, token_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits plus their noise, and the logsumexp of the logits."""
    return gumbel(keys, token_ids).add_(logits), logits.logsumexp(1)


def _perturb_in_chunks(logits: Tensor, keys: Tensor, vocab: Vocabulary) -> tuple[Tensor, Tensor]:
    """Call `_perturb` on a few sequences at a time, which bounds its temporaries. Compiled, it has none."""
    token_ids = torch.arange(vocab.start, vocab.start + logits.shape[1], device=logits.device)
    chunk_size = len(logits) if is_fusing() else max(_NOISE_CHUNK[logits.device.type] // len(token_ids), 1)
    chunks = [
        _perturb(chunk_logits, chunk_keys, token_ids)
        for chunk_logits, chunk_keys in zip(logits.split(chunk_size), keys.split(chunk_size), strict=True)
    ]
    if len(chunks) == 1:
        return chunks[0]
    scores, log_normalizers = zip(*chunks, strict=True)
    return torch.cat(scores), torch.cat(log_normalizers)


def _argmax_across_tp(scores: Tensor, logits: Tensor, log_normalizer: Tensor, vocab: Vocabulary) -> _Winners:
    """Find each sequence's highest score in the whole vocabulary, with one all-gather. The lowest id wins a tie."""
    local_score, local_index = scores.max(1)
    local_token = (local_index + vocab.start).float()
    local_logit = logits.gather(1, local_index[:, None])[:, 0]
    gathered = vocab.mesh.all_gather_tp(torch.stack([local_score, local_token, local_logit, log_normalizer]))

    rank_scores, rank_tokens, rank_logits, log_normalizers = gathered.unbind(1)  # `[tp, num_seqs]` each
    best_rank = rank_tokens.masked_fill(rank_scores < rank_scores.amax(0), math.inf).argmin(0, keepdim=True)
    return _Winners(rank_tokens.gather(0, best_rank)[0].long(), rank_logits.gather(0, best_rank)[0], log_normalizers)


@cache
def _top_p_rounds(top_p: float) -> int:
    """Return the rounds after which top-p has almost surely accepted a token.

    The number of rejections is at most that of a Poisson distribution with the mean ln(1 / top_p).
    """
    mean = -math.log(top_p)
    return next(rounds for rounds in count(1) if mean**rounds / math.factorial(rounds) < _TOP_P_FAILURE_RATE)


def _mask_below_top_k(logits: Tensor, vocab: Vocabulary, top_k: int) -> Tensor:
    """Return the logits, with those below the k-th largest of the whole vocabulary at minus infinity."""
    top_k = min(top_k, vocab.total)
    local_top = logits.topk(min(top_k, logits.shape[1])).values
    gathered = vocab.mesh.all_gather_tp(F.pad(local_top, (0, top_k - local_top.shape[1]), value=-math.inf))
    threshold = gathered.transpose(0, 1).flatten(1).topk(top_k).values[:, -1:]
    return logits.masked_fill(logits < threshold, -math.inf)


def _probability_above(logits: Tensor, threshold: Tensor, vocab: Vocabulary) -> Tensor:
    """Return the probability of all the tokens, on any TP rank, whose logits exceed each sequence's `threshold`."""
    log_above, log_total = vocab.mesh.all_gather_tp(_log_masses(logits, threshold)).logsumexp(0)
    return (log_above - log_total).exp()


@fused
def _log_masses(logits: Tensor, threshold: Tensor) -> Tensor:
    """Return `[2, num_seqs]`: the logsumexp of this rank's logits above `threshold`, and that of all of them."""
    above = logits.masked_fill(logits <= threshold[:, None], -math.inf)
    return torch.stack([above.logsumexp(1), logits.logsumexp(1)])
