"""Who computes a Trainer's loss."""

from transformers import Trainer

from hf_trainkit._trainer.hooks import is_stock


def has_own_loss(trainer: Trainer) -> bool:
    return trainer.compute_loss_func is not None or not is_stock(trainer, "compute_loss")
