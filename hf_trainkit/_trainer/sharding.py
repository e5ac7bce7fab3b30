"""Weights that no one process holds whole: FSDP, DeepSpeed, tensor parallelism."""

import torch
from transformers import Trainer


def is_sharded(trainer: Trainer) -> bool:
    """Return whether a forward pass may need every rank, or an engine owns the gradients and the update."""
    engines = ("is_deepspeed_enabled", "is_fsdp_enabled", "is_fsdp_xla_enabled")
    return any(getattr(trainer, engine, False) for engine in engines) or any(
        hasattr(weight, "to_local") for weight in trainer.model.parameters()
    )


def local_part(weight: torch.Tensor) -> torch.Tensor:
    """Return this rank's share of a parameter, without asking any other rank. It may be empty."""
    if (partition := getattr(weight, "ds_tensor", None)) is not None:  # ZeRO-3
        return partition.detach()
    return weight.to_local().detach() if hasattr(weight, "to_local") else weight.detach()
