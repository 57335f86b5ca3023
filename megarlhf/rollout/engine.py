"""The hybrid engine's main loop: generation from the actor's own Megatron modules, on all of its ranks."""

from collections import abc
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from megarlhf.data.group import Group, responses_of
from megarlhf.data.response import Response
from megarlhf.engine.packing import balance
from megarlhf.engine.roles import Actor
from megarlhf.errors import SharedError
from megarlhf.models.layers.linear import prepack_for_onednn
from megarlhf.models.transformer import Transformer
from megarlhf.parallel.activity import activity
from megarlhf.parallel.world import world
from megarlhf.rollout.cache_budget import CacheCapacity, fit_cache
from megarlhf.rollout.decoder import BURST, Decoder
from megarlhf.rollout.kv_cache import KVCache
from megarlhf.rollout.model_runner import ModelRunner
from megarlhf.rollout.reshard import Resharder
from megarlhf.rollout.routes import exchange_routes, with_routes
from megarlhf.rollout.sampling import SamplingParams
from megarlhf.rollout.scheduler import Request, Scheduler, Sequence, SequenceId, blocks_for
from megarlhf.rollout.turns import Responder, TurnExchange

Prompts = abc.Sequence[abc.Sequence[int]]
T = TypeVar("T")

# On a CPU, repacking the weights for oneDNN takes about as long as it saves in this many decoding steps.
_MIN_TOKENS_TO_PACK_WEIGHTS = 24


@dataclass(frozen=True)
class Rollout:
    """The responses to a batch of prompts, and what generating them took."""

    groups: list[Group]
    truncated: list[bool]  # for each response: its last turn was cut at the length limit
    reshard_bytes: int  # received, by all ranks together
    full_gather_bytes: int  # what they would receive to hold the whole model each
    preemptions: int
    prefill_tokens: int  # of prompts, of replies, and those that were computed again after a preemption
    idle_seconds: float  # for which a DP rank had nothing to do but wait for replies, on average

    @property
    def log_probs(self) -> Tensor:
        """The sampler's log-probs of all sampled tokens, in one flat tensor."""
        by_response = [response.trained_log_probs() for response in responses_of(self.groups)]
        return torch.from_numpy(np.concatenate(by_response))


class _Counts(NamedTuple):
    """The last fields of a `Rollout`, or one rank's part of them."""

    reshard_bytes: int = 0
    full_gather_bytes: int = 0
    preemptions: int = 0
    prefill_tokens: int = 0
    idle_seconds: float = 0


