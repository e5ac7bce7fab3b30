"""The runs that a figure or a page shows, each under a name of its own."""

import os
from collections.abc import Iterable

from hf_trainkit._errors import InputError
from hf_trainkit._history.run import Run, RunSource

# Okabe and Ito's palette, less its yellow, which is too pale on white.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")

Runs = RunSource | Iterable[RunSource]


def as_list(runs: Runs) -> list[RunSource]:
    sources = [runs] if isinstance(runs, str | os.PathLike) or not isinstance(runs, Iterable) else list(runs)
    if not sources:
        raise InputError("There is no run to show. Give at least one output folder or Trainer.")
    return sources


def distinct_names(runs: list[Run]) -> list[str]:
    for names in (
        [run.name for run in runs],
        [f"{run.output_dir.parent.name}/{run.name}" for run in runs],
        [f"{run.name}, to step {run.last_step:,}" for run in runs],
    ):
        if len(set(names)) == len(names):
            return names
    return [f"{run.name} ({number})" for number, run in enumerate(runs, start=1)]
