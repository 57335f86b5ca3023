"""Packing groups into padding-free micro-batches of even size, in which a prompt is computed once.

Every rank works out the same assignment from the lengths alone, and builds only its own replica's micro-batches.

An *output* is one row of what a role's head returns: there is one for each trained token or, for a reward model, one
for each response. Outputs are numbered through the whole batch, in order of group, response and token.
"""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import NamedTuple

import numpy as np

from megarlhf.data.group import Group
from megarlhf.data.response import Response
from megarlhf.errors import UserError
from megarlhf.models.layers.segments import Segment, indices_of
from megarlhf.parallel.layout import Layout

Ids = Sequence[int] | np.ndarray


class PlacedResponse(NamedTuple):
    """Where a response of a `GroupSlice` belongs."""

    first_output: int  # the number of its first output in the batch
    index_in_group: int
    number: int  # in the batch


class GroupSlice(NamedTuple):
    """A prompt with as many of its responses as fit into one micro-batch, which is usually all of them."""

    group: Group
    responses: list[PlacedResponse]
    num_tokens: int


class ResponseOutputs(NamedTuple):
    """Where in a micro-batch the head runs for one response."""

    first_output: int  # the number of the first in the batch
    logit_indices: np.ndarray  # indices of the micro-batch's tokens
    targets: np.ndarray  # the token that each of those predicts; a reward model's head ignores it


@dataclass
class MicroBatch:
    """One packed sequence. It starts with the prefix that all of its prompts share, such as a system prompt.

    Each prompt then adds `[the rest of the prompt | response 1 | … | response k]`. `segments` tells attention what
    each of those stretches may see: a response sees the shared prefix, its own prompt and itself. A response's
    branches follow it, and each also sees the start of its trunk.

    It refers to its responses' ids without a copy. The properties make arrays of the whole when a pass needs them.
    """

    segments: list[Segment] = field(default_factory=list)
    ids_of_segments: list[Ids] = field(default_factory=list)
    num_tokens: int = 0
    shared_prefix_length: int = 0
    outputs: list[ResponseOutputs] = field(default_factory=list)
    group_slices: list[GroupSlice] = field(default_factory=list)

    @property
    def tokens(self) -> list[int]:
        """The token ids as a list, in which an image's tokens still carry it."""
        return [
            token for ids in self.ids_of_segments for token in (ids.tolist() if isinstance(ids, np.ndarray) else ids)
        ]

    @property
    def token_ids(self) -> np.ndarray:
        """The token ids as an array."""
        return _joined(self.ids_of_segments)

    @property
    def positions(self) -> np.ndarray:
        """The position ids. Each response starts right after its prompt."""
        return _joined(np.arange(segment.length) + segment.context_length for segment in self.segments)

    @property
    def logit_indices(self) -> np.ndarray:
        """The indices of the tokens at which the head runs."""
        return _joined(outputs.logit_indices for outputs in self.outputs)

    @property
    def targets(self) -> np.ndarray:
        """The token that the head predicts at each of those."""
        return _joined(outputs.targets for outputs in self.outputs)

    @property
    def output_indices(self) -> np.ndarray:
        """The number of each of those outputs in the batch."""
        return _joined(np.arange(first, first + len(indices)) for first, indices, _ in self.outputs)

    @classmethod
    def with_shared_prefix(cls, prompts: Sequence[Sequence[int]]) -> "MicroBatch":
        """Start a micro-batch with the prefix that these prompts share."""
        micro_batch = cls()
        micro_batch.shared_prefix_length = len(micro_batch.append(shared_prefix(prompts)))
        return micro_batch

    def add_prompt(self, prompt: Sequence[int]) -> range:
        """Append what a prompt has beyond the shared prefix, and return the indices that it takes."""
        return self.append(prompt[self.shared_prefix_length :], shared_length=self.shared_prefix_length)

    def add_response(self, tokens: Ids, prompt: range) -> range:
        """Append a response to the prompt at the indices `prompt`, and return the indices that the response takes."""
        return self.append(tokens, prompt, self.shared_prefix_length)

    def append(self, tokens: Ids, prompt: range = range(0), shared_length: int = 0, trunk: range = range(0)) -> range:
        """Append a segment that follows the first `shared_length` tokens, `prompt` and `trunk`. Return its indices."""
        start = self.num_tokens
        if len(tokens):
            self.ids_of_segments.append(tokens)
            self.segments.append(Segment(len(tokens), prompt, shared_length, trunk))
            self.num_tokens += len(tokens)
        return range(start, self.num_tokens)

    def add_predicted_response(self, response: Response, prompt: range, first_output: int) -> None:
        """Append a response's inputs, with an output for each of its trained tokens, at the token that predicts it."""
        trunk = self.add_response(response.ids[: response.trunk_length - 1], prompt)
        spans = [prompt[-1:], trunk]
        for fork, span in response.branch_spans():
            branch = self.append(response.ids[span][:-1], prompt, self.shared_prefix_length, trunk[:fork])
            spans += [trunk[fork - 1 : fork] if fork else prompt[-1:], branch]
        predictors = indices_of(spans).astype(np.int32)
        targets = np.asarray(response.ids)
        self.outputs.append(ResponseOutputs(first_output, *map(response.only_trained, (predictors, targets))))

    def add_scored_response(self, response: Response, prompt: range, output: int) -> None:
        """Append all of a response, with one output at the end."""
        tokens = self.add_response(response.ids, prompt) or prompt
        self.outputs.append(ResponseOutputs(output, np.array([tokens[-1]]), np.zeros(1, np.int64)))


