"""The engine's side of episodes: it hands each finished turn to a responder, and decodes others until the reply."""

import math
import time
from typing import NamedTuple, Protocol

from megarlhf.parallel.mesh import Mesh
from megarlhf.rollout.scheduler import Scheduler, Sequence, SequenceId

# How long an idle engine waits for a reply before it looks whether an EP peer has got one, and needs its experts.
_IDLE_SECONDS = 0.05


class Turn(NamedTuple):
    """A turn that the model has just finished."""

    sequence_id: SequenceId
    tokens: list[int]
    is_cut: bool  # by the length limit
    tokens_left: int  # that the response may still gain


class Reply(NamedTuple):
    """What follows a turn: the tokens up to the next one, fewer than its `tokens_left`, or none to end the response."""

    sequence_id: SequenceId
    tokens: list[int]


class Responder(Protocol):
    """Gives exactly one reply to each turn, whenever that is ready. Only one rank of a TP group gets the turns."""

    def submit(self, turn: Turn) -> None:
        """Start on the reply to a turn, and return at once."""

    def collect(self, timeout: float) -> list[Reply]:
        """Return the replies that are ready, after waiting up to `timeout` seconds for the first."""


class TurnExchange:
    """Pauses a DP rank's sequences between their turns, and resumes them with their replies.

    One rank of the TP group talks to the responder, so that a tool runs once, and it tells the others what has come.
    When a reply comes decides which sequences share a batch, and so at most the rounding of their logits.
    """

    def __init__(self, responder: Responder, scheduler: Scheduler, mesh: Mesh, max_tokens: int) -> None:
        self.idle_seconds = 0.0  # for which there was nothing to do but wait for replies
        self._responder = responder if mesh.tp_group.rank() == 0 else None
        self._scheduler = scheduler
        self._mesh = mesh
        self._max_tokens = max_tokens

    def pause(self, sequences: list[Sequence]) -> None:
        """Hand over the turns that these sequences have just finished."""
        self._scheduler.pause(sequences)
        if not self._responder:
            return
        for sequence in sequences:
            tokens_left = self._max_tokens - len(sequence.tokens)
            is_cut = not sequence.has_stopped
            self._responder.submit(Turn(sequence.id, list(sequence.current_turn), is_cut, tokens_left))

    def resume_answered(self, is_idle: bool) -> None:
        """Resume or end each paused sequence whose reply is ready. An idle engine waits a little for one."""
        if not self._scheduler.paused:
            return
        started = time.perf_counter()
        replies = self._responder.collect(_IDLE_SECONDS if is_idle else 0) if self._responder else []
        replies = self._mesh.broadcast_tp(replies)
        if is_idle:
            self.idle_seconds += time.perf_counter() - started

        answered = [(self._scheduler.paused[reply.sequence_id], reply.tokens) for reply in replies]
        for sequence, tokens in answered:
            if tokens:
                _start_next_turn(sequence, tokens)
        self._scheduler.free([sequence for sequence, tokens in answered if not tokens or sequence.is_suspended])
        for sequence, tokens in answered:
            if tokens and not sequence.is_suspended:
                self._scheduler.resume(sequence)


def _start_next_turn(sequence: Sequence, reply: list[int]) -> None:
    """Append a reply's tokens to a sequence. The model has not sampled them, so they have no log-probs."""
    sequence.tokens += reply
    sequence.log_probs += [math.nan] * len(reply)
    sequence.num_unfed = len(reply)
    sequence.turn_start = len(sequence.tokens)
    sequence.has_stopped = False
    sequence.suspends_at += len(reply)  # only sampled tokens count towards it
    sequence.is_suspended = len(sequence.tokens) == sequence.suspends_at
