"""What the page says of one run."""

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from hf_trainkit._health.finding import Examination
from hf_trainkit._history import time_spent
from hf_trainkit._history.importance import class_scores, leading_metrics
from hf_trainkit._history.points import as_number, evaluation_prefix, is_closing_summary
from hf_trainkit._history.series import Series
from hf_trainkit._history.time_spent import TimeSpent
from hf_trainkit._report.numbers import number, stretch_length, stretch_means
from hf_trainkit._report.runs import ShownRun
from hf_trainkit._text import counted

_FEWEST_LOGS = 3


class KeyFigure(NamedTuple):
    label: str
    value: str
    note: str = ""


class ClassTable(NamedTuple):
    split: str
    step: int
    scores: list[str]
    rows: list[tuple[str, list[Series | None]]]


class Summary:
    def __init__(self, shown: ShownRun, examination: Examination, *, is_training: bool = False) -> None:
        self.shown, self.run, self.name, self.is_training = shown, shown.run, shown.name, is_training
        self.findings = [
            replace(each, evidence=shown.public(each.evidence), fix=shown.public(each.fix))
            for each in examination.findings
        ]
        skipped = {code: shown.public(reason) for code, reason in examination.skipped.items()}
        self.examination = Examination(self.findings, examination.checked, skipped)

    @property
    def grade(self) -> str:
        if self.findings:
            return "faulty"
        logs = max((len(line.steps) for line in self.run.meaning.history), default=0)
        return "sound" if logs >= _FEWEST_LOGS else "unknown"

    @property
    def status(self) -> str:
        """A run that was killed leaves the same files as one that is still going."""
        run, health = self.run, self.shown.stored("health")
        if isinstance(health, dict) and health.get("stopped_by"):
            return f"stopped by {health['stopped_by']}"
        if run.max_steps and run.last_step >= run.max_steps:
            return "finished"
        control = run.callback_states.get("TrainerControl")
        arguments = control.get("args") if isinstance(control, dict) else None
        is_stopping = isinstance(arguments, dict) and arguments.get("should_training_stop")
        if is_stopping or any(
            is_closing_summary(log) and log["step"] == run.last_step for log in run.history
        ):
            return "stopped early" if run.max_steps else "finished"
        return "unknown"

    @property
    def progress(self) -> str:
        run = self.run
        if run.max_steps and run.last_step < run.max_steps:
            return f"step {run.last_step:,} of {run.max_steps:,}"
        return counted(run.last_step, "step")

    @property
    def key_figures(self) -> list[KeyFigure]:
        """The main metric comes first."""
        meaning, figures = self.run.meaning, []
        split = meaning.main_metric.split if meaning.main_metric else None
        for metric in sorted(leading_metrics(meaning), key=lambda metric: metric == "loss"):
            held_out = [line for line in meaning.history.held_out(split) if line.metric == metric]
            lines = held_out[:1] + [meaning.history.get(metric)] * (metric == "loss" or not held_out)
            figures += [self._figure(line) for line in lines if line.steps]
        return figures

    def _figure(self, line: Series) -> KeyFigure:
        label, best = f"{line.split} {line.metric}", self.run.meaning.best_step
        if line.held_out and best in line.steps:
            ending = f"; {number(line.values[-1])} at the last" * (best != line.steps[-1])
            return KeyFigure(
                label, number(line.values[line.steps.index(best)]), f"at the best step, {best:,}{ending}"
            )
        count = 1 if line.held_out else stretch_length(line.values)
        last = line.values[-1] if count == 1 else stretch_means(line.values)[-1]
        where = f"at step {line.steps[-1]:,}" if count == 1 else f"mean of the last {count:,} logs"
        first = f"; the first log was {number(line.values[0])}" * (len(line.steps) > 1)
        return KeyFigure(label, number(last), where + first)

    @cached_property
    def class_tables(self) -> list[ClassTable]:
        """A table for each split, as of the best step or else the last, with the worst class first."""
        history, tables = self.run.meaning.history, []
        for split in dict.fromkeys(line.split for line in history):
            lines = {line.metric: line for line in history if line.split == split}
            cells = {place: lines[metric] for metric, place in class_scores(lines).items()}
            if not cells:
                continue
            steps, best = {step for line in cells.values() for step in line.steps}, self.run.meaning.best_step
            step = best if best in steps else max(steps)
            scores = list(dict.fromkeys(score for _, score in cells))
            names = dict.fromkeys(name for name, _ in cells)
            rows = [(name, [cells.get((name, score)) for score in scores]) for name in names]
            rows.sort(key=lambda row: _rank(row[1][0], step))
            tables.append(ClassTable(split, step, scores, rows))
        return tables

    @cached_property
    def time(self) -> TimeSpent:
        """Without ThroughputCallback, a history still tells the whole time and that of the evaluations."""
        if (spent := TimeSpent.from_record(self.shown.stored(time_spent.OWNER))).total:
            return replace(spent, advice=self.shown.public(spent.advice))
        evaluation = 0.0
        for entry in (entry for entry in self.run.history if "loss" not in entry):
            prefix = "train" if is_closing_summary(entry) else evaluation_prefix(entry)
            seconds = as_number(entry.get(f"{prefix}_runtime")) or 0
            seconds = seconds if math.isfinite(seconds) else 0
            if is_closing_summary(entry):
                # After a resume, train_runtime covers only the last part, so the evaluations may exceed it.
                spent, evaluation = TimeSpent(seconds, evaluation=evaluation * (evaluation < seconds)), 0
            else:
                evaluation += seconds
        return replace(spent, compute=spent.total - spent.evaluation)


def _rank(line: Series | None, step: int) -> float:
    """A class with no score, as IoU gives for one that is absent, comes last."""
    value = line.at(step) if line else None
    return value if value is not None and math.isfinite(value) else math.inf
