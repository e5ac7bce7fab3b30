"""The only module that looks at the call stack.

Trainer hands a callback neither itself nor its data, but it is on the stack in every event.
"""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from transformers import Trainer


class RunningCall(NamedTuple):
    name: str
    is_stock: bool  # whether the code is Trainer's own
    arguments: dict[str, Any]


def running_trainers() -> Iterator[Trainer]:
    """Yield the Trainers whose methods are under way, the nearest first."""
    owners = (frame.f_locals.get("self") for frame in _method_frames())
    return (owner for owner in owners if isinstance(owner, Trainer))


def running_calls(trainer: Trainer) -> Iterator[RunningCall]:
    """Yield the calls of this Trainer's methods that are under way, the nearest first."""
    for frame in _method_frames():
        if frame.f_locals.get("self") is trainer:
            is_stock = frame.f_globals.get("__name__") == Trainer.__module__
            yield RunningCall(frame.f_code.co_name, is_stock, dict(frame.f_locals))


def running_call(trainer: Trainer, method: str) -> dict[str, Any]:
    """Return the arguments of the call of `trainer.<method>` that is under way, or none."""
    for frame in _method_frames():
        if frame.f_code.co_name == method and frame.f_locals.get("self") is trainer:
            return dict(frame.f_locals)
    return {}


def _method_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        # Reading f_locals copies them, so skip the frames that cannot be methods.
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame
        frame = frame.f_back


def is_train_call(frame: FrameType, trainer: Trainer | None) -> bool:
    return frame.f_code.co_name == "train" and frame.f_locals.get("self", frame) is trainer
