"""Drawing one series, and the marks on it."""

from bisect import bisect_left
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from hf_trainkit._history.series import Series
from hf_trainkit._report.plot_style import BEST, NON_FINITE

_MOST_POINTS = 4000  # more than a panel has pixels
_MOST_MARKERS = 20


def usual_gap(series: Series) -> float:
    return float(np.median(np.diff(series.steps))) if len(series.steps) > 1 else 1.0


def draw_series(axes: Axes, series: Series, style: dict[str, Any], smooth: float, first_step: float) -> None:
    start = bisect_left(series.steps, first_step)
    values = np.array(series.values)
    values[~np.isfinite(values)] = np.nan
    if start == len(values):
        return
    if smooth > 0.01:
        raw = _thinned(series, values, start)
        axes.plot(*raw, color=style["color"], linewidth=0.8, alpha=0.25, zorder=1)
        values = _smoothed(values, smooth)
    x, y = _thinned(series, values, start)
    if len(x) == 1:
        style = style | {"marker": style["marker"] or "o"}
    axes.plot(x, y, **style, markevery=1 if len(x) <= _MOST_MARKERS else len(x) // (_MOST_MARKERS // 2))


def draw_band(axes: Axes, band: tuple[Series, ...], color: str, smooth: float, first_step: float) -> None:
    start = bisect_left(band[0].steps, first_step)
    shown = slice(start, None, len(band[0].steps[start:]) // _MOST_POINTS + 1)
    below, above = (_smoothed(np.array(edge.values), smooth)[shown] for edge in band)
    axes.fill_between(band[0].steps[shown], below, above, color=color, alpha=0.18, linewidth=0, zorder=1)


def mark_best(axes: Axes, series: Series, step: int, color: str) -> None:
    axes.axvline(step, color=color, linewidth=0.7, alpha=0.3, zorder=1)
    if series.held_out and step in series.steps:
        axes.plot([step], [series.values[series.steps.index(step)]], markerfacecolor=color, zorder=4, **BEST)


def mark_non_finite(axes: Axes, series: Series, color: str, first_step: float) -> bool:
    """Put crosses along the panel's top where the value is NaN or infinite. Return whether there are any."""
    steps = np.array(series.steps)
    steps = steps[~np.isfinite(series.values) & (steps >= first_step)]
    if len(steps):
        steps = steps[:: max(len(steps) // _MOST_MARKERS, 1)]
        axes.plot(
            steps, np.full(len(steps), 0.97), color=color, transform=axes.get_xaxis_transform(), **NON_FINITE
        )
    return bool(len(steps))


def _smoothed(values: np.ndarray, weight: float) -> np.ndarray:
    """Return an exponential moving average that is not pulled towards 0 at its start."""
    finite = np.isfinite(values)
    sums = accumulate(values[finite].tolist(), lambda total, value: weight * total + value)
    weights = (1 - weight ** np.arange(1, finite.sum() + 1)) / (1 - weight)
    smoothed = values.copy()
    smoothed[finite] = np.fromiter(sums, float) / weights
    return smoothed


def _thinned(series: Series, values: np.ndarray, start: int) -> tuple[list[int], list[float]]:
    shown = replace(series, steps=series.steps[start:], values=values[start:].tolist()).thinned(_MOST_POINTS)
    return shown.steps, shown.values
