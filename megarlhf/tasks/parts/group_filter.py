"""DAPO's dynamic sampling: drop the groups whose responses all score alike, and sample others in their place."""

import math
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from megarlhf.algorithms.equal_scores import are_equal
from megarlhf.config.schema import Config
from megarlhf.data.examples import Example
from megarlhf.data.order import Batches
from megarlhf.data.table import ExampleTable
from megarlhf.errors import SharedError
from megarlhf.rewards.scoring import OWN_EXTRAS, ScoredBatch
from megarlhf.tasks.batch import Batch, Metrics
from megarlhf.tasks.parts.generator import Generator
from megarlhf.tasks.parts.partial_rollouts import PartialRollouts, staleness_of
from megarlhf.tasks.parts.rewards import RolloutRewards

_FEWEST_BATCHES_WITHOUT_LIMIT = 10  # that `max_num_gen_batches=0` lets a step sample, however small the data is
_MEANS_OF_OTHER_NAMES = ("critic/score/equal_groups", "response_length/clip_ratio")  # the others end in `/mean`


class _ScoredGroup(NamedTuple):
    """A sampled group that the step may train on."""

    number: int  # in the order of sampling, over all of the step's rounds
    dataset_row: int
    example: Example
    scores: Tensor


class _RoundMetrics(NamedTuple):
    """What was logged while one round was sampled and scored."""

    metrics: Metrics
    num_responses: int
    extra_counts: dict[str, int]  # for each of the reward's extras, the number of responses that have it


class GroupFilter:
    """Samples in rounds, until `data.train_batch_size` groups differ in `algorithm.filter_groups.metric`."""

    def __init__(
        self,
        generator: Generator,
        partial_rollouts: PartialRollouts,
        rewards: RolloutRewards,
        train: ExampleTable,
        batches: Batches,
        config: Config,
    ) -> None:
        self._partial_rollouts = partial_rollouts
        self._generator = generator
        self._rewards = rewards
        self._train = train
        self._batches = batches
        self._batch_size = config.data.train_batch_size
        self._metric = config.algorithm.filter_groups.metric
        prompts_without_limit = max(len(train), _FEWEST_BATCHES_WITHOUT_LIMIT * self._batch_size)
        rounds_without_limit = math.ceil(prompts_without_limit / config.prompts_per_round)
        self._max_rounds = config.algorithm.filter_groups.max_num_gen_batches or rounds_without_limit

    def refill(self, first_round: Batch) -> Batch:
        """Return a scored batch of the first groups that differ, from this round of responses and from further ones.

        If the rounds or the data run out, the first of the equal groups fill the batch. The metrics of sampling and
        scoring cover all rounds: those of the kept groups alone would hardly move as the policy improves.

        A group that a partial rollout leaves unfinished keeps its place in the batch. And one that comes from an
        earlier step is never dropped for lack of a place.
        """
        differing: list[_ScoredGroup] = []
        equal: list[_ScoredGroup] = []  # no more than could fill the batch
        rounds = []
        num_sampled = 0
        for batch in self._sample_rounds(first_round):
            scored = self._rewards.score(batch) if batch.examples else ScoredBatch(torch.zeros(0), {})
            rounds.append(_metrics_of_round(batch, scored))
            groups = zip(batch.dataset_rows, batch.examples, scored.scores.split(batch.ragged.group_sizes), strict=True)
            for (row, example, scores), values in zip(groups, self._values_by_group(batch, scored), strict=True):
                group = _ScoredGroup(num_sampled, row, example, scores)
                num_sampled += 1
                if len(values) > 1 and not are_equal(values):
                    differing.append(group)
                elif len(equal) < self._batch_size:
                    equal.append(group)
            num_free_places = max(self._batch_size - len(differing) - len(self._partial_rollouts.unfinished), 0)
            if not num_free_places:
                break

        surplus = differing[self._batch_size :]
        kept_differing = differing[: self._batch_size] + [group for group in surplus if staleness_of(group.example)]
        kept_equal = equal[:num_free_places]
        kept = self._batch_of(sorted(kept_differing + kept_equal, key=lambda group: group.number), first_round)
        kept.metrics.update(_merge_metrics(rounds))
        counts: Metrics = {
            "num_gen_batches": len(rounds),
            "sampled": num_sampled,
            "dropped_equal": num_sampled - len(differing) - len(kept_equal),
            "dropped_surplus": len(differing) - len(kept_differing),
            "kept_equal": len(kept_equal),
            "out_of_rounds": int(bool(kept_equal) and len(rounds) == self._max_rounds),
        }
        if kept.examples:
            counts["kept_score"] = float(torch.cat(kept.scores_by_group()).mean())
        kept.metrics.update({f"filter_groups/{name}": value for name, value in counts.items()})
        return kept

    def _sample_rounds(self, first_round: Batch) -> Iterator[Batch]:
        """Yield the first round, and then sample another for as long as the caller asks and the limits allow."""
        yield first_round
        for _ in range(self._max_rounds - 1):
            rows = self._batches.take_another_round(first_round.step)
            if not rows:
                return
            prompts = Batch([self._train[row] for row in rows], first_round.step, rows)
            yield self._generator.generate(prompts, is_first_round=False)

    def _batch_of(self, groups: list[_ScoredGroup], first_round: Batch) -> Batch:
        """Return the step's batch of these groups, as if they had been sampled together and then scored."""
        batch = first_round.with_examples([group.example for group in groups])
        batch.dataset_rows = [group.dataset_row for group in groups]
        batch.scores = torch.cat([group.scores for group in groups]) if groups else None
        return self._generator.as_sampled(batch)

    def _values_by_group(self, batch: Batch, scored: ScoredBatch) -> list[Tensor]:
        """Return each group's values of the metric. A response that has none, as after a timeout, is left out."""
        if self._metric == "score":
            return list(scored.scores.split(batch.ragged.group_sizes))
        by_response = scored.extras.get(f"reward/{self._metric}", {})
        if self._metric == "acc" and scored.extras.keys() <= OWN_EXTRAS:  # as in verl, a plain number is its accuracy
            by_response = scored.extras.get("reward/function") or dict(enumerate(scored.scores.tolist()))
        num_without_result = sum(scored.metrics.get(f"reward_function/{name}", 0) for name in ("timeouts", "failures"))
        if not by_response and num_without_result < len(scored.scores):
            keys = ["score", *(tag.removeprefix("reward/") for tag in scored.extras)]
            raise SharedError(
                f"algorithm.filter_groups.metric={self._metric}: the reward returned no number under that key for any "
                f"of {len(scored.scores)} responses. Choose from: {', '.join(keys)}."
            )
        values = [by_response.get(index, math.nan) for index in range(len(scored.scores))]
        by_group = torch.tensor(values, dtype=torch.float64).split(batch.ragged.group_sizes)
        return [group[~group.isnan()] for group in by_group]


