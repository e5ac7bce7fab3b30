"""A forward pass on the side, without dropout, gradients, compilation or DDP."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from transformers import Trainer

from hf_trainkit._trainer.model import eval_mode, is_compiled, model_of, unwrapped
from hf_trainkit._trainer.swapping import swapped

T = TypeVar("T")


def side_pass(
    trainer: Trainer, wrapped: torch.nn.Module, work: Callable[[Callable[..., Any]], T]
) -> T | Exception:
    """Give `work` the model's forward, and return its result or its error. FSDP needs every rank."""
    model = unwrapped(model_of(trainer))
    # Mixed precision only blurs a comparison, unless the weights need it.
    is_float32 = all(weight.dtype == torch.float32 for weight in model.parameters())
    forward = vars(model).get("_original_forward", model.forward) if is_float32 else model.forward
    tree = {part: (dict(vars(part)), dict(part._modules)) for part in model.modules()}
    outcomes: list[T | Exception] = []

    def attempt() -> torch.Tensor:
        try:
            outcomes.append(work(forward))
        except Exception as error:
            outcomes.append(error)
        return torch.zeros(())

    uncompiled = torch.compiler.set_stance("force_eager") if is_compiled(wrapped) else nullcontext()
    with eval_mode(model), torch.no_grad(), uncompiled:
        if trainer.is_fsdp_enabled:  # which gathers the outermost weights when the model is called
            with swapped(model, forward=attempt):
                wrapped()
        else:
            attempt()
    if list(model.modules()) == list(tree):
        return outcomes[0]
    # BigBird, for one, swaps its attention for good when it meets a short batch.
    for part, (attributes, children) in tree.items():
        vars(part).update(attributes)
        part._modules.update(children)
    return RuntimeError("the model rebuilds itself for the batch")
