"""Finding the fastest route that gives a model's padded result, by trying each on a few tokens."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import Trainer
from transformers.loss.loss_utils import ForCausalLMLoss

from hf_trainkit._data.kinds import is_users
from hf_trainkit._fast.block_trial import FILLER, BlockTrial, is_close
from hf_trainkit._fast.parts import Call, is_plain, standing_in
from hf_trainkit._fast.route import Body, Head, Pass, Route
from hf_trainkit._fast.tokens import Padding, Task
from hf_trainkit._log import get_logger
from hf_trainkit._trainer.aside import preserved_random_state
from hf_trainkit._trainer.labels import IGNORED
from hf_trainkit._trainer.ranks import gather_between_cpus, on_any_rank
from hf_trainkit._trainer.side_pass import side_pass
from hf_trainkit._trainer.swapping import swapped

logger = get_logger(__name__)

T = TypeVar("T")
# Sizes that no part of a model is likely to have, so that a shape tells what a tensor is.
_WIDTH, _LENGTHS = 13, (11, 4, 7)


class ProbeFailed(Exception):
    """The padded path itself cannot be probed. Every rank raises it."""


class Probe:
    """Every rank makes the same passes, and a route that fails on any rank fails on all."""

    def __init__(self, trainer: Trainer, wrapped: nn.Module, route: Route, batch: Mapping[str, Any]) -> None:
        self._trainer, self._wrapped, self._route, self._batch = trainer, wrapped, route, batch
        self.reasons: dict[Padding, str] = {}  # why a faster route was not taken
        # Rounding is far coarser in 16 bits, and in the TF32 that a GPU may use for float32.
        is_float32 = all(weight.dtype == torch.float32 for weight in route.parts.model.parameters())
        self._is_precise = is_float32 and route.device.type == "cpu"

    def fill_route(self) -> None:
        for padding in Padding:
            self._choose_body(padding)
        self._choose_head()

    def _choose_body(self, padding: Padding) -> None:
        route, inputs = self._route, self._inputs(padding)
        tokens = route.tokens(inputs)
        expected = self._padded(inputs)
        needed, real = (route.packing(kept, FILLER) for kept in (tokens.needed, tokens.real))
        trial = BlockTrial(route.parts, needed, real, tokens, self._is_precise)
        with swapped(route.parts.config, use_cache=False):  # A cache would grow with each try of a block.
            error = self._attempt(Pass(inputs, trial.swaps(), 0, 0, padding).run)
        # A model that collects what its blocks give now gets too much, and may raise after the last one.
        if isinstance(error, Exception):
            logger.debug("The pass that tried each block ended with %r.", error)
        if on_any_rank(trial.is_checkpointed, self._trainer.args):
            raise ProbeFailed("it does its gradient checkpointing by itself")
        has_extras = not set(expected) <= {"loss", "logits"}
        route.keeps_outputs = route.task is Task.ROWS and not has_extras
        route.linears = trial.linears()
        objections = trial.objections()
        if has_extras:
            objections[Body.FLAT] = "it returns more than a loss and logits, as a router's loss needs"
        if route.is_compiled and route.parts.is_checkpointed():
            objections = dict.fromkeys(
                Body, "a compiled model would recompute its checkpointed blocks padded"
            )
        route.bodies[padding] = Body.WHOLE
        for body in (Body.FLAT, Body.LINEAR):
            objection = self._agree(objections.get(body)) or self._objection(
                inputs, expected, body, Head.WHOLE
            )
            if objection is None:
                route.bodies[padding] = body
                return
            self.reasons[padding] = objection

    def _choose_head(self) -> None:
        route, args = self._route, self._trainer.args
        model, head = route.parts.model, route.parts.head
        # Liger's forward passes by the head, but only in training, where no probe sees it.
        is_liger = args.use_liger_kernel or "liger" in type(model).forward.__module__
        if route.task is Task.ROWS or head is None or is_liger:
            return
        inputs = self._inputs(Padding.RIGHT)
        expected = self._padded(inputs)
        if on_any_rank(not self._reads_only_predictions(inputs, head), args):
            route.bodies = dict.fromkeys(Padding, Body.WHOLE)
            self.reasons = dict.fromkeys(Padding, "its loss reads the logits of other positions too")
            return
        is_float16 = self._trainer.accelerator.mixed_precision == "fp16" or model.dtype == torch.float16
        can_fuse = (
            route.task is Task.NEXT_TOKEN
            and is_plain(head, nn.Linear)
            and head.bias is None
            and model.loss_function is ForCausalLMLoss
            # The gradient that it forms before the loss is scaled could overflow in float16.
            and not (route.is_compiled or route.is_sharded or is_float16)
        )
        choices = [Head.SUPERVISED] if on_any_rank(not can_fuse, args) else [Head.FUSED, Head.SUPERVISED]
        exact = (head for head in choices if self._objection(inputs, expected, Body.WHOLE, head) is None)
        route.head = next(exact, Head.WHOLE)

    def _reads_only_predictions(self, inputs: dict[str, Any], head: nn.Module) -> bool:
        """An untrained model's loss is much the same for any labels, but a NaN that it reads shows."""
        unread, own = ~self._route.tokens(inputs).predicting.to(self._route.device)[..., None], head.forward

        def is_finite(forward: Call) -> bool:
            with swapped(head, forward=lambda hidden: own(hidden).masked_fill(unread, torch.nan)):
                return bool(forward(**inputs)["loss"].isfinite())

        return self._attempt(is_finite) is True

    def _objection(self, inputs: dict[str, Any], expected: Any, body: Body, head: Head) -> str | None:
        route, tokens = self._route, self._route.tokens(inputs)

        def results(output: Any) -> list[torch.Tensor]:
            scalars = [output[key] for key, value in expected.items() if _is_scalar(value)]
            read = slice(None) if route.task is Task.ROWS else tokens.predicting
            return [*scalars, output["logits"][read]] if head is Head.WHOLE else scalars

        def compare(forward: Call) -> str | None:
            def run(filler: float) -> list[torch.Tensor]:
                return results(route.prepare(inputs, tokens, body, head, filler).run(forward))

            found = run(FILLER)
            is_same = _are_close(found, results(expected), self._is_precise)
            if not self._is_precise and body is not Body.WHOLE:
                # Passes of one shape round alike, so another filler shows what coarse rounding would hide.
                other, again = run(FILLER - 1), run(FILLER)
                is_same &= _are_close(other, found, True) or not _are_close(again, found, True)
            return None if is_same else "padding reaches its result"

        outcome = self._attempt(compare)
        return self._agree(f"it raises {outcome!r}" if isinstance(outcome, Exception) else outcome)

    def _padded(self, inputs: dict[str, Any]) -> Any:
        output, problem = self._attempt(lambda forward: forward(**inputs)), None
        if isinstance(output, Exception):
            problem = f"a small batch raises {output!r}"
        elif not isinstance(output, Mapping) or not isinstance(output.get("logits"), torch.Tensor):
            problem = "the model returns no logits by name"
        elif output["logits"].ndim != (2 if self._route.task is Task.ROWS else 3):
            problem = "the labels are neither one for each token nor one for each row"
        elif self._route.task is Task.ROWS and (output["logits"] == output["logits"][0]).all():
            problem = "its output does not yet depend on its input"
        if problem := self._agree(problem):
            raise ProbeFailed(problem)
        return output

    def _attempt(self, work: Callable[[Call], T]) -> T | Exception:
        def with_same_draws(forward: Call, /, **inputs: Any) -> Any:
            with preserved_random_state(self._route.device):
                return forward(**inputs)

        # Code of the user's may add a term to the loss in training alone.
        training = {part: {"training": True} for part in self._route.parts.modules if is_users(type(part))}

        def as_in_training(forward: Call) -> T:
            with standing_in(training):
                return work(partial(with_same_draws, forward))

        return side_pass(self._trainer, self._wrapped, as_in_training)

    def _agree(self, objection: str | None) -> str | None:
        return next(filter(None, gather_between_cpus(objection, self._trainer.args)), None)

    def _inputs(self, padding: Padding) -> dict[str, Any]:
        """Three short rows of the batch's own tokens, padded in the given way."""
        route, batch = self._route, self._batch
        known = batch["input_ids"].cpu()
        is_real = torch.ones_like(known) if batch.get("attention_mask") is None else batch["attention_mask"]
        pool = known[is_real.cpu().bool()] if is_real.any() else known.flatten()
        pad_id = getattr(route.parts.config, "pad_token_id", None)
        pad_id = pad_id if isinstance(pad_id, int) and pad_id >= 0 else 0
        lengths, columns = torch.tensor(_LENGTHS)[:, None], torch.arange(_WIDTH)
        ids = pool[torch.arange(len(lengths) * _WIDTH) % len(pool)].view(-1, _WIDTH)
        mask = columns < lengths if padding is Padding.RIGHT else columns >= _WIDTH - lengths
        supervised = mask & (columns % 4 != 2)
        if padding is Padding.READ:  # the first row is padded on the right, and its padding carries loss
            mask[0], supervised[0] = columns < lengths[0], columns <= lengths[0]
        else:
            supervised &= mask.roll(1, 1) & (columns > 0)
        inputs = {"input_ids": ids.where(mask, pad_id), "attention_mask": mask.long()}
        if route.task is not Task.ROWS:
            labels = ids if route.task is Task.NEXT_TOKEN else torch.zeros_like(ids)
            inputs["labels"] = labels.long().where(supervised, IGNORED)
        elif isinstance(labels := batch.get("labels"), torch.Tensor) and labels.shape[:1] == known.shape[:1]:
            inputs["labels"] = labels.cpu()[torch.arange(len(ids)) % len(labels)]
        if batch.get("token_type_ids") is not None:
            inputs["token_type_ids"] = torch.zeros_like(ids)
        if batch.get("position_ids") is not None:
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
        return route.without_cache({name: tensor.to(route.device) for name, tensor in inputs.items()})


def _are_close(found: list[torch.Tensor], expected: list[torch.Tensor], is_precise: bool) -> bool:
    return all(is_close(*pair, is_precise) for pair in zip(found, expected, strict=True))


def _is_scalar(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1
