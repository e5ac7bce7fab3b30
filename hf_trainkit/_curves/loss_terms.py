"""A curve for each term of the loss."""

import logging
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from transformers import Trainer

from hf_trainkit._curves.terms import Sums, TermTotals, scalar_terms
from hf_trainkit._log import note_swallowed
from hf_trainkit._trainer.aside import model_aside
from hf_trainkit._trainer.averaging import devices_sharing_the_count, rows_that_count, share_of_step
from hf_trainkit._trainer.events import Batch
from hf_trainkit._trainer.hooks import Hooks
from hf_trainkit._trainer.known import unknown_hook
from hf_trainkit._trainer.model import model_of
from hf_trainkit._trainer.ranks import attempt_together, gather_between_cpus, on_any_rank
from hf_trainkit._trainer.sharding import is_sharded
from hf_trainkit._trainer.subscriber import Subscriber
from hf_trainkit._trainer.warn_once import WarnOnce

# The mixture-of-experts models of transformers return these as means over one batch.
_ROUTER_TERM = re.compile(r"aux_loss|z_loss|router")


@dataclass
class _TermsSoFar:
    training: TermTotals
    evaluation: TermTotals | None = None
    # A term that the model divides by num_items_in_batch is a part of the step's mean, not a mean itself.
    is_part: dict[str, bool] = field(default_factory=dict)
    undecided: Batch | None = None  # a batch on which to find that out


class LossTermsCallback(Subscriber):
    """Log every scalar that the model returns beside its loss, such as `aux_loss` or those in a `loss_dict`.

    Each joins Trainer's own training and eval logs, so every logger gets it. It is averaged over the same
    steps, accumulated batches and processes as the loss.
    """

    def __init__(self) -> None:
        self._warn = WarnOnce(__name__)

    def on_train_begin(self, *events: Any, **kwargs: Any) -> None:
        if trainer := self._find_trainer():
            Hooks.of(trainer).notes.pop(self, None)

    def _on_evaluation_begin(self, trainer: Trainer, loader: Any, prefix: str) -> None:
        self._so_far(trainer).evaluation = TermTotals(trainer.args.logging_nan_inf_filter)

    def _loss_watcher(self, trainer: Trainer) -> Callable[[Batch], None] | None:
        so_far = self._so_far(trainer)
        if trainer.is_in_train and torch.is_grad_enabled() and model_of(trainer).training:
            return partial(self._see, trainer, so_far.training, share_of_step(trainer))
        if so_far.evaluation is not None:
            return partial(self._see, trainer, so_far.evaluation, rows_that_count(trainer))
        return None

    def _training_logs(self, trainer: Trainer) -> dict[str, float]:
        sums, scale = self._from_all_ranks(trainer, self._so_far(trainer).training)
        return {
            name: _ratio(each.plain * scale[name] if name in scale else each.weighted, each.weight)
            for name, each in sums.items()
        }

    def _evaluation_logs(self, trainer: Trainer) -> dict[str, float]:
        so_far = self._so_far(trainer)
        totals, so_far.evaluation = so_far.evaluation, None
        sums, scale = self._from_all_ranks(trainer, totals) if totals else ({}, {})
        return {name: _ratio(each.weighted * scale.get(name, 1), each.weight) for name, each in sums.items()}

    def _so_far(self, trainer: Trainer) -> _TermsSoFar:
        notes = Hooks.of(trainer).notes
        if self not in notes:
            notes[self] = _TermsSoFar(TermTotals(trainer.args.logging_nan_inf_filter))
        return notes[self]

    def _see(self, trainer: Trainer, totals: TermTotals, weight: float, batch: Batch) -> None:
        if batch.outputs is None:
            self._warn(
                "LossTermsCallback logs nothing, because it cannot see what the model returns. That is so "
                "after model.compile(), and where compute_loss calls only parts of the model.",
                level=logging.INFO,
            )
        try:
            terms = scalar_terms(batch.outputs, batch.loss)
            devices = 1 if batch.num_items is None else devices_sharing_the_count(trainer)
            for name, term in terms.items():
                # Trainer has multiplied its loss in place, and a lone term may be that very tensor.
                is_the_loss = devices > 1 and term.data_ptr() == batch.loss.data_ptr()
                totals.add(name, term.detach().float().mean() / (devices if is_the_loss else 1), weight)
        except Exception as error:
            note_swallowed(error)
            self._warn(f"LossTermsCallback cannot read the model's output ({error!r}).", about="output")
            return
        so_far, args = self._so_far(trainer), trainer.args
        is_split = batch.num_items is not None and (devices > 1 or args.gradient_accumulation_steps > 1)
        if is_split and not terms.keys() <= so_far.is_part.keys():
            so_far.undecided = batch._replace(outputs=None, loss=batch.loss.detach())

    def _from_all_ranks(self, trainer: Trainer, totals: TermTotals) -> tuple[dict[str, Sums], dict[str, int]]:
        """Return each term's sums, and for those that are parts of a mean, the factor that makes it whole."""
        so_far, sums = self._so_far(trainer), dict[str, Sums]()
        for of_rank in gather_between_cpus(totals.read(), trainer.args):
            for name, more in of_rank.items():
                sums[name] = Sums(*map(sum, zip(sums.get(name, (0, 0, 0)), more, strict=True)))
        if sums and on_any_rank(so_far.undecided is not None, trainer.args):
            batch, so_far.undecided = so_far.undecided, None
            hook = unknown_hook(model_of(trainer))
            can_try = not on_any_rank(batch is None or bool(hook) or is_sharded(trainer), trainer.args)
            tried = attempt_together(
                lambda: _parts(trainer, batch) if batch and can_try else {}, trainer.args
            )
            if isinstance(tried, Exception) or hook:
                reason = f"{hook} may remember what it sees" if hook else repr(tried)
                self._warn(
                    f"LossTermsCallback could not try the model ({reason}), so it takes the terms to be "
                    "divided by num_items_in_batch, as the loss is.",
                    level=logging.INFO,
                )
                tried = {}
            so_far.is_part = {name: not _ROUTER_TERM.search(name) for name in sums} | so_far.is_part | tried
        devices = devices_sharing_the_count(trainer)
        return sums, {name: devices for name, is_part in so_far.is_part.items() if is_part}


def _parts(trainer: Trainer, batch: Batch) -> dict[str, bool]:
    """Tell for each term whether the model divides it by num_items_in_batch, by trying two counts."""
    model = model_of(trainer)

    def terms_for(count: int) -> dict[str, torch.Tensor]:
        given = {"num_items_in_batch": torch.tensor(count, device=batch.loss.device)}
        with model_aside(model, trainer.args.device), torch.no_grad():
            outputs = model(**batch.inputs | (given if trainer.model_accepts_loss_kwargs else {}))
            return scalar_terms(outputs, batch.loss)

    one, many = terms_for(1), terms_for(4)
    return {
        name: bool(many[name].abs().sum() < 0.9 * term.abs().sum())
        for name, term in one.items()
        if name in many and term.abs().sum() > 0
    }


def _ratio(total: float, weight: float) -> float:
    return total / weight if weight else math.nan
