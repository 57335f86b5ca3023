"""A run's episodes: their tools and environment are checked once, and then each rollout is played and gathered."""

import asyncio
import copy
import logging
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from megarlhf.config.schema import Config
from megarlhf.data.chat_template import ChatTemplate
from megarlhf.data.episode import Episode
from megarlhf.data.examples import Prompt
from megarlhf.data.response import Response
from megarlhf.data.reward_columns import RewardColumns
from megarlhf.data.tool_calls import ToolSchema
from megarlhf.episodes.between_turns import BetweenTurns
from megarlhf.episodes.metrics import episode_metrics
from megarlhf.episodes.player import ENV_FAILURE, EpisodePlayer, Rules, SuspendedEpisode
from megarlhf.episodes.responder import EpisodeResponder, Played
from megarlhf.episodes.tool_parsers import ToolParser, find_tool_parser
from megarlhf.episodes.workers import PICKLING_ADVICE, EpisodeWorkers, Workers, run_in_own_loop
from megarlhf.errors import SharedError, UserError
from megarlhf.models.pretrained import Pretrained
from megarlhf.parallel.activity import activity
from megarlhf.parallel.world import world
from megarlhf.rollout.drafts import Draft, last_turn_start
from megarlhf.rollout.engine import HybridEngine, Rollout
from megarlhf.rollout.sampling import SamplingParams
from megarlhf.rollout.scheduler import SequenceId

log = logging.getLogger(__name__)


class EpisodeRollout(NamedTuple):
    """A rollout whose responses are episodes."""

    rollout: Rollout
    episodes: list[Episode | SuspendedEpisode]  # in the order of its responses
    metrics: dict[str, float]


