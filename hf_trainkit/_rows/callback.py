"""Each row's own loss, from the passes that training and evaluation make anyway."""

import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from transformers import Trainer, TrainerState, TrainingArguments

from hf_trainkit._errors import InputError
from hf_trainkit._history.points import TRAIN, TRAIN_SAMPLE, TRAIN_SET
from hf_trainkit._log import note_swallowed
from hf_trainkit._rows.groups import GroupLosses, check_column, curves_prefix
from hf_trainkit._rows.keeper import RowKeeper
from hf_trainkit._rows.ledger import rows_folder
from hf_trainkit._rows.loop import Loop
from hf_trainkit._trainer.events import Batch, Phase, callbacks_of
from hf_trainkit._trainer.hooks import Hooks
from hf_trainkit._trainer.loaders import dataset_of
from hf_trainkit._trainer.ranks import is_distributed, on_any_rank
from hf_trainkit._trainer.run import best_metric_key, run_folder
from hf_trainkit._trainer.subscriber import Subscriber
from hf_trainkit._trainer.warn_once import WarnOnce

_GATHER_EVERY = 256  # steps, so that no rank holds much however seldom the run logs


@dataclass
class _Loops:
    training: Loop | None = None
    evaluation: Loop | None = None
    asked: dict[str, Any] = field(default_factory=dict)  # what `evaluate()` was called with
    keeper: RowKeeper | None = None  # on the main rank
    curves: set[str] = field(default_factory=set)  # the groups that have one

    def of_phase(self, phase: Phase | None) -> Loop | None:
        is_predicting = phase in (Phase.PREDICTION_STEP, Phase.LOSS_ONLY_STEP)
        return self.training if phase is Phase.TRAINING_STEP else self.evaluation if is_predicting else None


