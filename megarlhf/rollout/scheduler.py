"""Continuous batching: which sequences run, and which blocks of the KV cache each one has. No tensors here."""

import math
import sys
from collections import abc, deque
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from megarlhf.data.image_tokens import next_position
from megarlhf.rollout.state_slots import StateMoves, StateSlots

BLOCK_SIZE = 16  # tokens in a block of the KV cache


def blocks_for(num_tokens: int) -> int:
    """Return the number of blocks that hold `num_tokens` tokens."""
    return math.ceil(num_tokens / BLOCK_SIZE)


@dataclass(eq=False)
class Request:
    """A prompt. All but its last token is prefilled, into blocks that all of its sequences read."""

    index: int  # in the whole batch, over all DP ranks
    prompt: abc.Sequence[int]
    noise_counters: tuple[int, int] = (0, 0)  # the step that began its responses, and its number in that step
    blocks: list[int] = field(default_factory=list)

    @property
    def num_prefilled(self) -> int:
        """The number of tokens in the prompt's blocks."""
        return len(self.prompt) - 1

    @cached_property
    def last_position(self) -> int:
        """The position id of the prompt's last token: `num_prefilled`, unless images on a grid take fewer ids."""
        return next_position(self.prompt) - 1


class SequenceId(NamedTuple):
    """Names a sequence on every rank. Ids sort in the order of a rollout's responses."""

    prompt_index: int
    sample_index: int


@dataclass(eq=False)
class Sequence:
    """One response in the making.

    Its own blocks start with the prompt's last token. So decoding never writes to a shared block, and none is copied.
    """

    request: Request
    sample_index: int  # among the `n` responses to its prompt
    tokens: list[int] = field(default_factory=list)  # generated so far, with an episode's replies between its turns
    log_probs: list[float] = field(default_factory=list)  # NaN for the tokens of a reply
    blocks: list[int] = field(default_factory=list)
    state_slot: int | None = None  # while it has blocks, in a model with recurrent layers or sliding windows
    is_state_ahead: bool = False  # a burst has fed its state slot tokens that it did not keep, which cannot be undone
    has_stopped: bool = False  # its last token is an EOS or a stop id, or completes a stop string
    turn_start: int = 0  # the index of the first token after the last reply
    num_unfed: int = 0  # the tokens that a reply has added, and for which the KV cache still lacks as many entries
    suspends_at: int = sys.maxsize  # the length at which a partial rollout leaves it for the next one
    is_suspended: bool = False
    routes: np.ndarray | None = None  # once it has finished, and only if they are recorded; see `KVCache.read_routes`

    @property
    def id(self) -> SequenceId:
        """The numbers of the sequence's prompt and sample, which are the same on every rank."""
        return SequenceId(self.request.index, self.sample_index)

    @property
    def next_input(self) -> int:
        """The token that the next decoding step feeds: the last one generated, or at first the prompt's last."""
        return self.tokens[-1] if self.tokens else self.request.prompt[-1]

    @property
    def current_turn(self) -> list[int]:
        """The tokens since the last reply, which outside an episode is all. Do not change the list."""
        return self.tokens[self.turn_start :] if self.turn_start else self.tokens


class Admitted(NamedTuple):
    """What must be done for the sequences that have just been started, before they decode."""

    # The prompts to prefill, each with those of its sequences that were preempted and whose tokens are recomputed.
    prefills: dict[Request, list[Sequence]]
    state_moves: StateMoves


