"""What `report_to="trainkit"` and `hf-trainkit run` put into a Trainer."""

import os
from typing import Any

from transformers import Trainer, TrainerCallback

from hf_trainkit._curves.tensorboard import CombinedTensorBoardCallback
from hf_trainkit._fast.callback import PaddingFreeCallback
from hf_trainkit._recommended.callbacks import recommended_callbacks
from hf_trainkit._recommended.choices import CALLBACK_NAMES, LAUNCHED, PADDING_FREE
from hf_trainkit._trainer.events import callbacks_of
from hf_trainkit._trainer.subscriber import Subscriber


class AutomaticCallback(Subscriber):
    """Adds the recommended callbacks that the Trainer lacks. One that the script adds later replaces ours."""

    def __init__(self) -> None:
        self._added: list[TrainerCallback] = []

    def on_init_end(self, *events: Any, **kwargs: Any) -> None:
        if not (trainer := self._find_trainer()):
            return
        choices = os.environ.get(LAUNCHED, "").split(",")
        left_out = {CALLBACK_NAMES.get(choice.removeprefix("-")) for choice in choices}
        wanted = recommended_callbacks() + [PaddingFreeCallback()] * (PADDING_FREE in choices)
        self._added = [
            ours
            for ours in wanted
            if type(ours).__name__ not in left_out
            and not any(isinstance(theirs, type(ours)) for theirs in callbacks_of(trainer))
        ]
        for ours in self._added:
            if isinstance(ours, CombinedTensorBoardCallback):
                ours._needs_folder = False  # The script runs without one, and cannot be given a log_dir.
        # The handler is looping over this list, so the new ones get this event too.
        callbacks_of(trainer).extend(self._added)

    def _before_adding(self, trainer: Trainer, kind: type[TrainerCallback]) -> None:
        replaced = {id(ours) for ours in self._added if issubclass(kind, type(ours))}
        if replaced:
            # A new list, since the handler may be looping over the old one.
            trainer.callback_handler.callbacks = [
                each for each in callbacks_of(trainer) if id(each) not in replaced
            ]
