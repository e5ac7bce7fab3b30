"""The one way into a Trainer: an object that wraps a few methods of that instance, and tells subscribers.

The Trainer's class, model, datasets and collator stay as they are. Only the methods that some subscriber
needs are wrapped, and they are put back once the last one has left the Trainer's callbacks.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, SupportsIndex

from transformers import Trainer

from hf_trainkit._trainer.events import Events, Phase, callbacks_of
from hf_trainkit._trainer.known import is_known
from hf_trainkit._trainer.stand_ins import METHODS, Call

_HOME = "_trainkit_hooks"
# `copy` and `pickle` look this up on the instance, which lets a copy get hooks of its own.
_REDUCE = "__reduce_ex__"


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

    def attach(self) -> None:
        """Wrap what the subscribers need. Call it again at any time: the user may have wrapped ours since."""
        self._wrap(name for name in METHODS if hasattr(self.trainer, name) and self.subscribers(name))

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
        for name in METHODS:
            if isinstance(wrapper := attributes.get(name), _Wrapper):
                del attributes[name]
                if wrapper.shadowed is not None:
                    attributes[name] = wrapper.shadowed

    def subscribers(self, method: str) -> list[Events]:
        ours = (each for each in callbacks_of(self.trainer) if isinstance(each, Events))
        return [each for each in ours if overrides(each, METHODS[method][1:])]

    def _call(self, wrapper: "_Wrapper", *args: Any, **kwargs: Any) -> Any:
        trainer, inner, name = self.trainer, wrapper.__wrapped__, wrapper.__name__
        self._not_yet_called = None
        # Where a wrapper of the user's sits between two of ours, only the outer one acts.
        if self._wrappers.get(name) is wrapper:
            if subscribers := self.subscribers(name):
                return METHODS[name][0](self, trainer, subscribers, inner, *args, **kwargs)
            if not any(map(self.subscribers, METHODS)):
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
