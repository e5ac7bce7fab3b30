"""A figure of one or more runs: a panel per metric, with train and eval overlaid."""

import io
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from hf_trainkit._errors import InputError
from hf_trainkit._files import replacing
from hf_trainkit._history.importance import choose_metrics
from hf_trainkit._history.points import CURVE
from hf_trainkit._history.run import RunPath, as_path
from hf_trainkit._report.groups import ComparedSettings, Group
from hf_trainkit._report.lines import SEED, Line, Lines
from hf_trainkit._report.plot_lines import draw_band, draw_series, mark_best, mark_non_finite, usual_gap
from hf_trainkit._report.plot_style import BEST, NON_FINITE, dress_panel, line_style
from hf_trainkit._report.ranking import Ranking
from hf_trainkit._report.runs import Runs, ShownRun, load_runs
from hf_trainkit._text import printable

MOST_PANELS = 12
_PANEL_INCHES = (3.9, 2.9)
_SMALL_PANEL_INCHES = (2.75, 2.3)  # Twelve of these fit A4 and Letter.


class CurvesFigure(Figure):
    """Shows itself in a notebook, which an ordinary figure does only after `%matplotlib inline`."""

    left_out = ""
    verdict = ""  # on groups of seeds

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

    Runs that differ only in their seed are drawn as their mean, in a band of one standard deviation.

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
    groups = ComparedSettings(plotted).groups() if len(plotted) > 1 else [Group(plotted[0].name, plotted)]
    lines = Lines(groups)
    drawn = {metric: lines.of(metric) for metric in panels}
    shown = [line for panel in drawn.values() for line in panel]
    first_step = (1 - tail) * max(line.series.steps[-1] for line in shown)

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
        marks |= _draw_panel(axes, drawn[metric], lines.compares_runs, smooth, first_step)
    styles = [line_style(pen, True) for pen in lines.group_pens()]
    no_marker: dict[str, Any] = {"marker": None} if lines.compares_runs else {}
    styles += [line_style(pen, False) | no_marker for pen in lines.split_pens(shown)]
    _add_legend(figure, {style["label"]: Line2D([], [], **style) for style in styles} | marks)
    figure.left_out = "" if metrics else choice.left_out()
    notes = [figure.left_out]
    if len(groups) < len(plotted):
        headline, *sentences = Ranking(groups).verdict()
        figure.verdict = " ".join([f"{headline}.", *sentences])
        notes += [figure.verdict, "Thin lines are seeds, and a band is their mean ± one standard deviation."]
    _add_note(figure, " ".join(filter(None, notes)))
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


def _load(runs: Runs) -> list[ShownRun]:
    loaded = load_runs(runs)
    for run in (shown.run for shown in loaded):
        if not any(line.group == CURVE for line in run.meaning.history):
            raise InputError(
                f"{run.output_dir} logged no loss or metric in its {run.last_step:,} steps. "
                "Train with a smaller logging_steps (the default is 500), or with an eval_strategy."
            )
    return loaded


def _named_panels(plotted: list[ShownRun], metrics: str | Sequence[str]) -> list[str]:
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


def _draw_panel(
    axes: Axes, lines: list[Line], compares_runs: bool, smooth: float, first_step: float
) -> dict[str, Line2D]:
    """Return the legend entries of the marks that were needed."""
    marks = {}
    for line in lines:
        series, color, history = line.series, line.pen.color, line.runs[0].meaning.history
        finest = min((usual_gap(each) for each in history if len(each.steps) > 1), default=1) if smooth else 1
        # The same span of steps for every line, so that a sparse eval curve does not lag behind.
        weight = 0 if series.metric == "learning_rate" else smooth ** max(usual_gap(series) / finest, 1)
        seed_style = {"marker": None, "linewidth": 0.5, "alpha": 0.35, "zorder": 1}
        style = line_style(line.pen, compares_runs) | (seed_style if line.role == SEED else {})
        draw_series(axes, series, style, weight, first_step)
        if line.band:
            draw_band(axes, line.band, color, weight, first_step)
        if mark_non_finite(axes, series, color, first_step):
            marks["NaN or infinite"] = Line2D([], [], color="black", **NON_FINITE)
        if (best := line.best_step) is not None and best >= first_step:
            mark_best(axes, series, best, color if compares_runs else "black")
            name = "best step" if compares_runs else f"best step ({best:,})"
            marks[name] = Line2D([], [], markerfacecolor="black", **BEST)
    return marks


def _add_legend(figure: Figure, entries: dict[str, Line2D]) -> None:
    names = list(entries)
    entry_inches = 0.65 + 0.075 * max(map(len, names))
    rows = math.ceil(len(names) / max(int(figure.get_figwidth() / entry_inches), 1))
    figure.set_figheight(figure.get_figheight() + 0.22 * rows)
    figure.legend(
        list(entries.values()),
        names,
        loc="outside upper center",
        ncols=math.ceil(len(names) / rows),
        frameon=False,
        fontsize=9,
        handlelength=2.6,
        columnspacing=1.4,
    )


def _add_note(figure: Figure, note: str) -> None:
    if lines := textwrap.wrap(printable(note), int(figure.get_figwidth() * 15), max_lines=8):
        figure.set_figheight(figure.get_figheight() + 0.15 * len(lines))
        figure.supxlabel("\n".join(lines), fontsize=8, color="#555555", parse_math=False)
