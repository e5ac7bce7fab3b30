"""Adding a callback to whichever Trainer runs a model, for a collator, which no Trainer ever calls back."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn
from transformers import Trainer

from hf_trainkit._trainer.events import callbacks_of
from hf_trainkit._trainer.hooks import Hooks
from hf_trainkit._trainer.subscriber import Subscriber, running_trainers


def join_trainers_of(model: nn.Module, kind: type[Subscriber], is_wanted: Callable[[Trainer], bool]) -> None:
    """Trainer sets the model's mode before every step, on every rank and outside any compiled graph."""

    def train(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        trainer = next(running_trainers(), None)
        callbacks = callbacks_of(trainer) if trainer else []
        if trainer and callbacks and is_wanted(trainer) and not any(isinstance(c, kind) for c in callbacks):
            # A new list, since the handler may be looping over the old one.
            trainer.callback_handler.callbacks = [*callbacks, kind()]
            Hooks.of(trainer).attach()
        return type(self).train(self, *args, **kwargs)

    # As a method, it follows a copy of the model, and a pickle holds only its name.
    vars(model).setdefault("train", MethodType(train, model))
