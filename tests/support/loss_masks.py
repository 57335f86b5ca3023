"""What the ranks run in the tests of loss masks: a task's real steps, on responses with random holes in their masks."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from megarlhf import Group
from megarlhf.run.inputs import read_inputs
from megarlhf.run.task_runner import TaskRunner
from tests.support import cases
from tests.support.settings import config_of


def with_holes(example):
    """Take about 40% of each response's tokens out of its mask. The holes follow from the tokens alone."""
    responses = []
    for response in example.group.responses:
        draw = np.random.default_rng([*example.group.prompt, *response])
        mask = draw.random(len(response)) < 0.6
        mask[draw.integers(len(response))] = True
        responses.append(replace(response, loss_mask=mask))
    return replace(example, group=Group(example.group.prompt, responses))


class TableWithHoles:
    def __init__(self, table):
        self._table = table

    def __getitem__(self, row):
        return with_holes(self._table[row])


def second_step(overrides, folder, holes=True):
    """Take two steps. Return the second's responses, metrics and gradients, and export the models that it began with.

    In the first step the actor is still the reference, and the critic's values are all zero.
    """
    config = config_of(overrides)
    inputs = read_inputs(config)
    if holes and not config.is_online:
        inputs = replace(inputs, train=TableWithHoles(inputs.train))
    runner = TaskRunner(config, inputs)
    if holes and config.is_online:
        as_examples = runner.task.generator._as_examples
        runner.task.generator._as_examples = lambda *arguments: list(map(with_holes, as_examples(*arguments)))

    runner.step(1)
    for name, role in runner.trained_roles.items():
        role.save_pretrained(folder / name)
    with ExitStack() as stack:
        for role in runner.trained_roles.values():
            stack.enter_context(role.training())  # else the gradients are freed after the update
        batch = runner.step(2)
        gradients = {name: cases.slices(r.model, cases.gradients(r)) for name, r in runner.trained_roles.items()}
    return {"examples": batch.examples, "scores": batch.scores, "metrics": batch.metrics, "gradients": gradients}
