"""Faults that one callback has warned of, kept with the Trainer so that the health check can record them."""

from typing import NamedTuple

from transformers import Trainer

from hf_trainkit._trainer.events import callbacks_of
from hf_trainkit._trainer.hooks import Hooks


class Notice(NamedTuple):
    code: str  # one of the health check's
    evidence: str
    fix: str


def notices_of(trainer: Trainer) -> list[Notice]:
    """Return the live list, to which a callback adds and from which the health check takes."""
    return Hooks.of(trainer).notes.setdefault(Notice, [])


def has_notices(trainer: Trainer) -> bool:
    """Return whether one of the Trainer's callbacks hands its warnings over."""
    return any(getattr(callback, "_gives_notices", False) for callback in callbacks_of(trainer))
