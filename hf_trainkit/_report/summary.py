"""What the page says of each run, and of their settings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from hf_trainkit._health.finding import Examination, Finding
from hf_trainkit._history import settings, time_spent
from hf_trainkit._history.importance import key_metrics
from hf_trainkit._history.points import as_number, evaluation_prefix, is_closing_summary
from hf_trainkit._history.run import Run, RunSource, is_trainer
from hf_trainkit._history.series import Series
from hf_trainkit._history.settings import SettingTexts, live_settings, saved_settings, without_folders
from hf_trainkit._history.time_spent import TimeSpent
from hf_trainkit._report.chart import number
from hf_trainkit._text import counted

_FEWEST_LOGS = 3
_TELLING_SETTINGS = (
    "model",
    "learning_rate",
    "lr_scheduler_type",
    "warmup_steps",
    "warmup_ratio",
    "optim",
    "weight_decay",
    "max_grad_norm",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "processes",
    "num_train_epochs",
    "max_steps",
    "bf16",
    "fp16",
    "gradient_checkpointing",
    "label_smoothing_factor",
    "metric_for_best_model",
    "adapter.peft_type",
    "adapter.r",
    "beta",
    "seed",
)
_UNSET = {"None", "False", "0", "0.0", "-1"}


class KeyFigure(NamedTuple):
    label: str
    value: str
    note: str = ""


@dataclass
class Summary:
    name: str
    source: RunSource
    run: Run
    examination: Examination
    is_training: bool = False

    @cached_property
    def findings(self) -> list[Finding]:
        return [
            replace(each, evidence=without_folders(each.evidence), fix=without_folders(each.fix))
            for each in self.examination.findings
        ]

    @property
    def grade(self) -> str:
        if self.findings:
            return "faulty"
        logs = max((len(line.steps) for line in self.run.meaning.history), default=0)
        return "sound" if logs >= _FEWEST_LOGS else "unknown"

    @property
    def verdict(self) -> str:
        so_far = " so far" * self.is_training
        if self.findings:
            codes = ", ".join(finding.code for finding in self.findings)
            return f"{counted(len(self.findings), 'finding')}{so_far}: {codes}"
        return f"No findings{so_far}" if self.grade == "sound" else f"Too few logs to judge{so_far}"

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
        for metric in reversed(key_metrics(meaning)):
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
        # One log of many is mostly noise.
        count = 1 if line.held_out else max(len(line.steps) // 20, 1)
        first, last = sum(line.values[:count]) / count, sum(line.values[-count:]) / count
        where = f"at step {line.steps[-1]:,}" if count == 1 else f"mean of the last {count:,} logs"
        return KeyFigure(label, number(last), where + f"; began at {number(first)}" * (len(line.steps) > 1))

    @cached_property
    def time(self) -> TimeSpent:
        """Without ThroughputCallback, a history still tells the whole time and that of the evaluations."""
        if (spent := TimeSpent.from_record(self._stored(time_spent.OWNER))).total:
            return replace(spent, advice=without_folders(spent.advice))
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

    @cached_property
    def settings(self) -> SettingTexts:
        if isinstance(stored := self._stored(settings.OWNER), dict) and stored:
            return {str(name): str(value) for name, value in stored.items()}
        run = self.run
        if is_trainer(self.source):
            return live_settings(self.source)
        return saved_settings([run.state_file.parent, run.output_dir / f"checkpoint-{run.last_step}"])

    def _stored(self, owner: str) -> Any:
        ours = self.run.callback_states.get("hf_trainkit")
        return ours.get(owner) if isinstance(ours, dict) else None


class SettingsTables(NamedTuple):
    """Rows of a name and its values. For several runs, `telling` has those that differ."""

    telling: list[tuple[str, list[str]]]
    others: list[tuple[str, list[str]]]


def settings_tables(summaries: Sequence[Summary]) -> SettingsTables:
    known = [summary.settings for summary in summaries if summary.settings]
    names = {name for values in known for name in values}
    order = [name for name in _TELLING_SETTINGS if name in names]
    order += sorted(names.difference(order), key=lambda name: ("." in name, name))
    tables = SettingsTables([], [])
    for name in order:
        # A saved config.json lacks the settings that have their default, so absence is no difference.
        values = {each[name] for each in known if name in each}
        if len(known) > 1:
            is_telling = len(values) > 1 or (
                name in _TELLING_SETTINGS and any(name not in each for each in known)
            )
        else:
            is_telling = name in _TELLING_SETTINGS and not values <= _UNSET
            is_telling &= name != "num_train_epochs" or known[0].get("max_steps", "-1") in _UNSET
        if is_telling:
            tables.telling.append((name, [summary.settings.get(name, "?") for summary in summaries]))
        else:
            tables.others.append((name, list(values)))
    return tables
