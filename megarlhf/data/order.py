"""Which rows make a step, and which groups a mini-batch. Both follow from the seed and the rows taken so far."""

import math
import sys
from collections.abc import Iterator

import numpy as np

from megarlhf.config.schema import Config


class Batches:
    """Epochs laid end to end and cut into batches, so that no row is left out and only the last batch is short.

    A step takes one batch, unless dynamic sampling asks for more rounds. A run that is measured in epochs then has
    fewer steps, and `steps` is the most that it can still reach. With partial rollouts a step takes only as many rows
    as it has free places, so such a run has more steps than `steps` says at first.
    """

    def __init__(self, num_rows: int, config: Config) -> None:
        self._num_rows = num_rows
        self._batch_size = config.prompts_per_round
        self._shuffle = config.data.shuffle
        self._seed = config.trainer.seed
        self._trainer = config.trainer
        has_own_pace = config.filters_groups or bool(config.rollout.tokens_per_step)
        self.is_length_open = has_own_pace and not config.trainer.total_steps
        self._may_run_longer = self.is_length_open and bool(config.rollout.tokens_per_step)
        self.resume(0, 0)

    @property
    def most_steps(self) -> int:
        """A number of steps that the run will not exceed."""
        return sys.maxsize if self._may_run_longer and self.steps else self.steps

    def resume(self, step: int, rows_consumed: int) -> None:
        """Go on after a step by which so many rows were consumed. Its batch may have been short, or of another size."""
        trainer = self._trainer
        self._offset = rows_consumed - step * self._batch_size  # from where full batches of this size would have led
        if trainer.val_only:
            self._total_rows = 0
        elif trainer.total_steps:
            self._total_rows = trainer.total_steps * self._batch_size + self._offset
        else:
            self._total_rows = trainer.total_epochs * self._num_rows
        self.steps = math.ceil((self._total_rows - self._offset) / self._batch_size)

    def rows_consumed(self, step: int) -> int:
        """Return the number of rows in all steps up to and including this one."""
        return min(step * self._batch_size + self._offset, self._total_rows)

    def rows_of_step(self, step: int) -> list[int]:
        """Return the indices of the rows that a step begins with. Steps count from 1."""
        return self._rows_between(self.rows_consumed(step - 1), self.rows_consumed(step))

    def take_first_round(self, step: int, num_unfinished: int) -> list[int]:
        """Return the rows that a step begins with, when so many groups of earlier steps have a place in it."""
        rows = self.rows_of_step(step)
        if num_unfinished:
            rows = rows[: max(self._batch_size - num_unfinished, 0)]
            self.resume(step, self.rows_consumed(step - 1) + len(rows))
        return rows

    def has_run_out(self, step: int) -> bool:
        """Return whether the present step has taken the last row of the last epoch."""
        return not self._trainer.total_steps and self.rows_consumed(step) == self._total_rows

    def take_another_round(self, step: int) -> list[int]:
        """Give the present step the next batch too, and return its rows. There are none after the last epoch."""
        start = self.rows_consumed(step)
        stop = start + self._batch_size
        if not self._trainer.total_steps:
            stop = min(stop, self._total_rows)
        if start == stop:
            return []
        self.resume(step, stop)
        return self._rows_between(start, stop)

    def expected_steps(self, step: int) -> int:
        """Return the run's number of steps, if the rest take rows at the mean pace of those up to the present one."""
        if not self.is_length_open or not step:
            return self.steps
        return math.ceil(step * self._total_rows / self.rows_consumed(step))

    def used_rows(self) -> list[int]:
        """Return the indices of the rows that any step takes, in the order of the first epoch."""
        return self._epoch_order(0)[: self._total_rows].tolist()

    def _rows_between(self, start: int, stop: int) -> list[int]:
        """Return the indices of the rows in a span of the epochs laid end to end."""
        epochs = range(start // self._num_rows, math.ceil(stop / self._num_rows))
        order = np.concatenate([self._epoch_order(epoch) for epoch in epochs])
        return order[start % self._num_rows :][: stop - start].tolist()

    def _epoch_order(self, epoch: int) -> np.ndarray:
        if not self._shuffle:
            return np.arange(self._num_rows)
        return np.random.default_rng([self._seed, 0, epoch]).permutation(self._num_rows)


def mini_batches(groups: int, size: int | None, epochs: int, seed: int, step: int) -> Iterator[list[int]]:
    """Yield the indices of the groups in each mini-batch of one step. With no `size`, all groups make one."""
    size = size or groups
    for epoch in range(epochs):
        order = np.random.default_rng([seed, step, epoch]).permutation(groups).tolist()
        for start in range(0, groups, size):
            yield sorted(order[start : start + size])
