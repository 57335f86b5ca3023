"""The learning rate over a run."""

import math

from megarlhf.config.schema import OptimConfig


def learning_rate(config: OptimConfig, step: int, total: int) -> float:
    """The rate of step `step` of `total`, counted from 1. No step is wasted at a rate of zero."""
    warmup = config.lr_warmup_steps or int(config.lr_warmup_steps_ratio * total)
    if step <= warmup:
        return config.lr * step / warmup
    done = (step - 1 - warmup) / (total - warmup)
    left = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.lr_decay_style]
    return config.min_lr + (config.lr - config.min_lr) * left
