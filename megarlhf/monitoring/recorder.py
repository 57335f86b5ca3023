"""A run's settings, metrics and responses on disk, and the progress bar. Only rank 0 writes."""

import json
import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from omegaconf import OmegaConf
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from megarlhf.config.schema import Config
from megarlhf.errors import UserError
from megarlhf.monitoring import journal
from megarlhf.monitoring.boards import TensorBoard, WandB
from megarlhf.monitoring.panels import REWARDS, kl_limits
from megarlhf.monitoring.samples import Sample
from megarlhf.parallel.activity import activity
from megarlhf.parallel.world import world

log = logging.getLogger(__name__)

_ON_THE_BAR = REWARDS | {"actor/ref_kl": "kl", "actor/loss": "loss", "actor/accuracy": "accuracy"}
_OF_VALIDATION = {  # a part is said if its tag is there
    "val/score": "score {val/score:.4f} over {val/responses} responses",
    "val/kl": "KL {val/kl:.3f}",
    "val/bleu": "BLEU {val/bleu:.1f}",
    "val/loss": "loss {val/loss:.4f}",
    "val/preference_accuracy": "agreement {val/preference_accuracy:.3f} ({val/preference_accuracy_low:.3f} to "
    "{val/preference_accuracy_high:.3f}; the longer response wins {val/length_baseline:.3f})",
}


class Recorder(ExitStack):
    """What a resumed run had recorded after step `done` is removed, so that each step stands once."""

    def __init__(self, folder: Path, config: Config, done: int, steps: int) -> None:
        super().__init__()
        self._folder, self._writes = folder, world().rank == 0
        self._on_the_bar, self._limits = dict(_ON_THE_BAR), kl_limits(config)
        if config.distills:
            del self._on_the_bar["critic/score/mean"]
        if self._writes:
            with self._writing():
                OmegaConf.save(OmegaConf.structured(config), folder / "config.yaml")
                self._metrics, self._samples = self._open("metrics.jsonl"), self._open("samples.jsonl")
                self._boards: list[TensorBoard | WandB] = [self.enter_context(TensorBoard(folder, config.task))]
                self._rewind(done)
                if config.trainer.wandb:
                    with activity.unhurried():  # it may ask for a key
                        self._boards.append(self.enter_context(WandB(folder, config, resumed=done > 0)))
            self._bar = self.enter_context(
                tqdm(total=steps, desc=config.task, unit="step", dynamic_ncols=True, initial=done)
            )
            self.enter_context(logging_redirect_tqdm([logging.getLogger("megarlhf")]))

    def _open(self, name: str) -> BinaryIO:
        (self._folder / name).touch()
        return self.enter_context((self._folder / name).open("r+b", buffering=0))

    def _rewind(self, done: int) -> None:
        for file in self._folder.glob("rollouts/step_*.jsonl"):
            if int(file.stem[5:]) > done:
                file.unlink()
        samples = defaultdict(list)
        for sample in journal.rewind(self._samples, done):
            samples[sample["step"]].append(sample)
        for metrics in journal.rewind(self._metrics, done):
            step = metrics.pop("step")
            self._boards[0].add(step, metrics, samples[step])

    def reward_tag(self, metrics: dict[str, float]) -> str:
        """Of the training reward that can show progress."""
        return next((tag for tag in self._on_the_bar if tag in metrics and tag in REWARDS), "")

    def record(self, step: int, metrics: dict[str, float], samples: Sequence[Sample] = ()) -> None:
        if not self._writes:
            return
        plain = {tag: value if math.isfinite(value) else None for tag, value in metrics.items()}
        plain |= self._limits if "actor/ref_kl" in metrics else {}
        with self._writing():
            journal.append(self._samples, samples)
            journal.append(self._metrics, [{"step": step, **plain}])
            for board in self._boards:
                board.add(step, plain, samples)
        if said := [part.format_map(metrics) for tag, part in _OF_VALIDATION.items() if tag in metrics]:
            log.info("Step %d: validation %s", step, ", ".join(said))
        if step:
            self._bar.set_postfix(
                {name: f"{metrics[tag]:.3f}" for tag, name in self._on_the_bar.items() if tag in metrics}, False
            )
            self._bar.update()
        else:
            self._bar.reset()  # the first validation is no part of a step's time

    def record_rollouts(self, step: int, lines: Iterable[dict[str, Any]]) -> None:
        if self._writes:
            with self._writing():
                (self._folder / "rollouts").mkdir(exist_ok=True)
                with (self._folder / "rollouts" / f"step_{step}.jsonl").open("w", encoding="utf-8") as file:
                    file.writelines(json.dumps(line) + "\n" for line in lines)

    def flush(self) -> None:
        """Before a checkpoint, so that no crash leaves that without the metrics of its steps."""
        if self._writes:
            with self._writing():
                os.fsync(self._metrics.fileno())

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"{self._folder} cannot be written ({error.strerror}). Make room; the same command then resumes."
            ) from None
