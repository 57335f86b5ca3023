"""Scoring a batch: first by the function and the model, then by the manager. Every rank gets all the rewards."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from statistics import mean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megarlhf.data.episode import conversation_of, num_turns_of, text_of
from megarlhf.data.examples import Example
from megarlhf.data.images import DecodedImages
from megarlhf.data.lazy_list import LazyList
from megarlhf.errors import UserError, about
from megarlhf.parallel.activity import activity
from megarlhf.parallel.rank_group import RankGroup
from megarlhf.parallel.world import world
from megarlhf.rewards.function import FunctionScorer
from megarlhf.rewards.judge import Judge
from megarlhf.rewards.managers import ManagerAndPenalty, RankingManager, ResponseGroup, SumManager
from megarlhf.rewards.results import CheckedScore, LeftOutExtras, ScoreDict, check_score
from megarlhf.rewards.scorer import PromptAndResponse, Scorer, source_is_file_name
from megarlhf.user_code.imports import exits_as_errors
from megarlhf.user_code.values import short_repr

_MANAGER = "The reward manager"  # as messages name it
_OVERLONG_REWARD = "reward/overlong_reward"  # these two are named after verl's extras
_IS_OVERLONG = "reward/overlong"
# The extras that a run adds itself. Any other is a key that the reward returned.
OWN_EXTRAS = frozenset({"reward/function", "reward/model", "reward/env", _OVERLONG_REWARD, _IS_OVERLONG})

# Each response's score from the "function" and from the "model", of those that the run has.
_ScoresByScorer = dict[str, list[ScoreDict]]
# From a group's index in the batch, and the group, to what a manager returns for it. That is not checked yet.
_GroupRewards = Callable[[int, ResponseGroup], Any]


class PlacedScorer(NamedTuple):
    """A reward model's scorer, and the ranks that hold the model. Only those ranks call `score`."""

    rank_group: RankGroup
    score: Scorer


@dataclass(frozen=True)
class ScoredBatch:
    """The rewards of a batch's responses, before any KL penalty, and what is logged about them."""

    scores: Tensor  # one for each response, group after group; float64, on the CPU
    metrics: dict[str, float]  # the mean of each extra, and the counts of timeouts and failures
    extras: dict[str, dict[int, float]] = field(default_factory=dict)  # by metric, then by the response's index

    def by_source(self, examples: Sequence[Example]) -> dict[str, float]:
        """Return the mean score, the mean extras and the number of responses for each `data_source` in the batch."""
        sources = [prompt.data_source for prompt, _ in _prompts_and_responses(examples)]
        if source_is_file_name(examples[0].prompt) and len(set(sources)) == 1:
            return {}
        values_by_tag = defaultdict(list)
        for tag, values in {"score": dict(enumerate(self.scores.tolist())), **self.extras}.items():
            for index, value in values.items():
                values_by_tag[f"{tag}/{sources[index]}"].append(value)
        counts = {f"responses/{source}": count for source, count in Counter(sources).items()}
        return {tag: mean(values) for tag, values in values_by_tag.items()} | counts


