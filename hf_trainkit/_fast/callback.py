"""Training on the real tokens alone, inside the user's own Trainer."""

import copy
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn
from transformers import Trainer

from hf_trainkit._data.untouched import untouched_model
from hf_trainkit._fast.obstacles import batch_obstacle, model_obstacle, run_obstacle
from hf_trainkit._fast.parts import Call, Parts
from hf_trainkit._fast.probe import Probe, ProbeFailed
from hf_trainkit._fast.route import Body, Head, Route, is_accelerator
from hf_trainkit._fast.tokens import Padding, Task
from hf_trainkit._trainer.hooks import Hooks
from hf_trainkit._trainer.losses import is_in_step, outputs_reader
from hf_trainkit._trainer.model import inner_model, is_compiled
from hf_trainkit._trainer.ranks import gather_between_cpus, is_distributed
from hf_trainkit._trainer.stack import running_call
from hf_trainkit._trainer.subscriber import Subscriber
from hf_trainkit._trainer.swapping import swapped
from hf_trainkit._trainer.warn_once import WarnOnce


@dataclass
class _Run:
    route: Route | None
    say: WarnOnce = field(default_factory=lambda: WarnOnce(__name__))
    reasons: dict[Padding, str] = field(default_factory=dict)
    has_told_route: bool = False
    # Of this process's training batches: all positions, and those that the blocks and the head computed.
    padded: int = 0
    positions: int = 0
    logits: int = 0

    def step_aside(self, reason: str, level: int = logging.INFO) -> None:
        self.say(f"PaddingFreeCallback trains on the padded batch, because {reason}.", level=level)


class PaddingFreeCallback(Subscriber):
    """Get the same loss and gradients for less work, by skipping padding and unsupervised logits.

    It works on your own batches and your model's own code. Before the first step it compares each route with
    the padded path on a few tokens, takes the fastest that agrees, and says which. It acts only while
    Trainer computes a loss, so every other call of the model is as before.
    """

    _reads_batches_on_host = True

    def on_train_begin(self, *events: Any, **kwargs: Any) -> None:
        if trainer := self._find_trainer():
            Hooks.of(trainer).notes.pop(PaddingFreeCallback, None)

    def on_train_end(self, *events: Any, **kwargs: Any) -> None:
        trainer = self._find_trainer()
        run = Hooks.of(trainer).notes.get(PaddingFreeCallback) if trainer else None
        if run and run.route and run.has_told_route:
            skipped = f"{1 - run.positions / run.padded:.0%} of the {run.padded:,} positions in its batches"
            if run.route.head is not Head.WHOLE:
                skipped += f", and {1 - run.logits / run.padded:.0%} of the logits"
            run.say(f"PaddingFreeCallback skipped {skipped}.", level=logging.INFO)

    def _skips_padding(self, trainer: Trainer) -> bool | None:
        run = Hooks.of(trainer).notes.get(PaddingFreeCallback)
        return bool(run and run.positions < run.padded)

    @contextmanager
    def _around_loss(self, trainer: Trainer, model: nn.Module, returns_outputs: bool) -> Iterator[None]:
        notes, inputs = Hooks.of(trainer).notes, running_call(trainer, "training_step").get("inputs")
        inputs = inputs or running_call(trainer, "prediction_step").get("inputs", {})
        is_training = is_in_step(trainer, "training_step")
        is_in_a_step = is_training or is_in_step(trainer, "prediction_step")
        run = notes.get(PaddingFreeCallback)
        if run and run.route and run.route.parts.model is not inner_model(trainer):
            run = None
        # Only in training is every rank sure to have a batch, and so to join the probe.
        if run is None and is_in_a_step and (is_training or not is_distributed()):
            run = notes[PaddingFreeCallback] = _start(trainer, model, inputs)
        route = run.route if run and is_in_a_step else None
        is_taken = isinstance(vars(model).get("forward"), _StandIn)  # by a second callback
        if route is None or is_taken or route.parts.model not in model.modules():
            yield
            return
        forward = _StandIn(_forward, trainer, run, model, model.forward, is_training)
        with swapped(model, forward=update_wrapper(forward, model.forward, updated=())):
            yield


