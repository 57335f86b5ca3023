"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024). Each value head has a matrix S, and for each token:

    S *= exp(log_decay)
    S += outer(key, beta * (value - key @ S))      the token's *correction* of what S holds for its key
    output = query @ S

Queries and keys are first scaled to length 1, and the queries are divided by the root of their size. The matrices are
`[sequences, key heads, value heads of each, key_dim, value_dim]`, in fp32.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megarlhf.models.layers.recurrence import Runs, at_least_fp32
from megarlhf.parallel.device import to_device

CHUNK_SIZE = 64  # tokens whose corrections are solved for together
_NORM_EPS = 1e-6  # added to a query's or a key's squared length
# A decay below this counts as zero. Products of smaller ones are subnormal, which slows a CPU down many times.
_LEAST_DECAY = 1e-15


class DeltaInputs(NamedTuple):
    """The rule's inputs, each of which starts with `[tokens, key heads]`."""

    query: Tensor  # then `[key_dim]`
    key: Tensor
    value: Tensor  # then `[value heads of each, value_dim]`, like the output
    log_decay: Tensor  # then `[value heads of each]`, in fp32
    beta: Tensor


class _Chunks(NamedTuple):
    """Runs, padded to whole chunks. All first chunks come first, then all second ones, the longest run's in front."""

    size: int
    counts: list[int]  # how many runs have a first chunk, a second one, and so on
    places: Tensor  # of each token, among those of all chunks
    longest_first: Tensor  # the runs' indices in that order
    inverse_order: Tensor


def delta_rule_step(inputs: DeltaInputs, matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Apply the rule to one token of each sequence. Return the outputs, and the matrices, which it changes in place."""
    query, key = (states[:, :, None, None] for states in _normalized_query_and_key(inputs))
    decay = inputs.log_decay.exp()[..., None, None]
    # The matrices are nearly all of the memory traffic, so one product reads them for both the key and the query.
    by_key, by_query = (decay * (torch.cat([key, query], 3) @ matrices)).chunk(2, 3)
    correction = inputs.beta[..., None, None] * (inputs.value[..., None, :] - by_key)
    output = by_query + (query * key).sum(4, keepdim=True) * correction
    return output[..., 0, :].to(inputs.value.dtype), matrices.mul_(decay).addcmul_(key.mT, correction)


def delta_rule(inputs: DeltaInputs, matrices: Tensor, runs: Runs) -> tuple[Tensor, Tensor]:
    """Apply the rule to some runs of tokens, each from its own matrices. Return the outputs and the final matrices.

    A token's correction is linear in the earlier ones and in S. So within a chunk, the corrections solve a triangular
    system, whose inverse is found for all chunks at once. Only S then passes from one chunk to the next.
    """
    chunks = runs.derived(_chunks_of)
    query, key = (_into_chunks(states[:, :, None], chunks) for states in _normalized_query_and_key(inputs))
    value = _into_chunks(at_least_fp32(inputs.value), chunks)
    # In a chunk's padding all of these are zero, so that S passes through it unchanged.
    log_decay = _into_chunks(inputs.log_decay[..., None], chunks)
    beta = _into_chunks(inputs.beta[..., None], chunks)

    decay_since_start = _decay_of(log_decay.cumsum(3))
    # From token j to token i. A difference of cumulative sums would lose the digits of a small decay after a large one.
    decay_between = _decay_of(log_decay.expand(-1, -1, -1, -1, chunks.size).tril(-1).cumsum(3)).tril()
    # The decays only scale the system's rows and columns, so it is inverted without them.
    identity = torch.eye(chunks.size, dtype=key.dtype, device=key.device)
    inverse = torch.linalg.solve_triangular(beta * (key @ key.mT), identity, upper=False, unitriangular=True)

    per_chunk = (
        query,
        key,
        value,
        inverse * beta.mT * decay_between,
        (query @ key.mT) * decay_between,
        decay_since_start,
        decay_between[..., -1:, :].mT,
    )
    matrices = matrices.to(key.dtype).index_select(0, chunks.longest_first)
    final_matrices = []
    outputs = []
    for parts in zip(*(tensor.split(chunks.counts) for tensor in per_chunk), strict=True):
        query, key, value, errors_to_corrections, scores, decay_since_start, decay_to_end = parts
        if len(key) < len(matrices):  # some runs have ended
            matrices, ended = matrices.split([len(key), len(matrices) - len(key)])
            final_matrices.append(ended)
        corrections = errors_to_corrections @ value.addcmul(decay_since_start, key @ matrices, value=-1)
        outputs.append((scores @ corrections).addcmul_(decay_since_start, query @ matrices))
        matrices = (key.mT @ (decay_to_end * corrections)).addcmul_(decay_since_start[..., -1:, :], matrices)

    output = torch.cat(outputs).permute(0, 3, 1, 2, 4).flatten(0, 1).index_select(0, chunks.places)
    matrices = torch.cat([matrices, *reversed(final_matrices)]).index_select(0, chunks.inverse_order)
    return output.to(inputs.value.dtype), matrices


def _decay_of(log_decay: Tensor) -> Tensor:
    """Return the exponential, with zero for what is below `_LEAST_DECAY`."""
    return F.threshold(log_decay.clamp(min=math.log(_LEAST_DECAY) - 1).exp(), _LEAST_DECAY, 0)


def _normalized_query_and_key(inputs: DeltaInputs) -> tuple[Tensor, Tensor]:
    query, key = at_least_fp32(inputs.query), at_least_fp32(inputs.key)
    query_scale, key_scale = (torch.rsqrt(states.square().sum(-1, keepdim=True) + _NORM_EPS) for states in (query, key))
    return query * (query_scale / math.sqrt(query.shape[-1])), key * key_scale


def _into_chunks(per_token: Tensor, chunks: _Chunks) -> Tensor:
    """Turn `[tokens, key heads, value heads, width]` into `[chunks, key heads, value heads, chunk size, width]`."""
    padded = per_token.new_zeros(sum(chunks.counts) * chunks.size, *per_token.shape[1:])
    padded = padded.index_copy(0, chunks.places, per_token)
    return padded.unflatten(0, (-1, chunks.size)).permute(0, 2, 3, 1, 4).contiguous()


def _chunks_of(lengths: list[int]) -> _Chunks:
    size = min(CHUNK_SIZE, max(lengths))
    longest_first = np.argsort(np.negative(lengths), kind="stable")
    rank_of_run = longest_first.argsort()
    chunk_in_run, offset = np.divmod(np.concatenate([np.arange(length) for length in lengths]), size)
    counts = np.bincount(chunk_in_run[offset == 0])
    chunk = (counts.cumsum() - counts)[chunk_in_run] + np.repeat(rank_of_run, lengths)
    places = chunk * size + offset
    return _Chunks(size, counts.tolist(), to_device(places), to_device(longest_first), to_device(rank_of_run))
