"""Gathering a history's points into one series of numbers per split and metric."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hf_trainkit._history.points import (
    SUMMARY,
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


def is_held_out(split: str) -> bool:
    # eval_dataset={"train": ...} is how people score their training rows.
    return split not in (TRAIN, TRAIN_SAMPLE, TRAIN_SET) and "train" not in split.lower().split("_")


def is_hidden_nan(entry: Mapping[str, Any]) -> bool:
    """Trainer's logging_nan_inf_filter logs a loss of 0.0 when every batch since the last log gave NaN."""
    if _number(entry.get("loss")) != 0:
        return False
    grad_norm = _number(entry.get("grad_norm"))
    return grad_norm is not None and not math.isfinite(grad_norm)


def history_series(
    history: Iterable[Mapping[str, Any]], best_step: int | None = None
) -> dict[tuple[str, str], Series]:
    """Return the series by (split, metric), in the order they first appear."""
    series: dict[tuple[str, str], Series] = {}
    # A long history repeats a few sets of keys, so each set is placed only once.
    layouts: dict[tuple[str, ...], list[tuple[str, Series]]] = {}
    closed_at = None
    for entry in history:
        step = entry["step"]
        if is_closing_summary(entry):
            closed_at = step
            continue
        keys = tuple(entry)
        if keys not in layouts:
            layouts[keys] = _layout(keys, series)
        for key, line in layouts[keys]:
            value = math.nan if key == "loss" and is_hidden_nan(entry) else _number(entry[key])
            if value is None:
                continue
            # After load_best_model_at_end, evaluate() scores an earlier step's weights.
            if step == closed_at and line.steps and (line.steps[-1] == step or best_step not in (None, step)):
                continue
            while line.steps and line.steps[-1] >= step:
                del line.steps[-1], line.values[-1]
            line.steps.append(step)
            line.values.append(value)
    return {name: line for name, line in series.items() if line.steps}


def _layout(keys: tuple[str, ...], series: dict[tuple[str, str], Series]) -> list[tuple[str, Series]]:
    # With each key as its own value, a point says which key it came from.
    points = [point for point in entry_points({key: key for key in keys}, 0) if point.group != SUMMARY]
    return [
        (key, series.setdefault((split, metric), Series(split, group, metric)))
        for split, group, metric, _, key in points
    ]


def _number(value: Any) -> float | None:
    if type(value) is float:
        return value
    return _SPELLED.get(value.lower()) if isinstance(value, str) else as_number(value)
