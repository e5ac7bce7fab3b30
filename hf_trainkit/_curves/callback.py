"""What the TensorBoard and W&B callbacks share: telling runs apart, and never harming one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_trainkit._history.points import Point, as_number, is_closing_summary
from hf_trainkit._history.timeline import Timeline
from hf_trainkit._log import get_logger

logger = get_logger(__name__)


class Start(Enum):
    """How a Trainer's new state relates to what has been drawn."""

    FRESH = auto()
    RESUMED = auto()
    AFTER_EVALUATION = auto()  # evaluate() drew step 0, and training now follows
    RETRY = auto()  # auto_find_batch_size starts over


class CurveCallback(TrainerCallback):
    """Hands a run's points to `_open` and `_draw`, on the main process only."""

    def __init__(self) -> None:
        self._state: TrainerState | None = None
        self._training = False
        self._batch_size = 0  # kept here, as version 4 changes the failed attempt's state before it retries
        self._timeline = Timeline()
        self._skipped_keys: set[str] = set()
        self._has_warned = False

    def _open(self, start: Start, args: TrainingArguments, state: TrainerState, model: Any) -> None:
        raise NotImplementedError

    def _draw(self, points: list[Point], args: TrainingArguments, state: TrainerState) -> None:
        raise NotImplementedError

    def _on_failure(self, error: Exception) -> str:
        """Note the failure and return the warning for it."""
        raise NotImplementedError

    def on_init_end(self, *events: Any, **kwargs: Any) -> None:
        self._state, self._training = None, False

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if state.is_world_process_zero:
            self._follow(args, state, kwargs.get("model"))
            self._training, self._batch_size = True, state.train_batch_size

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # Gives each evaluation a training point. Every rank must: Trainer gathers the loss to log it.
        if control.should_evaluate:
            control.should_log = True

    on_epoch_end = on_step_end

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        logs = kwargs.get("logs") or {}
        if state.log_history:
            _make_numbers_plain(last := state.log_history[-1])
            # PrinterCallback removes total_flos, by which the closing summary is known, from the logs.
            if is_closing_summary(last) and "train_runtime" in logs:
                logs = {**last, **logs}
        self._record(logs, args, state, kwargs.get("model"))

    def on_predict(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        metrics: Mapping[str, Any],
        **kwargs: Any,
    ) -> None:
        self._record(metrics, args, state, kwargs.get("model"))

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._training = False
        if args.load_best_model_at_end and state.best_model_checkpoint:
            self._timeline.restored_step = state.best_global_step

    def _record(
        self, entry: Mapping[str, Any] | None, args: TrainingArguments, state: TrainerState, model: Any
    ) -> None:
        if entry and state.is_world_process_zero:
            with self._contained():
                self._follow(args, state, model)
                self._draw(self._drawable(self._timeline.place(entry, state.global_step)), args, state)

    def _follow(self, args: TrainingArguments, state: TrainerState, model: Any) -> None:
        """Open a run if `state` is new: Trainer makes one for each start of its loop."""
        if state is self._state:
            return
        start = self._kind_of_start(args, state)
        if start is not Start.AFTER_EVALUATION:
            self._timeline = Timeline()
        if state.global_step:
            self._timeline.replay(state.log_history)
        self._open(start, args, state, model)
        self._state = state

    def _kind_of_start(self, args: TrainingArguments, state: TrainerState) -> Start:
        before = self._state
        if state.global_step:
            return Start.RESUMED
        if before is None or not state.max_steps:
            return Start.FRESH
        if not before.max_steps:
            return Start.FRESH if state.is_hyper_param_search else Start.AFTER_EVALUATION
        if self._training and args.auto_find_batch_size and state.train_batch_size < self._batch_size:
            return Start.RETRY
        return Start.FRESH

    def _history(self, state: TrainerState) -> list[Point]:
        return self._drawable(Timeline().replay(state.log_history))

    def _drawable(self, points: list[Point]) -> list[Point]:
        for point in points:
            if not point.is_drawable and point.metric not in self._skipped_keys:
                self._skipped_keys.add(point.metric)
                logger.warning(
                    "%s skips %r, a %s. Log one number or a string for each key.",
                    type(self).__name__,
                    point.metric,
                    type(point.value).__name__,
                )
        return [point for point in points if point.is_drawable]

    @contextmanager
    def _contained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            warning = self._on_failure(error)
            if not self._has_warned:
                logger.warning("%s", warning)
            self._has_warned = True


def _make_numbers_plain(entry: dict[str, Any]) -> None:
    """A tensor or a NumPy value left in the history would crash Trainer's next checkpoint."""
    for key, value in entry.items():
        if isinstance(value, int | float):
            continue
        if (number := as_number(value)) is not None:
            entry[key] = number
        elif hasattr(value, "tolist"):
            entry[key] = value.tolist()
