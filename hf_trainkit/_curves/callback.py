"""What the callbacks that draw in a tracker share: telling runs apart, and never harming one."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments

from hf_trainkit._curves.pitfalls import first_loss_watcher, tell_of_missing_loss, tell_of_settings
from hf_trainkit._history.history import History
from hf_trainkit._history.points import Point, as_number, evaluation_prefix, is_closing_summary
from hf_trainkit._log import note_swallowed
from hf_trainkit._sinks.run_file import keep_run, note_settings
from hf_trainkit._sinks.sink import OwnsSink, Sink
from hf_trainkit._sinks.status import StatusKeeper
from hf_trainkit._trainer.events import Batch
from hf_trainkit._trainer.hooks import Hooks
from hf_trainkit._trainer.warn_once import WarnOnce

_FEWEST_POINTS = 10


class Start(Enum):
    """How a Trainer's new state relates to what has been drawn."""

    FRESH = auto()
    RESUMED = auto()
    AFTER_EVALUATION = auto()  # evaluate() drew step 0, and training now follows
    RETRY = auto()  # auto_find_batch_size starts over


class CurveCallback(StatusKeeper, OwnsSink):
    """Hands a run's points to `_open` and `_draw`, on the main process only."""

    def __init__(self) -> None:
        self._state: TrainerState | None = None
        self._tried: TrainerState | None = None  # the last for which `on_train_begin` came
        self._training = False
        self._batch_size = 0  # kept here, as version 4 changes the failed attempt's state before it retries
        self._history = History()
        self._warn = WarnOnce(__name__)

    def _open(
        self, start: Start, args: TrainingArguments, state: TrainerState, trainer: Trainer | None
    ) -> None:
        raise NotImplementedError

    def _draw(self, points: list[Point], args: TrainingArguments, state: TrainerState) -> None:
        raise NotImplementedError

    def _open_sink(self) -> Sink | None:
        """Return the run that `_open` chose, or None if there is none to write to."""
        raise NotImplementedError

    def _sink_for(self, trainer: Trainer) -> Sink | None:
        if trainer.state is self._tried and trainer.state is not self._state:
            return None  # Opening it has failed, and the user has been told.
        self._follow(trainer.args, trainer.state)
        return self._open_sink()

    def _on_failure(self, error: Exception) -> str:
        """Note the failure and return the warning for it."""
        raise NotImplementedError

    def on_init_end(self, *events: Any, **kwargs: Any) -> None:
        super().on_init_end()
        self._training = False  # An earlier Trainer's run may have ended in an error.

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        trainer = self._find_trainer()
        if state.is_world_process_zero:
            self._tried = state
            self._follow(args, state)
            if trainer:
                note_settings(trainer)
                tell_of_settings(trainer)
            self._training, self._batch_size = True, state.train_batch_size or 0
        super().on_train_begin()

    def _loss_watcher(self, trainer: Trainer) -> Callable[[Batch], None] | None:
        return first_loss_watcher(trainer)

    def _before_logging(self, trainer: Trainer) -> None:
        # Gives each evaluation a training point. All ranks must ask alike, since Trainer gathers the loss to
        # log it. Any earlier, a callback that logs on one rank would clear that rank's request.
        if trainer.control.should_evaluate or _needs_point(trainer):
            trainer.control.should_log = True

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        logs = kwargs.get("logs") or {}
        if state.log_history:
            _make_numbers_plain(last := state.log_history[-1])
            # PrinterCallback removes total_flos, by which the closing summary is known, from the logs.
            if is_closing_summary(last) and "train_runtime" in logs:
                logs = {**last, **logs}
        self._record(logs, args, state)
        if evaluation_prefix(logs) and state.is_world_process_zero and (trainer := self._find_trainer()):
            if self._training:
                tell_of_missing_loss(trainer, logs)
            else:
                keep_run(trainer)

    def on_predict(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        metrics: Mapping[str, Any],
        **kwargs: Any,
    ) -> None:
        self._record(metrics, args, state)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._training = False
        if args.load_best_model_at_end and state.best_model_checkpoint:
            self._history.restored_step = state.best_global_step
        super().on_train_end()

    def _record(self, entry: Mapping[str, Any] | None, args: TrainingArguments, state: TrainerState) -> None:
        if entry and state.is_world_process_zero:
            with self._contained():
                self._follow(args, state)
                self._draw(self._drawable(self._history.add(entry, state.global_step)), args, state)

    def _follow(self, args: TrainingArguments, state: TrainerState) -> None:
        """Open a run if `state` is new: Trainer makes one for each start of its loop."""
        if state is self._state:
            return
        trainer = self._find_trainer()
        # What another Trainer drew with this callback has no bearing on this one's run.
        is_same_trainer = trainer is None or Hooks.of(trainer).notes.get(self) is self._state
        start = self._kind_of_start(self._state if is_same_trainer else None, args, state)
        if start is not Start.AFTER_EVALUATION:
            self._history = History(state.log_history if state.global_step else ())
        if start in (Start.FRESH, Start.RESUMED):
            self._warn.forget("failure")
        self._open(start, args, state, trainer)
        self._state = state
        if trainer is not None:
            Hooks.of(trainer).notes[self] = state

    def _kind_of_start(
        self, before: TrainerState | None, args: TrainingArguments, state: TrainerState
    ) -> Start:
        if state.global_step:
            return Start.RESUMED
        if before is None or not state.max_steps:
            return Start.FRESH
        if not before.max_steps:
            return Start.FRESH if state.is_hyper_param_search else Start.AFTER_EVALUATION
        if self._training and args.auto_find_batch_size and (state.train_batch_size or 0) < self._batch_size:
            return Start.RETRY
        return Start.FRESH

    def _points_so_far(self, state: TrainerState) -> list[Point]:
        return self._drawable(History().replay(state.log_history))

    def _drawable(self, points: list[Point]) -> list[Point]:
        for point in points:
            if not point.is_drawable:
                self._warn(
                    f"{type(self).__name__} skips {point.metric!r}, a {type(point.value).__name__}. "
                    "Log one number or a string for each key.",
                    about=f"key {point.metric}",
                )
        return [point for point in points if point.is_drawable]

    @contextmanager
    def _contained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            note_swallowed(error)
            self._warn(self._on_failure(error), about="failure")


def _needs_point(trainer: Trainer) -> bool:
    """Ask for about ten logs in a run that logging_steps gives none, or that its default gives few."""
    args, state = trainer.args, trainer.state
    wanted = _FEWEST_POINTS if args.logging_steps == TrainingArguments.logging_steps else 1
    if args.logging_strategy != "steps" or state.max_steps >= wanted * state.logging_steps:
        return False
    every = max(round(state.max_steps / _FEWEST_POINTS), 1)
    step, is_near_evaluation = state.global_step, False
    if args.eval_strategy == "steps" and not args.eval_delay:
        # An evaluation brings its own log. One just beside it would be the mean of very few steps.
        is_near_evaluation = min(step % state.eval_steps, -step % state.eval_steps) < every / 2
    return (step % every == 0 and not is_near_evaluation) or step >= state.max_steps


def _make_numbers_plain(entry: dict[str, Any]) -> None:
    """A tensor or a NumPy value left in the history would crash Trainer's next checkpoint."""
    for key, value in entry.items():
        if isinstance(value, int | float):
            continue
        if (number := as_number(value)) is not None:
            entry[key] = number
        elif hasattr(value, "tolist"):
            entry[key] = value.tolist()
        elif isinstance(value, dict):
            entry[key] = inner = dict(value)  # The user may still hold the one that was logged.
            _make_numbers_plain(inner)
