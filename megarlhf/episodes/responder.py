"""One rollout's episodes on one rank. Each is a coroutine, in a thread that goes on while the engine decodes."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from queue import Empty, SimpleQueue
from types import TracebackType
from typing import NamedTuple, Self

from megarlhf.data.episode import Episode
from megarlhf.episodes.player import DecodedTurn, EpisodePlayer, SuspendedEpisode, Tally
from megarlhf.models.pretrained import Pretrained
from megarlhf.parallel.activity import activity
from megarlhf.rollout.sampling import SamplingParams
from megarlhf.rollout.scheduler import SequenceId
from megarlhf.rollout.stop_checker import StopChecker
from megarlhf.rollout.turns import Reply, Turn

# Given a sequence, and the function that takes the tokens of each reply to it.
PlayerFactory = Callable[[SequenceId, Callable[[list[int]], None]], EpisodePlayer]


class Played(NamedTuple):
    """An episode as a rollout has left it, and what its calls did."""

    episode: Episode | SuspendedEpisode
    tally: Tally
    why_not_saved: str


class EpisodeResponder:
    """The engine's `Responder`. Leaving its `with` block waits until every environment is closed or pickled.

    The engine's thread decodes tokens with the model's tokenizer. The episodes' thread encodes with a copy of it.
    """

    def __init__(
        self, new_player: PlayerFactory, model: Pretrained, sampling: SamplingParams, calls_time_out: bool
    ) -> None:
        """If `calls_time_out`, waiting for them counts as progress. Else `trainer.timeout` ends a job that hangs."""
        self._new_player = new_player
        self._tokenizer = model.tokenizer
        self._eos_ids = model.eos_ids
        self._stop_checker = StopChecker(model, sampling)
        self._calls_time_out = calls_time_out
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run_loop, name="episodes", daemon=True)
        self._inbox = asyncio.Queue[DecodedTurn | None]()  # None says that the engine has finished
        self._replies = SimpleQueue[Reply]()
        self._players: dict[SequenceId, EpisodePlayer] = {}
        self._main_task = self._loop.create_task(self._dispatch_turns())

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error:
            self._loop.call_soon_threadsafe(self._main_task.cancel)
        else:
            self._loop.call_soon_threadsafe(self._inbox.put_nowait, None)
        with activity.without_timeout() if self._calls_time_out else nullcontext():
            self._thread.join()
        self._loop.close()
        if not error:
            self._raise_any_failure()

    def submit(self, turn: Turn) -> None:
        """Start on the reply to a turn, and return at once."""
        tokens = turn.tokens[:-1] if turn.tokens[-1] in self._eos_ids else turn.tokens
        raw_text = self._tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        decoded = DecodedTurn(turn, self._stop_checker.text_of(turn.tokens), raw_text)
        self._loop.call_soon_threadsafe(self._inbox.put_nowait, decoded)

    def collect(self, timeout: float) -> list[Reply]:
        """Return the replies that are ready, after waiting up to `timeout` seconds for the first."""
        self._raise_any_failure()
        if self._calls_time_out:
            activity.heartbeat()
        replies = []
        with suppress(Empty):
            replies.append(self._replies.get(timeout=timeout))
            while True:
                replies.append(self._replies.get_nowait())
        return replies

    def played(self) -> dict[SequenceId, Played]:
        """Return the episodes that this rank has answered, once the `with` block is left."""
        return {
            sequence_id: Played(player.outcome(self._stop_checker.text_of), player.tally, player.why_not_saved)
            for sequence_id, player in self._players.items()
        }

    def _raise_any_failure(self) -> None:
        """Raise, in the engine's thread, an error that has ended the episodes' thread."""
        if self._main_task.done() and (error := self._main_task.exception()):
            raise error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error

    def _run_loop(self) -> None:
        self._loop.run_until_complete(asyncio.wait([self._main_task]))

    async def _dispatch_turns(self) -> None:
        """Give each turn to its episode's player, which starts with the first one. Then wait for all players."""
        async with asyncio.TaskGroup() as tasks:
            while decoded := await self._inbox.get():
                sequence_id = decoded.turn.sequence_id
                if sequence_id not in self._players:
                    self._players[sequence_id] = self._new_player(sequence_id, self._sender_to(sequence_id))
                    tasks.create_task(self._players[sequence_id].play())
                self._players[sequence_id].turns.put_nowait(decoded)
            for player in self._players.values():  # any that still waits for a turn is suspended
                player.turns.put_nowait(None)

    def _sender_to(self, sequence_id: SequenceId) -> Callable[[list[int]], None]:
        return lambda tokens: self._replies.put(Reply(sequence_id, tokens))