class EpisodeRunner:
    """Plays episodes with `rollout.tools` and `rollout.env`. Every rank builds it, and calls its methods."""

    def __init__(self, config: Config, model: Pretrained, first_row: RewardColumns) -> None:
        """Import and check the user's files. An environment whose instances list its tools is made for `first_row`."""
        self._settings = config.rollout
        self._model = model
        self._num_failed_in_a_row = 0  # of the last episodes, whose environments never worked
        self._reported_problems: set[str] = set()
        not_tools = tuple(filter(None, (config.reward.function, config.reward.judge, config.rollout.tool_parser)))
        with activity.without_timeout():  # the files may load a model
            self._workers = world().sync_errors(lambda: Workers(config.rollout, not_tools))
            schemas = world().on_rank_zero(
                lambda: self._workers.tool_schemas(first_row.ground_truth, first_row.extra_info)
            )
            if config.rollout.env and config.rollout.tokens_per_step:
                check = self._workers.check_env_can_be_pickled
                world().on_rank_zero(lambda: check(first_row.ground_truth, first_row.extra_info))
            self._rules = world().sync_errors(lambda: self._make_rules(schemas))
        self._announce(config)

    @property
    def tool_schemas(self) -> list[ToolSchema]:
        """The schemas of the file's tools and of the environment's, for the prompts."""
        return self._rules.tool_schemas

    def play(
        self,
        engine: HybridEngine,
        prompts: Sequence[Prompt],
        sampling: SamplingParams,
        record_routes: bool,
        drafts: Sequence[Draft],
        earlier: Sequence[Sequence[Episode | SuspendedEpisode]],
    ) -> EpisodeRollout:
        """Play `sampling.n` episodes from each prompt. Every rank passes all the prompts and gets all the episodes.

        `earlier` has each prompt's episodes as the last rollout left them, or none if they are still to begin.
        """
        episodes = {
            SequenceId(index, sample_index): of_prompt[sample_index] if of_prompt else SuspendedEpisode()
            for index, of_prompt in enumerate(earlier)
            for sample_index in range(sampling.n)
        }

        def new_player(sequence_id: SequenceId, send: Callable[[list[int]], None]) -> EpisodePlayer:
            prompt = prompts[sequence_id.prompt_index]
            draft = drafts[sequence_id.prompt_index]
            suspended = episodes[sequence_id]
            assert isinstance(suspended, SuspendedEpisode)
            response = draft.responses[sequence_id.sample_index] if draft.responses else Response([])
            seed = zlib.crc32(repr((sampling.seed, draft.step, draft.number, sequence_id.sample_index)).encode())
            workers = self._workers_of(prompt, seed, suspended)
            return EpisodePlayer(prompt, self._rules, workers, send, suspended, response[: last_turn_start(response)])

        calls_time_out = self._settings.tool_timeout is not None
        with EpisodeResponder(new_player, self._model, sampling, calls_time_out) as responder:
            rollout = engine.generate([prompt.ids for prompt in prompts], sampling, record_routes, responder, drafts)
        by_id = {key: value for of_rank in world().all_gather(responder.played()) for key, value in of_rank.items()}
        played = [by_id[sequence_id] for sequence_id in sorted(by_id)]
        episodes |= {sequence_id: one.episode for sequence_id, one in by_id.items()}
        played_prompts = [prompts[sequence_id.prompt_index] for sequence_id in sorted(by_id)]
        self._report_problems(played, played_prompts, batch_size=len(episodes))
        return EpisodeRollout(rollout, list(episodes.values()), episode_metrics(played, rollout, self._rules))

    def abandon(self, episodes: Sequence[tuple[Prompt, Episode | SuspendedEpisode]]) -> None:
        """Close the environments of those episodes that are suspended, and will never go on. The ranks share that."""
        if not self._settings.env:
            return

        async def close_all(share: Sequence[tuple[Prompt, Episode | SuspendedEpisode]]) -> list[BaseException | None]:
            workers = [self._workers_of(prompt, 0, one) for prompt, one in share if isinstance(one, SuspendedEpisode)]
            return await asyncio.gather(*(each.close() for each in workers), return_exceptions=True)

        with activity.without_timeout():
            errors = filter(None, run_in_own_loop(close_all(episodes[world().rank :: world().size])))
            failures = [failure for of_rank in world().all_gather(list(map(str, errors))) for failure in of_rank]
        if failures:
            log.warning(
                "%d environments of unfinished episodes failed to close. The first: %s", len(failures), failures[0]
            )

    def _workers_of(self, prompt: Prompt, seed: int, episode: SuspendedEpisode) -> EpisodeWorkers:
        offered = prompt.template_variables.get("tools") if self.tool_schemas else None
        return self._workers.for_episode(
            prompt.ground_truth, prompt.extra_info, seed, self.tool_schemas, offered, episode.workers
        )

    def _announce(self, config: Config) -> None:
        """Say which tools there are, and in what the run's episodes will differ from what its user may expect."""
        rules = self._rules
        if rules.tool_parser:
            names = ", ".join(schema["function"]["name"] for schema in rules.tool_schemas)
            log.info("Tools: %s. Their calls are parsed as %s.", names, rules.tool_parser.name)
        if rules.tool_parser and self._settings.max_turns == 1:
            log.warning("With rollout.max_turns=1 no tool is ever run: the model needs a second turn to read a result.")
        if rules.between_turns.strips_reasoning(config.data.chat_template_kwargs or {}):
            message = (
                "The chat template strips earlier turns' reasoning after a user's reply. In an episode it stays in the "
                "context, since sampled tokens are never rewritten."
            )
            if self._settings.env:
                log.warning("%s Serve the model with a template that keeps it too.", message)
            else:  # without an environment, no user replies
                log.info("%s", message)

    def _make_rules(self, schemas: list[ToolSchema]) -> Rules:
        """Check that the chat template can write the run's episodes, and return what their players share."""
        if not self._model.tokenizer.chat_template:
            raise UserError(
                "rollout.tools and rollout.env need a chat template, and the model's tokenizer has none. Set "
                "model.chat_template."
            )
        tokenizer = copy.deepcopy(self._model.tokenizer)  # encoding changes its state, and runs in another thread
        between_turns = BetweenTurns(tokenizer, self._model.eos_ids)
        between_turns.check(with_tools=bool(schemas), with_env=bool(self._settings.env))
        parser = self._find_parser(ChatTemplate.of(tokenizer)) if schemas else None
        return Rules(self._settings, schemas, parser, between_turns)

    def _find_parser(self, template: ChatTemplate) -> ToolParser:
        """Return the parser of `rollout.tool_parser`, and warn if the model will not be shown its tools."""
        parser = find_tool_parser(self._settings.tool_parser, template)
        if not template.writes_tool_schemas:
            log.warning(
                "The chat template leaves out the tools' schemas, so the prompts must describe the tools themselves. "
                "Or set model.chat_template to one that writes them."
            )
        return parser

    def _report_problems(self, played: list[Played], prompts: list[Prompt], batch_size: int) -> None:
        """Log the first problem of each kind in the user's code. Refuse to go on if no environment worked at all."""
        for one, prompt in zip(played, prompts, strict=True):
            if one.why_not_saved:
                raise SharedError(f"On {prompt.origin}: {one.why_not_saved}\n{PICKLING_ADVICE}")
        tallies = [one.tally for one in played]
        # Partial rollouts end only some of a batch's episodes at a time, so the count goes on from one to the next.
        ended = [
            (one.tally, prompt) for one, prompt in zip(played, prompts, strict=True) if isinstance(one.episode, Episode)
        ]
        has_worked = any(tally.env_steps for tally in tallies) or not all(tally.env_failures for tally, _ in ended)
        self._num_failed_in_a_row = 0 if has_worked else self._num_failed_in_a_row + len(ended)
        if ended and self._num_failed_in_a_row >= batch_size:
            tally, prompt = ended[0]
            raise SharedError(
                f"rollout.env={self._settings.env} failed in all {self._num_failed_in_a_row} episodes, before any "
                f"reward. On {prompt.origin}: {tally.first_problems[ENV_FAILURE]}"
            )
        for tally, prompt in zip(tallies, prompts, strict=True):
            for kind, description in tally.first_problems.items():
                if kind in self._reported_problems:
                    continue
                self._reported_problems.add(kind)
                if kind == ENV_FAILURE:
                    subject = "The environment failed, which is counted in episodes/env_failures"
                else:
                    subject = f"The model was told of a first {kind}, which is counted in tools/errors"
                log.warning("%s. This is said once. On %s: %s", subject, prompt.origin, description)
