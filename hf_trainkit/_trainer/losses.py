"""What Trainer does with the output of a forward pass."""

from transformers import Trainer

from hf_trainkit._trainer.hooks import is_stock
from hf_trainkit._trainer.sharding import has_engine
from hf_trainkit._trainer.stack import running_call, running_trainers


def has_own_loss(trainer: Trainer) -> bool:
    return trainer.compute_loss_func is not None or not is_stock(trainer, "compute_loss")


def caller_may_read_logits() -> bool:
    """Ask from inside a forward pass. Outside any Trainer, the batch's own mark decides."""
    trainer = next(running_trainers(), None)
    if trainer is None:
        return False
    # A subclass's own step or loss, such as SFTTrainer's, may read anything.
    own_step = not (is_stock(trainer, "training_step") and is_stock(trainer, "prediction_step"))
    if own_step or has_own_loss(trainer) or has_engine(trainer):
        return True
    return not running_call(trainer, "prediction_step").get("prediction_loss_only", True)
