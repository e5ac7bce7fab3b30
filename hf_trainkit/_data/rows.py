"""Reading the rows of any kind of dataset. All but `stored_blocks` run the user's code: use `untouched`."""

import copy
import random
import time
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, closing
from itertools import islice
from typing import Any

import datasets
import pyarrow as pa
import torch

from hf_trainkit._data.snapshot import CannotUndo
from hf_trainkit._data.untouched import untouched

_BLOCK_ROWS = 64
_STORED_BLOCK_ROWS = 4096


def is_stream(dataset: object) -> bool:
    streams = torch.utils.data.IterableDataset | datasets.IterableDataset
    return isinstance(dataset, streams) or not isinstance(dataset, Sized)


def reading(dataset: object, device: torch.device) -> AbstractContextManager[None]:
    """As `untouched`, for code that only reads rows. Reading a list runs no code, so none of it is saved."""
    return untouched(*[] if type(dataset) in (list, tuple) else [dataset], device=device)


def row_blocks(dataset: Any, indices: range, seconds: float) -> Iterator[list[Any]]:
    """Yield rows until the time is up: a dataset that decodes on demand may take as long as training."""
    deadline, size = time.monotonic() + seconds, 1
    while indices and time.monotonic() < deadline:
        yield [dataset[index] for index in indices[:size]]
        # Blocks start small, to see early that rows are slow or of no use.
        indices, size = indices[size:], min(2 * size, _BLOCK_ROWS)


def stored_blocks(
    dataset: datasets.Dataset, columns: Sequence[str], indices: range, seconds: float
) -> Iterator[pa.Table]:
    """Yield what is stored, past any transform, in blocks that grow while they stay small in memory."""
    view = copy.copy(dataset)  # `with_format` would copy the transform, and all that it holds
    view.set_format("arrow", columns=list(columns))
    deadline, size = time.monotonic() + seconds, 1
    while indices and time.monotonic() < deadline:
        block, indices = indices[:size], indices[size:]
        yield (table := view[block.start : block.stop] if block.step == 1 else view[list(block)])
        size = min(4 * size, _STORED_BLOCK_ROWS) if table.nbytes < 2**20 else size


def fixed_sample(dataset: Any, size: int, device: torch.device) -> Any:
    """Return a dataset with a length, the same on every rank and after a resume, or raise CannotUndo."""
    if (
        isinstance(dataset, Mapping)
        and dataset
        and all(isinstance(part, datasets.Dataset) for part in dataset.values())
    ):
        share = max(size // len(dataset), 1)  # sentence-transformers trains on several sets
        return datasets.DatasetDict(
            {name: fixed_sample(part, share, device) for name, part in dataset.items()}
        )
    if isinstance(dataset, datasets.IterableDataset):
        # Closing waits for the threads that read ahead in an interleaved stream.
        with untouched(dataset, device=device), closing(row for row in dataset) as stream:
            return copy.deepcopy(list(islice(stream, size)))
    if is_stream(dataset):
        raise CannotUndo("reading this stream could use up training rows")
    rows = sorted(random.Random(0).sample(range(len(dataset)), min(size, len(dataset))))
    if isinstance(dataset, datasets.Dataset):
        return dataset.select(rows, keep_in_memory=True)
    if type(dataset) in (list, tuple):
        return [dataset[row] for row in rows]
    return torch.utils.data.Subset(dataset, rows)
