"""Calling `generate` on a Trainer's model, whose weights may be spread over the ranks."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from transformers import Trainer

from hf_trainkit._trainer.ranks import is_distributed
from hf_trainkit._trainer.sharding import is_sharded
from hf_trainkit._trainer.swapping import swapped


def needs_every_rank(trainer: Trainer) -> bool:
    return is_distributed() and is_sharded(trainer)


@contextmanager
def ready_to_generate(trainer: Trainer) -> Iterator[dict[str, Any]]:
    """Yield the options that `trainer.model.generate` needs. The model must have made a forward pass.

    Where `needs_every_rank`, all ranks must generate the same number of batches.
    """
    with ExitStack() as stack:
        if dist.is_available():
            from torch.distributed.fsdp import FullyShardedDataParallel

            model: Any = trainer.model
            # `generate` goes round the outermost wrapper's forward, which gathers the embeddings.
            # The layers gather their own weights, so the whole model is never on one device.
            if isinstance(model, FullyShardedDataParallel):
                stack.enter_context(model.summon_full_params(model, recurse=False, writeback=False))
            elif hasattr(model, "unshard"):  # FSDP 2
                model.unshard()
                stack.callback(model.reshard)
        # A rank that has finished must go on with forward passes until all have.
        yield {"synced_gpus": needs_every_rank(trainer)}


@contextmanager
def with_attention_masks(model: torch.nn.Module) -> Iterator[None]:
    """Suspend the hooks with which Accelerate's context parallelism drops every attention mask."""
    with ExitStack() as stack:
        for module in model.modules():
            hooks = module._forward_pre_hooks
            kept = OrderedDict(
                (key, hook)
                for key, hook in hooks.items()
                if "context_parallel" not in getattr(hook, "__qualname__", "")
            )
            if len(kept) < len(hooks):
                stack.enter_context(swapped(module, _forward_pre_hooks=kept))
        yield
