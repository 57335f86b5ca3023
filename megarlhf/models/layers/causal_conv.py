"""A short causal convolution of each channel alone, whose state is its last inputs.

Inputs are `[tokens, heads, channels]`, the weight is `[heads, channels, size]` with the newest token's factor last, and
the state is `[sequences, heads, size - 1, channels]`. Both functions sum in fp32, and return the output and the state.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megarlhf.models.layers.recurrence import Runs, at_least_fp32
from megarlhf.parallel.device import to_device


class _Rows(NamedTuple):
    """Indices for a row of tokens in which each run follows the inputs that its state holds."""

    sources: Tensor  # of each of its entries, among all states' inputs and then all runs' own
    window_starts: Tensor  # for each of the runs' tokens, where in that row the window that ends with it starts
    last_inputs: Tensor  # the entries that become the new states


def causal_conv(inputs: Tensor, weight: Tensor, state: Tensor, runs: Runs) -> tuple[Tensor, Tensor]:
    """Convolve some runs of tokens, each of which follows the inputs in its state."""
    size = weight.shape[2]
    rows = runs.derived(_rows_of, size - 1)
    extended = torch.cat([state.transpose(1, 2).flatten(0, 1), inputs]).index_select(0, rows.sources)
    num_windows = len(extended) - size + 1
    factors = at_least_fp32(weight).permute(2, 0, 1).contiguous()
    output = extended[:num_windows] * factors[0]
    for shift in range(1, size):
        output = output.addcmul(extended[shift : shift + num_windows], factors[shift])
    new_state = extended.index_select(0, rows.last_inputs).unflatten(0, (len(state), size - 1)).transpose(1, 2)
    return output.index_select(0, rows.window_starts).to(inputs.dtype), new_state


def causal_conv_step(inputs: Tensor, weight: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Convolve one more token of each sequence."""
    window = torch.cat([state, inputs[:, :, None]], 2)
    return (window * at_least_fp32(weight).mT).sum(2).to(inputs.dtype), window[:, :, 1:]


def _rows_of(lengths: list[int], history: int) -> _Rows:
    num_runs = len(lengths)
    run_of_token = np.repeat(np.arange(num_runs), lengths)
    window_starts = np.arange(len(run_of_token)) + history * run_of_token
    stops = np.cumsum(np.add(lengths, history))
    history_entries = (stops - lengths - history)[:, None] + np.arange(history)
    sources = np.concatenate([history_entries.ravel(), window_starts + history]).argsort()
    last_inputs = (stops - history)[:, None] + np.arange(history)
    return _Rows(to_device(sources), to_device(window_starts), to_device(last_inputs.ravel()))