class Rewards:
    """A run's scorers and its reward manager. Every rank calls each method, with the same examples."""

    def __init__(
        self,
        manager_and_penalty: ManagerAndPenalty,
        function: FunctionScorer | None,
        model: PlacedScorer | None,
        has_env: bool = False,
    ) -> None:
        """With `has_env`, the responses are episodes, and what the environment gave is added to the manager's."""
        self._has_env = has_env
        self._manager = manager_and_penalty.manager
        self._overlong = manager_and_penalty.overlong
        self._function = function
        self._model = model
        self._left_out = LeftOutExtras(_MANAGER)
        self._baseline_texts: list[str] = []  # the first validation's response to each prompt
        self._wait_for_model: Callable[[], list[ScoreDict]] | None = None  # set by `start_scoring`

    @property
    def needs_baseline(self) -> bool:
        """Whether the run has only a judge, so that validation compares each response with the starting model's."""
        return isinstance(self._manager, RankingManager) and not (self._function or self._model)

    @property
    def judge(self) -> Judge | None:
        """The judge of `reward.judge`, if that is set."""
        return self._manager.judge if isinstance(self._manager, RankingManager) else None

    def set_full_batch_size(self, num_responses: int) -> None:
        """Say that batches may be small parts of one with so many responses, as under partial rollouts."""
        if self._function:
            self._function.set_full_batch_size(num_responses)

    def start_scoring(self, examples: Sequence[Example]) -> None:
        """Start the reward workers, and a reward model on ranks of its own, while the caller does other work.

        The next call must be `score`, with the same examples.
        """
        pairs = _prompts_and_responses(examples)
        if self._function:
            self._function.begin(pairs)
        if self._model:
            self._wait_for_model = _start_model(self._model, pairs)

    def score(self, examples: Sequence[Example]) -> ScoredBatch:
        """Return the rewards that the examples' responses are trained on."""
        scored = self._with_overlong_extras(self._score_by_manager(examples), examples)
        if not self._overlong:
            return scored
        penalties = torch.tensor(list(scored.extras[_OVERLONG_REWARD].values()), dtype=torch.float64)
        return replace(scored, scores=scored.scores + penalties)

    def _score_by_manager(self, examples: Sequence[Example]) -> ScoredBatch:
        """Return the manager's rewards, with any environment's added."""
        manager = self._manager
        scores = self._run_scorers(examples)
        if isinstance(manager, RankingManager) and manager.judge:
            wins = manager.judge.win_matrices([(example.prompt, list(example.texts)) for example in examples])
            scored = self._run_manager(examples, scores, lambda index, _: manager.rewards_from_wins(wins[index]))
            return _with_judge_counts(scored, manager.judge)
        return self._run_manager(examples, scores, lambda _, group: manager.score(group))

    def score_for_validation(self, examples: Sequence[Example]) -> ScoredBatch:
        """Return scores that can show progress from one validation to the next.

        Rewards that are fitted to a ranking cannot, since they sum to zero in each group. In their place come the
        scores that gave the ranking or, if there is only a judge, win rates against the starting model.
        The overlong penalty is logged but not added, or a right answer that is long would not count for pass@k.
        """
        manager = self._manager
        if not isinstance(manager, RankingManager):
            scored = self._score_by_manager(examples)
        elif self.needs_baseline and manager.judge:
            scored = self._win_rates_against_baseline(examples, manager.judge)
        else:
            scores = self._run_scorers(examples)
            scored = self._run_manager(examples, scores, lambda _, group: manager.sum_manager.score(group))
        return self._with_overlong_extras(scored, examples)

    def _with_overlong_extras(self, scored: ScoredBatch, examples: Sequence[Example]) -> ScoredBatch:
        """Add each response's overlong penalty, and whether it has one, to the extras. The scores stay as they are."""
        if not self._overlong:
            return scored
        lengths = [len(response) for example in examples for response in example.group.responses]
        penalties = {index: self._overlong.reward(length) for index, length in enumerate(lengths)}
        is_penalised = {index: float(penalty < 0) for index, penalty in penalties.items()}
        extras = {_OVERLONG_REWARD: penalties, _IS_OVERLONG: is_penalised}
        return replace(scored, metrics=scored.metrics | _means_of(extras), extras=scored.extras | extras)

    def _win_rates_against_baseline(self, examples: Sequence[Example], judge: Judge) -> ScoredBatch:
        """Return how likely each response is better than the first validation's response to the same prompt."""
        if not self._baseline_texts:
            self._baseline_texts = [example.texts[0] for example in examples]
        comparisons = [
            (example.prompt, [text, baseline_text])
            for example, baseline_text in zip(examples, self._baseline_texts, strict=True)
            for text in example.texts
        ]
        win_rates = torch.stack([wins[0, 1] for wins in judge.win_matrices(comparisons)])
        return _with_judge_counts(ScoredBatch(win_rates, {}), judge)

    def _run_scorers(self, examples: Sequence[Example]) -> _ScoresByScorer:
        """Return the scores from the function and the model, and wait for them if `start_scoring` has started them."""
        pairs = _prompts_and_responses(examples)
        scores = {}
        if self._function:
            scores["function"] = self._function(pairs)
        if self._model:
            wait_for_model = self._wait_for_model or _start_model(self._model, pairs)
            scores["model"] = wait_for_model()
            self._wait_for_model = None
        return scores

    def _run_manager(
        self, examples: Sequence[Example], scores: _ScoresByScorer, rewards_of: _GroupRewards
    ) -> ScoredBatch:
        """Turn each group's scores into its rewards, with the groups split over the ranks."""
        groups = _response_groups(examples, scores, self._has_env)

        def reward_groups(indices: Sequence[int]) -> list[list[CheckedScore]]:
            return [_reward_group(rewards_of, index, groups[index], examples[index].prompt.origin) for index in indices]

        by_group = world().map_sharded(reward_groups, range(len(groups)))
        checked = [reward for group_rewards in by_group for reward in group_rewards]
        self._left_out.report(checked)
        rewards = [reward.values for reward in checked]

        extras = self._gather_extras(scores, rewards)
        totals = [reward["score"] for reward in rewards]
        if self._has_env:
            env_rewards = [sum(episode.turn_rewards) for example in examples for episode in example.episodes]
            extras["reward/env"] = dict(enumerate(env_rewards))
            totals = [total + env_reward for total, env_reward in zip(totals, env_rewards, strict=True)]
        metrics = _means_of(extras)
        if self._function:
            metrics |= {f"reward_function/{name}": count for name, count in self._function.counts.items()}
        return ScoredBatch(torch.tensor(totals, dtype=torch.float64), metrics, extras)

    def _gather_extras(self, scores: _ScoresByScorer, rewards: list[ScoreDict]) -> dict[str, dict[int, float]]:
        """Return the scorers' and the manager's extras, and each scorer's own score if it may not be the reward."""
        has_additions = self._has_env or self._overlong is not None
        reward_is_only_score = len(scores) <= 1 and isinstance(self._manager, SumManager) and not has_additions
        extras: dict[str, dict[int, float]] = {}
        for scorer_name, score_dicts in scores.items():
            extras |= _extras_of(score_dicts)
            if not reward_is_only_score:
                extras[f"reward/{scorer_name}"] = {index: values["score"] for index, values in enumerate(score_dicts)}
        return extras | _extras_of(rewards)


