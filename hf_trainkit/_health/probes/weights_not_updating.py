"""Whether the optimizer moves the weights."""

import re

import torch

from hf_trainkit._health.finding import Finding
from hf_trainkit._health.live.probe import Probe, some_names
from hf_trainkit._health.live.run import LiveRun
from hf_trainkit._health.rules.training import FROZEN_FIX, MASKED_LABELS_FIX
from hf_trainkit._trainer.events import Batch
from hf_trainkit._trainer.run import generates_while_training, loss_scale

_PATIENT_STEPS = 16
# Models that work as designed leave these without a gradient, always or for many steps.
_OFTEN_IDLE = re.compile(
    r"pooler|expert|masked_spec_embed|mask_token|visual|vision|audio_tower|modal_projector"
)
_SAME_WIDTH_INTEGER = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class WeightsNotUpdating(Probe):
    """Compares checksums across the first steps, then asks why the unchanged tensors did not move."""

    code = "weights-not-updating"

    def __init__(self, run: LiveRun) -> None:
        super().__init__(run)
        self._checksums: dict[str, int] = {}
        self._never_reached: set[str] = set()
        self._updates = 0
        self._scale: float | None = None
        self._has_gradient = self._has_loss = False

    def begin(self) -> None:
        if self.run.sharded:
            self.run.step_aside(self.code, "the weights are spread over the ranks", by_design=True)

    def wants_batch(self) -> bool:
        return self.run.age <= 4

    def see_batch(self, batch: Batch) -> None:
        self._has_loss = self._has_loss or bool(batch.loss.detach().nan_to_num().any())

    def before_update(self) -> None:
        if self.run.age == 1 and not self.run.sharded:
            self._checksums = _checksums(self.run.trainable())
            self._never_reached = set(self._checksums)
        if self._checksums:
            self._scale = loss_scale(self.run.trainer)
        if self._checksums and not self._has_gradient:
            # The smallest first, since one gradient settles it.
            gradients = (each.grad for each in sorted(self.run.trainable().values(), key=torch.numel))
            self._has_gradient = any(
                each is not None and (each.is_sparse or each.any()) for each in gradients
            )
        if self._checksums and self._never_reached:
            weights = self.run.trainable()
            self._never_reached = {
                name for name in self._never_reached & weights.keys() if weights[name].grad is None
            }

    def after_update(self) -> Finding | None:
        if not self._checksums:
            return None
        is_skipped = self._scale is not None and (loss_scale(self.run.trainer) or 0) < self._scale
        self._updates += not (is_skipped or self.run.every_rate_is_zero())
        return self._verdict() if self._updates == _PATIENT_STEPS else None

    def end(self) -> Finding | None:
        # load_best_model_at_end may have brought back earlier weights, but never the untrained ones.
        return self._verdict() if self._checksums and self._updates > 2 else None

    def _verdict(self) -> Finding | None:
        weights, rates = self.run.trainable(), self.run.rates()
        before, self._checksums = self._checksums, {}
        still = [name for name, checksum in _checksums(weights).items() if before.get(name) == checksum]
        needed = [name for name in still if not _OFTEN_IDLE.search(name)]
        left_out = [name for name in needed if id(weights[name]) not in rates]
        cut_off = [
            name for name in needed if name in self._never_reached and rates.get(id(weights[name]), 0) != 0
        ]
        if left_out:
            names, cause = left_out, "are not in the optimizer"
            fix = (
                "Build the optimizer after the last change to the model, from all its parameters. "
                "If these are meant to be frozen, set requires_grad=False on them."
            )
        elif cut_off:
            names, cause = cut_off, "get no gradient"
            fix = (
                "Look for .detach(), torch.no_grad() or torch.tensor(...) between them and the loss. With "
                "gradient checkpointing, set use_reentrant=False. If they are meant to be idle, set "
                "requires_grad=False."
            )
        elif not still or len(still) < len(weights):
            return None
        elif self._has_gradient:
            names, cause = still, "are bit for bit as they were, though they have a gradient"
            fix = (
                "The update rounds away, as it does with 16-bit weights or a tiny learning_rate. Train in "
                "float32 or raise the rate."
            )
        elif not generates_while_training(self.run.trainer):  # There, equal rewards have their own code.
            names, cause = still, "have a gradient of exactly 0"
            fix = FROZEN_FIX if self._has_loss else MASKED_LABELS_FIX
        else:
            return None
        size, total = (sum(weights[name].numel() for name in part) for part in (names, weights))
        evidence = (
            f"After {self._updates} updates, {len(names):,} of {len(weights):,} trainable tensors "
            f"({size:,} of {total:,} weights) have not moved and {cause}: {some_names(names)}."
        )
        return self.found(evidence, fix)


def _checksums(weights: dict[str, torch.nn.Parameter]) -> dict[str, int]:
    """Add up each tensor's bits as integers: exact, in one pass, and with no copy."""
    sums = {
        name: weight.detach().view(integer).sum(dtype=integer)
        for name, weight in weights.items()
        if weight.numel() and (integer := _SAME_WIDTH_INTEGER.get(weight.element_size()))
    }
    return {name: int(total) for name, total in sums.items()}
