"""One episode, from the model's first turn to its ending."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import NamedTuple

from megarlhf.config.sections.rollout import TOOL_PARSERS, RolloutConfig
from megarlhf.data.episode import Ending, Episode
from megarlhf.data.examples import Prompt
from megarlhf.data.limits import printable
from megarlhf.data.messages import Message, Messages, as_messages
from megarlhf.data.tool_calls import ToolCall, ToolSchema
from megarlhf.episodes.between_turns import BetweenTurns
from megarlhf.episodes.tool_parsers import MalformedCall, ToolParser
from megarlhf.episodes.tool_results import ToolError, error_result
from megarlhf.episodes.workers import EnvFailed, EnvNotPicklable, EpisodeWorkers, SavedWorkers
from megarlhf.rollout.turns import Turn

ENV_FAILURE = "env"  # the key of an environment's failure among `Tally.first_problems`
_MAX_PROBLEM_CHARACTERS = 4000


class DecodedTurn(NamedTuple):
    """A turn of the model's, with its text."""

    turn: Turn
    text: str  # as a reward function would get it
    raw_text: str  # with its special tokens, some of which mark tool calls, but without its EOS


@dataclass(frozen=True)
class Rules:
    """What all episodes of a run have in common."""

    settings: RolloutConfig
    tool_schemas: list[ToolSchema]
    tool_parser: ToolParser | None  # None if there are no tools
    between_turns: BetweenTurns


@dataclass
class Tally:
    """What one episode's calls did, for the metrics and the log."""

    tool_calls: int = 0
    tool_errors: Counter[ToolError] = field(default_factory=Counter)
    cut_results: int = 0
    env_steps: int = 0  # that returned a reply and a reward
    env_failures: int = 0
    seconds_waiting: float = 0
    first_problems: dict[str, str] = field(default_factory=dict)  # a description of one of each kind

    def note_problem(self, kind: str, description: str) -> None:
        """Keep the description of a problem if it is the first of its kind. It may quote what the model wrote."""
        lines = description[-_MAX_PROBLEM_CHARACTERS:].split("\n")  # a traceback's end matters most
        self.first_problems.setdefault(kind, "\n".join(map(printable, lines)))


@dataclass(frozen=True)
class SuspendedEpisode:
    """An episode that a partial rollout has left unfinished, up to its last reply. By default it has had none."""

    messages: Messages = field(default_factory=list)
    turn_lengths: list[int] = field(default_factory=list)
    turn_rewards: list[float] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)
    workers: SavedWorkers = field(default_factory=SavedWorkers)


