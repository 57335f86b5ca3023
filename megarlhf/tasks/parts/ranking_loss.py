"""The losses on preferences, of DPO and of reward models. Each gives a response a score, and ranks a group by those."""

from collections.abc import Callable

import torch
from torch import Tensor

from megarlhf.algorithms.losses import with_known_value
from megarlhf.algorithms.ranking import RANKING_LOSSES, accuracy, mean_margin, win_matrix
from megarlhf.config.sections.algorithm import AlgorithmConfig
from megarlhf.data.group import responses_of
from megarlhf.engine.base_role import Head, MicroBatchLoss, Role
from megarlhf.engine.roles import RewardModel
from megarlhf.parallel.device import to_device
from megarlhf.parallel.world import world
from megarlhf.tasks.batch import Batch
from megarlhf.tasks.parts.actor import ActorTrainer

# From some outputs of the head and their indices in the mini-batch: what each adds to its response's score.
ScoreTerms = Callable[[Tensor, Tensor], Tensor]


class DPOLoss:
    """The ranking loss in which a response's score is `dpo_beta` times its log-ratio to the reference."""

    def __init__(self, actor: ActorTrainer, config: AlgorithmConfig) -> None:
        self.head = actor.head()
        self._actor = actor
        self._config = config

    def for_mini_batch(self, mini_batch: Batch) -> MicroBatchLoss:
        """Return the loss of each micro-batch of `mini_batch`."""
        equals_reference = self._actor.equals_reference

        def scaled_log_ratios(log_probs: Tensor, index: Tensor) -> Tensor:
            assert mini_batch.ref_log_probs is not None
            ref_log_probs = mini_batch.ref_log_probs[index]
            if equals_reference:
                log_probs = with_known_value(log_probs, ref_log_probs)
            return self._config.dpo_beta * (log_probs - ref_log_probs)

        return _RankingLoss(mini_batch, self._actor.role, self.head, self._config.ranking_loss, scaled_log_ratios)


class RewardModelLoss:
    """The ranking loss in which a response's score is the reward model's one output for it."""

    def __init__(self, role: RewardModel, config: AlgorithmConfig) -> None:
        self.head = role.head()
        self._role = role
        self._config = config

    def for_mini_batch(self, mini_batch: Batch) -> MicroBatchLoss:
        """Return the loss of each micro-batch of `mini_batch`."""
        return _RankingLoss(mini_batch, self._role, self.head, self._config.ranking_loss, lambda scores, index: scores)


class _RankingLoss:
    """The mean over a mini-batch's groups of `algorithm.ranking_loss`, micro-batch by micro-batch.

    The scores lie in a `[groups, max_group_size]` table, in which each response has a *cell*. A group's loss needs all
    of its cells, and a large group is spread over several micro-batches. So such groups are scored once beforehand.
    Each micro-batch then computes the group's whole loss, but has a gradient only for its own responses' cells, and
    the micro-batches' gradients add up to the exact one.
    """

    def __init__(self, mini_batch: Batch, role: Role, head: Head, loss_name: str, score_terms: ScoreTerms) -> None:
        self._examples = mini_batch.examples
        self._loss = RANKING_LOSSES[loss_name]
        self._score_terms = score_terms
        self._group_sizes = torch.tensor(mini_batch.ragged.group_sizes)
        self._max_group_size = int(self._group_sizes.max())

        is_response = torch.arange(self._max_group_size) < self._group_sizes[:, None]
        cell_of_response = is_response.flatten().nonzero()[:, 0]
        share = mini_batch.share
        self._cell_of_output = share.ragged.to_tokens(share.of_responses(cell_of_response))
        self._scored_beforehand = torch.zeros(is_response.numel(), device=world().device)
        if split_groups := [number for number, group in enumerate(mini_batch.groups) if role.packer.splits(group)]:
            scores = self._score_groups(split_groups, mini_batch, role, head)
            self._scored_beforehand[to_device(cell_of_response)] = to_device(scores, torch.float32)

    def _score_groups(self, numbers: list[int], mini_batch: Batch, role: Role, head: Head) -> Tensor:
        """Return a score for each response of the mini-batch: by a forward pass in these groups, and else zero."""
        groups = [mini_batch.groups[number] for number in numbers]
        counts = [role.packer.count_outputs(response) for response in responses_of(groups)]
        scored = mini_batch.ragged.responses_of(numbers)
        by_response = dict(zip(scored.tolist(), role.forward(groups, head).split(counts), strict=True))

        share = mini_batch.share
        own_outputs = [by_response[number] for number in share.responses.tolist() if number in by_response]
        index = share.ragged.to_tokens(torch.isin(share.responses, scored)).nonzero()[:, 0]
        terms = torch.zeros(share.ragged.num_tokens, dtype=torch.float64)
        terms[index] = (
            self._score_terms(to_device(torch.cat([torch.zeros(0), *own_outputs])), to_device(index)).cpu().double()
        )
        return share.gather_responses(share.ragged.sum_by_response(terms))

    def __call__(self, outputs: Tensor, index: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return a micro-batch's loss, and its share of the mini-batch's metrics."""
        num_groups = len(self._examples)
        width = self._max_group_size

        # Which cells and groups the micro-batch has. This is the one wait for the device; the host does the indexing.
        cell_of_output = self._cell_of_output[index.cpu()]
        own_cells = cell_of_output.unique()
        groups, num_own_responses = (own_cells // width).unique(return_counts=True)
        wins = torch.zeros(len(groups), width, width)
        for group_wins, group in zip(wins, groups.tolist(), strict=True):
            group_wins += win_matrix(width, self._examples[group].wins)
        metric_weights = num_own_responses / self._group_sizes[groups] / num_groups  # a split group counts once in all
        cell_of_output, own_cells, groups, wins, metric_weights = map(
            to_device, (cell_of_output, own_cells, groups, wins, metric_weights)
        )

        table = self._scored_beforehand.index_fill(0, own_cells, 0)
        table = table.index_add(0, cell_of_output, self._score_terms(outputs[:, 0], index))
        scores = table.view(num_groups, width)[groups]
        losses = self._loss(scores, wins)
        metrics = {
            "loss": losses @ metric_weights,
            "accuracy": accuracy(scores, wins) @ metric_weights,
            "margin": mean_margin(scores, wins) @ metric_weights,
            "score/mean": table[own_cells].sum() / int(self._group_sizes.sum()),
        }
        return losses.sum() / num_groups, metrics
