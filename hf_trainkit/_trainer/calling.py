"""Reaching the Trainer that a callback belongs to.

Trainer hands a callback neither itself, nor its eval sets, nor its collator, but it is on the call
stack in every event. This is the only module that looks there.
"""

import inspect

from transformers import Trainer


def calling_trainer(member: object) -> Trainer | None:
    """Return the nearest Trainer on the stack that has `member` as a callback or as its collator.

    Do not keep the result: a callback that holds its Trainer keeps the model alive and cannot be pickled.
    """
    frame = inspect.currentframe()
    while frame is not None:
        # Reading f_locals copies them, so skip the frames that cannot be methods.
        if frame.f_code.co_varnames[:1] == ("self",):
            candidate = frame.f_locals.get("self")
            if isinstance(candidate, Trainer) and _has_member(candidate, member):
                return candidate
        frame = frame.f_back
    return None


def _has_member(trainer: Trainer, member: object) -> bool:
    callbacks = getattr(getattr(trainer, "callback_handler", None), "callbacks", ())
    return any(member is known for known in (*callbacks, getattr(trainer, "data_collator", None)))