class _StandIn(partial[Any]):
    """A copy that a loss makes of the model, such as a teacher, gets the model's own forward."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Call:
        return copy.deepcopy(vars(self)["__wrapped__"], memo)


def _start(trainer: Trainer, wrapped: nn.Module, inputs: Mapping[str, Any]) -> _Run:
    run, route = _Run(None), None
    obstacle = run_obstacle(trainer, wrapped)
    if obstacle is None:
        model = inner_model(trainer)
        route = Route(
            Parts(model),
            _task(model, inputs),
            trainer.args.device,
            is_compiled=is_compiled(wrapped),
            is_sharded=trainer.is_fsdp_enabled,
        )
        # A subclass's loss may take keys of its own out of the batch, so those are judged at the call.
        shapes = {name: inputs.get(name) for name in ("input_ids", "attention_mask", "labels")}
        obstacle = model_obstacle(route.parts, wrapped) or batch_obstacle(shapes, route.task)
    if obstacle := next(filter(None, gather_between_cpus(obstacle, trainer.args)), None):
        run.step_aside(obstacle)
    elif route is not None:
        probe = Probe(trainer, wrapped, route, inputs)
        try:
            with untouched_model(trainer):
                probe.fill_route()
        except ProbeFailed as failure:
            run.step_aside(f"the model cannot be probed: {failure}")
        else:
            run.route, run.reasons = route, probe.reasons
    return run


def _task(model: Any, inputs: Mapping[str, Any]) -> Task:
    labels, ids = inputs.get("labels"), inputs.get("input_ids")
    is_classifier = "SequenceClassification" in type(model).__name__
    if is_classifier or not isinstance(labels, torch.Tensor) or labels.shape != getattr(ids, "shape", None):
        return Task.ROWS
    return Task.NEXT_TOKEN if model.can_generate() else Task.TOKENS


def _forward(
    trainer: Trainer,
    run: _Run,
    model: nn.Module,
    forward: Call,
    is_training: bool,
    /,
    *args: Any,
    **inputs: Any,
) -> Any:
    route = run.route
    if route is None:
        return forward(*args, **inputs)
    obstacle = (
        (None if route.keeps_outputs else outputs_reader(trainer))
        or ("the model is called with positional arguments" if args else None)
        or batch_obstacle(inputs, route.task)
        or model_obstacle(route.parts, model)
    )
    fast = None if obstacle else route.plan(inputs)
    if is_training:
        size = ids.numel() if isinstance(ids := inputs.get("input_ids"), torch.Tensor) else 0
        run.padded += size
        run.positions += fast.positions if fast else size
        run.logits += fast.logits if fast else size
        if fast:
            _tell_route(run, route, fast.padding)
        elif obstacle:
            run.step_aside(obstacle)
    # A compiled model must find its own forward when it looks.
    with swapped(model, forward=forward):
        if fast is None:
            return forward(*args, **inputs)
        try:
            return fast.run(forward)
        except Exception as error:
            # A second pass on one rank alone would leave the ranks' collectives out of step.
            if is_distributed() or isinstance(error, torch.OutOfMemoryError):
                raise
            failure = repr(error)
        output = forward(**inputs)  # If the batch is at fault, the model now says so in its own words.
    run.route = None
    run.step_aside(f"its own route raised {failure}", logging.WARNING)
    return output


def _tell_route(run: _Run, route: Route, padding: Padding) -> None:
    run.has_told_route = True
    body, reason = route.bodies[padding], run.reasons.get(padding)
    logits = "" if route.head is Head.WHOLE else ", and computes logits only for supervised tokens"
    why = "A probe gave the padded path's result."
    if body is not Body.FLAT:
        why = f"It cannot skip more with {padding.value}, because {reason}."
    if body is not Body.WHOLE and is_accelerator(route.device):
        why += " A batch stays padded if too little of it is padding to repay the packing."
    run.say(f"PaddingFreeCallback {body.value}{logits}. {why}", level=logging.INFO)
