"""The one way into a Trainer: an object that wraps a few methods of that instance, and tells subscribers.

The Trainer's class, model, datasets and collator stay as they are. Only the methods that some subscriber
needs are wrapped, and they are put back once the last one has left the Trainer's callbacks.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from time import perf_counter
from typing import Any, SupportsIndex

import torch
from transformers import Trainer
from transformers.trainer_utils import default_compute_objective

from hf_trainkit._trainer.console import off_console
from hf_trainkit._trainer.events import Batch, Events, Phase, SupervisedTokens, callbacks_of
from hf_trainkit._trainer.host_copies import LoadedBatches
from hf_trainkit._trainer.known import is_known
from hf_trainkit._trainer.lockstep import FirstPassInLockstep, Lockstep
from hf_trainkit._trainer.ranks import is_distributed
from hf_trainkit._trainer.run import best_metric_key

_HOME = "_trainkit_hooks"
# `copy` and `pickle` look this up on the instance, which lets a copy get hooks of its own.
_REDUCE = "__reduce_ex__"

_WAITING_LOGS, _UNPRINTED, _ADDED_METRICS = "waiting logs", "unprinted keys", "added metrics"

Call = Callable[..., Any]


class Hooks:
    """One Trainer's hooks. `notes` holds what a feature keeps about this Trainer, under a key of its own."""

    def __init__(self, trainer: Trainer) -> None:
        # Weak, so that deleting the Trainer frees the model at once. Until the first call it is strong too,
        # since in `Trainer(...).get_train_dataloader()` nothing else holds the Trainer.
        self._trainer = weakref.ref(trainer)
        self._not_yet_called: Trainer | None = trainer
        self._wrappers: dict[str, _Wrapper] = {}
        self.notes: dict[object, Any] = {}
        self.phases: list[Phase] = []  # the outermost first
        self.is_in_loop = False
        vars(trainer).update({_HOME: self, _REDUCE: self._reduce})

    @classmethod
    def of(cls, trainer: Trainer) -> "Hooks":
        hooks = vars(trainer).get(_HOME)
        return hooks if isinstance(hooks, cls) and hooks._trainer() is trainer else cls(trainer)

    @property
    def trainer(self) -> Trainer:
        if (trainer := self._trainer()) is None:
            raise ReferenceError(
                "The Trainer of this method is gone. Keep it in a variable while you use it."
            )
        return trainer

    @property
    def phase(self) -> Phase | None:
        """Return the innermost call under way, of those that some subscriber has had wrapped."""
        return self.phases[-1] if self.phases else None

    @contextmanager
    def _in_phase(self, phase: Phase) -> Iterator[None]:
        self.phases.append(phase)
        try:
            yield
        finally:
            self.phases.pop()

    def attach(self) -> None:
        """Wrap what the subscribers need. Call it again at any time: the user may have wrapped ours since."""
        self._wrap(name for name in _METHODS if hasattr(self.trainer, name) and self._subscribers(name))

    def detach(self) -> None:
        """Put every method back. One that the user has wrapped since only passes its calls on."""
        attributes = vars(self.trainer)
        self._unwrap(attributes)
        self._wrappers, self._not_yet_called = {}, None

    def plain_attributes(self) -> dict[str, Any]:
        """Return the Trainer's attributes as they would be without the hooks."""
        self._unwrap(attributes := dict(vars(self.trainer)))
        return attributes

    @contextmanager
    def lent_to(self, twin: Trainer) -> Iterator[None]:
        """Give a twin that evaluates for this Trainer hooks of its own, with the same notes."""
        hooks = Hooks(twin)
        hooks.notes, hooks.phases = self.notes, [Phase.EVALUATION]
        hooks.attach()
        try:
            yield
        finally:
            hooks.detach()

    def _wrap(self, names: Iterable[str]) -> None:
        attributes = vars(self.trainer)
        for name in names:
            present = attributes.get(name)
            is_ours = isinstance(present, _Wrapper) and present.hooks is self
            attributes[name] = self._wrappers[name] = present if is_ours else _Wrapper(self, name, present)  # type: ignore[assignment]

    def _unwrap(self, attributes: dict[str, Any]) -> None:
        attributes.pop(_HOME, None)
        attributes.pop(_REDUCE, None)
        for name in _METHODS:
            if isinstance(wrapper := attributes.get(name), _Wrapper):
                del attributes[name]
                if wrapper.shadowed is not None:
                    attributes[name] = wrapper.shadowed

    def _subscribers(self, method: str) -> list[Events]:
        ours = (each for each in callbacks_of(self.trainer) if isinstance(each, Events))
        return [each for each in ours if overrides(each, _METHODS[method][1:])]

    def _call(self, wrapper: "_Wrapper", *args: Any, **kwargs: Any) -> Any:
        trainer, inner, name = self.trainer, wrapper.__wrapped__, wrapper.__name__
        self._not_yet_called = None
        # Where a wrapper of the user's sits between two of ours, only the outer one acts.
        if self._wrappers.get(name) is wrapper:
            if subscribers := self._subscribers(name):
                return _METHODS[name][0](trainer, subscribers, inner, *args, **kwargs)
            if not any(map(self._subscribers, _METHODS)):
                self.detach()
        return inner(*args, **kwargs)

    def _reduce(self, protocol: SupportsIndex) -> Any:
        recipe: Any = type(self.trainer).__reduce_ex__(self.trainer, protocol)
        create, arguments, state, *rest = recipe
        if isinstance(state, dict):
            self._unwrap(state := dict(state))
        return _create_with_hooks, (create, arguments, list(self._wrappers)), state, *rest


