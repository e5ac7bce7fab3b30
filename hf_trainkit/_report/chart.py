"""The geometry of one chart of the page, in percent of its box, so that it fits any width with no script."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from statistics import fmean
from typing import NamedTuple

from hf_trainkit._history.series import Series

_MOST_POINTS = 300
_MOST_DOTS = 25
_DENSE = 90  # A line of more points is drawn faintly, under its means.
_MOST_MEANS, _FEWEST_IN_MEAN = 60, 8
_LARGEST = 1e300  # Beyond this, the span of an axis would overflow.


class Pen(NamedTuple):
    label: str
    color: str
    dashes: str


class Mark(NamedTuple):
    x: float
    y: float
    text: str
    color: str = ""


class Stroke(NamedTuple):
    path: str
    pen: Pen
    is_faint: bool


@dataclass
class Chart:
    title: str
    caption: str = ""
    x_ticks: list[Mark] = field(default_factory=list)
    y_ticks: list[Mark] = field(default_factory=list)
    strokes: list[Stroke] = field(default_factory=list)
    dots: list[Mark] = field(default_factory=list)
    crosses: list[Mark] = field(default_factory=list)
    stars: list[Mark] = field(default_factory=list)
    best_steps: list[Mark] = field(default_factory=list)
    findings: list[Mark] = field(default_factory=list)


class Drawn(NamedTuple):
    series: Series
    pen: Pen
    best_step: int | None


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def chart(title: str, lines: Sequence[Drawn], findings: Sequence[tuple[int, int]], last_step: int) -> Chart:
    """`findings` holds the step and the number of each."""
    finite = [line.series.finite().values for line in lines]
    ends = [max(min(end(values), _LARGEST), -_LARGEST) for values in finite if values for end in (min, max)]
    low, high = _padded(min(ends, default=0), max(ends, default=1))

    def x(step: float) -> float:
        return round(100 * min(max(step / last_step, 0), 1), 2)

    def y(value: float) -> float:
        return round(100 * (high - max(min(value, high), low)) / (high - low), 2)

    def path(steps: Sequence[float], values: Sequence[float]) -> str:
        stretches = groupby(zip(steps, values, strict=True), key=lambda point: math.isfinite(point[1]))
        return "".join("M" + "L".join(f"{x(s)} {y(v)}" for s, v in points) for ok, points in stretches if ok)

    drawn = Chart(title)
    drawn.x_ticks = [
        Mark(x(step), 100, _step_label(step, last_step)) for step in _ticks(0, last_step) if step == int(step)
    ]
    drawn.y_ticks = [Mark(0, y(value), _tick_label(value)) for value in _ticks(low, high)]
    for series, pen, best_step in lines:
        thin, is_dense = series.thinned(_MOST_POINTS), len(series.steps) > _DENSE
        is_calmed = is_dense and series.metric != "learning_rate"
        drawn.strokes.append(Stroke(path(thin.steps, thin.values), pen, is_calmed))
        if is_calmed:
            drawn.strokes.append(Stroke(path(*_means(series)), pen, False))
        marks = {
            step: Mark(x(step), y(value), f"{pen.label}: {number(value)} at step {step:,}", pen.color)
            for step, value in zip(series.steps, series.values, strict=True)
            if (len(series.steps) <= _MOST_DOTS or step == best_step) and math.isfinite(value)
        }
        drawn.dots += marks.values() if len(series.steps) <= _MOST_DOTS else ()
        if series.held_out and best_step in marks:
            drawn.stars.append(marks[best_step])
        broken = [
            step for step, value in zip(series.steps, series.values, strict=True) if not math.isfinite(value)
        ]
        drawn.crosses += (
            Mark(x(step), 6, f"{pen.label}: NaN or infinite at step {step:,}", pen.color)
            for step in broken[:: len(broken) // _MOST_DOTS + 1]
        )
    drawn.best_steps = [
        Mark(x(step), 0, "") for step in {line.best_step for line in lines} if step is not None
    ]
    for step, count in sorted(findings):
        # Findings that are close together share a line's label, which would otherwise be overprinted.
        if drawn.findings and x(step) - (last := drawn.findings[-1]).x < 8:
            drawn.findings[-1:] = [Mark(x(step), 0, ""), last._replace(text=f"{last.text},{count}")]
        else:
            drawn.findings.append(Mark(x(step), 0, str(count)))
    return drawn


def _means(series: Series) -> tuple[list[float], list[float]]:
    count = min(len(series.steps) // _FEWEST_IN_MEAN, _MOST_MEANS)
    bounds = list(pairwise(len(series.steps) * part // count for part in range(count + 1)))
    steps = [fmean(series.steps[start:stop]) for start, stop in bounds]
    return steps, [sum(series.values[start:stop]) / (stop - start) for start, stop in bounds]


def _padded(low: float, high: float) -> tuple[float, float]:
    span = high - low
    margin = (
        0.06 * span
        if span > max(1e-5 * abs(high), 1 / _LARGEST)
        else max(0.1 * abs(high), 1e-12 if high else 1)
    )
    return low - margin, high + margin


def _ticks(low: float, high: float) -> list[float]:
    """Return three to six round values."""
    unit = 10.0 ** math.floor(math.log10((high - low) / 5.5))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5.5)
    return [count * gap for count in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _tick_label(value: float) -> str:
    if value and not 1e-3 <= abs(value) < 1e6:
        digits, _, power = f"{value:.3e}".partition("e")
        return f"{float(digits):g}e{int(power)}"
    return f"{value:,g}"


def _step_label(step: float, last: int) -> str:
    return f"{step / 1e6:g}M" if last >= 1e6 else f"{step / 1e3:g}k" if last >= 1e4 else f"{step:,.0f}"
