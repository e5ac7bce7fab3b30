"""Putting the loss and the main metric at the top of TensorBoard, which orders its charts by name alone."""

from hf_trainkit._history.history import History
from hf_trainkit._history.importance import key_metrics
from hf_trainkit._history.meaning import Facts, Meaning
from hf_trainkit._history.points import CURVE, Point

GROUP = "at_a_glance"  # sorts before "combined"
_SEEN_AT_ONCE = 2  # Up to this many metrics, "combined" shows them all, and no copies are made.


class AtAGlance:
    """Repeats the key metrics in a group of their own, from their first point on."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._metrics: set[str] = set()
        self._series_seen = 0

    def restart(self) -> "AtAGlance":
        self._metrics, self._series_seen = set(), 0
        return self

    def with_copies(self, points: list[Point], history: History) -> list[Point]:
        """`history` already holds `points`."""
        copies = [
            point._replace(group=GROUP)
            for point in points
            if point.group == CURVE and point.metric in self._metrics and isinstance(point.value, float)
        ]
        lines = [line for line in history if line.group == CURVE]
        if len(lines) > self._series_seen and len({line.metric for line in lines}) > _SEEN_AT_ONCE:
            new = set(key_metrics(Meaning(history, self._facts))) - self._metrics
            self._metrics |= new
            copies += (
                Point(line.split, GROUP, line.metric, step, value)
                for line in lines
                if line.metric in new
                for step, value in zip(line.steps, line.values, strict=True)
            )
        self._series_seen = len(lines)
        return points + copies
