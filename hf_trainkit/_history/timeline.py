"""Placing a run's points so that nothing logged after training bends a curve."""

from collections.abc import Iterable, Mapping
from typing import Any

from hf_trainkit._history.points import CURVE, SPEED, SUMMARY, Point, entry_points, is_closing_summary


class Timeline:
    """Turns one run's log entries, given in order, into the points to draw."""

    def __init__(self) -> None:
        # The step whose weights the model holds once training has ended, if not the last.
        self.restored_step: int | None = None
        self._ended_at: int | None = None
        self._latest: dict[tuple[str, str], Point] = {}

    def replay(self, history: Iterable[Mapping[str, Any]]) -> list[Point]:
        return [point for entry in history for point in self.place(entry, entry.get("step", 0))]

    def place(self, entry: Mapping[str, Any], step: int) -> list[Point]:
        placed = []
        for logged in entry_points(entry, step):
            point = self._after_training(logged) if step == self._ended_at else logged
            key = (point.split, point.tag)
            if isinstance(point.value, float):
                if point == self._latest.get(key):
                    continue
                self._latest[key] = point
            placed.append(point)
        if is_closing_summary(entry):
            self._ended_at = step
        return placed

    def _after_training(self, point: Point) -> Point:
        """Move a late score to its weights' step, or to the summary if the curve is already there."""
        if point.group not in (CURVE, SPEED):
            return point
        point = point._replace(step=self.restored_step or point.step)
        latest = self._latest.get((point.split, point.tag))
        return point._replace(group=SUMMARY) if latest and latest.step >= point.step else point
