"""Recurrent layers over a packed micro-batch, in which a response starts from the state that its prompt left.

The micro-batch is cut into *runs*, stretches of tokens within which nothing branches off. They form trees: the shared
start leads to the prompts, and a prompt to its responses. All runs at one depth are computed in one call, each from the
final state of its parent. So every token is computed once, and gradients flow back from the responses to their prompt.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megarlhf.models.kinds.cache_spec import StateTensor
from megarlhf.models.layers.segments import Segment, with_spans
from megarlhf.parallel.device import to_device

Tensors = tuple[Tensor, ...]
T = TypeVar("T")


class Runs:
    """Some sequences of tokens that lie end to end, and do not see each other. None is empty."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self.lengths = list(lengths)
        self._derived: dict[Hashable, Any] = {}

    def derived(self, function: Callable[..., T], *arguments: Hashable) -> T:
        """Return `function(lengths, *arguments)`, such as indices on the device, computed once for all layers."""
        key = (function, *arguments)
        if key not in self._derived:
            self._derived[key] = function(self.lengths, *arguments)
        return self._derived[key]


class Recurrence(ABC):
    """The part of a layer that carries a state from token to token, in heads that do not see each other.

    `inputs` are `[tokens, heads, ...]`, `weights` are `[heads, ...]`, and a state's tensors are `[sequences, heads,
    ...]`. It must read the number of heads from them, since CP splits them further, and give finite outputs for a head
    of zeros. Both methods return the output, `[tokens, heads, width]`, and the new state.
    """

    state_tensors: tuple[StateTensor, ...]

    @abstractmethod
    def run(self, inputs: Tensors, weights: Tensors, state: Tensors, runs: Runs) -> tuple[Tensor, Tensors]:
        """Compute some runs of tokens, each from its own state."""

    @abstractmethod
    def step(self, inputs: Tensors, weights: Tensors, state: Tensors) -> tuple[Tensor, Tensors]:
        """Compute one token of each sequence, in decoding. For CUDA graphs, it may not wait for the device.

        `state` is a copy of what the cache holds, so this may overwrite it.
        """


def at_least_fp32(tensor: Tensor) -> Tensor:
    """Return a tensor in the dtype that a recurrence sums in."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


# Given a layer's index, its recurrence, and that one's inputs and weights, it returns the output for the pass's tokens.
Scan = Callable[[int, Recurrence, Tensors, Tensors], Tensor]


class _Depth(NamedTuple):
    """The runs at one depth of the trees."""

    runs: Runs
    parents: Tensor | None  # each run's place among those of the depth before; None at the roots


class _Plan(NamedTuple):
    """The order in which a micro-batch's runs are computed."""

    depths: list[_Depth]
    order: Tensor  # the tokens' indices, depth by depth and run by run
    inverse_order: Tensor
    run_by_stop: dict[int, int]  # from the index after a run's last token to the run's place in that order


class PackedScan:
    """The `Scan` function of one micro-batch. Its calls are worked out once, when the first layer needs them."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self._segments = segments

    def __call__(self, layer_index: int, recurrence: Recurrence, inputs: Tensors, weights: Tensors) -> Tensor:
        def output_of(*tensors: Tensor) -> Tensor:
            return self.run(recurrence, tensors[: len(inputs)], tensors[len(inputs) :])[0]

        if not torch.is_grad_enabled():
            return output_of(*inputs, *weights)
        # A recurrence's intermediate results are many times its inputs, so backward computes them again.
        return checkpoint(output_of, *inputs, *weights, use_reentrant=False, preserve_rng_state=False)

    def run(
        self, recurrence: Recurrence, inputs: Tensors, weights: Tensors, initial: Tensors | None = None
    ) -> tuple[Tensor, list[Tensors]]:
        """Return the output, and the runs' final states at each depth.

        The segments that follow no other start from zeros, or from their entries in `initial`.
        """
        plan = self._plan
        sizes = [sum(depth.runs.lengths) for depth in plan.depths]
        inputs_by_depth = zip(*(tensor.index_select(0, plan.order).split(sizes) for tensor in inputs), strict=True)
        state = initial or _zero_state(recurrence, len(plan.depths[0].runs.lengths), inputs[0])
        outputs = []
        states = []
        for depth, depth_inputs in zip(plan.depths, inputs_by_depth, strict=True):
            if depth.parents is not None:
                state = tuple(tensor.index_select(0, depth.parents) for tensor in state)
            output, state = recurrence.run(depth_inputs, weights, state, depth.runs)
            outputs.append(output)
            states.append(state)
        return torch.cat(outputs).index_select(0, plan.inverse_order), states

    def run_ending_at(self, stop: int) -> int:
        """Return the place of the state before the token `stop`, where a segment ends, among those of all depths."""
        return self._plan.run_by_stop[stop]

    @cached_property
    def _plan(self) -> _Plan:
        forks = sorted({segment.context_stop for segment in self._segments})
        spans_by_depth: dict[int, list[range]] = defaultdict(list)
        parents_by_depth: dict[int, list[int]] = defaultdict(list)
        place_by_stop = {0: (-1, 0)}  # the depth of the run that ends there, and its place at that depth
        for segment, span in with_spans(self._segments):
            inner_forks = forks[bisect_right(forks, span.start) : bisect_left(forks, span.stop)]
            parent_stop = segment.context_stop
            for start, stop in pairwise([span.start, *inner_forks, span.stop]):
                parent_depth, parent = place_by_stop[parent_stop]
                depth = parent_depth + 1
                place_by_stop[stop] = (depth, len(spans_by_depth[depth]))
                spans_by_depth[depth].append(range(start, stop))
                parents_by_depth[depth].append(parent)
                parent_stop = stop

        depths = [
            _Depth(Runs(list(map(len, spans))), to_device(parents_by_depth[depth]) if depth else None)
            for depth, spans in spans_by_depth.items()
        ]
        all_spans = [span for spans in spans_by_depth.values() for span in spans]
        order = np.concatenate([np.arange(span.start, span.stop) for span in all_spans])
        run_by_stop = {span.stop: place for place, span in enumerate(all_spans)}
        return _Plan(depths, to_device(order), to_device(order.argsort()), run_by_stop)


def _zero_state(recurrence: Recurrence, num_sequences: int, like: Tensor) -> Tensors:
    """Return the state at the start of so many sequences, with the heads, dtype and device of an input."""
    return tuple(
        like.new_zeros((num_sequences, like.shape[1], *tensor.shape), dtype=tensor.dtype(like.dtype))
        for tensor in recurrence.state_tensors
    )
