"""Dealing a rollout's sequences out to the DP ranks, and gathering from all ranks what they have sampled."""

from collections import abc
from typing import NamedTuple

import numpy as np

from megarlhf.engine.packing import balance
from megarlhf.parallel.mesh import Mesh
from megarlhf.parallel.world import world
from megarlhf.rollout.drafts import Draft, last_turn_start
from megarlhf.rollout.scheduler import Request, Sequence, SequenceId

Prompts = abc.Sequence[abc.Sequence[int]]


class SampledSequence(NamedTuple):
    """A sequence at the end of a rollout, in the form in which every rank holds it: 8 bytes for each token."""

    tokens: np.ndarray
    log_probs: np.ndarray
    has_stopped: bool
    is_suspended: bool


def deal_sequences(prompts: Prompts, drafts: abc.Sequence[Draft], n: int, dp_size: int) -> list[list[SequenceId]]:
    """Return the sequences that each DP rank samples.

    DP ranks get equally many, give or take one, and contexts of all lengths. Few prompts are split between two ranks.
    """
    lengths = [
        len(prompt) + max(map(len, draft.responses), default=0) for prompt, draft in zip(prompts, drafts, strict=True)
    ]
    in_order = [
        SequenceId(prompt_index, sample_index)
        for partition in balance(lengths, dp_size)
        for prompt_index in partition
        for sample_index in drafts[prompt_index].samples_to_extend(n)
    ]
    total = len(in_order)
    return [in_order[total * dp_rank // dp_size : total * (dp_rank + 1) // dp_size] for dp_rank in range(dp_size)]


def start_sequences(ids: list[SequenceId], prompts: Prompts, drafts: abc.Sequence[Draft]) -> list[Sequence]:
    """Return some sequences, each with the tokens that its draft has. The scheduler prefills those again."""
    requests: dict[int, Request] = {}
    sequences = []
    for prompt_index, sample_index in ids:
        draft = drafts[prompt_index]
        if prompt_index not in requests:
            requests[prompt_index] = Request(prompt_index, prompts[prompt_index], (draft.step, draft.number))
        sequence = Sequence(requests[prompt_index], sample_index)
        if draft.responses:
            response = draft.responses[sample_index]
            assert response.log_probs is not None
            sequence.tokens = list(response)
            sequence.log_probs = response.log_probs.tolist()
            sequence.turn_start = last_turn_start(response)
        if draft.max_new_tokens:
            sequence.suspends_at = len(sequence.tokens) + draft.max_new_tokens
        sequences.append(sequence)
    return sequences


def sent_by(mesh: Mesh, tp_rank: int) -> slice:
    """Return which of a DP rank's sequences one of its TP ranks sends. All of them have the same."""
    return slice(tp_rank, None, mesh.layout.tp)


def gather_sequences(
    mesh: Mesh, ids_by_dp_rank: list[list[SequenceId]], own: list[Sequence]
) -> dict[SequenceId, SampledSequence]:
    """Give each of the mesh's ranks all sequences. Their arrays are views into a few large ones."""
    own = own[sent_by(mesh, mesh.coords.tp_rank)]
    headers = world().all_gather([(len(seq.tokens), seq.has_stopped, seq.is_suspended) for seq in own])
    totals = [sum(length for length, _, _ in of_rank) for of_rank in headers]

    def gather(lists: list[list[int]] | list[list[float]], dtype: type) -> list[np.ndarray]:
        arrays: list[np.ndarray] = [np.fromiter(values, dtype, len(values)) for values in lists]
        return world().all_gather_arrays(np.concatenate([np.zeros(0, dtype), *arrays]), totals)

    tokens = gather([seq.tokens for seq in own], np.int32)
    log_probs = gather([seq.log_probs for seq in own], np.float32)
    gathered = {}
    for rank, coords in enumerate(mesh.all_coords):
        start = 0
        ids = ids_by_dp_rank[coords.dp_rank][sent_by(mesh, coords.tp_rank)]
        for sequence_id, (length, *flags) in zip(ids, headers[rank], strict=True):
            span = slice(start, start + length)
            gathered[sequence_id] = SampledSequence(tokens[rank][span], log_probs[rank][span], *flags)
            start += length
    return gathered
