"""A run's curves by metric, in bounded memory however long the run."""

import math
from collections.abc import Iterable, Iterator

from hf_trainkit._history.points import CURVE, Point

POINTS_PER_CURVE = 400
# W&B cuts a table at 10,000 rows, and takes about a second for 5,000.
ROWS_PER_PANEL = 2000
MAX_PANELS = 30

Curve = list[tuple[int, float]]


class _ThinnedCurve:
    """Keeps every point, then every second one, and so on, and always the newest."""

    def __init__(self) -> None:
        self._kept: Curve = []
        self._stride = 1
        self._count = 0

    def add(self, step: int, value: float) -> None:
        if self._count % self._stride == 0:
            self._kept.append((step, value))
        if len(self._kept) >= POINTS_PER_CURVE:
            self._kept, self._stride = self._kept[::2], self._stride * 2
        self._count += 1
        self._newest = (step, value)

    def points(self, most: int) -> Curve:
        kept = self._kept[:: math.ceil(len(self._kept) / max(most - 1, 1))]
        return sorted(dict([*kept, self._newest]).items())


class Overlays:
    def __init__(self) -> None:
        self._panels: dict[str, dict[str, _ThinnedCurve]] = {}
        self._changed: set[str] = set()
        self.is_full = False

    def add(self, points: Iterable[Point]) -> None:
        for point in points:
            if point.group != CURVE or not isinstance(point.value, float) or not math.isfinite(point.value):
                continue
            if point.metric not in self._panels and len(self._panels) == MAX_PANELS:
                self.is_full = True
                continue
            curves = self._panels.setdefault(point.metric, {})
            curves.setdefault(point.split, _ThinnedCurve()).add(point.step, point.value)
            self._changed.add(point.metric)

    def take_changed(self) -> Iterator[tuple[str, dict[str, Curve]]]:
        """Yield each metric that has new points, with its curves by split."""
        changed, self._changed = sorted(self._changed), set()
        for metric in changed:
            curves = self._panels[metric]
            most = ROWS_PER_PANEL // len(curves)
            yield metric, {split: curve.points(most) for split, curve in curves.items()}
