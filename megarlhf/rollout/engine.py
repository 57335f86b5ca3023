"""The hybrid engine's main loop: generation from the actor's own Megatron modules, on all of its ranks."""

from collections import abc
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megarlhf.data.group import Group, stored_log_probs
from megarlhf.data.response import PolicySpan, Response
from megarlhf.engine.roles import Actor
from megarlhf.errors import SharedError
from megarlhf.models.kernels import compiling_on_cpu
from megarlhf.models.layers.linear import prepack_for_onednn
from megarlhf.models.transformer import Transformer
from megarlhf.parallel.activity import activity
from megarlhf.parallel.world import world
from megarlhf.rollout.cache_budget import CacheCapacity, fit_cache
from megarlhf.rollout.decoder import BURST, Decoder
from megarlhf.rollout.distribution import (
    Prompts,
    SampledSequence,
    deal_sequences,
    gather_sequences,
    sent_by,
    start_sequences,
)
from megarlhf.rollout.drafts import Draft, new_drafts
from megarlhf.rollout.kv_cache import KVCache
from megarlhf.rollout.model_runner import ModelRunner
from megarlhf.rollout.reshard import Resharder
from megarlhf.rollout.routes import exchange_routes, with_routes
from megarlhf.rollout.sampling import SamplingParams
from megarlhf.rollout.scheduler import Request, Scheduler, Sequence, SequenceId, blocks_for
from megarlhf.rollout.turns import Responder, TurnExchange

# On a CPU, repacking the weights for oneDNN takes about as long as it saves in this many decoding steps.
_MIN_TOKENS_TO_PACK_WEIGHTS = 24


@dataclass(frozen=True)
class Rollout:
    """The responses to a batch of prompts, and what generating them took."""

    groups: list[Group]
    truncated: list[bool]  # for each response: its last turn was cut at the length limit
    is_unfinished: list[bool]  # for each response: it has reached its draft's `max_new_tokens`, and is to go on
    reshard_bytes: int  # received, by all ranks together
    full_gather_bytes: int  # what they would receive to hold the whole model each
    preemptions: int
    prefill_tokens: int  # of prompts, of replies, and those that were computed again after a preemption
    idle_seconds: float  # for which a DP rank had nothing to do but wait for replies, on average
    decoding_steps: int  # of the DP rank that took the most

    @property
    def log_probs(self) -> Tensor:
        """The sampler's log-probs of all sampled tokens, in one flat tensor."""
        return torch.from_numpy(stored_log_probs(self.groups))


class _Counts(NamedTuple):
    """The last fields of a `Rollout`, or one rank's part of them."""

    reshard_bytes: int = 0
    full_gather_bytes: int = 0
    preemptions: int = 0
    prefill_tokens: int = 0
    idle_seconds: float = 0
    decoding_steps: int = 0


