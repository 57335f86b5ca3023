"""The copies of a run's metrics and samples in TensorBoard, and in Weights & Biases."""

import logging
import math
import re
import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.plugins.custom_scalar import layout_pb2, metadata
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from megarlhf.config.schema import Config
from megarlhf.errors import first_line
from megarlhf.monitoring.panels import PANELS, PHASES
from megarlhf.monitoring.samples import Sample, as_markdown

log = logging.getLogger(__name__)

Numbers = Mapping[str, float | None]


class TensorBoard(ExitStack):
    """Its file is written anew at each start, since not all of its readers can drop steps."""

    def __init__(self, folder: Path, task: str) -> None:
        super().__init__()
        board = folder / "tensorboard"
        for file in board.glob("events.out.tfevents.*"):
            file.unlink()
        board.mkdir(exist_ok=True)
        self._file = RecordWriter(self.enter_context((board / f"events.out.tfevents.{time.time_ns()}").open("wb", 0)))
        self._add_event(file_version="brain.Event:2")
        self._add_event(session_log=SessionLog(status=SessionLog.START))  # a running TensorBoard forgets the old file
        panels = _bytes(metadata.CONFIG_SUMMARY_TAG, metadata.PLUGIN_NAME, _layout(task))
        self._add_event(summary=Summary(value=[panels]))

    def add(self, step: int, metrics: Numbers, samples: Sequence[Sample]) -> None:
        values = [Summary.Value(tag=tag, simple_value=math.nan if x is None else x) for tag, x in metrics.items()]
        for tag, validated in (("samples/validation", True), ("samples/training", False)):
            if some := [sample for sample in samples if (sample["kind"] == "validation") == validated]:
                values.append(_bytes(tag, "text", as_markdown(some).encode(errors="replace")))
        self._add_event(step=step, summary=Summary(value=values))

    def _add_event(self, **fields: Any) -> None:
        self._file.write(Event(wall_time=time.time(), **fields).SerializeToString())


def _layout(task: str) -> bytes:
    charts = {panel.title: [*panel.lines, *panel.limits] for panel in PANELS if task in panel.tasks}
    charts["Validation by data source"] = ["val/score/*"]
    charts["Guard and warnings"] = ["guard/rollbacks", "guard/lr_scale", "warning/*"]
    charts["Seconds by phase"] = [f"timing_s/{phase}" for phase in PHASES]
    health = layout_pb2.Category(title="Health")
    for title, tags in charts.items():
        patterns = [re.escape(tag).replace(r"\*", ".*") + "$" for tag in tags]
        health.chart.append(layout_pb2.Chart(title=title, multiline=layout_pb2.MultilineChartContent(tag=patterns)))
    return layout_pb2.Layout(category=[health]).SerializeToString()


def _bytes(tag: str, plugin: str, content: bytes) -> Any:
    about = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name=plugin))
    return Summary.Value(tag=tag, metadata=about, tensor=make_tensor_proto(content))


class WandB(ExitStack):
    """A resumed run goes on in the same run there, where steps that are done again stand twice."""

    def __init__(self, folder: Path, config: Config, resumed: bool) -> None:
        import wandb

        super().__init__()
        trainer, kept = config.trainer, folder / "wandb" / "id"
        if not (resumed and kept.exists()):
            kept.parent.mkdir(exist_ok=True)
            kept.write_text(secrets.token_hex(6))
        settings: Any = OmegaConf.to_container(OmegaConf.structured(config))
        about = {"project": trainer.project_name, "name": trainer.experiment_name or folder.name, "config": settings}
        about |= {"id": kept.read_text(), "dir": folder, "resume": "allow", "settings": {"console": "off"}}
        try:
            run = wandb.init(**about)
        except wandb.Error as error:
            log.warning("Weights & Biases logs offline, for `wandb sync` to upload later: %s", first_line(error))
            run = wandb.init(**about, mode="offline")
        self._run, self._table = self.enter_context(run), wandb.Table
        run.define_metric("*", step_metric="step")

    def add(self, step: int, metrics: Numbers, samples: Sequence[Sample]) -> None:
        rows = [list(sample.values()) for sample in samples]
        validated = any(sample["kind"] == "validation" for sample in samples)  # each table is a file to upload
        tables = {"samples": self._table(columns=list(samples[0]), data=rows)} if validated else {}
        self._run.log({"step": step, **metrics, **tables})
