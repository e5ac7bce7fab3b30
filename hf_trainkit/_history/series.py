"""Gathering a history's points into one series of numbers per split and metric."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

from hf_trainkit._history.points import (
    CURVE,
    TRAIN,
    TRAIN_SAMPLE,
    TRAIN_SET,
    as_number,
    entry_points,
    is_closing_summary,
)

# Tools that keep to strict JSON write these in quotes.
_SPELLED = {"nan": math.nan, "inf": math.inf, "infinity": math.inf, "-inf": -math.inf, "-infinity": -math.inf}


@dataclass
class Series:
    """Steps rise strictly. Values may be NaN or infinite."""

    split: str
    group: str
    metric: str
    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)

    @property
    def held_out(self) -> bool:
        return is_held_out(self.split)

    def at(self, step: int) -> float | None:
        """Return the latest value up to `step`."""
        index = bisect_right(self.steps, step)
        return self.values[index - 1] if index else None

    def last(self, count: int) -> "Series":
        return replace(self, steps=self.steps[-count:], values=self.values[-count:])

    def finite(self) -> "Series":
        kept = list(map(math.isfinite, self.values))
        return replace(self, steps=list(compress(self.steps, kept)), values=list(compress(self.values, kept)))


def is_held_out(split: str) -> bool:
    # eval_dataset={"train": ...} is how people score their training rows.
    return split not in (TRAIN, TRAIN_SAMPLE, TRAIN_SET) and "train" not in split.lower().split("_")


def is_hidden_nan(entry: Mapping[str, Any]) -> bool:
    """Trainer's logging_nan_inf_filter logs a loss of 0.0 when every batch since the last log gave NaN."""
    if _number(entry.get("loss")) != 0:
        return False
    grad_norm = _number(entry.get("grad_norm"))
    return grad_norm is not None and not math.isfinite(grad_norm)


class Curves:
    """The series of one run, which grow as entries are added."""

    def __init__(self, history: Iterable[Mapping[str, Any]] = (), best_step: int | None = None) -> None:
        self._best_step = best_step
        self._closed_at: int | None = None
        self._series: dict[tuple[str, str], Series] = {}
        # A long history repeats a few sets of keys, so each set is placed only once.
        self._layouts: dict[tuple[str, ...], list[tuple[str, Series]]] = {}
        for entry in history:
            self.add(entry, entry.get("step", 0))

    def __iter__(self) -> Iterator[Series]:
        return (line for line in self._series.values() if line.steps)

    def get(self, metric: str, split: str = TRAIN) -> Series:
        """Return the series, which is empty if nothing of the kind was logged."""
        return self._series.get((split, metric)) or Series(split, CURVE, metric)

    def held_out(self) -> list[Series]:
        return [line for line in self if line.group == CURVE and line.held_out]

    def add(self, entry: Mapping[str, Any], step: int) -> None:
        if is_closing_summary(entry):
            self._closed_at = step
            return
        keys = tuple(entry)
        if keys not in self._layouts:
            self._layouts[keys] = self._layout(keys)
        for key, line in self._layouts[keys]:
            value = math.nan if key == "loss" and is_hidden_nan(entry) else _number(entry[key])
            if value is None or (step == self._closed_at and self._is_rescored(line, step)):
                continue
            while line.steps and line.steps[-1] >= step:
                del line.steps[-1], line.values[-1]
            line.steps.append(step)
            line.values.append(value)

    def _is_rescored(self, line: Series, step: int) -> bool:
        # After load_best_model_at_end, evaluate() scores an earlier step's weights.
        return bool(line.steps) and (line.steps[-1] == step or self._best_step not in (None, step))

    def _layout(self, keys: tuple[str, ...]) -> list[tuple[str, Series]]:
        # With each key as its own value, a point says which key it came from.
        return [
            (key, self._series.setdefault((split, metric), Series(split, group, metric)))
            for split, group, metric, _, key in entry_points({key: key for key in keys}, 0)
        ]


def _number(value: Any) -> float | None:
    if type(value) is float:
        return value
    return _SPELLED.get(value.lower()) if isinstance(value, str) else as_number(value)
