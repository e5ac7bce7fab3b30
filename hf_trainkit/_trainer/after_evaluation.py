"""Doing something with the Trainer once for each state of the weights that it evaluates."""

from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_trainkit._trainer.calling import calling_trainer


class AfterEvaluationCallback(TrainerCallback):
    _handled: tuple[int, bool] | None = None

    def _after_evaluation(self, trainer: Trainer) -> None:
        """Comes on every rank."""
        raise NotImplementedError

    def _warn(self, reason: str) -> None:
        raise NotImplementedError

    def _forget(self) -> None:
        self._handled = None

    def on_init_end(self, *events: Any, **kwargs: Any) -> None:
        self._forget()

    on_train_begin = on_init_end

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        trainer = calling_trainer(self)
        if trainer is None:
            self._warn("It cannot reach its Trainer. Pass it in Trainer(callbacks=...).")
            return
        # Each set of a dict eval_dataset fires this event, for the same weights.
        moment = (state.global_step, trainer.is_in_train)
        if moment != self._handled:
            self._handled = moment
            self._after_evaluation(trainer)
