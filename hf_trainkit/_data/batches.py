"""Batches like those of training, made on the side."""

import copy
import random
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

import datasets
from transformers import Trainer

from hf_trainkit._data.rows import is_stream, reading
from hf_trainkit._data.snapshot import CannotUndo
from hf_trainkit._data.untouched import untouched
from hf_trainkit._trainer.loaders import keeps_order, used_columns
from hf_trainkit._trainer.swapping import swapped

_SECONDS = 5.0


def is_shuffled(trainer: Trainer) -> bool:
    """Return whether Trainer draws the rows at random, as far as is known."""
    return not is_stream(trainer.train_dataset) and not keeps_order(trainer)


@contextmanager
def side_batches(trainer: Trainer, most_rows: int) -> Iterator[Iterator[Mapping[str, Any]]]:
    """Yield collated training batches, to be used inside the block. Raises CannotUndo on entry.

    Rows that keep their order come in that order, evenly spread where they can be. Others come at random.
    """
    rows, device = trainer.train_dataset, trainer.args.device
    if isinstance(rows, Mapping):
        raise CannotUndo("the Trainer has several training sets")
    if rows is not None and is_stream(rows) and not isinstance(rows, datasets.IterableDataset):
        raise CannotUndo("reading this stream could use up training rows")
    # Trainer remembers the columns for good, and the user may yet change label_names.
    with swapped(trainer, _signature_columns=trainer._signature_columns):
        columns = used_columns(trainer)
    with reading(rows, device), untouched(trainer.data_collator, device=device):
        yield iter(()) if rows is None else _collated(trainer, _rows(trainer, most_rows), columns)


def _rows(trainer: Trainer, most: int) -> Iterator[Any]:
    rows: Any = trainer.train_dataset
    if is_stream(rows):
        return islice(rows, most)
    if keeps_order(trainer):
        return (rows[index] for index in range(0, len(rows), max(-(-len(rows) // most), 1)))
    return (rows[index] for index in random.Random(0).sample(range(len(rows)), min(most, len(rows))))


def _collated(
    trainer: Trainer, rows: Iterator[Any], columns: list[str] | None
) -> Iterator[Mapping[str, Any]]:
    deadline = time.monotonic() + _SECONDS
    while time.monotonic() < deadline and (block := list(islice(rows, trainer.args.train_batch_size))):
        if columns is not None and isinstance(block[0], dict):
            block = [{name: cell for name, cell in row.items() if name in columns} for row in block]
        # A collator may edit the rows that it is given.
        batch = trainer.data_collator(copy.deepcopy(block))
        if not isinstance(batch, Mapping):
            return  # as in GRPO, whose Trainer makes the model's inputs itself
        yield batch