class Scheduler:
    """Runs sequences first come, first served, and gives them blocks as they grow.

    When no block is free, the newest sequence is preempted: it gives up its blocks, keeps its tokens, and is prefilled
    again later. TP ranks each run a scheduler of their own, and all come to the same decisions.

    Between the turns of an episode a sequence is *paused*. It keeps its blocks, and leaves its place in the batch to
    another. Paused sequences are the first to be preempted.
    """

    def __init__(
        self,
        sequences: list[Sequence],
        num_blocks: int,
        max_tokens: int,
        max_num_seqs: int,
        burst: int,
        num_states: int | None = None,
    ) -> None:
        """`max_tokens` limits a response. `burst` is the most tokens that a sequence gains between two calls.

        `num_states` is the number of state slots, if the model needs one for each sequence that has blocks.
        """
        self._state_slots = None if num_states is None else StateSlots(num_states)
        self.waiting = deque(sequences)
        self.running: list[Sequence] = []
        self.paused: dict[SequenceId, Sequence] = {}
        self.num_preemptions = 0
        self._num_blocks = num_blocks
        self._free_blocks = list(range(num_blocks))
        self._cached_requests: dict[Request, None] = {}  # an ordered set, so that TP ranks free the same blocks
        self._max_tokens = max_tokens
        self._max_num_seqs = max_num_seqs
        self._burst = burst

    @property
    def num_unfinished(self) -> int:
        """The number of sequences that are waiting, running or paused."""
        return len(self.waiting) + len(self.running) + len(self.paused)

    @property
    def decoding(self) -> list[Sequence]:
        """The sequences of the next burst. Resumed ones queue behind them if the batch is full."""
        return self.running[: self._max_num_seqs]

    def extend_running(self) -> None:
        """Give every running sequence the blocks for its next burst, and preempt others until that is possible."""
        while sum(map(self._blocks_missing, self.running)) > len(self._free_blocks):
            self.preempt(self._cached_sequences()[-1])  # the one that was paused last, or else the newest
        for sequence in self.running:
            sequence.blocks += self._allocate(self._blocks_missing(sequence))

    def admit(self, max_prefill_tokens: int) -> Admitted:
        """Start waiting sequences, in order, and return what must be prefilled for them in one forward pass.

        The first prefill may exceed `max_prefill_tokens`. Call this until it returns no prefills.
        """
        prompt_blocks = sum(len(request.blocks) for request in self._cached_requests)
        unreserved_blocks = self._num_blocks - prompt_blocks - sum(map(self._blocks_reserved, self._cached_sequences()))
        state_slots = self._state_slots
        batch: dict[Request, list[Sequence]] = {}
        batch_tokens = 0
        while self.waiting and len(self.running) < self._max_num_seqs and (not state_slots or state_slots.has_free):
            sequence = self.waiting[0]
            request = sequence.request
            new_prompt_blocks = 0 if request in self._cached_requests else blocks_for(request.num_prefilled)
            was_preempted = bool(sequence.tokens)
            needs_prefill = (
                new_prompt_blocks > 0 or was_preempted or (state_slots and state_slots.needs_prefill(request))
            )

            unreserved_blocks -= new_prompt_blocks + self._blocks_reserved(sequence)
            if needs_prefill:
                batch_tokens += len(sequence.tokens)
                if request not in batch:
                    batch_tokens += request.num_prefilled
            if unreserved_blocks < 0 or (batch and batch_tokens > max_prefill_tokens):
                break

            self._cached_requests[request] = None
            request.blocks += self._allocate(new_prompt_blocks)
            sequence.blocks = self._allocate(self._blocks_needed(sequence))
            if state_slots and was_preempted:
                sequence.state_slot = state_slots.allocate()
            elif state_slots:
                sequence.state_slot = state_slots.allocate_with_prompt(request)
            self.running.append(self.waiting.popleft())
            if needs_prefill:
                batch.setdefault(request, [])
            if was_preempted:
                batch[request].append(sequence)
        return Admitted(batch, state_slots.take_moves() if state_slots else StateMoves())

    def take_replies(self, max_prefill_tokens: int) -> list[Sequence]:
        """Return resumed sequences whose replies must be prefilled in one forward pass. Call it like `admit`."""
        batch: list[Sequence] = []
        batch_tokens = 0
        for sequence in self.running:
            batch_tokens += sequence.num_unfed
            if batch and batch_tokens > max_prefill_tokens:
                break
            if sequence.num_unfed:
                batch.append(sequence)
        return batch

    def pause(self, sequences: list[Sequence]) -> None:
        """Take running sequences out of the batch until they are resumed or freed."""
        self.paused |= {sequence.id: sequence for sequence in sequences}
        self._stop_running(sequences)

    def resume(self, sequence: Sequence) -> None:
        """Let a paused sequence run again. One that was preempted meanwhile is the next to be admitted."""
        del self.paused[sequence.id]
        if sequence.blocks:
            self.running.append(sequence)
        else:
            self.waiting.appendleft(sequence)
            self._release([sequence])

    def free(self, sequences: list[Sequence]) -> None:
        """End running or paused sequences, and free their blocks."""
        for sequence in sequences:
            self.paused.pop(sequence.id, None)
        self._stop_running(sequences)
        self._release(sequences)

    def preempt(self, sequence: Sequence) -> None:
        """Take the blocks and the state of a running or paused sequence. If it goes on, it is prefilled again."""
        if sequence.id not in self.paused:
            self.running.remove(sequence)
            self.waiting.appendleft(sequence)
        self._release([sequence])
        self.num_preemptions += 1

    def _cached_sequences(self) -> list[Sequence]:
        """Return the sequences that have blocks: the running ones, and then the paused ones."""
        return [*self.running, *(sequence for sequence in self.paused.values() if sequence.blocks)]

    def _stop_running(self, sequences: list[Sequence]) -> None:
        stopped = set(sequences)
        self.running = [sequence for sequence in self.running if sequence not in stopped]

    def _release(self, sequences: list[Sequence]) -> None:
        """Free the blocks of sequences that are not running.

        A prompt's blocks are freed too, unless a sequence with blocks or the first waiting one reads them.
        """
        for sequence in sequences:
            self._free_blocks += sequence.blocks
            sequence.blocks = []
            if self._state_slots and sequence.state_slot is not None:
                self._state_slots.free(sequence.state_slot)
            sequence.state_slot = None
            sequence.is_state_ahead = False
            sequence.num_unfed = 0  # if it runs again, all of its tokens are prefilled
        requests_in_use = {sequence.request for sequence in self._cached_sequences()}
        if self.waiting:
            requests_in_use.add(self.waiting[0].request)
        for request in [request for request in self._cached_requests if request not in requests_in_use]:
            del self._cached_requests[request]
            self._free_blocks += request.blocks
            request.blocks = []

    def _blocks_needed(self, sequence: Sequence) -> int:
        """Return the number of blocks that a sequence fills by the end of its next burst."""
        return blocks_for(min(len(sequence.tokens) + self._burst, self._max_tokens))

    def _blocks_missing(self, sequence: Sequence) -> int:
        return self._blocks_needed(sequence) - len(sequence.blocks)

    def _blocks_reserved(self, sequence: Sequence) -> int:
        """Return the number of blocks that admission counts for a sequence, which keeps preemptions rare.

        That is at least enough for half of `max_tokens`, the mean length of sequences whose starts are staggered, or
        for all that a partial rollout allows if that is less.
        """
        return max(self._blocks_needed(sequence), blocks_for(min(self._max_tokens // 2, sequence.suspends_at)))

    def _allocate(self, num_blocks: int) -> list[int]:
        return [self._free_blocks.pop() for _ in range(num_blocks)]
