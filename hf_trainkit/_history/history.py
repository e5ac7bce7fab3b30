"""What a run's log entries mean. The curves, the plots and the health rules all read them through this."""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hf_trainkit._history.points import (
    CURVE,
    SPEED,
    SUMMARY,
    TRAIN,
    Point,
    as_number,
    is_closing_summary,
    place_keys,
)
from hf_trainkit._history.series import Series, is_held_out

Entry = Mapping[str, Any]

# Tools that keep to strict JSON write these in quotes.
_SPELLED = {"nan": math.nan, "inf": math.inf, "infinity": math.inf, "-inf": -math.inf, "-infinity": -math.inf}
_NESTED = {dict, defaultdict, OrderedDict}


class History:
    """The series of one run, which grow as its entries are added in order.

    `restored_step` is the step whose weights the model holds once training has ended, if not the last.
    """

    def __init__(self, entries: Iterable[Entry] = (), restored_step: int | None = None) -> None:
        self.restored_step = restored_step
        self._ended_at: int | None = None
        self._splits: dict[str, dict[str, Series]] = defaultdict(dict)
        # A long history repeats a few sets of keys, so each set is placed only once.
        self._places: dict[tuple[str, ...], list[tuple[str, Series]]] = {}
        for entry in entries:
            self._add(entry, entry.get("step", 0), None)

    def __iter__(self) -> Iterator[Series]:
        return (line for lines in self._splits.values() for line in lines.values() if line.steps)

    def get(self, metric: str, split: str = TRAIN) -> Series:
        """Return the series, which is empty if nothing of the kind was logged."""
        return self._splits.get(split, {}).get(metric) or Series(split, CURVE, metric)

    def held_out(self, only: str | None = None) -> list[Series]:
        """Return the losses and metrics of every held-out split, or of `only` that one."""
        splits = filter(is_held_out, self._splits if only is None else [only])
        lines = (line for split in splits for line in self._splits.get(split, {}).values())
        return [line for line in lines if line.group == CURVE and line.steps]

    def add(self, entry: Entry, step: int) -> list[Point]:
        """Take in one call of `Trainer.log`, or the metrics of one `predict()`. Return the points to draw."""
        self._add(entry, step, points := list[Point]())
        return points

    def replay(self, entries: Iterable[Entry]) -> list[Point]:
        return [point for entry in entries for point in self.add(entry, entry.get("step", 0))]

    def _add(self, entry: Entry, step: int, points: list[Point] | None) -> None:
        if not _NESTED.isdisjoint(map(type, entry.values())):
            entry = flattened(entry)
        for key, line in self._lines_of(entry):
            value, at, group = _number(entry[key]), step, line.group
            if value == 0 and key == "loss" and _is_hidden_nan(entry):
                value = math.nan
            if step == self._ended_at and group in (CURVE, SPEED):
                # A late score goes to its weights' step, or to the summary if the curve is already there.
                at = self.restored_step or step
                group = SUMMARY if line.steps and line.steps[-1] >= at else group
            if value is not None and line.steps and line.steps[-1] == at and line.values[-1] == value:
                continue
            if points is not None:
                points.append(
                    Point(line.split, group, line.metric, at, entry[key] if value is None else value)
                )
            if value is not None and group != SUMMARY:
                while line.steps and line.steps[-1] >= at:
                    del line.steps[-1], line.values[-1]
                line.steps.append(at)
                line.values.append(value)
        if is_closing_summary(entry):
            self._ended_at = step

    def _lines_of(self, entry: Entry) -> list[tuple[str, Series]]:
        keys = tuple(entry)
        if keys not in self._places:
            self._places[keys] = [(key, self._line(*place)) for key, place in place_keys(keys).items()]
        return self._places[keys]

    def _line(self, split: str, group: str, metric: str) -> Series:
        new = Series(split, group, metric)
        return new if group == SUMMARY else self._splits[split].setdefault(metric, new)


def flattened(entry: Entry, depth: int = 4) -> dict[str, Any]:
    """Turn seqeval's `{"eval_PER": {"f1": 0.9}}` into `{"eval_PER/f1": 0.9}`."""
    flat: dict[str, Any] = {}
    for key, value in entry.items():
        if isinstance(value, dict) and depth:
            flat |= {f"{key}/{name}": inner for name, inner in flattened(value, depth - 1).items()}
        else:
            flat[key] = value
    return flat


def _is_hidden_nan(entry: Entry) -> bool:
    """Trainer's logging_nan_inf_filter logs a loss of 0.0 when every batch since the last log gave NaN."""
    return not math.isfinite(_number(entry.get("grad_norm")) or 0)


def _number(value: Any) -> float | None:
    if type(value) is float:
        return value
    return _SPELLED.get(value.lower()) if isinstance(value, str) else as_number(value)
