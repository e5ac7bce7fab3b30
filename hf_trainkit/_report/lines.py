"""The lines of one metric and their look, which the page and the figure share."""

from colorsys import hls_to_rgb
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hf_trainkit._history.points import TRAIN
from hf_trainkit._history.series import Series, is_held_out
from hf_trainkit._report.groups import Group
from hf_trainkit._report.runs import ShownRun

# The first six are Okabe and Ito's. All can be seen on white and on black.
_COLORS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"),
    *("#8A4FD0", "#8C564B", "#8FA31E", "#E0197D", "#7F7F7F", "#20CDB8"),
)
_DASHES = ((4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2), (8, 2), (4, 1, 1, 1, 1, 1))  # in line widths
SEED, MEAN = "seed", "mean"


class Pen(NamedTuple):
    label: str
    color: str
    dashes: tuple[float, ...] = ()
    number: int = 0  # of the group, or of the split if there is one run


class Line(NamedTuple):
    series: Series
    pen: Pen
    runs: list[ShownRun]
    role: str = ""  # SEED or MEAN in a group of seeds
    band: tuple[Series, ...] = ()  # a standard deviation below and above a mean

    @property
    def best_step(self) -> int | None:
        return None if self.role else self.runs[0].meaning.best_step


def color(number: int) -> str:
    if number < len(_COLORS):
        return _COLORS[number]
    # Steps of the golden ratio never come back to a hue.
    return "#" + "".join(f"{round(255 * part):02X}" for part in hls_to_rgb(number * 0.618034 % 1, 0.45, 0.6))


class Lines:
    """A split has its own dashes. The colour goes to the group, or to the split if there is one run."""

    def __init__(self, groups: list[Group]) -> None:
        self.groups, runs = groups, [run for group in groups for run in group.runs]
        self.compares_runs = len(runs) > 1
        splits = dict.fromkeys([TRAIN, *(line.split for run in runs for line in run.meaning.history)])
        self._splits = sorted(splits, key=lambda split: (split != TRAIN, not is_held_out(split)))

    def of(self, metric: str) -> list[Line]:
        lines = []
        for split in self._splits:
            for number, group in enumerate(self.groups):
                logged = [(run, run.meaning.history.get(metric, split)) for run in group.runs]
                logged = [(run, series) for run, series in logged if series.steps]
                mean = _mean([series for _, series in logged]) if len(logged) > 1 else ()
                lines += [
                    Line(series, self._pen(split, number, run.name), [run], SEED if mean else "")
                    for run, series in logged
                ]
                if mean:
                    pen = self._pen(split, number, f"mean of {group.name}")
                    lines.append(Line(mean[0], pen, group.runs, MEAN, mean[1:]))
        return lines

    def group_pens(self) -> list[Pen]:
        groups = self.groups if self.compares_runs else []
        return [Pen(group.name, color(number), (), number) for number, group in enumerate(groups)]

    def split_pens(self, lines: list[Line]) -> list[Pen]:
        drawn = {line.series.split for line in lines}
        pens = [self._pen(split, 0, "")._replace(label=split) for split in self._splits if split in drawn]
        return [pen._replace(color="#777777") for pen in pens] if self.compares_runs else pens

    def _pen(self, split: str, group: int, name: str) -> Pen:
        place = self._splits.index(split)
        dashes = _DASHES[(place - 1) % len(_DASHES)] if place else ()
        label, number = (f"{name}: {split}", group) if self.compares_runs else (split, place)
        return Pen(label, color(number), dashes, number)


def _mean(seeds: list[Series]) -> tuple[Series, ...]:
    """Return the mean and both edges of its band, at the steps that every seed logged, if there are any."""
    steps = sorted(set.intersection(*(set(series.steps) for series in seeds)))
    if not steps:
        return ()
    values = np.array([np.array(series.values)[np.isin(series.steps, steps)] for series in seeds])
    with np.errstate(all="ignore"):  # A seed that is NaN leaves a gap.
        mean, spread = values.mean(axis=0), values.std(axis=0, ddof=1)
        parts = (mean, mean - spread, mean + spread)
    return tuple(replace(seeds[0], steps=steps, values=part.tolist()) for part in parts)