def _create_with_hooks(create: Call, arguments: tuple[Any, ...], methods: list[str]) -> Trainer:
    trainer = create(*arguments)
    Hooks(trainer)._wrap(methods)
    return trainer


class _Wrapper:
    def __init__(self, hooks: Hooks, name: str, shadowed: Call | None) -> None:
        self.hooks, self.__name__, self.shadowed = hooks, name, shadowed

    @property
    def __wrapped__(self) -> Call:
        trainer = self.hooks.trainer
        return self.shadowed or getattr(type(trainer), self.__name__).__get__(trainer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.hooks._call(self, *args, **kwargs)


def overrides(callback: Events, events: Iterable[str]) -> bool:
    return any(getattr(type(callback), event) is not getattr(Events, event) for event in events)


def method_of(trainer: Trainer, name: str) -> Call:
    """Return the method that the Trainer would have without the hooks."""
    found = getattr(trainer, name)
    return found.__wrapped__ if isinstance(found, _Wrapper) else found


def is_stock(trainer: Trainer, method: str) -> bool:
    """Return whether the method is Trainer's own, neither overridden nor wrapped by the user."""
    found = method_of(trainer, method)
    return getattr(found, "__func__", None) is getattr(Trainer, method) and is_known(found)


def _build_loader(
    split: str, trainer: Trainer, subscribers: list[Events], build: Call, /, *args: Any, **kwargs: Any
) -> Any:
    loader = build(*args, **kwargs)
    for subscriber in subscribers:
        subscriber._on_loader(trainer, loader, split)
    return loader


def _evaluate(
    trainer: Trainer, subscribers: list[Events], evaluate: Call, /, *args: Any, **kwargs: Any
) -> Any:
    hooks = Hooks.of(trainer)
    options = dict(zip(("eval_dataset", "ignore_keys"), args, strict=False)) | kwargs
    # Trainer calls `evaluate` again for each set of a dict.
    for subscriber in subscribers if Phase.EVALUATION not in hooks.phases else ():
        subscriber._before_evaluation(trainer, options)
    with hooks._in_phase(Phase.EVALUATION):
        return evaluate(*args, **kwargs)


def _step(
    phase: Phase, trainer: Trainer, subscribers: list[Events], step: Call, /, *args: Any, **kwargs: Any
) -> Any:
    if phase is Phase.PREDICTION_STEP:
        given = dict(zip(("model", "inputs", "prediction_loss_only"), args, strict=False)) | kwargs
        phase = Phase.LOSS_ONLY_STEP if given.get("prediction_loss_only") else phase
        for subscriber in subscribers:
            subscriber._on_drawn(trainer, given.get("inputs"), False)
        for subscriber in subscribers:
            subscriber._on_prediction_batch(trainer, given.get("inputs"))
    with Hooks.of(trainer)._in_phase(phase), ExitStack() as contexts:
        for subscriber in subscribers:
            contexts.enter_context(subscriber._around_step(trainer))
        return step(*args, **kwargs)


def _evaluation_loop(
    trainer: Trainer, subscribers: list[Events], loop: Call, /, dataloader: Any, *args: Any, **kwargs: Any
) -> Any:
    prefix = kwargs.get("metric_key_prefix", "eval")
    for subscriber in subscribers:
        subscriber._on_evaluation_begin(trainer, dataloader, prefix)
    if _needs_lockstep(subscribers):
        dataloader = FirstPassInLockstep(dataloader, _lockstep(trainer, subscribers, dataloader))
    output = loop(dataloader, *args, **kwargs)
    for subscriber in subscribers:
        subscriber._on_evaluation_end(trainer, prefix, getattr(output, "num_samples", None) or 0)
    logs = {f"{prefix}_{k}": v for each in subscribers for k, v in each._evaluation_logs(trainer).items()}
    if logs and isinstance(output.metrics, dict):
        added = {key: value for key, value in logs.items() if key not in output.metrics}
        Hooks.of(trainer).notes[_ADDED_METRICS] = list(added)
        # These go first, since the notebook's table takes the last key that ends in _loss for the loss.
        output = output._replace(metrics=added | output.metrics)
    return output


def _fetch(
    trainer: Trainer,
    subscribers: list[Events],
    fetch: Call,
    /,
    epoch_iterator: Iterator[Any],
    num_batches: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    began = perf_counter()
    epoch_iterator = timed = LoadedBatches(trainer, epoch_iterator)
    # A subclass's own method might take fewer batches than were drawn for it.
    if _needs_lockstep(subscribers) and type(trainer).get_batch_samples is Trainer.get_batch_samples:
        lockstep = _lockstep(trainer, subscribers, trainer.callback_handler.train_dataloader)
        epoch_iterator = iter(lockstep.one_step(epoch_iterator, num_batches))
    fetched = fetch(epoch_iterator, num_batches, *args, **kwargs)
    for subscriber, batch in product(subscribers, fetched[0]):
        subscriber._on_drawn(trainer, batch, True)
    for subscriber in subscribers:
        subscriber._on_batches(trainer, fetched[0], began, timed.seconds)
    return fetched


def _needs_lockstep(subscribers: list[Events]) -> bool:
    return is_distributed() and any(subscriber._loader_errors for subscriber in subscribers)


def _lockstep(trainer: Trainer, subscribers: list[Events], loader: Any) -> Lockstep:
    return Lockstep(loader, trainer.args, tuple(kind for each in subscribers for kind in each._loader_errors))


def _compute_loss(
    trainer: Trainer, subscribers: list[Events], compute: Call, /, *args: Any, **kwargs: Any
) -> Any:
    given = dict(zip(("model", "inputs", "return_outputs"), args, strict=False)) | kwargs
    model, inputs = given.get("model"), given.get("inputs")
    inputs = dict(inputs) if isinstance(inputs, Mapping) else {}  # compute_loss may pop the labels
    Hooks.of(trainer).notes.pop(SupervisedTokens, None)  # of a pass outside compute_loss
    with ExitStack() as contexts:
        if isinstance(model, torch.nn.Module):
            for subscriber in subscribers:
                contexts.enter_context(
                    subscriber._around_loss(trainer, model, bool(given.get("return_outputs")))
                )
        watchers = [watcher for subscriber in subscribers if (watcher := subscriber._loss_watcher(trainer))]
        outputs = contexts.enter_context(_outputs_of(model)) if watchers else []
        result = compute(*args, **kwargs)
    loss = result[0] if isinstance(result, tuple) else result
    items, supervised = given.get("num_items_in_batch"), Hooks.of(trainer).notes.pop(SupervisedTokens, None)
    for watcher in watchers if isinstance(loss, torch.Tensor) else ():
        watcher(Batch(inputs, outputs[0] if outputs else None, loss, items, supervised))
    return result


@contextmanager
def _outputs_of(model: Any) -> Iterator[list[Any]]:
    outputs: list[Any] = []
    # `model` is the outermost wrapper, whose hooks run outside torch.compile's graph and DataParallel's
    # threads. Only after model.compile() would a hook be traced, and change the graph.
    is_plain = isinstance(model, torch.nn.Module) and not isinstance(model, torch.jit.ScriptModule)
    if is_plain and model._compiled_call_impl is None:
        # A copy that the loss makes of the model keeps the hook, which must then hold on to nothing.
        receivers = [outputs]

        def keep(_model: object, _args: object, output: Any) -> None:
            for receiver in receivers:
                receiver.append(output)

        with model.register_forward_hook(keep):
            try:
                yield outputs
            finally:
                receivers.clear()
    else:
        yield outputs


def _log_evaluate_save(
    trainer: Trainer, subscribers: list[Events], act: Call, /, *args: Any, **kwargs: Any
) -> Any:
    for subscriber in subscribers:
        subscriber._before_logging(trainer)
    # This log comes on every rank, unlike a user's own, so the subscribers may use collectives for it.
    if trainer.control.should_log and trainer.state.global_step > trainer._globalstep_last_logged:
        added, notes = [(each, each._training_logs(trainer)) for each in subscribers], Hooks.of(trainer).notes
        notes[_WAITING_LOGS] = {key: value for _, logs in added for key, value in logs.items()}
        notes[_UNPRINTED] = {key for each, logs in added if each._logs_off_console for key in logs}
    return act(*args, **kwargs)


def _log(
    trainer: Trainer, _: list[Events], log: Call, /, logs: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    notes = Hooks.of(trainer).notes
    if "loss" in logs:
        logs.update({key: value for key, value in notes.pop(_WAITING_LOGS, {}).items() if key not in logs})
    with off_console(trainer, notes.pop(_UNPRINTED, ()) if "loss" in logs else ()):
        result = log(logs, *args, **kwargs)
    # `evaluate()` returns this dict, and a search's default objective is the sum of its scores.
    if trainer.state.is_hyper_param_search and trainer.compute_objective is default_compute_objective:
        for key in set(notes.get(_ADDED_METRICS, ())) - {best_metric_key(trainer)}:
            logs.pop(key, None)
    return result


def _save(trainer: Trainer, subscribers: list[Events], save: Call, /, *args: Any, **kwargs: Any) -> Any:
    for subscriber in subscribers:
        subscriber._before_checkpoint(trainer)
    return save(*args, **kwargs)


def _add_callback(trainer: Trainer, subscribers: list[Events], add: Call, /, callback: Any) -> Any:
    for subscriber in subscribers:
        subscriber._before_adding(trainer, callback if isinstance(callback, type) else type(callback))
    return add(callback)


def _train(trainer: Trainer, _: list[Events], loop: Call, /, *args: Any, **kwargs: Any) -> Any:
    hooks = Hooks.of(trainer)
    # Of the two loops, the outer one tells of an error, to whoever subscribes by then.
    is_outer, hooks.is_in_loop = not hooks.is_in_loop, True
    try:
        return loop(*args, **kwargs)
    except BaseException as error:
        for subscriber in hooks._subscribers("_run_epoch") if is_outer else ():
            subscriber._on_train_error(trainer, error)
        raise
    finally:
        hooks.is_in_loop = not is_outer


# Each method of Trainer, what runs in its place, and the events that need it.
_METHODS: dict[str, tuple[Call, *tuple[str, ...]]] = {
    "get_train_dataloader": (partial(_build_loader, "train"), "_on_loader"),
    "get_eval_dataloader": (partial(_build_loader, "eval"), "_on_loader"),
    "get_test_dataloader": (partial(_build_loader, "test"), "_on_loader"),
    "evaluate": (_evaluate, "_before_evaluation"),
    "training_step": (partial(_step, Phase.TRAINING_STEP), "_around_step"),
    "prediction_step": (
        partial(_step, Phase.PREDICTION_STEP),
        "_around_step",
        "_on_drawn",
        "_on_prediction_batch",
    ),
    "compute_ref_log_probs": (partial(_step, Phase.REFERENCE_STEP), "_around_step"),
    "evaluation_loop": (
        _evaluation_loop,
        "_on_evaluation_begin",
        "_on_evaluation_end",
        "_evaluation_logs",
        "_loader_errors",
    ),
    "get_batch_samples": (_fetch, "_on_drawn", "_on_batches", "_loader_errors", "_reads_batches_on_host"),
    "compute_loss": (_compute_loss, "_around_loss", "_loss_watcher"),
    "_maybe_log_save_evaluate": (_log_evaluate_save, "_before_logging", "_training_logs"),
    "log": (_log, "_training_logs", "_evaluation_logs"),
    "_save_checkpoint": (_save, "_before_checkpoint"),
    "add_callback": (_add_callback, "_before_adding"),
    "_inner_training_loop": (_train, "_on_train_error"),
    # A callback that is added later first meets its Trainer inside that loop. Version 4 lacks this method.
    "_run_epoch": (_train, "_on_train_error"),
}
