"""Scoring batches with Trainer's own loop, on a twin of the Trainer, so that the real one notices nothing."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from statistics import fmean
from typing import Any, NamedTuple

import torch
from transformers import Seq2SeqTrainer, Trainer

from hf_trainkit._trainer.aside import model_aside
from hf_trainkit._trainer.copies import CannotCopy, Copier, class_attributes
from hf_trainkit._trainer.events import Events, callbacks_of
from hf_trainkit._trainer.hooks import Hooks, method_of, overrides
from hf_trainkit._trainer.known import unknown_hook
from hf_trainkit._trainer.methods import is_library_method
from hf_trainkit._trainer.model import is_compiled, model_of
from hf_trainkit._trainer.ranks import stop_if_another_failed
from hf_trainkit._trainer.swapping import swapped

# Trainer's own parts, which may be large, and which its loop only reads.
_SHARED = {
    *("train_dataset", "eval_dataset", "data_collator", "processing_class", "_eval_dataloaders"),
    *("model_wrapped", "deepspeed", "optimizer", "lr_scheduler"),
    *("model_init", "compute_objective", "hp_space", "hp_name", "_trial"),
}
# The callbacks with these events compute the loss or add to the scores, so the twin has them too.
_TAKING_PART = ("_around_step", "_around_loss", "_evaluation_logs")


class CannotKeepApart(Exception):
    """A pass on the side could change the run. The message says why."""


class SideBatch(NamedTuple):
    inputs: dict[str, Any]
    rows: int
    can_be_cut: bool


class SideLoader:
    """Stands in as Accelerate's active loader, since training's might have it drop gathered rows."""

    remainder = 0

    def __init__(self, batches: list[SideBatch]) -> None:
        self._batches, self.end_of_dataloader, self.rows = batches, False, 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for batch in self._batches:
            self.rows, self.end_of_dataloader = batch.rows, batch is self._batches[-1]
            yield map_tensors(torch.clone, batch.inputs)  # `compute_loss` may edit it


class SideEvaluation:
    """One evaluation on a twin that has its own copy of what the Trainer holds. Raises CannotKeepApart."""

    def __init__(self, trainer: Trainer) -> None:
        for name in ("evaluation_loop", "prediction_step"):
            if not is_library_method(trainer, name):
                raise CannotKeepApart(f"the Trainer has its own {name}, which may collect what it sees")
        has_own_loss = not is_library_method(trainer, "compute_loss")
        if (has_own_loss or trainer.compute_loss_func) and not is_library_method(trainer, "evaluate"):
            raise CannotKeepApart("the Trainer has its own evaluate, which may report what its loss has seen")
        self._trainer, self._twin = trainer, object.__new__(Trainer)
        state = copy.copy(trainer.state)
        state.log_history = list(state.log_history)
        parts = (trainer.args, trainer.control, trainer.callback_handler)
        copier = Copier((trainer, self._twin), (trainer.state, state), *((p, copy.copy(p)) for p in parts))
        attributes = class_attributes(type(trainer)) | Hooks.of(trainer).plain_attributes()
        if has_own_loss:
            if not inspect.ismethod(method := method_of(trainer, "compute_loss")):
                raise CannotKeepApart("compute_loss was replaced on the Trainer, and not in a subclass")
            attributes["compute_loss"] = method  # so that its closure is copied
        # A function that computes metrics is called as it is, which the user is told.
        as_it_is = {"compute_metrics"} if inspect.isfunction(trainer.compute_metrics) else set()
        for name in attributes.keys() - _SHARED - as_it_is:
            try:
                attributes[name] = copier.copy_of(attributes[name])
            except CannotCopy as error:
                is_loss = name == "compute_loss_func"
                if is_loss or (has_own_loss and name not in ("compute_metrics", "evaluator")):
                    raise CannotKeepApart(
                        f"the loss may write to the Trainer's {name}, which cannot be copied: {error}"
                    ) from None
        self._modules = torch.nn.ModuleList([model_of(trainer), *copier.modules])
        if hook := unknown_hook(self._modules):
            raise CannotKeepApart(f"{hook} may remember what it sees")
        vars(self._twin).update(attributes)
        self.compute_metrics: Callable[..., Any] | None = self._twin.compute_metrics

    def run(self, batches: list[SideBatch], prefix: str, options: Mapping[str, Any]) -> dict[str, float]:
        """Return the loss and the metrics. `options` are those of `evaluate()`. Every rank must get here."""
        trainer, twin, loader = self._trainer, self._twin, SideLoader(batches)
        loading = trainer.accelerator.gradient_state
        with ExitStack() as stack:
            twin.__class__ = type(trainer)
            stack.callback(setattr, twin, "__class__", Trainer)  # or a subclass's `__del__` would run
            self._set_up_twin(loader, options)
            stack.enter_context(Hooks.of(trainer).lent_to(twin))
            stack.enter_context(model_aside(self._modules, trainer.args.device))
            if is_compiled(trainer.model_wrapped):  # New shapes would change what is compiled for training.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            loading._add_dataloader(loader)
            stack.callback(loading._remove_dataloader, loader)
            collected = _fresh_trl_metrics(twin)
            output = twin.evaluation_loop(
                loader,  # type: ignore[arg-type]
                description="Evaluation",
                prediction_loss_only=True if self.compute_metrics is None else None,
                ignore_keys=options.get("ignore_keys"),
                metric_key_prefix=prefix,
            )
        metrics = dict(output.metrics or {})
        metrics.pop(f"{prefix}_model_preparation_time", None)
        return metrics | {f"{prefix}_{name}": fmean(values) for name, values in collected.items() if values}

    def _set_up_twin(self, loader: SideLoader, options: Mapping[str, Any]) -> None:
        trainer, twin, args = self._trainer, self._twin, self._trainer.args
        ours = [each for each in callbacks_of(trainer) if isinstance(each, Events)]

        def call_event(event: str, *_: Any, **__: Any) -> Any:
            for callback in ours if event == "on_prediction_step" else ():
                callback._on_sample_batch(trainer)
            return twin.control

        def gather(values: Any) -> Any:
            stop_if_another_failed(args)
            # Trainer repeats the loss for each row of a full batch, and any of these may be short.
            is_loss = isinstance(values, torch.Tensor) and values.shape == (args.eval_batch_size,)
            return trainer.gather_function(values[: loader.rows] if is_loss else values)

        taking_part = [each for each in ours if overrides(each, _TAKING_PART)]
        vars(twin.callback_handler).update(callbacks=taking_part, call_event=call_event)
        vars(twin).update(compute_metrics=self.compute_metrics, gather_function=gather)
        if hasattr(twin, "evaluator"):
            twin.evaluator = None  # sentence-transformers would run it on its own dev set
        if not is_library_method(trainer, "evaluate"):
            twin.optimizer = None  # A schedule-free one moves the weights, which this `evaluate` may not do.
            options = getattr(trainer, "_gen_kwargs", {})
        if isinstance(twin, Seq2SeqTrainer):
            twin._gen_kwargs = _generation_options(twin, options)


def log_aside(trainer: Trainer, metrics: dict[str, float]) -> None:
    """Log past a subclass's `log`, which may hand over and reset what it has collected for the next one."""
    with swapped(trainer.control, should_log=False):
        Trainer.log(trainer, metrics)


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Return new containers with each tensor changed."""
    if isinstance(value, Mapping):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(change, item) for item in value)
    return change(value) if isinstance(value, torch.Tensor) else copy.copy(value)


def _fresh_trl_metrics(twin: Any) -> dict[str, list[float]]:
    """Return where TRL's `compute_loss` will collect its metrics of the evaluation."""
    fresh: dict[str, list[float]] = defaultdict(list)
    if any(base.__module__.startswith("trl.") for base in type(twin).__mro__):
        twin._metrics = {"train": defaultdict(list), "eval": fresh}
    return fresh


def _generation_options(trainer: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return what `Seq2SeqTrainer.evaluate` would give to `generate`."""
    own = ("eval_dataset", "ignore_keys", "metric_key_prefix")
    given = {name: value for name, value in options.items() if name not in own and value is not None}
    length = None if "max_new_tokens" in given else trainer.args.generation_max_length
    return {"max_length": length, "num_beams": trainer.args.generation_num_beams} | given
