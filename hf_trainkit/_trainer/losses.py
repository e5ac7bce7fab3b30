"""What Trainer does with the output of a forward pass."""

from transformers import Trainer

from hf_trainkit._trainer.hooks import is_stock
from hf_trainkit._trainer.stack import running_call, running_calls


def has_own_loss(trainer: Trainer) -> bool:
    return trainer.compute_loss_func is not None or not is_stock(trainer, "compute_loss")


def is_in_step(trainer: Trainer, step: str) -> bool:
    return bool(running_call(trainer, step))


def outputs_reader(trainer: Trainer) -> str | None:
    """Ask as the model is called. Return who may read more of its output than the loss, if anyone."""
    if trainer.compute_loss_func is not None:
        return "compute_loss_func reads the logits"
    if trainer.label_smoother is not None:
        return "label smoothing reads the logits"
    calls = running_calls(trainer)
    loss = next(calls, None)
    if loss is None or loss.name != "compute_loss" or not loss.is_stock:
        return f"{type(trainer).__name__}'s own code calls the model, and may read the logits"
    if not loss.arguments["return_outputs"]:
        return None
    step = next(calls, None)
    is_dropped = step and step.is_stock and step.arguments.get("prediction_loss_only")
    return None if is_dropped and is_stock(trainer, "compute_loss") else "compute_loss hands on the logits"
