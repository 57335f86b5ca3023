"""The model's forward passes in generation, prefill and decode, which write to the KV cache and read from it."""

import math
from collections import abc
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megarlhf.engine.packing import MicroBatch
from megarlhf.models.kernels import is_on
from megarlhf.models.layers.attention import Attend
from megarlhf.models.layers.attention_options import AttentionOptions, explicit_attention
from megarlhf.models.layers.recurrence import PackedScan, Recurrence, Scan, Tensors
from megarlhf.models.layers.segments import Segment
from megarlhf.models.transformer import InputBuilder, Transformer
from megarlhf.parallel.device import to_device, token_alignment
from megarlhf.parallel.layout import round_up
from megarlhf.rollout.compiled_layers import CompiledLayers
from megarlhf.rollout.cpu_attention import SparseAttention
from megarlhf.rollout.decode_state import DecodeState
from megarlhf.rollout.kv_cache import KVCache, ring_slots_of, slots_of
from megarlhf.rollout.reply_attention import ReplyAttention, ReplyContext
from megarlhf.rollout.scheduler import Admitted, Sequence

# All but cuDNN's, which builds a plan for each new shape; in decoding, the shape changes at nearly every token.
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Writes(NamedTuple):
    """Where a pass's keys and values go: its token `token_indices[i]` is written to `slots[i]`."""

    token_indices: Tensor | slice
    slots: Tensor


class _PrefilledState(NamedTuple):
    """A prompt, or one with a preempted response, whose state a prefill leaves in a slot."""

    state_slot: int
    token_indices: list[int]  # of all of its tokens, in the micro-batch