def _prompts_and_responses(examples: Sequence[Example]) -> Sequence[PromptAndResponse]:
    """Return each response with its prompt, group after group. A text is decoded only if it is read."""
    places = [(example, index) for example in examples for index in range(len(example.written))]

    def pair_at(number: int) -> PromptAndResponse:
        example, index = places[number]
        return example.prompt, example.written[index]

    return LazyList(len(places), pair_at)


def _start_model(model: PlacedScorer, pairs: Sequence[PromptAndResponse]) -> Callable[[], list[ScoreDict]]:
    """Start a reward model on some responses, and return the function that waits for their scores.

    Equal responses to a prompt are scored once, or rounding would rank one above the other.
    """
    distinct = {(id(prompt), text_of(response)): (prompt, response) for prompt, response in pairs}
    wait_for_distinct = model.rank_group.start(lambda: model.score(list(distinct.values())))

    def wait() -> list[ScoreDict]:
        scores = dict(zip(distinct, wait_for_distinct(), strict=True))
        texts = [(prompt, text_of(response)) for prompt, response in pairs]
        return world().sync_errors(
            lambda: [
                check_score(scores[id(prompt), text], "reward.model.path", prompt.origin, text).values
                for prompt, text in texts
            ]
        )

    return wait


def _response_groups(examples: Sequence[Example], scores: _ScoresByScorer, has_env: bool) -> Sequence[ResponseGroup]:
    """Return each example as a reward manager sees it, with its responses' scores."""
    starts = list(accumulate((len(example.texts) for example in examples), initial=0))

    def group_at(index: int) -> ResponseGroup:
        example = examples[index]
        own = slice(starts[index], starts[index + 1])
        own_scores = {name: [values["score"] for values in batch[own]] for name, batch in scores.items()}
        prompt = example.prompt
        return ResponseGroup(
            prompt=prompt.content,
            responses=list(example.texts),
            lengths=[len(response) for response in example.group.responses],
            truncated=example.truncated,
            data_source=prompt.data_source,
            ground_truth=prompt.ground_truth,
            extra_info=prompt.extra_info,
            function_scores=own_scores.get("function"),
            model_scores=own_scores.get("model"),
            images=DecodedImages(prompt.images),
            messages=[conversation_of(prompt.content, response) for response in example.written],
            num_turns=[num_turns_of(response) for response in example.written],
            env_rewards=[sum(episode.turn_rewards) for episode in example.episodes] if has_env else None,
        )

    return LazyList(len(examples), group_at)


def _reward_group(rewards_of: _GroupRewards, index: int, group: ResponseGroup, origin: str) -> list[CheckedScore]:
    """Run the manager on one group, and check that it returns a reward for each response."""
    activity.heartbeat()
    try:
        with about(origin), exits_as_errors(_MANAGER):
            returned = rewards_of(index, group)
    except Exception as error:
        error.add_note(f"While scoring {origin}, with the responses {[text[:200] for text in group.responses]!r}")
        raise
    if not _is_list_or_array(returned) or len(returned) != len(group.responses):
        raise UserError(
            f"{_MANAGER} returned {short_repr(returned)} for {origin}. It must return a list with a reward for each of "
            f"the {len(group.responses)} responses."
        )
    return [check_score(reward, _MANAGER, origin, text) for reward, text in zip(returned, group.responses, strict=True)]


def _is_list_or_array(value: Any) -> bool:
    has_length = hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0
    return has_length and not isinstance(value, Mapping | str | bytes)


def _extras_of(score_dicts: list[ScoreDict]) -> dict[str, dict[int, float]]:
    """Return each extra by its metric's tag, and then by the index of each response that has it."""
    keys = sorted({key for values in score_dicts for key in values} - {"score"})
    return {
        f"reward/{key}": {index: values[key] for index, values in enumerate(score_dicts) if key in values}
        for key in keys
    }


def _means_of(extras: dict[str, dict[int, float]]) -> dict[str, float]:
    """Return each extra's mean over the responses that have it."""
    return {tag: mean(values.values()) for tag, values in extras.items()}  # `fmean` can overflow


def _with_judge_counts(scored: ScoredBatch, judge: Judge) -> ScoredBatch:
    """Add the judge's numbers of timeouts and failures to the metrics."""
    counts = {f"reward_judge/{name}": count for name, count in judge.counts.items()}
    return replace(scored, metrics=scored.metrics | counts)