class _FlatResponses(NamedTuple):
    """All responses end to end, in order of prompt and then sample: the form in which they go from rank to rank."""

    tokens: np.ndarray
    log_probs: np.ndarray
    lengths: list[int]
    truncated: list[bool]
    counts: _Counts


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
    ) -> Rollout:
        """Sample `sampling.n` responses to each prompt. Every rank passes all the prompts and gets all the responses.

        With `record_routes`, the actor's ranks get groups that also say which MoE experts were chosen in their layers.
        With a `responder`, each response is an episode, and the replies between its turns are outside its loss mask.
        """
        routes: list[np.ndarray] = []  # filled on the actor's ranks only: each stage has its own, so none is broadcast
        routes_out = routes if record_routes else None
        flat = self._actor.rank_group.run(lambda: self._generate(prompts, sampling, routes_out, responder))

        starts = np.cumsum(flat.lengths)[:-1]
        responses = [
            _as_response(ids, log_probs, self._actor.progress.updates)
            for ids, log_probs in zip(np.split(flat.tokens, starts), np.split(flat.log_probs, starts), strict=True)
        ]
        groups = []
        for index, prompt in enumerate(prompts):
            samples = slice(index * sampling.n, (index + 1) * sampling.n)
            group = Group(prompt, responses[samples])
            groups.append(with_routes(group, routes[samples]) if routes else group)
        return Rollout(groups, flat.truncated, *flat.counts)

    def _generate(
        self,
        prompts: Prompts,
        sampling: SamplingParams,
        routes_out: list[np.ndarray] | None,
        responder: Responder | None,
    ) -> _FlatResponses:
        """On the actor's ranks: reshard, generate this DP rank's sequences, and gather those of all ranks."""
        mesh = self.resharder.model.mesh
        sequences = sequences_of_dp_rank(prompts, sampling.n, mesh.dp_size, mesh.coords.dp_rank)
        longest_prompt = max(map(len, prompts))
        with self.resharder.resharded() as model, torch.inference_mode():
            counts = self._run_to_completion(
                model, sequences, longest_prompt, sampling, responder, record_routes=routes_out is not None
            )
        if world().device.type == "cuda":
            torch.cuda.empty_cache()  # training would otherwise carve up the KV cache's one large allocation

        # TP ranks have the same sequences. Each sends a share, since an all-gather pads all messages to the longest.
        to_send = sequences[mesh.coords.tp_rank :: mesh.layout.tp]
        tokens = _all_gather_in_order({seq.id: np.array(seq.tokens, np.int32) for seq in to_send})
        log_probs = _all_gather_in_order({seq.id: np.array(seq.log_probs, np.float32) for seq in to_send})
        truncated = _all_gather_in_order({seq.id: not seq.has_stopped for seq in to_send})
        if routes_out is not None:
            local_routes = {seq.id: seq.routes for seq in to_send if seq.routes is not None}
            routes_out += exchange_routes(self._actor.model, local_routes)

        counts = (counts if mesh.is_output_rank else _Counts())._replace(
            reshard_bytes=self.resharder.received_bytes, full_gather_bytes=self.resharder.full_gather_bytes
        )
        totals = _Counts(*map(sum, zip(*world().all_gather(counts), strict=True)))
        lengths = list(map(len, tokens))
        return _FlatResponses(np.concatenate(tokens), np.concatenate(log_probs), lengths, truncated, totals)

    def _run_to_completion(
        self,
        model: Transformer,
        sequences: list[Sequence],
        longest_prompt: int,
        sampling: SamplingParams,
        responder: Responder | None,
        record_routes: bool,
    ) -> _Counts:
        """Generate until all of `sequences` have finished, and return what that took on this DP rank."""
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
                turns.pause(finished)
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


def _as_response(tokens: np.ndarray, log_probs: np.ndarray, policy_version: int) -> Response:
    """Return a finished sequence's response. Its loss mask keeps the sampled tokens: those that have a log-prob."""
    is_sampled = ~np.isnan(log_probs)
    return Response(
        tokens.tolist(),
        loss_mask=None if is_sampled.all() else is_sampled,
        log_probs=log_probs,
        policy_versions=np.where(is_sampled, policy_version, -1).astype(np.int32),
    )


def sequences_of_dp_rank(prompts: Prompts, n: int, dp_size: int, dp_rank: int) -> list[Sequence]:
    """Return one DP rank's share of the `n` sequences of each prompt.

    DP ranks get equally many, give or take one, and prompts of all lengths. Few prompts are split between two ranks.
    """
    partitions = balance([len(prompt) for prompt in prompts], dp_size)
    prompt_order = [prompt_index for partition in partitions for prompt_index in partition]
    total = len(prompt_order) * n
    requests: dict[int, Request] = {}
    sequences = []
    for number in range(total * dp_rank // dp_size, total * (dp_rank + 1) // dp_size):
        prompt_index = prompt_order[number // n]
        if prompt_index not in requests:
            requests[prompt_index] = Request(prompt_index, prompts[prompt_index])
        sequences.append(Sequence(requests[prompt_index], sample_index=number % n))
    return sequences


def _all_gather_in_order(local: dict[SequenceId, T]) -> list[T]:
    """Gather a value for each sequence from all ranks, and return them in order of prompt and then sample."""
    merged: dict[SequenceId, T] = {}
    for rank_values in world().all_gather(local):
        merged.update(rank_values)
    return [merged[seq_id] for seq_id in sorted(merged)]