class HybridEngine:
    """Generates from an actor, at TP and EP sizes of its own. No device memory is kept between calls."""

    def __init__(
        self,
        actor: Actor,
        tp: int,
        gpu_memory_utilization: float,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        ep: int = 1,
    ) -> None:
        """Every rank of the job builds the engine.

        The KV cache takes at most `gpu_memory_utilization` of the memory that is free after the reshard. A DP rank
        decodes at most `max_num_seqs` sequences at a time, and `max_num_batched_tokens` limits a prefill.
        """
        self._actor = actor
        self.resharder = Resharder(actor, tp, ep=ep)
        self._gpu_memory_utilization = gpu_memory_utilization
        self._max_num_seqs = max_num_seqs
        self._max_prefill_tokens = max_num_batched_tokens // ep  # a rank's experts see the tokens of `ep` DP ranks

    def generate(
        self,
        prompts: Prompts,
        sampling: SamplingParams,
        record_routes: bool = False,
        responder: Responder | None = None,
        drafts: abc.Sequence[Draft] | None = None,
    ) -> Rollout:
        """Sample `sampling.n` responses to each prompt. Every rank passes all the prompts and gets all the responses.

        With `record_routes`, the actor's ranks get groups that also say which MoE experts were chosen in their layers.
        With a `responder`, each response is an episode, and the replies between its turns are outside its loss mask.
        With `drafts`, one for each prompt, it goes on with responses that are begun, and may leave some unfinished.
        """
        drafts = drafts or new_drafts(len(prompts), sampling)
        routes: list[np.ndarray] = []  # filled on the actor's ranks only: each stage has its own, so none is broadcast
        routes_out = routes if record_routes else None
        sampled, counts = self._actor.rank_group.run(
            lambda: self._generate(prompts, drafts, sampling, routes_out, responder)
        )

        groups = []
        truncated = []
        is_unfinished = []
        for index, (prompt, draft) in enumerate(zip(prompts, drafts, strict=True)):
            responses = []
            for sample_index in range(sampling.n):
                earlier = draft.responses[sample_index] if draft.responses else Response([])
                sequence = sampled.get(SequenceId(index, sample_index))
                responses.append(_as_response(sequence, earlier, self._actor.progress.updates) if sequence else earlier)
                is_unfinished.append(bool(sequence and sequence.is_suspended))
                is_cut = (
                    not (sequence.has_stopped or sequence.is_suspended) if sequence else draft.truncated[sample_index]
                )
                truncated.append(is_cut)
            group = Group(prompt, responses)
            groups.append(with_routes(group, routes[index * sampling.n :][: sampling.n]) if routes else group)
        return Rollout(groups, truncated, is_unfinished, *counts)

    def _generate(
        self,
        prompts: Prompts,
        drafts: abc.Sequence[Draft],
        sampling: SamplingParams,
        routes_out: list[np.ndarray] | None,
        responder: Responder | None,
    ) -> tuple[dict[SequenceId, SampledSequence], _Counts]:
        """On the actor's ranks: reshard, generate this DP rank's sequences, and gather those of all ranks."""
        mesh = self.resharder.model.mesh
        ids_by_dp_rank = deal_sequences(prompts, drafts, sampling.n, mesh.dp_size)
        sequences = start_sequences(ids_by_dp_rank[mesh.coords.dp_rank], prompts, drafts)
        longest_prompt = max(map(len, prompts))
        with self.resharder.resharded() as model, torch.inference_mode(), compiling_on_cpu(model.compiles):
            counts = self._run_to_completion(
                model, sequences, longest_prompt, sampling, responder, record_routes=routes_out is not None
            )
        if world().device.type == "cuda":
            torch.cuda.empty_cache()  # training would otherwise carve up the KV cache's one large allocation

        sampled = gather_sequences(mesh, ids_by_dp_rank, sequences)
        if routes_out is not None:
            to_send = sequences[sent_by(mesh, mesh.coords.tp_rank)]
            local_routes = {seq.id: seq.routes for seq in to_send if seq.routes is not None}
            routes_out += exchange_routes(self._actor.model, local_routes)

        counts = (counts if mesh.is_output_rank else _Counts())._replace(
            reshard_bytes=self.resharder.received_bytes, full_gather_bytes=self.resharder.full_gather_bytes
        )
        by_rank = world().all_gather(counts)
        totals = _Counts(*map(sum, zip(*by_rank, strict=True)))
        return sampled, totals._replace(decoding_steps=max(of_rank.decoding_steps for of_rank in by_rank))

    def _run_to_completion(
        self,
        model: Transformer,
        sequences: list[Sequence],
        longest_prompt: int,
        sampling: SamplingParams,
        responder: Responder | None,
        record_routes: bool,
    ) -> _Counts:
        """Generate until all `sequences` are finished or suspended, and return what that took on this DP rank."""
        requests = dict.fromkeys(sequence.request for sequence in sequences)
        model_inputs = model.input_builder(request.prompt for request in requests)
        max_blocks_per_seq = blocks_for(longest_prompt - 1) + blocks_for(sampling.max_tokens)
        max_cached_seqs = len(sequences) if responder else min(len(sequences), self._max_num_seqs)
        max_length = longest_prompt + sampling.max_tokens
        usable = CacheCapacity(_usable_blocks(requests, max_cached_seqs, sampling.max_tokens), max_cached_seqs)
        capacity = self._affordable_cache(model, max_length, CacheCapacity(max_blocks_per_seq, 1), usable)
        if sampling.max_tokens >= _MIN_TOKENS_TO_PACK_WEIGHTS:
            prepack_for_onednn(weight for name, weight in model.weights.items() if not model.param_specs[name].experts)

        burst = BURST[world().device.type]
        cache = KVCache(model, capacity, max_length, record_routes)
        runner = ModelRunner(model, cache)
        (max_batch_size,) = model.mesh.max_across_ep(min(len(sequences), self._max_num_seqs))
        decoder = Decoder(runner, sampling, max_batch_size, max_blocks_per_seq)
        num_states = capacity.num_states if cache.has_states else None
        scheduler = Scheduler(
            sequences, capacity.num_blocks, sampling.max_tokens, self._max_num_seqs, burst, num_states
        )
        turns = TurnExchange(responder, scheduler, model.mesh, sampling.max_tokens) if responder else None

        while any(model.mesh.max_across_ep(scheduler.num_unfinished)):
            scheduler.extend_running()
            # Each of these loops goes on until neither this rank nor an EP peer has any more to prefill.
            while runner.prefill(scheduler.admit(self._max_prefill_tokens), model_inputs):
                activity.heartbeat()
            while turns and runner.prefill_replies(scheduler.take_replies(self._max_prefill_tokens)):
                activity.heartbeat()
            batch = scheduler.decoding
            finished = decoder.advance(batch, burst)
            if batch:
                activity.heartbeat()
            cache.read_routes(finished)
            if turns:
                scheduler.free([sequence for sequence in finished if sequence.is_suspended])
                turns.pause([sequence for sequence in finished if not sequence.is_suspended])
            else:
                scheduler.free(finished)
            for sequence in batch:
                if sequence.is_state_ahead:
                    scheduler.preempt(sequence)
            if turns:
                turns.resume_answered(is_idle=not any(model.mesh.max_across_ep(len(batch))))
        return _Counts(
            preemptions=scheduler.num_preemptions,
            prefill_tokens=runner.num_prefilled,
            idle_seconds=turns.idle_seconds / model.mesh.dp_size if turns else 0,
            decoding_steps=decoder.num_steps,
        )

    def _affordable_cache(
        self, model: Transformer, max_length: int, for_one_response: CacheCapacity, usable: CacheCapacity
    ) -> CacheCapacity:
        """Return the KV cache that fits in its memory on every rank. TP ranks must agree, to stay in step."""
        size = model.pretrained.architecture.cache_size(model.mesh.layout.tp, max_length, model.dtype.itemsize)
        budget = int(min(world().all_gather(world().free_memory())) * self._gpu_memory_utilization)
        needed = for_one_response.bytes(size)
        if needed > budget:
            raise SharedError(
                f"The KV cache needs {needed / 2**20:.1f} MiB for one response, and rollout.gpu_memory_utilization="
                f"{self._gpu_memory_utilization} of the free memory is {budget / 2**20:.1f} MiB. "
                "Raise it, or raise rollout.tp, or set actor.offload=true."
            )
        return fit_cache(size, budget, for_one_response, usable)


def _usable_blocks(requests: abc.Iterable[Request], max_cached_seqs: int, max_tokens: int) -> int:
    """Return the most blocks that can be in use: those of `max_cached_seqs` sequences, and of one waiting prompt."""
    prompt_blocks = sorted((blocks_for(request.num_prefilled) for request in requests), reverse=True)
    return sum(prompt_blocks[: max_cached_seqs + 1]) + max_cached_seqs * blocks_for(max_tokens)


def _as_response(sequence: SampledSequence, earlier: Response, policy_version: int) -> Response:
    """Return a sequence's response, which goes on from an `earlier` one."""
    policy_spans = (*earlier.policy_spans, PolicySpan(len(earlier), policy_version))
    return Response.sampled(sequence.tokens, sequence.log_probs, policy_spans)
