"""Reaching the Trainer that a callback belongs to.

Trainer hands a callback neither itself, nor its eval sets, nor its collator, but it is on the call
stack in every event. This is the only module that looks there.
"""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any, TypeVar

from transformers import Trainer

T = TypeVar("T")


def calling_trainer(member: object) -> Trainer | None:
    """Return the nearest Trainer on the stack that has `member` as a callback or as its collator.

    Do not keep the result: a callback that holds its Trainer keeps the model alive and cannot be pickled.
    """
    return next((trainer for trainer in _running_trainers() if _has_member(trainer, member)), None)


def nearest_trainer() -> Trainer | None:
    return next(_running_trainers(), None)


def fellow_callback(member: object, kind: type[T]) -> T | None:
    """Return the callback of this kind in the same Trainer as `member`."""
    trainer = calling_trainer(member)
    callbacks = trainer.callback_handler.callbacks if trainer else ()
    return next((callback for callback in callbacks if isinstance(callback, kind)), None)


def running_argument(trainer: Trainer, method: str, name: str) -> Any:
    """Return an argument of the call of `trainer.<method>` that is under way, or None."""
    for frame in _method_frames():
        if frame.f_code.co_name == method and frame.f_locals.get("self") is trainer:
            return frame.f_locals.get(name)
    return None


def _running_trainers() -> Iterator[Trainer]:
    owners = (frame.f_locals.get("self") for frame in _method_frames())
    return (owner for owner in owners if isinstance(owner, Trainer))


def _method_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        # Reading f_locals copies them, so skip the frames that cannot be methods.
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame
        frame = frame.f_back


def _has_member(trainer: Trainer, member: object) -> bool:
    callbacks = getattr(getattr(trainer, "callback_handler", None), "callbacks", ())
    return any(member is known for known in (*callbacks, getattr(trainer, "data_collator", None)))
