"""Weights that no one process holds whole: FSDP, DeepSpeed, tensor parallelism."""

from typing import Any

import torch
from transformers import Trainer

from hf_trainkit._trainer.model import model_of
from hf_trainkit._trainer.swapping import swapped


def has_engine(trainer: Trainer) -> bool:
    engines = ("is_deepspeed_enabled", "is_fsdp_enabled", "is_fsdp_xla_enabled")
    return any(getattr(trainer, engine, False) for engine in engines)


def is_sharded(trainer: Trainer) -> bool:
    """Return whether a forward pass may need every rank, or an engine owns the gradients and the update."""
    model = model_of(trainer)
    # In some versions of transformers, tensor parallelism leaves plain tensors and only notes its size.
    split = any((vars(module).get("_tp_size") or 1) > 1 for module in model.modules())
    return has_engine(trainer) or split or any(hasattr(weight, "to_local") for weight in model.parameters())


def local_part(weight: torch.Tensor) -> torch.Tensor:
    """Return this rank's share of a parameter, without asking any other rank. It may be empty."""
    if (partition := getattr(weight, "ds_tensor", None)) is not None:  # ZeRO-3
        return partition.detach()
    return weight.to_local().detach() if hasattr(weight, "to_local") else weight.detach()


def keep_tied_tokens_in_one_shard(trainer: Trainer) -> None:
    """Let FSDP 2 shard a model whose tied embeddings and head have PEFT's trainable tokens.

    Accelerate compares their `weight`, which PEFT computes afresh, takes them for untied, and fails when
    it shards the one table twice. If it finds neither, both stay in the outermost unit.
    """
    model, accelerator = trainer.model, trainer.accelerator
    if not getattr(accelerator, "is_fsdp2", False):
        return
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if set(embeddings.parameters()).isdisjoint(head.parameters()):
        return
    _own_parameter_dicts(head)
    prepare = accelerator.prepare

    def prepare_without_seeing_them(*args: Any, **kwargs: Any) -> Any:
        with swapped(model, get_input_embeddings=lambda: None, get_output_embeddings=lambda: None):
            return prepare(*args, **kwargs)

    accelerator.prepare = prepare_without_seeing_them


def _own_parameter_dicts(layer: torch.nn.Module) -> None:
    """Keep the parameters tied, but not their container: torch cannot load a checkpoint into a shared one."""
    for module in list(layer.modules()):
        for name, child in list(module.named_children()):
            if isinstance(child, torch.nn.ParameterDict):
                setattr(module, name, torch.nn.ParameterDict(dict(child.items())))
