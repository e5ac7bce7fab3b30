"""Running the model once more, without dropout, in a run that already looks wrong."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch

from hf_trainkit._health.probes.base import LiveRun
from hf_trainkit._trainer.randomness import preserved_random_state
from hf_trainkit._trainer.ranks import is_distributed

_LIBRARIES = {"bitsandbytes", "hf_trainkit", "peft", "torch", "transformers"}
_LARGEST_COPY = 2**29  # bytes


class Replay:
    """Call it after an update only: between forward and backward it could disturb the gradients.

    A user's own module may change itself as it runs, or talk to other ranks. So it runs as a copy, and
    only on a single process.
    """

    def __init__(self, run: LiveRun) -> None:
        self._run = run

    @cached_property
    def _is_stock(self) -> bool:
        modules = self._run.trainer.model.modules()
        return all(type(module).__module__.partition(".")[0] in _LIBRARIES for module in modules)

    @cached_property
    def possible(self) -> bool:
        model = self._run.trainer.model
        compiled = any(
            "_orig_mod" in module._modules or module._compiled_call_impl is not None
            for module in model.modules()
        )
        if self._run.sharded or compiled:
            return False
        size = sum(weight.nbytes for weight in model.parameters())
        return self._is_stock or (not is_distributed() and size <= _LARGEST_COPY)

    def __call__(self, inputs: Mapping[str, Any]) -> torch.Tensor | None:
        """Return the logits."""
        model = self._run.trainer.model
        with preserved_random_state(self._run.args.device), _eval_mode(model), torch.no_grad():
            return logits_of((model if self._is_stock else copy.deepcopy(model))(**inputs))


def logits_of(outputs: Any) -> torch.Tensor | None:
    if isinstance(outputs, Mapping):
        outputs = outputs.get("logits")
    elif isinstance(outputs, tuple | list):  # (loss, logits, ...) or (logits, ...)
        outputs = next((part for part in outputs[:2] if isinstance(part, torch.Tensor) and part.ndim), None)
    usable = (
        isinstance(outputs, torch.Tensor) and outputs.is_floating_point() and outputs.ndim and outputs.numel()
    )
    return outputs.detach() if usable else None


@contextmanager
def _eval_mode(model: torch.nn.Module) -> Iterator[None]:
    # Not eval() and train(): they may merge adapters, and would forget which modules the user froze.
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
