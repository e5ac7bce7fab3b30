"""Running the model once more, without dropout, in a run that already looks wrong."""

import copy
import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.modules import module as torch_module

from hf_trainkit._data.untouched import untouched_model, users_hooks
from hf_trainkit._health.probes.base import LiveRun
from hf_trainkit._trainer.model import eval_mode, is_compiled
from hf_trainkit._trainer.ranks import is_distributed

# Their modules change nothing as they run. torch's quantisation observers, in torch.ao, do.
_STATELESS = ("bitsandbytes.", "peft.", "torch.nn.", "transformers.")
_LARGEST_COPY = 2**29  # bytes


class Replay:
    """Call it after an update only: between forward and backward it could disturb the gradients.

    Any other module may change itself as it runs, or talk to other ranks. So such a model runs as a copy,
    and only on a single process.
    """

    def __init__(self, run: LiveRun, code: str) -> None:
        self._run, self._code = run, code

    def is_possible(self) -> bool:
        """Ask each time, since hooks come and go. If it is not, this says why."""
        if obstacle := self._obstacle():
            self._run.warn(
                f"TrainingHealthCallback may miss {self._code}: it does not run this model a second time, "
                f"because {obstacle}.",
                level=logging.INFO,
            )
        return obstacle is None

    def __call__(self, inputs: Mapping[str, Any]) -> torch.Tensor | None:
        """Return the logits."""
        model = self._run.model
        with untouched_model(self._run.trainer), eval_mode(model), torch.no_grad():
            return logits_of((model if _is_stateless(model) else copy.deepcopy(model))(**inputs))

    def _obstacle(self) -> str | None:
        model = self._run.model
        if self._run.sharded:
            return "its weights are spread over the ranks"
        if is_compiled(model):
            return "it is compiled"
        everywhere = torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks
        if everywhere or any(map(users_hooks, model.modules())):
            return "that would call your hooks"
        if _is_stateless(model):
            return None
        is_small = sum(weight.nbytes for weight in model.parameters()) <= _LARGEST_COPY
        return None if is_small and not is_distributed() else "it has modules that may change as they run"


def _is_stateless(model: torch.nn.Module) -> bool:
    return all(
        type(part).__module__.startswith(_STATELESS) and not getattr(part, "max_norm", None)
        for part in model.modules()
    )


def logits_of(outputs: Any) -> torch.Tensor | None:
    if isinstance(outputs, Mapping):
        outputs = outputs.get("logits")
    elif isinstance(outputs, tuple | list):  # (loss, logits, ...) or (logits, ...)
        outputs = next((part for part in outputs[:2] if isinstance(part, torch.Tensor) and part.ndim), None)
    usable = (
        isinstance(outputs, torch.Tensor) and outputs.is_floating_point() and outputs.ndim and outputs.numel()
    )
    return outputs.detach() if usable else None
