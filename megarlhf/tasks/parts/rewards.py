"""The parts that give each response a score, and the rewards that its tokens get from that."""

import torch
from torch import Tensor

from megarlhf.algorithms.equal_scores import merge_equal_scores, share_of_equal_groups
from megarlhf.algorithms.ranking import bradley_terry_rewards, win_matrix
from megarlhf.algorithms.returns import token_rewards
from megarlhf.config.sections.algorithm import AlgorithmConfig
from megarlhf.data.episode import Episode
from megarlhf.data.examples import Example
from megarlhf.monitoring.speed import timed
from megarlhf.rewards.scoring import Rewards, ScoredBatch
from megarlhf.tasks.batch import Batch
from megarlhf.tasks.parts.pending import Pending


class RolloutRewards:
    """Scores sampled responses with the reward function, the reward model and the manager of `reward.*`."""

    def __init__(self, rewards: Rewards) -> None:
        self._rewards = rewards

    def start_scoring(self, batch: Batch) -> Pending[Tensor]:
        """Start on a score for each response. A reward function runs in worker processes, beside the models."""
        if batch.scores is not None:  # dynamic sampling has needed them already
            return Pending.ready(batch.scores)
        self._rewards.start_scoring(batch.examples)
        return Pending(lambda: self._finish_scoring(batch).scores)

    def score(self, batch: Batch) -> ScoredBatch:
        """Score the responses now, and return the reward's extras with the scores."""
        self._rewards.start_scoring(batch.examples)
        return self._finish_scoring(batch)

    def _finish_scoring(self, batch: Batch) -> ScoredBatch:
        with timed(batch.metrics, "reward"):
            scored = self._rewards.score(batch.examples)
        _log_scores(scored, batch)
        return scored


class LoggedRewards:
    """Scores logged responses as `algorithm.offline.reward` says: by ranking, by logged scores, or by `reward.*`."""

    def __init__(self, config: AlgorithmConfig, rewards: Rewards | None) -> None:
        self._config = config
        self._rewards = rewards

    def score(self, batch: Batch) -> Tensor:
        """Return a score for each response."""
        with timed(batch.metrics, "reward"):
            scored = self._score(batch.examples)
        _log_scores(scored, batch)
        return scored.scores

    def _score(self, examples: list[Example]) -> ScoredBatch:
        if self._config.offline.reward == "manager":
            assert self._rewards
            return self._rewards.score(examples)
        if self._config.offline.reward == "scores":
            scores = [score for example in examples for score in example.scores or []]
            return ScoredBatch(torch.tensor(scores, dtype=torch.float64), {})
        win_matrices = [win_matrix(len(example.texts), example.wins, example.ties) for example in examples]
        return ScoredBatch(torch.cat(bradley_terry_rewards(win_matrices, self._config.ranking_prior)), {})


def token_rewards_of(batch: Batch, penalties: Tensor | None = None) -> Tensor:
    """Return each trained token's reward: the response's score at its last one, less each token's penalty.

    What an environment gave for a turn is part of the score, and lands on that turn's last token instead.
    """
    assert batch.scores is not None
    share = batch.share
    if penalties is None:
        penalties = torch.zeros(share.ragged.num_tokens, dtype=torch.float64)
    final_rewards = share.of_responses(merge_equal_scores(batch.scores, batch.ragged))
    episodes = [episode for example in batch.examples for episode in example.episodes]
    if episodes and len(share.responses):
        env_rewards = _env_rewards_by_token([episodes[number] for number in share.responses.tolist()])
        final_rewards = final_rewards - share.ragged.sum_by_response(env_rewards)
        penalties = penalties - env_rewards
    rewards = token_rewards(final_rewards, penalties, share.ragged)
    batch.metrics["critic/rewards/mean"] = share.sum(rewards) / len(batch.scores)
    return rewards


def _env_rewards_by_token(episodes: list[Episode]) -> Tensor:
    """Return, for each trained token, the environment's reward for the turn that it ends, and else zero."""
    turn_ends = torch.tensor([length for episode in episodes for length in episode.turn_lengths]).cumsum(0)
    turn_rewards = [reward for episode in episodes for reward in episode.turn_rewards]
    by_token = torch.zeros(int(turn_ends[-1]), dtype=torch.float64)
    by_token[turn_ends - 1] = torch.tensor(turn_rewards, dtype=torch.float64)
    return by_token


def _log_scores(scored: ScoredBatch, batch: Batch) -> None:
    """Add the scores' statistics to the step's metrics, under verl's names, which hold with or without a critic."""
    batch.metrics["critic/score/mean"] = float(scored.scores.mean())
    batch.metrics["critic/score/min"] = float(scored.scores.min())
    batch.metrics["critic/score/max"] = float(scored.scores.max())
    equal_groups = share_of_equal_groups(merge_equal_scores(scored.scores, batch.ragged), batch.ragged)
    if equal_groups is not None:
        batch.metrics["critic/score/equal_groups"] = equal_groups
    batch.metrics.update(scored.metrics)
