"""Train and eval curves on one W&B panel."""

import math
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations import WandbCallback

from hf_trainkit._curves.callback import CurveCallback, Start
from hf_trainkit._history.points import CURVE, Point
from hf_trainkit._history.series import Series
from hf_trainkit._history.settings import public_settings
from hf_trainkit._log import get_logger, note_swallowed
from hf_trainkit._sinks.wandb import WANDB, WandbSink, active_run, is_offline
from hf_trainkit._trainer.aside import preserved_random_state
from hf_trainkit._trainer.events import callbacks_of
from hf_trainkit._trainer.stored import stored_state

logger = get_logger(__name__)

# A panel is a new table and a new artifact each time, so a run gets only so many.
REDRAWS_PER_RUN = 20
MAX_PANELS = 30

# Like transformers, this leaves its run open for later evaluations, so the next Trainer may meet it.
_runs_started_here: set[str] = set()


class CombinedWandbCallback(CurveCallback):
    """Draw training and validation on the same W&B panel, `combined/<metric>`.

    It joins the run of `report_to="wandb"` or of `wandb.init()`. Alone it starts a run, logs the
    plain values as well, and continues that run on a resume. Offline, a resume starts a new run that
    holds the whole history.
    """

    _tracker = WANDB

    def __init__(self) -> None:
        super().__init__()
        self._has_changed: dict[str, bool] = {}  # for each metric that has a panel
        self._sink: WandbSink | None = None
        self._run_id: str | None = None
        self._logs_values = False
        self._redrawn_in_part = -1
        self._is_due = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sink": None}

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # Only now have all the eval sets and the training sample been scored for the last step.
        if self._is_due:
            with self._contained():
                self._redraw(args, state)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        super().on_train_end(args, state, control, **kwargs)
        if state.is_world_process_zero:
            with self._contained():
                self._redraw(args, state)

    def _open(
        self, start: Start, args: TrainingArguments, state: TrainerState, trainer: Trainer | None
    ) -> None:
        stored = stored_state(state, "wandb")
        self._logs_values = not _reports_to_wandb(trainer)
        self._redrawn_in_part, self._is_due = -1, False
        if start is not Start.AFTER_EVALUATION:
            self._has_changed = {}
        if start is Start.RESUMED:
            self._note_changes(self._points_so_far(state))
        same_run, before = stored.get("id"), active_run()
        with preserved_random_state(args.device):
            if start not in (Start.FRESH, Start.RESUMED):
                same_run = self._run_id
            # W&B cannot resume offline. Two folders with one id would overwrite each other when synced.
            elif same_run and (stored.get("offline") or is_offline()):
                same_run = None
            run = self._join_or_start(same_run, args, state, trainer and trainer.model)
        self._run_id, self._sink = run.id, None
        if run.id in _runs_started_here:
            stored.update(id=run.id, offline=is_offline())
            if start is Start.RESUMED and run is not before and not run.resumed:
                with self._contained(), preserved_random_state(args.device):
                    WandbSink(run).write_points(self._points_so_far(state))

    def _join_or_start(
        self, run_id: str | None, args: TrainingArguments, state: TrainerState, model: Any
    ) -> Any:
        import wandb

        active = wandb.run
        if active is not None:
            if active.id not in _runs_started_here or active.id == run_id or not self._logs_values:
                return active
            active.finish()
        settings = public_settings(args, model)
        start = partial(
            wandb.init,
            project=os.environ.get("WANDB_PROJECT", "huggingface"),
            name=state.trial_name or (None if args.run_name == args.output_dir else args.run_name),
            config=settings.get("model_config", {}) | settings["args"],
        )
        try:
            run = start(id=run_id, resume="allow") if run_id else start()
        except Exception as error:
            if not run_id:
                raise
            note_swallowed(error)
            # A run that was deleted from W&B must not keep its checkpoint from resuming.
            logger.warning("W&B cannot continue run %s (%s), so a new one starts.", run_id, error)
            run = start()
        _runs_started_here.add(run.id)
        return run

    def _open_sink(self) -> WandbSink | None:
        if (run := active_run()) is not None and run.id == self._run_id:
            self._sink = self._sink or WandbSink(run)
            return self._sink
        if self._training and self._run_id:
            raise RuntimeError("its run was finished")
        return None

    def _draw(self, points: list[Point], args: TrainingArguments, state: TrainerState) -> None:
        self._note_changes(points)
        if self._logs_values and (sink := self._open_sink()):
            sink.write_points(points)
        if not self._training:
            self._redraw(args, state)
        # Waiting for an evaluation gives the panel both of its lines.
        elif args.eval_strategy == "no" or any(point.split.startswith("eval") for point in points):
            part = state.global_step * REDRAWS_PER_RUN // state.max_steps
            self._is_due |= part > self._redrawn_in_part
            self._redrawn_in_part = part

    def _note_changes(self, points: list[Point]) -> None:
        for point in points:
            if point.group != CURVE or not isinstance(point.value, float) or not math.isfinite(point.value):
                continue
            if point.metric in self._has_changed or len(self._has_changed) < MAX_PANELS:
                self._has_changed[point.metric] = True
            else:
                self._warn(f"Only the first {MAX_PANELS} metrics get a combined W&B panel.")

    def _redraw(self, args: TrainingArguments, state: TrainerState) -> None:
        self._is_due = False
        panels: dict[str, list[Series]] = {}
        for line in self._history:
            if self._has_changed.get(line.metric):
                panels.setdefault(line.metric, []).append(line)
        with preserved_random_state(args.device):
            if (sink := self._open_sink()) and panels:
                self._has_changed = dict.fromkeys(self._has_changed, False)
                sink.write_panels(panels, state.global_step)

    def _on_failure(self, error: Exception) -> str:
        return f"CombinedWandbCallback cannot log to W&B ({error}). The run goes on."


class WandbIfReportedCallback(CombinedWandbCallback):
    """Draws only beside `report_to="wandb"`, so that it never starts a run or asks for an account."""

    def _open(
        self, start: Start, args: TrainingArguments, state: TrainerState, trainer: Trainer | None
    ) -> None:
        self._run_id = None
        others = [each for each in callbacks_of(trainer) if each is not self] if trainer else []
        if _reports_to_wandb(trainer) and not any(isinstance(each, CombinedWandbCallback) for each in others):
            super()._open(start, args, state, trainer)

    def _record(self, entry: Mapping[str, Any] | None, args: TrainingArguments, state: TrainerState) -> None:
        if self._run_id or state is not self._state:
            super()._record(entry, args, state)

    def _draw(self, points: list[Point], args: TrainingArguments, state: TrainerState) -> None:
        if self._run_id:
            super()._draw(points, args, state)

    def _redraw(self, args: TrainingArguments, state: TrainerState) -> None:
        if self._run_id:
            super()._redraw(args, state)

    def _drawable(self, points: list[Point]) -> list[Point]:
        return [point for point in points if point.is_drawable]  # TensorBoard's callback tells of the others.


def _reports_to_wandb(trainer: Trainer | None) -> bool:
    return trainer is not None and any(isinstance(each, WandbCallback) for each in callbacks_of(trainer))
