"""The batch that a step's parts hand to one another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from megarlhf.algorithms.losses import response_weights
from megarlhf.algorithms.ragged import Ragged
from megarlhf.data.examples import Example
from megarlhf.data.group import Group, responses_of, trained_lengths
from megarlhf.data.response import Response
from megarlhf.parallel.device import to_device
from megarlhf.parallel.world import world
from megarlhf.tasks.share import ResponsesByRank, Share, even_shares, move_tokens

Metrics = dict[str, float]


_PER_TOKEN = {"per_token": True}  # marks a field of `Batch` that holds a value for each trained token


@dataclass
class Batch:
    """Prompts with their responses, and what the step has computed for them so far.

    Every rank holds the examples and the scores. A per-token field is a flat tensor in host memory, with an entry for
    each trained token of the rank's `share` of the responses. A field is None until the step fills it.
    """

    examples: list[Example]  # each is one prompt with its group of responses
    step: int = 0  # counted from 1
    dataset_rows: Sequence[int] = ()  # the row of the training data behind each example
    metrics: Metrics = field(default_factory=dict)  # the step's, to which every part adds

    is_sampled: bool = False  # whether the actor has sampled these responses
    scores: Tensor | None = None  # for each response

    # Log-probs under the policy that wrote the tokens: the sampler's, before top-k and top-p, or an offline log's.
    rollout_log_probs: Tensor | None = field(default=None, metadata=_PER_TOKEN)
    # Whether a partial rollout sampled the token before the actor's last update. None if that is so for no token.
    is_stale: Tensor | None = field(default=None, metadata=_PER_TOKEN)
    # The old policy of PPO's ratio, and its number of optimizer steps. While the actor is still at that version, the
    # loss takes the ratio to be exactly 1.
    old_log_probs: Tensor | None = field(default=None, metadata=_PER_TOKEN)
    old_policy_versions: Tensor | None = field(default=None, metadata=_PER_TOKEN)
    ref_log_probs: Tensor | None = field(default=None, metadata=_PER_TOKEN)
    teacher_log_probs: Tensor | None = field(default=None, metadata=_PER_TOKEN)
    token_rewards: Tensor | None = field(default=None, metadata=_PER_TOKEN)
    values: Tensor | None = field(default=None, metadata=_PER_TOKEN)  # the critic's, before this step's update
    advantages: Tensor | None = field(default=None, metadata=_PER_TOKEN)

    @property
    def groups(self) -> list[Group]:
        """The token ids of the prompts and responses, which is all that a model is given."""
        return [example.group for example in self.examples]

    @cached_property
    def ragged(self) -> Ragged:
        """The numbers of trained tokens in all responses."""
        return Ragged(trained_lengths(self.groups))

    @cached_property
    def share(self) -> Share:
        """The responses that this rank's per-token fields are of. In a step's batch, those are whole groups."""
        return Share(self.ragged, self._shares[world().rank])

    @cached_property
    def _shares(self) -> ResponsesByRank:
        return even_shares(self.ragged)

    def scores_by_group(self) -> tuple[Tensor, ...]:
        """Return the scores of each example's responses."""
        assert self.scores is not None, "The batch has not been scored."
        return self.scores.split(self.ragged.group_sizes)

    def length_metrics(self) -> Metrics:
        """Return the mean lengths of the prompts and responses, trained tokens or not, and the share that was cut."""
        groups = self.groups
        if not groups:
            return {}
        return {
            "prompt_length/mean": fmean(len(group.prompt) for group in groups),
            "response_length/mean": fmean(len(response) for group in groups for response in group.responses),
            "response_length/clip_ratio": fmean(cut for example in self.examples for cut in example.truncated),
        }

    def stored_log_probs(self) -> Tensor:
        """Return the log-probs that the responses carry from the policy that wrote them; NaN where they have none."""
        return self._stored(Response.trained_log_probs).double()

    def stored_policy_versions(self) -> Tensor:
        """Return the version of the policy that wrote each trained token; -1 where that policy is not ours."""
        return self._stored(Response.trained_policy_versions).long()

    def _stored(self, read: Callable[[Response], np.ndarray]) -> Tensor:
        responses = responses_of(self.groups)
        own = [read(responses[number]) for number in self.share.responses.tolist()]
        return torch.from_numpy(np.concatenate(own)) if own else torch.zeros(0)

    def token_weights(self, loss_agg_mode: str, scale_factor: float | None) -> Tensor:
        """Return the weight of each token's loss in a mini-batch, on the device in fp32."""
        weights = self.share.of_responses(response_weights(self.ragged, loss_agg_mode, scale_factor))
        return self.share.ragged.moved(to_device).to_tokens(to_device(weights.float()))

    def with_examples(self, examples: list[Example]) -> "Batch":
        """Return a batch of the same step and with the same `metrics`, in which each example is replaced by another.

        It starts without scores and per-token fields, which were of the old responses.
        """
        return Batch(examples, self.step, self.dataset_rows, self.metrics)

    def collect(self, outputs: Tensor, computed_by: ResponsesByRank) -> Tensor:
        """Return a per-token field in fp64, from the `outputs` that each rank has computed for some responses.

        It is NaN for the responses that no rank has computed. Every rank calls this.
        """
        return move_tokens(outputs, self.ragged, computed_by, self._shares).double()

    def fetch(self, wanted: ResponsesByRank) -> dict[str, Tensor]:
        """Return the filled per-token fields of the responses that this rank wants. Every rank calls this."""
        names = [entry.name for entry in fields(self) if entry.metadata == _PER_TOKEN]
        filled = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        # Each goes in fp32, which holds a version exactly.
        moved = {
            name: move_tokens(values.float(), self.ragged, self._shares, wanted) for name, values in filled.items()
        }
        return {
            name: values if filled[name].is_floating_point() else values.to(filled[name].dtype)
            for name, values in moved.items()
        }