class EpisodePlayer:
    """Answers the turns of one episode. `play` awaits each from `turns`, and passes the reply's tokens to `send`.

    It goes on from an `earlier` state, whose turns and replies are `tokens`. A turn of None suspends it.
    """

    def __init__(
        self,
        prompt: Prompt,
        rules: Rules,
        workers: EpisodeWorkers,
        send: Callable[[list[int]], None],
        earlier: SuspendedEpisode,
        tokens: list[int],
    ) -> None:
        self.turns = asyncio.Queue[DecodedTurn | None]()
        self.tokens = tokens  # of all turns and replies so far
        self.tally = deepcopy(earlier.tally)
        self.why_not_saved = ""  # if the episode was to be suspended, and its environment could not be pickled
        self._prompt = prompt
        self._rules = rules
        self._workers = workers
        self._send = send
        self._messages = list(earlier.messages)
        self._turn_lengths = list(earlier.turn_lengths)
        self._turn_rewards = list(earlier.turn_rewards)
        self._saved_workers = SavedWorkers()
        self._ending: Ending | None = None

    async def play(self) -> None:
        """Play the episode until it ends or is suspended. Whatever ends it, the environment is closed."""
        try:
            while not self._ending:
                decoded = await self.turns.get()
                if decoded is None:
                    self._saved_workers = await self._workers.save()
                    return
                started = time.perf_counter()
                outcome = await self._answer(decoded)
                self.tally.seconds_waiting += time.perf_counter() - started
                if isinstance(outcome, Ending):
                    self._ending = outcome
                    self._send([])
                else:
                    self.tokens += outcome
                    self._send(outcome)
        except EnvNotPicklable as error:
            self.why_not_saved = str(error)
        finally:
            try:
                await self._workers.close()
            except EnvFailed as error:
                self._note_env_failure(error)

    def outcome(self, text_of: Callable[[list[int]], str]) -> Episode | SuspendedEpisode:
        """Return the episode as `play` has left it. `text_of` decodes the tokens of a finished one."""
        if self._ending:
            return Episode(text_of(self.tokens), self._messages, self._turn_lengths, self._turn_rewards, self._ending)
        return SuspendedEpisode(self._messages, self._turn_lengths, self._turn_rewards, self.tally, self._saved_workers)

    async def _answer(self, decoded: DecodedTurn) -> list[int] | Ending:
        """Return the tokens that lie between a turn and the next, or else why there is no next."""
        turn = decoded.turn
        calls = self._record_turn(decoded)
        limit = self._limit_reached(turn)
        try:
            if calls:
                if limit:  # the model could not read their results
                    return limit
                replies = [await self._call_tool(call) for call in calls]
            elif self._rules.settings.env:
                reply = await self._step_env(decoded.text)
                if reply is None:
                    return Ending.LENGTH if turn.is_cut else Ending.ENV_DONE
                if limit:
                    return limit
                replies = [{"role": "user", "content": reply}]
            else:
                return Ending.LENGTH if turn.is_cut else Ending.ANSWERED
        except EnvFailed as error:
            self._note_env_failure(error)
            return Ending.ENV_ERROR

        conversation = [*as_messages(self._prompt.content), *self._messages]
        variables = self._prompt.template_variables
        tokens = self._rules.between_turns.encode(conversation, turn.tokens[-1], replies, variables)
        if len(tokens) >= turn.tokens_left:
            return Ending.LENGTH
        self._messages += replies
        return tokens

    def _record_turn(self, decoded: DecodedTurn) -> list[ToolCall | MalformedCall]:
        """Add a turn to the episode, and return its tool calls. A turn that was cut has none."""
        message: Message = {"role": "assistant", "content": decoded.text}
        calls: list[ToolCall | MalformedCall] = []
        if self._rules.tool_parser and not decoded.turn.is_cut:
            starts_in_reasoning = self._rules.between_turns.opens_reasoning(self.tokens or self._prompt.ids)
            parsed = self._rules.tool_parser.parse(decoded.raw_text, self._rules.tool_schemas, starts_in_reasoning)
            # A call keeps any id that the model gave it.
            calls = [
                call if isinstance(call, MalformedCall) else {"id": f"call{number:05}", **call}
                for number, call in enumerate(parsed.calls, self.tally.tool_calls + 1)
            ]
            if well_formed := [call for call in calls if not isinstance(call, MalformedCall)]:
                message |= {"content": parsed.content, "tool_calls": well_formed}
        self.tokens += decoded.turn.tokens
        self._messages.append(message)
        self._turn_lengths.append(len(decoded.turn.tokens))
        self._turn_rewards.append(0.0)
        return calls

    def _limit_reached(self, turn: Turn) -> Ending | None:
        """Return the limit that allows no turn after this one, if any does."""
        if turn.is_cut:
            return Ending.LENGTH
        if len(self._turn_lengths) >= (self._rules.settings.max_turns or math.inf):
            return Ending.MAX_TURNS
        return None if turn.tokens_left else Ending.LENGTH

    async def _call_tool(self, call: ToolCall | MalformedCall) -> Message:
        """Make one call, count it, and return the tool message with its result or its error."""
        self.tally.tool_calls += 1
        message: Message = {"role": "tool"}
        if isinstance(call, MalformedCall):
            max_length = self._rules.settings.max_tool_response_length
            result = error_result(ToolError.MALFORMED, f"malformed tool call: {call.reason}", max_length)
            if self._rules.settings.tool_parser not in TOOL_PARSERS:  # the fault may be that of the user's parser
                self.tally.note_problem("call that rollout.tool_parser could not read", call.reason)
        else:
            message |= {"name": call["function"]["name"], "tool_call_id": call["id"]}
            result = await self._workers.call_tool(message["name"], call["function"]["arguments"])

        self.tally.cut_results += result.was_cut
        if result.error:
            self.tally.tool_errors[result.error] += 1
        if result.error in (ToolError.EXCEPTION, ToolError.TIMEOUT, ToolError.CRASH):  # the others are the model's
            self.tally.note_problem(f"{result.error} in the tool {message['name']}", result.details or result.text)
        return message | {"content": result.text}

    async def _step_env(self, text: str) -> str | None:
        """Give a turn to the environment, keep its reward, and return its reply."""
        reply, self._turn_rewards[-1] = await self._workers.step(text)
        self.tally.env_steps += 1
        return reply

    def _note_env_failure(self, error: EnvFailed) -> None:
        self.tally.env_failures += 1
        self.tally.note_problem(ENV_FAILURE, str(error))
