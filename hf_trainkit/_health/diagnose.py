"""Judging a run from what it left on disk."""

import json
import re
from pathlib import Path
from typing import Any

from hf_trainkit._health.finding import CODES, Examination, Finding
from hf_trainkit._health.record import OWNER, RECORD_FILE, read_record, recorded_findings
from hf_trainkit._health.rules import held_out, spike, training
from hf_trainkit._history.history import History
from hf_trainkit._history.run import Run, RunSource, as_path, has_history, is_trainer, load_run

RULES = (
    training.non_finite_training,
    held_out.non_finite_eval_loss,
    training.zero_learning_rate,
    training.zero_gradient,
    held_out.frozen_scores,
    held_out.overfitting,
    held_out.eval_oscillation,
    spike.loss_spike,
)
_LANGUAGE_MODEL = re.compile(r"LM\b|LMHead|ConditionalGeneration")
# In a run that the callback watched, its probes have judged these from better evidence than the logs.
_PROBED = (training.zero_learning_rate, training.sudden_zero_loss)


def diagnose(run: RunSource) -> list[Finding]:
    """Return what is wrong with a run, in the order of the steps. An empty list means that nothing showed.

    `run` is any Trainer's output folder, checkpoint or trainer_state.json. If TrainingHealthCallback
    watched the run, what it recorded is included. Raises ValueError for a missing, cut-off or foreign file.
    """
    return examine(run).findings


def examine(source: RunSource | Run) -> Examination:
    """Return the findings of a Trainer, a path or a loaded run, with the checks that ran and did not."""
    if isinstance(source, Run) or is_trainer(source):
        run = source if isinstance(source, Run) else load_run(source)
        record = Path()
    else:
        path = as_path(source)
        record = path / RECORD_FILE
        if record.is_file() and not has_history(path):
            return Examination(read_record(record), CODES)
        run = load_run(path)
    stored = _stored_record(run)
    found = recorded_findings(stored, run.state_file) if stored else []
    # It knows what happened after the last checkpoint, unless an earlier run in this folder left it.
    if record.is_file() and (stored or record.stat().st_mtime >= run.state_file.stat().st_mtime):
        found = read_record(record) + found

    history = History(run.history, run.best_step)
    rules = (*RULES, training.sudden_zero_loss) if _is_language_model(run, history) else RULES
    shown = list(filter(None, (rule(history) for rule in rules if not (stored and rule in _PROBED))))
    # What the callback recorded comes first, but only the whole history says how a spike or a rise went on.
    outcomes = [finding for finding in shown if finding.code in ("loss-spike", "overfitting")]
    first_of_each = {finding.code: finding for finding in reversed(outcomes + found + shown)}
    return Examination(sorted(first_of_each.values(), key=lambda each: (each.step, each.code)), CODES)


def _stored_record(run: Run) -> Any:
    ours = run.callback_states.get("hf_trainkit")
    return ours.get(OWNER) if isinstance(ours, dict) else None


def _is_language_model(run: Run, history: History) -> bool:
    folders = (run.state_file.parent, run.output_dir / f"checkpoint-{run.last_step}")
    kinds = [
        _config_value(folder / name, key)
        for folder in folders
        for name, key in (("config.json", "architectures"), ("adapter_config.json", "task_type"))
    ]
    return bool(_LANGUAGE_MODEL.search(str(kinds)) or history.get("mean_token_accuracy").steps)


def _config_value(file: Path, key: str) -> Any:
    try:
        return json.loads(file.read_bytes())[key]
    except (OSError, ValueError, KeyError, TypeError):
        return None
