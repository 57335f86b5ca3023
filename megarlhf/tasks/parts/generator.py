"""The part that samples responses from the actor, through the hybrid engine."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from megarlhf.data.episode import Ending, Episode
from megarlhf.data.examples import Example
from megarlhf.data.group import Group, responses_of
from megarlhf.data.lazy_list import LazyList
from megarlhf.engine.roles import Actor
from megarlhf.episodes.player import SuspendedEpisode
from megarlhf.episodes.runner import EpisodeRunner
from megarlhf.monitoring.speed import timed
from megarlhf.parallel.world import world
from megarlhf.rollout.drafts import new_drafts
from megarlhf.rollout.engine import HybridEngine, Rollout
from megarlhf.rollout.sampling import SamplingParams
from megarlhf.rollout.stop_checker import StopChecker
from megarlhf.tasks.batch import Batch, Metrics
from megarlhf.tasks.parts.partial_rollouts import GroupInProgress, PartialRollouts


class Sampled(NamedTuple):
    """Examples with freshly sampled responses."""

    examples: list[Example]
    rollout: Rollout
    episode_metrics: Metrics  # empty unless the responses are episodes


class Generator:
    """Turns prompts into examples with sampled responses, as token ids and as text. With `episodes`, it plays those."""

    def __init__(
        self,
        actor: Actor,
        engine: HybridEngine,
        sampling: SamplingParams,
        episodes: EpisodeRunner | None = None,
        partial_rollouts: PartialRollouts | None = None,
        reads_all_texts: bool = True,
    ) -> None:
        """Training needs `partial_rollouts`. Unless it `reads_all_texts` on some rank, a rank decodes what it reads."""
        self.engine = engine
        self.sampling = sampling
        self._actor = actor
        self._episodes = episodes
        self._partial_rollouts = partial_rollouts
        self._reads_all_texts = reads_all_texts

    def generate(self, prompts: Batch, is_first_round: bool = True) -> Batch:
        """Sample `rollout.n` responses to each prompt, and return a batch of them with their `rollout_log_probs`.

        With partial rollouts it also goes on with earlier steps' groups, and the batch has those that are now whole,
        which may be none.
        """
        assert self._partial_rollouts
        with timed(prompts.metrics, "gen"):
            groups = self._partial_rollouts.begin_round(prompts, is_first_round)
            groups, rollout, episode_metrics = self._extend(groups, self.sampling, self._actor.replays_routing)
            whole = [(group, tokens) for group, tokens in zip(groups, rollout.groups, strict=True) if _is_whole(group)]
            examples = self._as_examples(whole, self.sampling, self._reads_all_texts)
            for group in groups:
                if not _is_whole(group):
                    self._partial_rollouts.keep(group)
        batch = self.as_sampled(
            Batch(examples, prompts.step, [group.dataset_row for group, _ in whole], prompts.metrics)
        )
        batch.metrics["reshard/bytes"] = rollout.reshard_bytes
        batch.metrics["reshard/full_gather_bytes"] = rollout.full_gather_bytes
        batch.metrics["perf/preemptions"] = rollout.preemptions
        batch.metrics["perf/decoding_steps"] = rollout.decoding_steps
        batch.metrics.update(episode_metrics)
        return batch

    def as_sampled(self, batch: Batch) -> Batch:
        """Fill in what a batch of the actor's own responses has from the sampler, and return it."""
        progress = self._actor.progress
        batch.is_sampled = True
        batch.rollout_log_probs = batch.stored_log_probs()
        first_versions = (response.policy_spans[0].version for response in responses_of(batch.groups))
        if not progress.untrained and any(version < progress.updates for version in first_versions):
            batch.is_stale = batch.stored_policy_versions() < progress.updates
        return batch

    def sample(self, examples: list[Example], sampling: SamplingParams) -> Sampled:
        """Return the examples with `sampling.n` fresh, whole responses each, in place of any logged ones."""
        drafts = new_drafts(len(examples), sampling)
        groups = [GroupInProgress(row, *new) for row, new in enumerate(zip(examples, drafts, strict=True))]
        groups, rollout, metrics = self._extend(groups, sampling, record_routes=False)
        whole = list(zip(groups, rollout.groups, strict=True))
        return Sampled(self._as_examples(whole, sampling, with_all_texts=True), rollout, metrics)

    def _extend(
        self, groups: list[GroupInProgress], sampling: SamplingParams, record_routes: bool
    ) -> tuple[list[GroupInProgress], Rollout, Metrics]:
        """Run one rollout. Return the groups as it leaves them, the rollout itself, and the metrics of its episodes."""
        prompts = [group.example.prompt for group in groups]
        drafts = [group.draft for group in groups]
        episodes: list[Episode | SuspendedEpisode] = []
        metrics: Metrics = {}
        if self._episodes:
            earlier = [group.episodes for group in groups]
            rollout, episodes, metrics = self._episodes.play(
                self.engine, prompts, sampling, record_routes, drafts, earlier
            )
            truncated = [isinstance(episode, Episode) and episode.ending == Ending.LENGTH for episode in episodes]
        else:
            rollout = self.engine.generate([prompt.ids for prompt in prompts], sampling, record_routes, drafts=drafts)
            truncated = rollout.truncated

        extended = []
        for index, (group, tokens) in enumerate(zip(groups, rollout.groups, strict=True)):
            own = slice(index * sampling.n, (index + 1) * sampling.n)
            draft = replace(
                group.draft,
                responses=responses_of([tokens]),
                truncated=truncated[own],
                is_unfinished=rollout.is_unfinished[own],
            )
            extended.append(replace(group, draft=draft, episodes=episodes[own]))
        return extended, rollout, metrics

    def _as_examples(
        self, whole: list[tuple[GroupInProgress, Group]], sampling: SamplingParams, with_all_texts: bool
    ) -> list[Example]:
        """Return whole groups as examples. A response's text has any stop string, and no EOS."""
        stop_checker = StopChecker(self._actor.pretrained, sampling)
        responses = [response for group, _ in whole for response in group.draft.responses]
        texts: Sequence[str] = LazyList(len(responses), lambda number: stop_checker.text_of(responses[number].tokens))
        if with_all_texts and not self._episodes:
            texts = world().map_sharded(list, texts)  # each rank decodes a share

        examples = []
        for index, (group, tokens) in enumerate(whole):
            episodes = [episode for episode in group.episodes if isinstance(episode, Episode)]
            own_texts = [episode.text for episode in episodes] or _window(texts, index * sampling.n, sampling.n)
            prompt, references = group.example.prompt, group.example.references
            examples.append(
                Example(prompt, tokens, references, own_texts, list(group.draft.truncated), episodes=episodes)
            )
        return examples


def _is_whole(group: GroupInProgress) -> bool:
    return not any(group.draft.is_unfinished)


def _window(texts: Sequence[str], start: int, length: int) -> Sequence[str]:
    """Return a slice of some texts, without decoding any that are still to be decoded."""
    if isinstance(texts, LazyList):
        return LazyList(length, lambda index: texts[start + index])
    return texts[start : start + length]
