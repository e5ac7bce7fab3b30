"""Train and eval curves on one W&B panel."""

import os
from functools import partial
from typing import Any

from transformers import TrainerControl, TrainerState, TrainingArguments
from transformers.integrations import WandbCallback

from hf_trainkit._curves.callback import CurveCallback, Start
from hf_trainkit._curves.overlays import MAX_PANELS, Overlays
from hf_trainkit._curves.settings import public_settings
from hf_trainkit._history.points import CURVE, SUMMARY, TRAIN, Point
from hf_trainkit._log import get_logger
from hf_trainkit._trainer.calling import fellow_callback
from hf_trainkit._trainer.randomness import preserved_random_state
from hf_trainkit._trainer.stored import stored_state

logger = get_logger(__name__)

# The axis that report_to="wandb" uses. Passing `step=` instead would make W&B drop points.
STEP_KEY = "train/global_step"
# A panel is a new table and a new artifact each time, so a run gets only so many.
REDRAWS_PER_RUN = 20

# Like transformers, this leaves its run open for later evaluations, so the next Trainer may meet it.
_runs_started_here: set[str] = set()


class CombinedWandbCallback(CurveCallback):
    """Draw training and validation on the same W&B panel, `combined/<metric>`.

    It joins the run of `report_to="wandb"` or of `wandb.init()`. Alone it starts a run, logs the
    plain values as well, and continues that run on a resume.
    """

    def __init__(self) -> None:
        super().__init__()
        self._overlays = Overlays()
        self._run_id: str | None = None
        self._logs_values = False
        self._keys_with_axis: set[str] = set()
        self._redrawn_in_part = -1
        self._is_due = False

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
            if self._overlays.is_full:
                logger.warning("Only the first %d metrics got a combined W&B panel.", MAX_PANELS)

    def _open(self, start: Start, args: TrainingArguments, state: TrainerState, model: Any) -> None:
        stored = stored_state(state, "wandb")
        self._logs_values = fellow_callback(self, WandbCallback) is None
        self._redrawn_in_part, self._is_due, self._has_warned = -1, False, False
        if start is not Start.AFTER_EVALUATION:
            self._overlays = Overlays()
        if start is Start.RESUMED:
            self._overlays.add(self._history(state))
        same_run = stored.get("id") if start in (Start.FRESH, Start.RESUMED) else self._run_id
        with preserved_random_state(args.device):
            run = self._join_or_start(same_run, args, state, model)
        self._run_id, self._keys_with_axis = run.id, set()
        if run.id in _runs_started_here:
            stored["id"] = run.id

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
            # A run that was deleted from W&B must not keep its checkpoint from resuming.
            logger.warning("W&B cannot continue run %s (%s), so a new one starts.", run_id, error)
            run = start()
        _runs_started_here.add(run.id)
        return run

    def _active_run(self) -> Any:
        import wandb

        if wandb.run is not None and wandb.run.id == self._run_id:
            return wandb.run
        if self._training:
            raise RuntimeError("its run was finished")
        return None

    def _draw(self, points: list[Point], args: TrainingArguments, state: TrainerState) -> None:
        self._overlays.add(points)
        if self._logs_values and (run := self._active_run()):
            self._log_values(run, points)
        if not self._training:
            self._redraw(args, state)
        # Waiting for an evaluation gives the panel both of its lines.
        elif args.eval_strategy == "no" or any(point.split.startswith("eval") for point in points):
            part = state.global_step * REDRAWS_PER_RUN // state.max_steps
            self._is_due |= part > self._redrawn_in_part
            self._redrawn_in_part = part

    def _log_values(self, run: Any, points: list[Point]) -> None:
        rows: dict[int, dict[str, Any]] = {}
        for point in points:
            key = f"{point.split}/{point.metric}"
            if point.group == SUMMARY:
                run.summary[point.metric if point.split == TRAIN else f"final/{key}"] = point.value
                continue
            if key not in self._keys_with_axis:
                self._keys_with_axis.add(key)
                run.define_metric(key, step_metric=STEP_KEY)
            rows.setdefault(point.step, {})[key] = point.value
        for step, row in sorted(rows.items()):
            run.log(row | {STEP_KEY: step})

    def _redraw(self, args: TrainingArguments, state: TrainerState) -> None:
        self._is_due = False
        with preserved_random_state(args.device):
            if (run := self._active_run()) and (panels := self._panels()):
                run.log(panels | {STEP_KEY: state.global_step})

    def _panels(self) -> dict[str, Any]:
        import wandb

        return {
            f"{CURVE}/{metric}": wandb.plot.line_series(
                xs=[[step for step, _ in curve] for curve in curves.values()],
                ys=[[value for _, value in curve] for curve in curves.values()],
                keys=list(curves),
                title=metric,
                xname="step",
                split_table=True,
            )
            for metric, curves in self._overlays.take_changed()
        }

    def _on_failure(self, error: Exception) -> str:
        return f"CombinedWandbCallback cannot log to W&B ({error}). The run goes on."
