"""The report's charts, as SVG. A lone run has a colour for each line; several have a colour each."""

import io
from collections.abc import Sequence
from itertools import cycle
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from megarlhf.monitoring.history import History
from megarlhf.monitoring.panels import KL, PHASES, Panel

# Okabe and Ito's palette, which holds up under colour blindness, with grey for its yellow.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000", "#999999")
_LEVELS = {"rollback": "#b36b00", "stop": "#c62828"}
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "megarlhf",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eeeeee",
    "legend.frameon": False,
}


def draw_panel(panel: Panel, runs: Sequence[History]) -> str | None:
    """None if no run has any of its lines."""
    shown = {tag: name for tag, name in panel.lines.items() if any(run.series(tag)[0] for run in runs)}
    if not shown:
        return None
    axes, legend, alone = _axes(), [], len(runs) == 1
    dashes, markers = cycle(("-", "--", ":", "-.")), cycle("os^Dv")
    for (tag, name), own_colour in zip(shown.items(), cycle(COLOURS)):
        sparse = tag.startswith("val/")
        style: dict[str, Any] = {
            "ls": "-" if alone else ":" if sparse else next(dashes),
            "marker": next(markers) if sparse else "",
        }
        for run, colour in zip(runs, COLOURS, strict=False):
            steps, values = run.series(tag)
            point: dict[str, Any] = {"marker": "."} if len(steps) == 1 and not sparse else {}
            axes.plot(steps, values, color=own_colour if alone else colour, lw=1.3, ms=4, **style | point)
        legend.append(Line2D([], [], color=own_colour if alone else "#555555", ms=4, label=name, **style))
    _draw_limits(axes, panel, runs)
    if panel is KL:
        legend += _draw_events(axes, runs)
    axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10], integer=True))
    axes.set_xlabel("step")
    return _finish(axes, legend)


def _draw_limits(axes: Axes, panel: Panel, runs: Sequence[History]) -> None:
    labelled = set()
    for tag, name in panel.limits.items():
        for run in runs:
            steps, levels = run.series(tag)
            if not steps:
                continue
            colour = _LEVELS.get(name, "#555555")
            axes.step([0, *steps], [levels[0], *levels], color=colour, lw=0.8, ls="--")
            if (text := f"{name} {levels[-1]:.3g}") not in labelled:
                axes.annotate(text, (0, levels[0]), (2, 2), textcoords="offset points", color=colour, fontsize=8)
                labelled.add(text)


def _draw_events(axes: Axes, runs: Sequence[History]) -> list[Line2D]:
    legend = []
    for tag, marker, name in (("guard/rolled_back_to", "v", "rolled back"), ("guard/stopped_with", "X", "stopped")):
        style: dict[str, Any] = {"marker": marker, "ms": 8, "ls": "", "color": _LEVELS["stop"]}
        events = [line for run in runs for line in run.metrics if tag in line]
        for line in events:
            axes.axvline(line["step"], color=_LEVELS["stop"], lw=0.5)
            axes.plot(line["step"], 1, transform=axes.get_xaxis_transform(), clip_on=False, **style)
        legend += [Line2D([], [], label=name, **style)] * bool(events)
    return legend


def draw_phases(runs: Sequence[History]) -> str | None:
    """The mean seconds of a step, a bar for each phase and run."""
    means = {phase: [fmean(run.series(f"timing_s/{phase}")[1] or [0]) for run in runs] for phase in PHASES}
    means["validation"] = [sum(run.series("timing_s/testing")[1]) / len(run.metrics) for run in runs]
    if not (means := {phase: each for phase, each in means.items() if max(each) >= 0.0005}):
        return None
    axes, height = _axes(), 0.8 / len(runs)
    for number, colour in zip(range(len(runs)), COLOURS, strict=False):
        places = np.arange(len(means)) + (number + 0.5) * height - 0.4
        bars = axes.barh(places, [each[number] for each in means.values()], height, color=colour)
        if len(runs) < 3:
            axes.bar_label(bars, fmt="%.3g", padding=2, fontsize=7)
    axes.set_yticks(range(len(means)), list(means))
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.locator_params(axis="x", nbins=5)
    axes.set_xlabel("seconds a step")
    return _finish(axes, [])


def _axes() -> Axes:
    return Figure(figsize=(4.6, 2.9), layout="constrained").subplots()


def _finish(axes: Axes, legend: list[Line2D]) -> str:
    figure, svg = axes.get_figure(), io.StringIO()
    assert isinstance(figure, Figure)
    if len(legend) > 1:
        columns = 1 if max(len(str(line.get_label())) for line in legend) > 24 else min(len(legend), 3)
        figure.legend(handles=legend, loc="outside upper left", ncols=columns, fontsize=8, borderaxespad=0.1)
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return svg.getvalue()[svg.getvalue().index("<svg") :]
