"""A run from start to end: check the inputs, step, validate, record and export."""

import logging
from pathlib import Path

from megarlhf.config.schema import Config
from megarlhf.monitoring.recorder import Recorder, make_folder
from megarlhf.parallel.world import reuse_freed_memory, world
from megarlhf.trainers.ppo import PPO
from megarlhf.trainers.setup import read_inputs

log = logging.getLogger(__name__)


def train(config: Config) -> Path:
    """Returns the output folder."""
    inputs = world().together(lambda: read_inputs(config))
    folder = world().once(lambda: make_folder(config.trainer.output_dir))
    config.trainer.output_dir = str(folder)
    steps, every = inputs.batches.steps, config.trainer.test_freq
    log.info(
        "%d steps on %d prompts, with %d for validation; %d %s ranks; writing to %s",
        *(steps, len(inputs.train), len(inputs.val), world().size, world().device.type, folder),
    )
    reuse_freed_memory()
    task = PPO(config, inputs)
    with Recorder(folder, config, steps) as recorder:
        if inputs.val and config.trainer.val_before_train:
            recorder.record(0, task.validate())
        for step in range(1, steps + 1):
            metrics, responses = task.step(step)
            if config.trainer.save_rollouts:
                recorder.record_rollouts(step, responses)
            if inputs.val and (step == steps or (every > 0 and step % every == 0)):
                metrics |= task.validate()
            recorder.record(step, metrics)
    task.actor.save_pretrained(folder / "model")
    log.info("The trained model is in %s", folder / "model")
    return folder
