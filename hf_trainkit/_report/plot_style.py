"""How a plot looks. Nothing is told apart by colour alone, so it reads in grey and for every eye."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from hf_trainkit._history.points import TRAIN
from hf_trainkit._report.runs import COLORS
from hf_trainkit._text import printable

_MARKERS = ("o", "s", "^", "D", "v", "P", "<", ">")
_DASHES = ((0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (8, 2)), (0, (4, 1, 1, 1, 1, 1)))
_NEUTRAL = "#444444"
_LONGEST_LABEL = 48

BEST: dict[str, Any] = {
    "marker": "*",
    "markersize": 12,
    "markeredgecolor": "white",
    "markeredgewidth": 0.6,
    "linestyle": "none",
}
NON_FINITE: dict[str, Any] = {"marker": "x", "markersize": 5, "linestyle": "none"}


class Styles:
    """A split has its own dashes. Colour and marker go to the run, or to the split if there is one run."""

    def __init__(self, runs: list[str], splits: list[str]) -> None:
        self._runs, self._splits = runs, splits
        self._scored = [split for split in splits if split != TRAIN]
        self.compares_runs = len(runs) > 1

    def of(self, run: str, split: str) -> dict[str, Any]:
        scored = None if split == TRAIN else self._scored.index(split)
        index = self._runs.index(run) if self.compares_runs else 0 if scored is None else scored + 1
        shape = index if self.compares_runs else scored or 0
        return {
            "label": label(f"{run}: {split}" if self.compares_runs else split),
            "color": COLORS[index % len(COLORS)],
            "linestyle": "-" if scored is None else _DASHES[scored % len(_DASHES)],
            "linewidth": 1.2 if scored is None else 1.6,
            "marker": _MARKERS[shape % len(_MARKERS)] if self.compares_runs or scored is not None else None,
            "markersize": 4,
            "markerfacecolor": "white" if scored is None else COLORS[index % len(COLORS)],
            "zorder": 2 if scored is None else 3,
        }

    def run_color(self, run: str) -> str:
        return self.of(run, TRAIN)["color"] if self.compares_runs else "black"

    def legend(self) -> list[tuple[str, Line2D]]:
        splits = {split: self.of(self._runs[0], split) for split in self._splits}
        if not self.compares_runs:
            return [(split, Line2D([], [], **style)) for split, style in splits.items()]
        runs = [(run, self.of(run, TRAIN) | {"markerfacecolor": self.run_color(run)}) for run in self._runs]
        plain = [(split, style | {"color": _NEUTRAL, "marker": None}) for split, style in splits.items()]
        return [(name, Line2D([], [], **style)) for name, style in runs + plain]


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