class RowLossCallback(Subscriber):
    """Record each row's own loss in training and evaluation, with no id column and no further pass.

    `worst_rows` and `hf-trainkit rows` then give the suspect rows, and a spike's finding names those that
    caused it. A classifier gets a confusion matrix. The rows' text stays in `<output_dir>/_private`, which
    `push_to_hub` leaves out.

    Args:
        group_by: A column, which Trainer may drop. Each of its values gets a training and an eval curve,
            such as `source/wiki_loss` and `eval_source/wiki_loss`, weighted as the loss is.
    """

    _is_asked_for = True

    def __init__(self, *, group_by: str | None = None) -> None:
        if group_by is not None and not (isinstance(group_by, str) and group_by):
            raise InputError(
                f'group_by must be the name of one column, such as "source", but is {group_by!r}.'
            )
        self.group_by = group_by
        self._warn = WarnOnce(__name__)

    def on_train_begin(self, *events: Any, **kwargs: Any) -> None:
        if (trainer := self._find_trainer()) is None:
            self._warn("RowLossCallback cannot reach its Trainer. Pass it in Trainer(callbacks=...).")
        elif loops := self._open(trainer):
            if self.group_by:
                check_column(trainer.train_dataset, self.group_by, "the training set")
            loops.curves = set()
            loops.training = Loop(trainer, TRAIN, True, partial(self._step_aside, "training"))
            loader = trainer.callback_handler.train_dataloader
            loops.training.follow(trainer, loader, trainer.train_dataset, self.group_by)
            self._keep(trainer, RowKeeper.begin_training)

    def on_epoch_begin(self, *events: Any, **kwargs: Any) -> None:
        if (trainer := self._find_trainer()) and (loop := self._loops(trainer).training):
            loop.end_pass()
            loop.begin_pass()

    def _on_drawn(self, trainer: Trainer, batch: Any, is_training: bool) -> None:
        loops = self._loops(trainer)
        if loop := loops.training if is_training else loops.evaluation:
            loop.draw(batch)

    def _around_step(self, trainer: Trainer) -> AbstractContextManager[None]:
        loop = self._loops(trainer).of_phase(Hooks.of(trainer).phase)
        return loop.step(trainer) if loop else nullcontext()

    def _loss_watcher(self, trainer: Trainer) -> Callable[[Batch], None] | None:
        loop = self._loops(trainer).of_phase(Hooks.of(trainer).phase)
        return partial(loop.see, trainer) if loop and loop.wants_loss else None

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: Any, **kwargs: Any) -> None:
        if state.global_step % _GATHER_EVERY == 0 and (trainer := self._find_trainer()):
            self._gather(trainer, waits=False)

    def _before_logging(self, trainer: Trainer) -> None:
        # With save_strategy="best", only the evaluation tells that a checkpoint may follow.
        is_best = trainer.args.save_strategy == "best" and trainer.control.should_evaluate
        if trainer.control.should_save or is_best:
            self._gather(trainer, waits=True)

    def _before_checkpoint(self, trainer: Trainer) -> None:
        """The checkpoint on SIGTERM comes unannounced, and no rank can count on another then."""
        if not is_distributed():
            self._gather(trainer, waits=True)
        self._keep(trainer, RowKeeper.save_training)

    def _training_logs(self, trainer: Trainer) -> dict[str, float]:
        self._gather(trainer, waits=True)
        return self._curves(trainer, self._loops(trainer).training)

    def on_train_end(self, *events: Any, **kwargs: Any) -> None:
        if (trainer := self._find_trainer()) and (loop := self._end_training(trainer)):
            self._keep(trainer, RowKeeper.end_training, loop.gather(trainer, waits=True))
            if self._is_asked_for:
                self._keep(trainer, RowKeeper.name_suspects)
            on_any_rank(False, trainer.args)  # Every rank may now call `worst_rows`.

    def _on_train_error(self, trainer: Trainer, error: BaseException) -> None:
        """The other ranks may not have failed, so only what is at hand is saved."""
        self._end_evaluation(trainer)
        if loop := self._end_training(trainer):
            self._keep(trainer, RowKeeper.end_training, [loop.own_share(waits=False)])

    def _before_evaluation(self, trainer: Trainer, options: dict[str, Any]) -> None:
        if loops := self._open(trainer):
            loops.asked = options

    def _on_evaluation_begin(self, trainer: Trainer, loader: Any, prefix: str) -> None:
        if not (loops := self._open(trainer)):
            return
        self._end_evaluation(trainer)  # The last one may have raised.
        if prefix == TRAIN_SAMPLE:  # Those batches are copies, which no sampler has drawn.
            return
        dataset, column = dataset_of(loader), None
        if Phase.EVALUATION in Hooks.of(trainer).phases:
            dataset, column = _evaluated_set(trainer, loops.asked, prefix, dataset), self.group_by
        split = TRAIN_SET if prefix == TRAIN else prefix
        loops.evaluation = loop = Loop(trainer, split, False, partial(self._step_aside, "evaluation"))
        try:
            if column:
                check_column(dataset, column, f"the set {prefix!r}")
            loop.follow(trainer, loader, dataset, column)
        except InputError as error:  # This must not end a run that may be hours old.
            self._warn(f"{error} That set gets no curves.")
            loop.follow(trainer, loader, dataset, None)
        loop.begin_pass()

    def _evaluation_logs(self, trainer: Trainer) -> dict[str, float]:
        if (loop := self._end_evaluation(trainer)) is None:
            return {}
        self._keep(trainer, RowKeeper.add_evaluation, loop.split, loop.gather(trainer, waits=True))
        on_any_rank(False, trainer.args)
        # Trainer would raise before it saves if `metric_for_best_model` were missing. NaN is never best.
        best = best_metric_key(trainer).removeprefix(f"{loop.split}_")
        if loop.has_ended and self.group_by and best.startswith(curves_prefix(self.group_by)):
            return {best: math.nan}
        return self._curves(trainer, loop)

    def _open(self, trainer: Trainer) -> _Loops | None:
        """Of several such callbacks, the one that asks for most does the work."""
        alike = [each for each in callbacks_of(trainer) if isinstance(each, RowLossCallback)]
        leader = max(alike, key=lambda each: (each.group_by is not None, each._is_asked_for))
        if self.group_by not in (None, leader.group_by):
            self._warn(f"group_by={self.group_by!r} is left out, since a Trainer takes one RowLossCallback.")
        notes = Hooks.of(trainer).notes
        if leader is not self:
            notes.pop(self, None)
            return None
        return notes.setdefault(self, _Loops())

    def _loops(self, trainer: Trainer) -> _Loops:
        return Hooks.of(trainer).notes.get(self) or _Loops()

    def _end_training(self, trainer: Trainer) -> Loop | None:
        loops = self._loops(trainer)
        loop, loops.training = loops.training, None
        if loop:
            loop.end_pass()
        return loop

    def _end_evaluation(self, trainer: Trainer) -> Loop | None:
        loops = self._loops(trainer)
        loop, loops.evaluation = loops.evaluation, None
        if loop:
            loop.end_pass()
        return loop

    def _gather(self, trainer: Trainer, *, waits: bool) -> None:
        if (loop := self._loops(trainer).training) and (shares := loop.gather(trainer, waits=waits)):
            self._keep(trainer, RowKeeper.add_training, shares)

    def _curves(self, trainer: Trainer, loop: Loop | None) -> dict[str, float]:
        if loop is None or self.group_by is None:
            return {}
        sums, loop.group_losses = loop.group_losses, GroupLosses()
        return sums.logs(self.group_by, self._loops(trainer).curves, self._warn)

    def _keep(self, trainer: Trainer, work: Callable[..., None], *arguments: Any) -> None:
        loops = self._loops(trainer)
        if not trainer.state.is_world_process_zero or self not in Hooks.of(trainer).notes:
            return
        try:
            folder = rows_folder(str(trainer.args.output_dir), run_folder(trainer))
            if loops.keeper is None or loops.keeper.folder != folder:  # Each trial has its own.
                loops.keeper = RowKeeper(folder)
            work(loops.keeper, trainer, *arguments)
        except Exception as error:
            note_swallowed(error)
            self._warn(f"RowLossCallback cannot save its record ({error}). The run goes on.", about="disk")

    def _step_aside(self, where: str, reason: str) -> None:
        self._warn(
            f"RowLossCallback cannot tell the rows' losses in {where}, because {reason}.",
            about=reason,
            level=logging.WARNING if self._is_asked_for else logging.INFO,
        )


class RecommendedRowLossCallback(RowLossCallback):
    """It makes way for one of the user's own, and Trainer does not warn of two callbacks of one class."""

    _is_asked_for = False


def _evaluated_set(trainer: Trainer, asked: dict[str, Any], prefix: str, loaded: Any) -> Any:
    """Return the set as the user gave it. The loader's has lost the columns that the model does not take."""
    given = asked.get("eval_dataset")
    sets = trainer.eval_dataset if given is None or isinstance(given, str) else given
    if not isinstance(sets, dict):
        # A subclass or a callback may evaluate a further set meanwhile, under a prefix of its own.
        return sets if prefix == asked.get("metric_key_prefix", "eval") else loaded
    names = [given] if isinstance(given, str) else [name for name in sets if prefix.endswith(f"_{name}")]
    return sets.get(max(names, key=lambda name: len(str(name)), default=""), loaded)
