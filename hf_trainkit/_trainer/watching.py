"""Seeing what Trainer shows no callback: a batch with its loss, and the last word on each event."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from transformers import Trainer, TrainerCallback


class Batch(NamedTuple):
    """One training batch, between its forward and its backward pass."""

    inputs: dict[str, Any]
    outputs: Any  # None if the model was not called in the usual way
    loss: torch.Tensor


class _OneCall:
    """Stands in for `trainer.compute_loss` until it is called.

    The model has a hook during that call only, so it always pickles, whatever goes wrong.
    """

    def __init__(self, trainer: Trainer, see: Callable[[Batch], None]) -> None:
        self.trainer, self.see = trainer, see
        self.shadowed = vars(trainer).get("compute_loss")

    def __call__(self, model: torch.nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        stop_watching(self.trainer)
        given = dict(inputs) if isinstance(inputs, Mapping) else {}  # compute_loss may pop the labels
        outputs: list[Any] = []
        # `model` is the outermost wrapper, whose hooks run outside torch.compile's graph and DataParallel's
        # threads. Only after model.compile() would a hook be traced, and change the graph.
        traced = getattr(model, "_compiled_call_impl", None) is not None
        hook = None
        if not traced and not isinstance(model, torch.jit.ScriptModule):
            hook = model.register_forward_hook(lambda _model, _args, output: outputs.append(output))
        try:
            result = self.trainer.compute_loss(model, inputs, *args, **kwargs)
        finally:
            if hook is not None:
                hook.remove()
        loss = result[0] if isinstance(result, tuple) else result
        if isinstance(loss, torch.Tensor):
            self.see(Batch(given, outputs[0] if outputs else None, loss))
        return result


def watch_next_batch(trainer: Trainer, see: Callable[[Batch], None]) -> None:
    stop_watching(trainer)
    trainer.compute_loss = _OneCall(trainer, see)


def stop_watching(trainer: Trainer) -> None:
    watcher = vars(trainer).get("compute_loss")
    if isinstance(watcher, _OneCall):
        del trainer.compute_loss
        if watcher.shadowed is not None:
            trainer.compute_loss = watcher.shadowed


def call_last(trainer: Trainer, callback: TrainerCallback) -> None:
    """Move `callback` behind the others, so that it sees every request to save or evaluate."""
    handler = trainer.callback_handler
    # A new list, since the handler is looping over the old one.
    handler.callbacks = [*(other for other in handler.callbacks if other is not callback), callback]


def run_folder(trainer: Trainer) -> str:
    """Return the folder of the checkpoints, which each trial of a hyperparameter search has to itself."""
    searching = trainer.state.is_hyper_param_search
    return trainer._get_output_dir(getattr(trainer, "_trial", None) if searching else None)
