"""NaN and infinity in the weights or the loss."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from hf_trainkit._health.finding import NON_FINITE, Finding
from hf_trainkit._health.probes.base import LiveRun, Probe, some_names
from hf_trainkit._health.rules.training import NON_FINITE_FIX
from hf_trainkit._history.points import as_number
from hf_trainkit._trainer.labels import IGNORED
from hf_trainkit._trainer.sharding import local_part
from hf_trainkit._trainer.watching import Batch

# One batch with no labels gives NaN and does no harm, and Trainer leaves it out of the logged loss.
_STEPS_IN_A_ROW = 4


class FiniteWeights(Probe):
    code = NON_FINITE

    def __init__(self, run: LiveRun) -> None:
        super().__init__(run)
        self._masks: set[str] = set()

    def begin(self) -> None:
        # A CRF forbids a transition with a weight of -inf.
        self._masks = set(_non_finite(self._weights()))

    def scan(self) -> Finding | None:
        """Read every trainable weight on this rank, waiting for the device once."""
        weights = self._weights()
        broken = [
            name for name in _non_finite(weights) if name not in self._masks or weights[name].isnan().any()
        ]
        if not broken:
            return None
        hidden = (
            " Trainer hides this: it logs a NaN loss as 0.0." if self.run.args.logging_nan_inf_filter else ""
        )
        evidence = (
            f"{len(broken):,} of {len(weights):,} trainable tensors hold NaN or infinity: "
            f"{some_names(broken)}.{hidden}"
        )
        return self.found(evidence, NON_FINITE_FIX)

    def _weights(self) -> dict[str, torch.Tensor]:
        parts = {name: local_part(weight) for name, weight in self.run.trainable().items()}
        return {name: part for name, part in parts.items() if not part.is_meta}


def _non_finite(weights: dict[str, torch.Tensor]) -> list[str]:
    by_device = defaultdict(list)
    for name, weight in weights.items():
        by_device[weight.device].append(name)
    broken = []
    for names in by_device.values():
        # A sum is the fastest way to look. It can also overflow, hence the second look.
        finite = torch.stack([weights[name].sum().isfinite() for name in names]).tolist()
        broken += [
            name for name, ok in zip(names, finite, strict=True) if not (ok or weights[name].isfinite().all())
        ]
    return broken


class FiniteLoss(Probe):
    """The loss can be NaN while the weights stay sound: with no labels, or when fp16 skips every step."""

    code = NON_FINITE

    def __init__(self, run: LiveRun) -> None:
        super().__init__(run)
        self._in_a_row = 0
        self._doubtful_log = False

    def wants_batch(self) -> bool:
        return self.run.probing or self._doubtful_log or self._in_a_row > 0

    def see_batch(self, batch: Batch) -> Finding | None:
        self._doubtful_log = False
        loss = batch.loss.detach().float().mean().item()
        self._in_a_row = 0 if math.isfinite(loss) else self._in_a_row + 1
        # A loss scaler copes with a few, and with accumulation the step's other batches may be sound.
        lenient = self.run.scales_loss or self.run.args.gradient_accumulation_steps > 1
        if self._in_a_row < _STEPS_IN_A_ROW * (3 if lenient else 1):
            return None
        evidence = f"The loss was {loss} on {self._in_a_row} steps in a row."
        labels = batch.inputs.get("labels")
        if isinstance(labels, torch.Tensor) and bool((labels == IGNORED).all()):
            return self.found(
                f"{evidence} Every label of the batch is -100, so there is nothing to learn from.",
                "Check how the labels are masked, and that truncation does not cut the targets off.",
            )
        return self.found(evidence, NON_FINITE_FIX)

    def see_training_log(self, logs: Mapping[str, Any]) -> Finding | None:
        self._doubtful_log = is_doubtful(logs)
        loss = as_number(logs["loss"])
        if loss is None or math.isfinite(loss) or self.run.scales_loss:
            return None
        return self.found(f"The training loss is {loss}.", NON_FINITE_FIX)


def is_doubtful(logs: Mapping[str, Any]) -> bool:
    loss, norm = as_number(logs.get("loss")), as_number(logs.get("grad_norm"))
    return loss == 0 or not math.isfinite((loss or 0) + (norm or 0))
