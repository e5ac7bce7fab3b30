"""How a plot looks. Nothing is told apart by colour alone, so it reads in grey and for every eye."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from hf_trainkit._report.lines import Pen
from hf_trainkit._text import printable

_MARKERS = ("o", "s", "^", "D", "v", "P", "<", ">")
_LONGEST_LABEL = 48

BEST: dict[str, Any] = {
    "marker": "*",
    "markersize": 12,
    "markeredgecolor": "white",
    "markeredgewidth": 0.6,
    "linestyle": "none",
}
NON_FINITE: dict[str, Any] = {"marker": "x", "markersize": 5, "linestyle": "none"}


def line_style(pen: Pen, compares_runs: bool) -> dict[str, Any]:
    """The marker goes with the colour."""
    is_scored = bool(pen.dashes)
    marker = _MARKERS[(pen.number - (not compares_runs)) % len(_MARKERS)]
    return {
        "label": label(pen.label),
        "color": pen.color,
        "linestyle": (0, pen.dashes) if is_scored else "-",
        "linewidth": 1.6 if is_scored else 1.2,
        "marker": marker if compares_runs or is_scored else None,
        "markersize": 4,
        "markerfacecolor": pen.color if is_scored else "white",
        "zorder": 3 if is_scored else 2,
    }


def dress_panel(axes: Axes, metric: str) -> None:
    axes.set_title(label(metric), fontsize=10 if len(metric) <= 30 else 7.5)
    axes.set_xlabel("step", fontsize=9)
    axes.tick_params(labelsize=8)
    axes.xaxis.set_major_locator(MaxNLocator(nbins=5, integer=True, steps=[1, 2, 2.5, 5, 10], min_n_ticks=1))
    axes.xaxis.set_major_formatter(FuncFormatter(_step_tick))
    axes.ticklabel_format(axis="y", useOffset=False, scilimits=(-3, 5))
    axes.yaxis.get_offset_text().set_fontsize(8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#E4E4E4", linewidth=0.6)
    axes.set_axisbelow(True)


def label(text: str) -> str:
    """Return text that Matplotlib shows as it is: it reads $...$ as maths and hides a leading underscore."""
    text = printable(text)
    if len(text) > _LONGEST_LABEL:
        half = _LONGEST_LABEL // 2
        text = f"{text[:half]}…{text[-half:]}"
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def _step_tick(step: float, _position: int) -> str:
    return f"{step:,.0f}"