def _joined(parts: Iterable[Ids]) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.int64), *parts], dtype=np.int64)


def shared_prefix(prompts: Sequence[Sequence[int]]) -> list[int]:
    """Return the tokens that several prompts all begin with. Each prompt keeps at least its last token to itself."""
    return list(commonprefix([list(prompt[:-1]) for prompt in prompts])) if len(prompts) > 1 else []


@dataclass(frozen=True)
class Packer:
    """Divides a batch's groups over the data-parallel replicas, and packs each replica's share into micro-batches."""

    layout: Layout
    dp_size: int
    max_tokens: int  # in a micro-batch, on each CP rank
    per_token: bool = True  # an output for each trained token; if false, one at the end of each response
    alignment: int = 1  # a CP rank's part of a micro-batch is padded to a multiple of this many tokens

    def count_outputs(self, response: Sequence[int]) -> int:
        """Return the number of outputs that the head gives for a response."""
        if not self.per_token:
            return 1
        return response.num_trained if isinstance(response, Response) else len(response)

    @property
    def capacity(self) -> int:
        """The most tokens in a micro-batch, over all CP ranks."""
        return self.max_tokens // self.layout.tp * self.layout.token_multiple

    def splits(self, group: Group) -> bool:
        """Return whether a group is too large for one micro-batch, so that its responses are spread over several."""
        return len(list(self._slice_groups([group]))) > 1

    def micro_batches(self, groups: Sequence[Group], dp_rank: int) -> list[MicroBatch]:
        """Return one replica's micro-batches. All replicas get equally many, at least one; some may have no outputs."""
        return [self._pack(slices) for slices in self._assign(groups)[dp_rank]]

    def responses_by_replica(self, groups: Sequence[Group]) -> list[np.ndarray]:
        """Return the numbers of the responses that each replica computes, in rising order."""
        return [
            np.array(sorted(placed.number for slices in bins for one in slices for placed in one.responses), np.int64)
            for bins in self._assign(groups)
        ]

    def _assign(self, groups: Sequence[Group]) -> list[list[list[GroupSlice]]]:
        """Return the group slices in each micro-batch of each replica."""
        slices = list(self._slice_groups(groups))
        prompts = list({id(group): group.prompt for group, _, _ in slices}.values())
        shared_length = len(shared_prefix(prompts * min(len(slices), 2)))  # slices of one group share its prompt too
        sizes = [group_slice.num_tokens - shared_length for group_slice in slices]
        bins = self._fill_bins(sizes, self.capacity - shared_length)
        bins.sort(key=lambda members: -sum(sizes[index] for index in members))

        by_replica: list[list[list[GroupSlice]]] = [[] for _ in range(self.dp_size)]
        for place, members in enumerate(bins):
            # The replicas choose in the opposite order on every other turn, so that none always gets the largest.
            turn, choice = divmod(place, self.dp_size)
            by_replica[-1 - choice if turn % 2 else choice].append([slices[index] for index in members])
        return by_replica

    def _fill_bins(self, sizes: list[int], capacity: int) -> list[list[int]]:
        """Return the indices of `sizes` in few bins that each fit `capacity`, and equally many for each replica."""
        needed_for_tokens = math.ceil(sum(sizes) / capacity / self.dp_size)
        needed_for_large = math.ceil(sum(2 * size > capacity for size in sizes) / self.dp_size)  # no two share a bin
        needed_to_fill_pipeline = min(self.layout.pp, len(sizes) // self.dp_size)
        per_replica = max(needed_for_tokens, needed_for_large, needed_to_fill_pipeline, 1)
        while True:
            if self.layout.vpp > 1:  # the interleaved schedule takes `pp` micro-batches at a time
                per_replica += -per_replica % self.layout.pp
            bins = balance(sizes, per_replica * self.dp_size)
            if all(sum(sizes[index] for index in members) <= capacity for members in bins):
                return bins
            per_replica += math.ceil(per_replica / 32)

    def _slice_groups(self, groups: Sequence[Group]) -> Iterator[GroupSlice]:
        """Yield each group whole or, if it is too large for a micro-batch, in slices that each repeat its prompt."""
        capacity = self.capacity
        next_output = 0
        first_response = 0
        for number, group in enumerate(groups):
            responses: list[PlacedResponse] = []
            num_tokens = len(group.prompt)
            for index, response in enumerate(group.responses):
                num_outputs = self.count_outputs(response)
                if not num_outputs:
                    continue
                num_inputs = Response.of(response).num_inputs if self.per_token else len(response)
                if len(group.prompt) + num_inputs > capacity:
                    raise UserError(
                        f"Group {number} has a sequence of {len(group.prompt) + len(response)} tokens, and a "
                        f"micro-batch holds {capacity}. Raise the limit on tokens per GPU."
                    )
                if num_tokens + num_inputs > capacity:
                    yield GroupSlice(group, responses, num_tokens)
                    responses = []
                    num_tokens = len(group.prompt)
                responses.append(PlacedResponse(next_output, index, first_response + index))
                num_tokens += num_inputs
                next_output += num_outputs
            if responses:
                yield GroupSlice(group, responses, num_tokens)
            first_response += len(group.responses)

    def _pack(self, slices: list[GroupSlice]) -> MicroBatch:
        """Lay group slices out in one micro-batch, and note where the head is to run."""
        micro_batch = MicroBatch.with_shared_prefix([group_slice.group.prompt for group_slice in slices])
        micro_batch.group_slices = slices
        for group, placed_responses, _ in slices:
            prompt = micro_batch.add_prompt(group.prompt)
            for first_output, index, _ in placed_responses:
                add = micro_batch.add_predicted_response if self.per_token else micro_batch.add_scored_response
                add(Response.of(group.responses[index]), prompt, first_output)

        # TP and CP split a micro-batch evenly, and Megatron's schedules need tokens even in one that has no group.
        multiple = math.lcm(self.layout.tp, self.alignment) * self.layout.cp
        padding = -micro_batch.num_tokens % multiple if micro_batch.num_tokens else multiple
        micro_batch.append([0] * padding)
        return micro_batch


def balance(sizes: Sequence[int], num_bins: int) -> list[list[int]]:
    """Return the indices of `sizes` in bins of nearly equal sum: the largest goes first, each into the lightest bin."""
    bins: list[list[int]] = [[] for _ in range(num_bins)]
    loads = [(0, index) for index in range(num_bins)]  # a heap, with the lightest bin on top
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        load, index = loads[0]
        bins[index].append(item)
        heapq.heapreplace(loads, (load + sizes[item], index))
    return [sorted(members) for members in bins]