class ModelRunner:
    """Runs the generation model against a KV cache. DP ranks that share experts must run every pass together."""

    def __init__(self, model: Transformer, cache: KVCache) -> None:
        self.model = model
        self.cache = cache
        self.num_prefilled = 0  # the tokens of all prefills so far, without padding
        self._compiled_layers = CompiledLayers(model, cache)

    def prefill(self, admitted: Admitted, model_inputs: InputBuilder) -> bool:
        """Fill the KV cache for prompts and preempted sequences, in one packed micro-batch. Nothing is sampled.

        Return whether a pass was run. A rank with an empty batch still runs one if an EP peer has something to prefill.
        """
        prefills, state_moves = admitted
        micro_batch = MicroBatch.with_shared_prefix([request.prompt[:-1] for request in prefills])
        # A prefix that all prompts share is computed once, and written to each prompt's blocks.
        token_indices: list[int] = []
        slots: list[int] = []
        states: list[_PrefilledState] = []
        for request, preempted in prefills.items():
            prompt = micro_batch.add_prompt(request.prompt[:-1])
            whole_prompt = [*range(micro_batch.shared_prefix_length), *prompt]
            token_indices += whole_prompt
            slots += slots_of(request.blocks, request.num_prefilled)
            if request in state_moves.prompt_slots:
                states.append(_PrefilledState(state_moves.prompt_slots[request], whole_prompt))
            for sequence in preempted:
                response = micro_batch.add_response([request.prompt[-1], *sequence.tokens[:-1]], prompt)
                token_indices += response
                slots += slots_of(sequence.blocks, len(sequence.tokens))
                if sequence.state_slot is not None:
                    states.append(_PrefilledState(sequence.state_slot, [*whole_prompt, *response]))
        self.cache.clear_states([state.state_slot for state in states if not state.token_indices])
        states = [state for state in states if state.token_indices]

        (padded_length,) = self.model.mesh.max_across_ep(round_up(micro_batch.num_tokens, token_alignment()))
        if padded_length:
            self.num_prefilled += micro_batch.num_tokens
            micro_batch.append([0] * (padded_length - micro_batch.num_tokens))
            block_writes = _Writes(to_device(token_indices, torch.long), to_device(slots, torch.long))
            inputs = model_inputs(micro_batch, slice(None))
            inputs["scan"] = self._prefill_scan(micro_batch.segments, states)
            self.model(**inputs, **self._cache_writers(block_writes, lambda window: _ring_writes(states, window)))
        self.cache.copy_states(state_moves.copies)
        return bool(padded_length)

    def prefill_replies(self, sequences: list[Sequence]) -> bool:
        """Extend the KV cache of episodes by their replies, which attend to what it already holds.

        As for a prompt, the last token is left for decoding. In its place comes the last token of the turn before,
        which was sampled and not yet fed. Return whether a pass was run, as `prefill` does.
        """
        tokens: list[int] = []
        positions: list[int] = []
        new_slots: list[int] = []
        contexts = []
        for sequence in sequences:
            request = sequence.request
            end = len(sequence.tokens)
            start = end - sequence.num_unfed
            own_slots = slots_of(sequence.blocks, end)
            tokens += sequence.tokens[start - 1 : end - 1]
            positions += range(request.last_position + start, request.last_position + end)
            new_slots += own_slots[start:]
            all_slots = slots_of(request.blocks, request.num_prefilled) + own_slots
            contexts.append(ReplyContext(all_slots, sequence.num_unfed, self.state_slot_of(sequence)))
            sequence.num_unfed = 0

        (padded_length,) = self.model.mesh.max_across_ep(round_up(len(tokens), token_alignment()))
        if not padded_length:
            return False
        self.num_prefilled += len(tokens)
        padding = [0] * (padded_length - len(tokens))
        block_writes = _Writes(slice(len(tokens)), to_device(new_slots, torch.long))
        with sdpa_kernel(_SDPA_BACKENDS):
            self.model(
                to_device(tokens + padding),
                to_device(positions + padding),
                attend=ReplyAttention(self.cache, contexts),
                scan=self._reply_scan(contexts, len(padding)),
                from_cache=True,
                # A reply may overwrite what its own first tokens read in a ring, so its attention writes there, later.
                **self._cache_writers(block_writes, ring_writes=None),
            )
        return True

    def decode(self, state: DecodeState) -> Tensor:
        """Feed each sequence its token, and return the hidden states, `[num_seqs, hidden_size]`.

        Nothing here depends on a value in host memory, so a CUDA graph can capture it.
        """
        reads_in_place = is_on("paged_attention", self.model.dtype)
        attention_over = self._paged_attention if reads_in_place else self._gathered_attention

        @cache
        def attention_for(window: int | None) -> Attend:
            return attention_over(state.in_ring(window) if window else state)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            return attention_for(self.cache.kv_specs[layer].window)(layer, query, key, value, options)

        def scan(layer: int, recurrence: Recurrence, inputs: Tensors, weights: Tensors) -> Tensor:
            output, new_states = recurrence.step(inputs, weights, self.cache.read_states(layer, state.state_slots))
            self.cache.write_states(layer, state.state_slots, new_states)
            return output

        writers = self._cache_writers(
            _Writes(slice(None), state.slot_mapping()),
            lambda window: _Writes(slice(None), state.ring_slot_mapping(window)),
        )
        positions = state.first_position + state.num_generated
        with sdpa_kernel(_SDPA_BACKENDS), self._compiled_layers.for_step(state, positions) as compiled:
            return self.model(
                state.tokens, positions, attend=attend, scan=scan, from_cache=True, compiled_layers=compiled, **writers
            )

    def state_slot_of(self, sequence: Sequence) -> int:
        """Return a running sequence's state slot, or the null slot in a model that has no states."""
        return self.cache.null_state_slot if sequence.state_slot is None else sequence.state_slot

    def _cache_writers(self, block_writes: _Writes, ring_writes: Callable[[int], _Writes] | None) -> dict[str, Any]:
        """Return the callbacks through which the layers write a pass's tokens. `ring_writes` takes a layer's window."""
        ep_group = self.model.mesh.ep_group
        writes_by_window: dict[int | None, _Writes] = {None: block_writes}

        def write_kv(layer: int, *keys_and_values: Tensor) -> None:
            window = self.cache.kv_specs[layer].window
            if window and window not in writes_by_window:
                if not ring_writes:
                    return
                writes_by_window[window] = ring_writes(window)
            token_indices, slots = writes_by_window[window]
            self.cache.write_kv(layer, slots, torch.stack(keys_and_values)[:, token_indices])

        def record_route(layer: int, scores: Tensor, experts: Tensor) -> tuple[Tensor, Tensor]:
            local_experts = experts.chunk(ep_group.size())[ep_group.rank()]  # the router sees all EP ranks' tokens
            self.cache.write_routes(layer, block_writes.slots, local_experts[block_writes.token_indices])
            return scores, experts

        return {"write_kv": write_kv, "route": record_route if self.cache.records_routes else None}

    def _prefill_scan(self, segments: abc.Sequence[Segment], states: list[_PrefilledState]) -> Scan:
        """Return a prefill's scan, which starts from nothing, and leaves `states` in their slots."""
        packed = PackedScan(segments)

        @cache
        def runs_and_slots() -> Tensor:
            runs = [packed.run_ending_at(state.token_indices[-1] + 1) for state in states]
            return to_device([runs, [state.state_slot for state in states]], torch.long)

        def scan(layer: int, recurrence: Recurrence, inputs: Tensors, weights: Tensors) -> Tensor:
            output, states_by_depth = packed.run(recurrence, inputs, weights)
            runs, state_slots = runs_and_slots()
            final_states = (torch.cat(tensors).index_select(0, runs) for tensors in zip(*states_by_depth, strict=True))
            self.cache.write_states(layer, state_slots, final_states)
            return output

        return scan

    def _reply_scan(self, contexts: list[ReplyContext], num_padding: int) -> Scan:
        """Return the scan of some replies, each of which goes on from the state in its sequence's slot."""
        lengths = [context.num_new for context in contexts]
        slots = [context.state_slot for context in contexts]
        if num_padding:
            lengths.append(num_padding)
            slots.append(self.cache.null_state_slot)
        packed = PackedScan([Segment(length) for length in lengths])
        state_slots = to_device(slots)

        def scan(layer: int, recurrence: Recurrence, inputs: Tensors, weights: Tensors) -> Tensor:
            output, (final_states,) = packed.run(
                recurrence, inputs, weights, self.cache.read_states(layer, state_slots)
            )
            self.cache.write_states(layer, state_slots, final_states)
            return output

        return scan

    # A layer writes its key and value to the cache before it attends, so these all ignore `key` and `value`.

    def _paged_attention(self, state: DecodeState) -> Attend:
        """Return attention that reads the cache's blocks where they lie."""
        if state.tokens.is_cuda:
            return self._triton_attention(state)
        return self._sparse_attention(state)

    def _triton_attention(self, state: DecodeState) -> Attend:
        """Return paged attention for a GPU."""
        from megarlhf.rollout.paged_attention import paged_attention  # it imports Triton

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            tables = state.num_prefilled, state.num_generated, state.block_table
            rope_dim = self.cache.kv_specs[layer].key_only_dim
            return paged_attention(query, self.cache.kv[layer], *tables, rope_dim, options)

        return attend

    def _sparse_attention(self, state: DecodeState) -> Attend:
        """Return paged attention for a CPU."""

        @cache
        def attention_for(num_heads: int, num_kv_heads: int, num_blocks: int) -> SparseAttention:
            return SparseAttention(
                state.slots(), state.visible(), num_heads, num_kv_heads, num_blocks * state.block_size
            )

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            kv_cache = self.cache.kv[layer]
            return attention_for(query.shape[1], *kv_cache.shape[1:3])(query, kv_cache, options)

        return attend

    def _gathered_attention(self, state: DecodeState) -> Attend:
        """Return the reference implementation: copy each sequence's blocks together, and mask the unused slots."""
        blocks = state.block_table.flatten()
        visible = state.visible()
        mask = torch.zeros_like(visible, dtype=self.model.dtype).masked_fill_(~visible, -math.inf)[None, :, None]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            gathered = self.cache.kv[layer].index_select(2, blocks).unflatten(2, state.block_table.shape).flatten(3, 4)
            keys = gathered[0]
            values = gathered[-1]
            if not options.has_plain_softmax:
                by_sequence = query[:, :, None], keys.transpose(0, 1), values.transpose(0, 1)
                return explicit_attention(*by_sequence, visible[:, None, None], options)[:, :, 0]
            # To SDPA, the KV heads are the batch, the sequences are the heads, and the query heads that share a KV
            # head are the queries.
            queries = query.unflatten(1, (len(keys), -1)).transpose(0, 1)
            return F.scaled_dot_product_attention(queries, keys, values, mask).transpose(0, 1).flatten(1, 2)

        return attend


def _ring_writes(states: list[_PrefilledState], window: int) -> _Writes:
    """Return the writes by which a prefill leaves each sequence's last tokens in a layer with a sliding window."""
    token_indices: list[int] = []
    slots: list[int] = []
    for state_slot, indices in states:
        token_indices += indices[-window:]
        slots += ring_slots_of(state_slot, window, range(len(indices))[-window:])
    return _Writes(to_device(token_indices, torch.long), to_device(slots, torch.long))
