"""Partial rollouts: the groups that a step leaves unfinished, and how far the next one takes them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from megarlhf.config.schema import Config
from megarlhf.data.episode import Episode
from megarlhf.data.examples import Example
from megarlhf.data.group import responses_of
from megarlhf.data.order import Batches
from megarlhf.data.response import Response
from megarlhf.episodes.player import SuspendedEpisode
from megarlhf.episodes.runner import EpisodeRunner
from megarlhf.rollout.drafts import Draft
from megarlhf.tasks.batch import Batch, Metrics


@dataclass(frozen=True)
class GroupInProgress:
    """A row of the training data, and what has been sampled for it."""

    dataset_row: int
    example: Example  # as the data has it
    draft: Draft
    episodes: Sequence[Episode | SuspendedEpisode] = ()  # of each response, if they are episodes


class PartialRollouts:
    """Keeps the unfinished groups from step to step. Every rank holds the same, and only counts decide anything here.

    Without `rollout.tokens_per_step` each group is finished in the step that begins it, so there are none.
    """

    def __init__(self, config: Config, batches: Batches, episodes: EpisodeRunner | None) -> None:
        self.unfinished: list[GroupInProgress] = []  # the oldest first
        self._tokens_per_step = config.rollout.tokens_per_step
        self._max_staleness = config.rollout.max_staleness
        self._batches = batches
        self._episodes = episodes
        self._num_begun = 0  # of the present step's groups

    def begin_round(self, prompts: Batch, is_first: bool) -> list[GroupInProgress]:
        """Return the groups of a step's next round of sampling, each with its limit: unfinished ones, and new ones.

        A step's later rounds, which dynamic sampling asks for, have only new groups. The exception is the round that
        takes a run's last rows, which finishes everything.
        """
        step = prompts.step
        is_last = self._batches.has_run_out(step)
        groups = []
        if is_first or is_last:
            groups, self.unfinished = self.unfinished, []
        first_number = 0 if is_first else self._num_begun
        self._num_begun = first_number + len(prompts.examples)
        for number, (row, example) in enumerate(zip(prompts.dataset_rows, prompts.examples, strict=True), first_number):
            groups.append(GroupInProgress(row, example, Draft(step, number)))

        def with_limit(draft: Draft) -> Draft:
            is_due = self._max_staleness is not None and step - draft.step >= self._max_staleness
            return replace(draft, max_new_tokens=None if is_due or is_last else self._tokens_per_step)

        return [replace(group, draft=with_limit(group.draft)) for group in groups]

    def keep(self, group: GroupInProgress) -> None:
        """Keep a group for the next step."""
        responses = [_with_own_arrays(response) for response in group.draft.responses]
        self.unfinished.append(replace(group, draft=replace(group.draft, responses=responses)))

    def discard(self) -> int:
        """Drop the unfinished groups, close their episodes' environments, and return how many groups there were."""
        groups, self.unfinished = self.unfinished, []
        if self._episodes and groups:
            self._episodes.abandon([(group.example.prompt, episode) for group in groups for episode in group.episodes])
        return len(groups)

    def metrics(self, trained: Batch) -> Metrics:
        """Return how many groups a step has trained on and has left, and how old the former were."""
        if not self._tokens_per_step:
            return {}
        metrics: Metrics = {
            "partial/trained_groups": len(trained.examples),
            "partial/unfinished_groups": len(self.unfinished),
        }
        if trained.examples:
            ages = list(map(staleness_of, trained.examples))
            responses = responses_of(trained.groups)
            metrics["partial/staleness/mean"] = fmean(ages)
            metrics["partial/staleness/max"] = max(ages)
            metrics["partial/continued_responses"] = fmean(len(response.policy_spans) > 1 for response in responses)
            metrics["partial/stale_tokens"] = 0.0 if trained.is_stale is None else trained.share.mean(trained.is_stale)
        return metrics


def staleness_of(example: Example) -> int:
    """Return the number of times that a sampled group was left unfinished."""
    return max(len(response.policy_spans) for response in responses_of([example.group])) - 1


def _with_own_arrays(response: Response) -> Response:
    """Return a response that does not keep the arrays of its whole rollout alive."""
    return replace(response, ids=np.array(response.ids), log_probs=np.array(response.log_probs))
