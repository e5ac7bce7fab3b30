"""A figure of one or more runs: a panel per metric, with train and eval overlaid."""

import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from hf_trainkit._errors import InputError
from hf_trainkit._files import replacing
from hf_trainkit._history.points import CURVE, TRAIN
from hf_trainkit._history.run import Run, RunPath, as_path, load_run
from hf_trainkit._history.series import Series
from hf_trainkit._report.plot_lines import draw_series, mark_best, mark_non_finite, usual_gap
from hf_trainkit._report.plot_style import BEST, NON_FINITE, Styles, dress_panel, label

_PANEL_INCHES = (3.9, 2.9)


class _Plotted(NamedTuple):
    name: str
    series: list[Series]
    best_step: int | None


def plot_curves(
    runs: RunPath | Iterable[RunPath],
    *,
    metrics: str | Sequence[str] | None = None,
    smooth: float = 0.0,
    tail: float = 1.0,
) -> Figure:
    """Draw the curves of one run or several. Keep the picture with `.savefig("curves.png")`.

    Args:
        runs: Output folders, checkpoints or trainer_state.json files.
        metrics: The panels, such as `["loss", "learning_rate"]`. By default every loss and metric.
        smooth: From 0 (none) to below 1, as in TensorBoard. The raw line stays faintly visible.
        tail: The share of the steps to show, from the end: 0.5 leaves out the first half.
    """
    if not 0 <= smooth < 1:
        raise InputError(f"smooth must be at least 0 and below 1, such as 0.8, but got {smooth!r}.")
    if not 0 < tail <= 1:
        raise InputError(f"tail is a share of the steps, above 0 and at most 1, but got {tail!r}.")
    plotted = _load(runs)
    panels = _panels(plotted, metrics)
    shown = [line for run in plotted for line in run.series if line.metric in panels]
    first_step = (1 - tail) * max(line.steps[-1] for line in shown)
    splits = sorted(dict.fromkeys(line.split for line in shown), key=lambda split: split != TRAIN)
    styles = Styles([run.name for run in plotted], splits)

    columns = len(panels) if len(panels) <= 3 else 2 if len(panels) == 4 else 3 if len(panels) <= 9 else 4
    rows = math.ceil(len(panels) / columns)
    width = max(_PANEL_INCHES[0] * columns, 5.2)
    figure = Figure(figsize=(width, _PANEL_INCHES[1] * rows), dpi=200, layout="constrained")
    marks: dict[str, Line2D] = {}
    for number, metric in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, columns, number, sharex=figure.axes[0] if figure.axes else None)
        dress_panel(axes, metric)
        for run in plotted:
            marks |= _draw_run(axes, run, metric, styles, smooth, first_step)
    _add_legend(figure, styles.legend() + list(marks.items()))
    return figure


def save_figure(figure: Figure, path: RunPath) -> None:
    """Write the figure whole or not at all, in the format that the file's name gives."""
    path = as_path(path)
    image_format = picture_format(path)
    # Publishers refuse the Type 3 fonts that Matplotlib embeds by default.
    with replacing(path) as scratch, matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
        figure.savefig(scratch, format=image_format)


def picture_format(path: Path) -> str:
    suffix = path.suffix.lower().removeprefix(".")
    if path.is_dir() or suffix == "pgf" or suffix not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"Cannot write a picture to {path}. Name a file that ends in .png, .pdf or .svg.")
    return suffix


def _load(runs: RunPath | Iterable[RunPath]) -> list[_Plotted]:
    paths = [runs] if isinstance(runs, str | os.PathLike) or not isinstance(runs, Iterable) else list(runs)
    if not paths:
        raise InputError("There is no run to plot. Give at least one output folder.")
    loaded = [load_run(path) for path in paths]
    plotted = []
    for path, run, name in zip(paths, loaded, _distinct_names(loaded), strict=True):
        series = list(run.meaning.history)
        if not any(line.group == CURVE for line in series):
            raise InputError(
                f"{path} logged no loss or metric in its {run.last_step:,} steps. "
                "Train with a smaller logging_steps (the default is 500), or with an eval_strategy."
            )
        plotted.append(_Plotted(name, series, run.meaning.best_step))
    return plotted


def _distinct_names(runs: list[Run]) -> list[str]:
    for names in (
        [run.name for run in runs],
        [f"{run.output_dir.parent.name}/{run.name}" for run in runs],
        [f"{run.name}, to step {run.last_step:,}" for run in runs],
    ):
        if len(set(names)) == len(names):
            return names
    return [f"{run.name} ({number})" for number, run in enumerate(runs, start=1)]


def _panels(plotted: list[_Plotted], metrics: str | Sequence[str] | None) -> list[str]:
    series = [line for run in plotted for line in run.series]
    if not metrics:
        found = dict.fromkeys(line.metric for line in series if line.group == CURVE)
        return sorted(found, key=lambda metric: metric != "loss")
    # "eval_accuracy", as the log spells it, means the panel "accuracy".
    known = {f"{line.split}_{line.metric}": line.metric for line in series}
    known |= {line.metric: line.metric for line in series}
    wanted = [metrics] if isinstance(metrics, str) else list(metrics)
    for metric in wanted:
        if metric not in known:
            logged = ", ".join(sorted(set(known.values())))
            raise InputError(f"No run logged a metric called {metric!r}. Choose from: {logged}.")
    return list(dict.fromkeys(known[metric] for metric in wanted))


def _draw_run(
    axes: Axes, run: _Plotted, metric: str, styles: Styles, smooth: float, first_step: float
) -> dict[str, Line2D]:
    """Draw a run's lines in one panel, and return the legend entries of the marks that were needed."""
    marks = {}
    lines = [line for line in run.series if line.metric == metric]
    finest = min((usual_gap(line) for line in run.series if len(line.steps) > 1), default=1)
    for line in lines:
        style = styles.of(run.name, line.split)
        # The same span of steps for every line, so that a sparse eval curve does not lag behind.
        weight = 0 if metric == "learning_rate" else smooth ** max(usual_gap(line) / finest, 1)
        draw_series(axes, line, style, weight, first_step)
        if mark_non_finite(axes, line, style["color"], first_step):
            marks["NaN or infinite"] = Line2D([], [], color="black", **NON_FINITE)
    if lines and run.best_step is not None and run.best_step >= first_step:
        mark_best(axes, lines, run.best_step, styles.run_color(run.name))
        name = "best step" if styles.compares_runs else f"best step ({run.best_step:,})"
        marks[name] = Line2D([], [], markerfacecolor="black", **BEST)
    return marks


def _add_legend(figure: Figure, entries: list[tuple[str, Line2D]]) -> None:
    names = [label(name) for name, _ in entries]
    entry_inches = 0.65 + 0.075 * max(map(len, names))
    rows = math.ceil(len(names) / max(int(figure.get_figwidth() / entry_inches), 1))
    figure.set_figheight(figure.get_figheight() + 0.22 * rows)
    figure.legend(
        [handle for _, handle in entries],
        names,
        loc="outside upper center",
        ncols=math.ceil(len(names) / rows),
        frameon=False,
        fontsize=9,
        handlelength=2.6,
        columnspacing=1.4,
    )
