"""`trainer.*`: the length of a run, and when it validates, saves and logs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from megarlhf.config.sections.base import NO_VALIDATION, Section, Unused, setting
from megarlhf.config.tasks import Part
from megarlhf.errors import UserError

if TYPE_CHECKING:
    from megarlhf.config.schema import Config


@dataclass
class TrainerConfig(Section):
    """The settings of the training loop."""

    output_dir: str | None = setting(
        None, "Output folder; null is a new one under `outputs/`. An unfinished run in it resumes."
    )
    total_steps: int | None = setting(
        None, "Training steps to run, through as many epochs as they need.", least=1, training_only=True
    )
    total_epochs: int = setting(
        1, "Passes over the training data, when `total_steps` is null.", least=1, training_only=True
    )
    save_freq: int = setting(
        0, "Keep a checkpoint every so many steps and at the end; 0 keeps none.", least=-1, training_only=True
    )
    save_interval: float | None = setting(
        1800.0,
        "Seconds after the last save at which a run saves a temporary checkpoint, in case it is killed; null is never.",
        above=0,
        training_only=True,
    )
    async_save: bool = setting(
        True, "Copy a checkpoint to host memory, and write it while training goes on.", training_only=True
    )
    keep_checkpoints: int | None = setting(
        2, "How many of the newest checkpoints are kept; null is all.", least=1, training_only=True
    )
    timeout: float | None = setting(1800.0, "Seconds without progress on any rank after which the job ends.", least=2)
    test_freq: int = setting(
        0, "Validate every so many steps, besides before and after training; 0 is never.", least=-1, training_only=True
    )
    val_before_train: bool = setting(
        True, "Validate the starting model before training, as step 0.", training_only=True
    )
    val_only: bool = setting(False, "Validate the starting model, and stop without training.")
    val_generate: bool | None = setting(
        None,
        "Whether validation samples responses, in a task on logged data. Null decides by the reward and the rows.",
        used_by=[Part.ACTOR],
    )
    critic_warmup: int = setting(
        0, "Initial steps in which only the critic is trained.", least=0, used_by=[Part.CRITIC], training_only=True
    )
    seed: int = setting(1, "Random seed of data order, sampling and mini-batches.", least=0, below=2**63)
    save_rollouts: bool = setting(False, "Write each step's responses to `rollouts/`.")
    save_val_rollouts: bool = setting(False, "Write each validation's responses to `val_rollouts/`.")
    wandb: bool = setting(False, "Log to Weights & Biases too; it needs the extra `wandb`.")
    project_name: str = setting("megarlhf", "The run's project in Weights & Biases.")
    experiment_name: str | None = setting(
        None, "The run's name in Weights & Biases and in reports; null is its folder's name."
    )

    def unused(self, config: "Config", key: str) -> Iterator[Unused]:
        if config.is_online:  # its validation always samples
            yield Unused("trainer.val_generate", f"task is {config.task}")
        yield from config.algorithm.unused_without_critic("trainer.critic_warmup")
        if not config.data.val_files:
            for name in ("val_generate", "save_val_rollouts"):
                yield Unused(f"trainer.{name}", NO_VALIDATION)
            if self.test_freq > 0:
                yield Unused("trainer.test_freq", NO_VALIDATION)
            yield Unused("trainer.val_before_train", NO_VALIDATION, warn_only=True)
        if not self.wandb:
            yield Unused("trainer.project_name", "trainer.wandb is false")
        if self.total_steps:
            yield Unused("trainer.total_epochs", "trainer.total_steps is set")

    def check(self, config: "Config", key: str) -> None:
        if self.val_only and not config.data.val_files:
            raise UserError("trainer.val_only=true has nothing to validate. Set data.val_files.")
