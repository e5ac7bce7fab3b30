"""Calling `generate` on a Trainer's model, whose weights may be spread over the ranks."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from transformers import Trainer

from hf_trainkit._trainer.ranks import is_distributed
from hf_trainkit._trainer.sharding import is_sharded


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

            model = trainer.model
            # `generate` goes round the outermost wrapper's forward, which gathers the embeddings.
            # The layers gather their own weights, so the whole model is never on one device.
            if isinstance(model, FullyShardedDataParallel):
                stack.enter_context(model.summon_full_params(model, recurse=False, writeback=False))
            elif hasattr(model, "unshard"):  # FSDP 2
                model.unshard()
                stack.callback(model.reshard)
        # A rank that has finished must go on with forward passes until all have.
        yield {"synced_gpus": needs_every_rank(trainer)}