class NoGroupFilter:
    """Takes the filter's place unless `algorithm.filter_groups.enable` is set."""

    def refill(self, first_round: Batch) -> Batch:
        """Return the batch as it is."""
        return first_round


def _metrics_of_round(batch: Batch, scored: ScoredBatch) -> _RoundMetrics:
    """Return a scored round's metrics, with what is needed to weigh them against another round's."""
    extra_counts = {tag: len(values) for tag, values in scored.extras.items()}
    return _RoundMetrics(batch.metrics | batch.length_metrics(), len(scored.scores), extra_counts)


def _merge_metrics(rounds: list[_RoundMetrics]) -> Metrics:
    """Return the metrics that one round of all the rounds' prompts would have had. Counts and seconds add up."""
    rounds_by_tag = defaultdict(list)
    for logged in rounds:
        for tag in logged.metrics:
            rounds_by_tag[tag].append(logged)

    merged = {}
    for tag, having in rounds_by_tag.items():
        values = [logged.metrics[tag] for logged in having]
        if tag in having[0].extra_counts or tag.endswith("/mean") or tag in _MEANS_OF_OTHER_NAMES:
            counts = [logged.extra_counts.get(tag, logged.num_responses) for logged in having]
            merged[tag] = fmean(values, weights=counts if any(counts) else None)
        elif tag.endswith("/min"):
            merged[tag] = min(values)
        elif tag.endswith("/max"):
            merged[tag] = max(values)
        else:
            merged[tag] = sum(values)
    return merged
