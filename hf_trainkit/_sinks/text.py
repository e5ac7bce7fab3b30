"""Where a callback that draws no curves puts its text."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from transformers import Trainer
from transformers.integrations import TensorBoardCallback

from hf_trainkit._history.points import TRAIN
from hf_trainkit._sinks.event_files import AppendingWriter, is_remote
from hf_trainkit._sinks.tensorboard import TensorBoardSink
from hf_trainkit._trainer.events import callbacks_of
from hf_trainkit._trainer.versions import chosen_logging_dir

# Trainer's push_to_hub uploads all of the output folder but the names that start with an underscore.
PRIVATE_FOLDER = "_sample_replies"


class OwnsTensorBoard:
    """A callback whose TensorBoard run the others may write to."""

    def _tensorboard(self, trainer: Trainer) -> TensorBoardSink:
        raise NotImplementedError


@contextmanager
def tensorboard_for_text(trainer: Trainer, *, is_private: bool = False) -> Iterator[TensorBoardSink]:
    """Yield the run's curves if a callback draws them, and else `<output_dir>/runs/notes`.

    Private text goes to PRIVATE_FOLDER instead wherever that place is remote or would be pushed to the Hub.
    """
    output_dir, callbacks = str(trainer.args.output_dir), callbacks_of(trainer)
    owner = next((each for each in callbacks if isinstance(each, OwnsTensorBoard)), None)
    stock = next((each.tb_writer for each in callbacks if isinstance(each, TensorBoardCallback)), None)
    sink = owner._tensorboard(trainer) if owner else stock and TensorBoardSink("", "", {TRAIN: stock})
    notes = os.path.join(chosen_logging_dir(trainer.args) or os.path.join(output_dir, "runs"), "notes")
    if is_private and _may_be_uploaded(sink.text_folder if sink else notes, output_dir):
        sink, notes = None, os.path.join(output_dir, PRIVATE_FOLDER)
    with ExitStack() as stack:
        yield sink or TensorBoardSink("", "", {TRAIN: stack.enter_context(closing(AppendingWriter(notes)))})


def _may_be_uploaded(folder: str, output_dir: str) -> bool:
    return is_remote(folder) or Path(folder).resolve().is_relative_to(Path(output_dir).resolve())
