"""The events that Trainer lacks, as a feature sees them. `hooks.py` makes them happen."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from transformers import Trainer, TrainerCallback

from hf_trainkit._trainer.stack import running_trainers


class Batch(NamedTuple):
    """One batch, between its forward and its backward pass."""

    inputs: dict[str, Any]
    outputs: Any  # None if the model was not called in the usual way
    loss: torch.Tensor
    num_items: Any = None  # the step's number of targets, where Trainer hands one to the loss


class Subscriber(TrainerCallback):
    """A callback that gets the events whose methods it overrides, for as long as it is in a Trainer.

    It must not keep a Trainer: that would keep the model alive, and two Trainers may share a callback.
    Unless an event says otherwise, it comes on every rank.
    """

    # Raised by one rank's data loader, these are raised on every rank.
    _loader_errors: tuple[type[Exception], ...] = ()
    # Set by the health check, so that the curve callbacks leave a scaled or missing loss for it to tell.
    _checks_the_loss = False
    # Set to make `on_host` free for the tensors of training batches.
    _reads_batches_on_host = False

    def _on_loader(self, trainer: Trainer, loader: Any, split: str) -> None:
        """A loader was built. This may come on one rank alone."""

    def _on_batches(self, trainer: Trainer, batches: list[Any], began: float, waited: float) -> None:
        """A step's batches were drawn, from `began` by perf_counter. The loader took `waited` seconds."""

    def _before_evaluation(self, trainer: Trainer) -> None:
        """`evaluate()` is about to start its clock. This comes for each eval set."""

    def _on_evaluation_begin(self, trainer: Trainer, loader: Any, prefix: str) -> None:
        """The loop of `evaluate()` or `predict()` is about to start."""

    def _on_evaluation_end(self, prefix: str) -> None: ...

    def _evaluation_logs(self, trainer: Trainer) -> dict[str, float]:
        """The loop has ended. Return values, named without a prefix, to add to its metrics."""
        return {}

    def _around_loss(
        self, trainer: Trainer, model: torch.nn.Module, inputs: Mapping[str, Any]
    ) -> AbstractContextManager[None]:
        """Return a context for one call of `compute_loss`. `model` is the outermost wrapper."""
        return nullcontext()

    def _skips_padding(self, trainer: Trainer) -> bool | None:
        """Return whether this callback has spared the run its padding, or None if that is not its job."""
        return None

    def _loss_watcher(self, trainer: Trainer) -> Callable[[Batch], None] | None:
        """A loss is about to be computed. Return a function to be shown the batch afterwards."""
        return None

    def _before_logging(self, trainer: Trainer) -> None:
        """Every callback has seen the end of a step or an epoch, and Trainer now logs, evaluates or saves."""

    def _training_logs(self, trainer: Trainer) -> dict[str, float]:
        """Trainer is about to log its loss. Return values to add to that log, which every logger gets."""
        return {}

    def _on_train_error(self, trainer: Trainer, error: BaseException) -> None:
        """Training has raised, perhaps on this rank alone."""

    def _find_trainer(self) -> Trainer | None:
        """Return the nearest Trainer on the stack that has this callback, with its hooks in place."""
        from hf_trainkit._trainer.hooks import Hooks

        for trainer in running_trainers():
            if has_callback(trainer, self):
                Hooks.of(trainer).attach()
                return trainer
        return None

    def on_init_end(self, *events: Any, **kwargs: Any) -> None:
        self._find_trainer()


def callbacks_of(trainer: Trainer) -> list[TrainerCallback]:
    """A Trainer that is still being built has none."""
    return getattr(getattr(trainer, "callback_handler", None), "callbacks", [])


def has_callback(trainer: Trainer, callback: TrainerCallback) -> bool:
    return any(known is callback for known in callbacks_of(trainer))


def call_last(trainer: Trainer, callback: TrainerCallback) -> None:
    """Move `callback` behind the others, so that it sees every request to save or evaluate."""
    # A new list, since the handler is looping over the old one.
    others = [other for other in callbacks_of(trainer) if other is not callback]
    trainer.callback_handler.callbacks = [*others, callback]
