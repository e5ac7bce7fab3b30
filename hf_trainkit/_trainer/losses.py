"""What Trainer does with the output of the forward pass that is under way."""

import torch
from transformers import Trainer

from hf_trainkit._trainer.calling import running_argument


def needs_only_loss(trainer: Trainer) -> bool:
    """Return whether the logits would be thrown away, and the model is whole on this device."""
    # A subclass's own step or loss, such as SFTTrainer's, may read anything.
    is_stock = all(
        getattr(getattr(trainer, method), "__func__", None) is getattr(Trainer, method)
        for method in ("training_step", "prediction_step", "compute_loss")
    )
    if not is_stock or trainer.compute_loss_func or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        return False
    return running_argument(trainer, "prediction_step", "prediction_loss_only") in (None, True)


def is_evaluating_on_ranks(trainer: Trainer) -> bool:
    in_step = running_argument(trainer, "prediction_step", "prediction_loss_only") is not None
    return in_step and trainer.accelerator.num_processes > 1


def own_rows(trainer: Trainer, rows: int) -> int:
    """Return how many rows of this rank's batch are not repeats that fill up the last one."""
    loader = trainer.accelerator.gradient_state
    if not loader.end_of_dataloader or loader.remainder <= 0:
        return rows
    return min(rows, max(0, loader.remainder - trainer.accelerator.process_index * rows))


def shared_eval_loss(
    trainer: Trainer, total: torch.Tensor, targets: int, *, is_counted: bool
) -> torch.Tensor:
    """Return the loss that makes every rank report the mean over all ranks' targets, as one would.

    `is_counted` says that Trainer passed `num_items_in_batch`; it then multiplies by the ranks.
    """
    accelerator = trainer.accelerator
    total, count = accelerator.reduce(torch.stack([total, total.new_tensor(targets)]), "sum")
    scale = accelerator.num_processes if is_counted and trainer.args.average_tokens_across_devices else 1
    return total / count / scale
