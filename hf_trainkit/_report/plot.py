"""A figure of one or more runs: a panel per metric, with train and eval overlaid."""

import io
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from hf_trainkit._errors import InputError
from hf_trainkit._files import replacing
from hf_trainkit._history.importance import choose_metrics
from hf_trainkit._history.meaning import Meaning
from hf_trainkit._history.points import CURVE, TRAIN
from hf_trainkit._history.run import RunPath, as_path, load_run
from hf_trainkit._report.plot_lines import draw_series, mark_best, mark_non_finite, usual_gap
from hf_trainkit._report.plot_style import BEST, NON_FINITE, Styles, dress_panel, label
from hf_trainkit._report.runs import Runs, as_list, distinct_names
from hf_trainkit._text import printable

MOST_PANELS = 12
_PANEL_INCHES = (3.9, 2.9)
_SMALL_PANEL_INCHES = (2.75, 2.3)  # Twelve of these fit A4 and Letter.


class _Plotted(NamedTuple):
    name: str
    meaning: Meaning


class CurvesFigure(Figure):
    """Shows itself in a notebook, which an ordinary figure does only after `%matplotlib inline`."""

    left_out = ""

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        self.savefig(picture := io.BytesIO(), format="png", dpi=160)
        return picture.getvalue(), {"width": round(self.get_figwidth() * 90)}


def plot_curves(
    runs: Runs,
    *,
    metrics: str | Sequence[str] | None = None,
    smooth: float = 0.0,
    tail: float = 1.0,
) -> CurvesFigure:
    """Draw the curves of one run or several. Keep the picture with `.savefig("curves.png")`.

    Args:
        runs: Trainers, output folders, checkpoints or trainer_state.json files.
        metrics: The panels, such as `["loss", "learning_rate"]`. By default the 12 most important.
        smooth: From 0 (none) to below 1, as in TensorBoard. The raw line stays faintly visible.
        tail: The share of the steps to show, from the end: 0.5 leaves out the first half.
    """
    if not 0 <= smooth < 1:
        raise InputError(f"smooth must be at least 0 and below 1, such as 0.8, but got {smooth!r}.")
    if not 0 < tail <= 1:
        raise InputError(f"tail is a share of the steps, above 0 and at most 1, but got {tail!r}.")
    plotted = _load(runs)
    choice = choose_metrics([run.meaning for run in plotted], MOST_PANELS)
    panels = _named_panels(plotted, metrics) if metrics else choice.shown
    shown = [line for run in plotted for line in run.meaning.history if line.metric in panels]
    first_step = (1 - tail) * max(line.steps[-1] for line in shown)
    splits = sorted(dict.fromkeys(line.split for line in shown), key=lambda split: split != TRAIN)
    styles = Styles([run.name for run in plotted], splits)

    columns = (
        len(panels) if len(panels) <= 3 else 2 if len(panels) == 4 else 3 if len(panels) <= MOST_PANELS else 4
    )
    rows = math.ceil(len(panels) / columns)
    width, height = _PANEL_INCHES if len(panels) <= 6 else _SMALL_PANEL_INCHES
    figure = CurvesFigure(figsize=(max(width * columns, 5.2), height * rows), dpi=200, layout="constrained")
    marks: dict[str, Line2D] = {}
    for number, metric in enumerate(panels, start=1):
        # The time to draw shared axes grows with the square of their number.
        shared = figure.axes[0] if figure.axes and len(panels) <= MOST_PANELS else None
        axes = figure.add_subplot(rows, columns, number, sharex=shared)
        dress_panel(axes, metric)
        for run in plotted:
            marks |= _draw_run(axes, run, metric, styles, smooth, first_step)
    _add_legend(figure, styles.legend() + list(marks.items()))
    if not metrics and choice.left_out():
        _add_note(figure, choice.left_out())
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


def _load(runs: Runs) -> list[_Plotted]:
    loaded = [load_run(source) for source in as_list(runs)]
    for run in loaded:
        if not any(line.group == CURVE for line in run.meaning.history):
            raise InputError(
                f"{run.output_dir} logged no loss or metric in its {run.last_step:,} steps. "
                "Train with a smaller logging_steps (the default is 500), or with an eval_strategy."
            )
    return list(map(_Plotted, distinct_names(loaded), (run.meaning for run in loaded)))


def _named_panels(plotted: list[_Plotted], metrics: str | Sequence[str]) -> list[str]:
    series = [line for run in plotted for line in run.meaning.history]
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
    marks, best = {}, run.meaning.best_step
    lines = [line for line in run.meaning.history if line.metric == metric]
    finest = min((usual_gap(line) for line in run.meaning.history if len(line.steps) > 1), default=1)
    for line in lines:
        style = styles.of(run.name, line.split)
        # The same span of steps for every line, so that a sparse eval curve does not lag behind.
        weight = 0 if metric == "learning_rate" else smooth ** max(usual_gap(line) / finest, 1)
        draw_series(axes, line, style, weight, first_step)
        if mark_non_finite(axes, line, style["color"], first_step):
            marks["NaN or infinite"] = Line2D([], [], color="black", **NON_FINITE)
    if lines and best is not None and best >= first_step:
        mark_best(axes, lines, best, styles.run_color(run.name))
        name = "best step" if styles.compares_runs else f"best step ({best:,})"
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


def _add_note(figure: CurvesFigure, left_out: str) -> None:
    figure.left_out = left_out
    lines = textwrap.wrap(printable(left_out), int(figure.get_figwidth() * 15), max_lines=3)
    figure.set_figheight(figure.get_figheight() + 0.15 * len(lines))
    figure.supxlabel("\n".join(lines), fontsize=8, color="#555555", parse_math=False)
