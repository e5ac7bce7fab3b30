"""Arrow batches, Python rows and collated tensors in one form, so that one set of checks serves them all."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from hf_trainkit._length.rules import LABEL_COLUMNS

CHECKED_COLUMNS = (
    "input_ids",
    "attention_mask",
    "token_type_ids",
    "position_ids",
    "seq_lengths",
    "decoder_input_ids",
    *LABEL_COLUMNS,
)


class Column(NamedTuple):
    """Many rows laid end to end.

    rows     [5 6 7] [8] [9 9]
    values    5 6 7   8   9 9     None unless they are integers in host memory
    offsets   0       3   4    6
    lengths   3       1   2       of a row's longest sequence (it may hold several); None for scalars
    """

    values: np.ndarray | None
    offsets: np.ndarray
    lengths: np.ndarray | None

    @property
    def rows(self) -> int:
        return len(self.offsets) - 1


def per_row(reduction: np.ufunc, values: np.ndarray, offsets: np.ndarray, empty: int = 0) -> np.ndarray:
    """Return each row's maximum, minimum or sum."""
    result = np.full(len(offsets) - 1, empty, np.int64)
    filled = offsets[1:] > offsets[:-1]
    if len(values):
        result[filled] = reduction.reduceat(values, offsets[:-1][filled])
    return result


def from_arrow(array: pa.Array) -> Column:
    """Copies no token: the values are a view of the table."""
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if isinstance(array, pa.FixedSizeListArray):
        array = array.cast(pa.large_list(array.type.value_type))
    if not isinstance(array, pa.ListArray | pa.LargeListArray):
        values = None
        if pa.types.is_integer(array.type):
            values = (array.fill_null(0) if array.null_count else array).to_numpy()
        return Column(values, np.arange(len(array) + 1), None)
    offsets = array.offsets.to_numpy()
    items = array.values[int(offsets[0]) : int(offsets[-1])]
    offsets = offsets - offsets[0]
    if pa.types.is_integer(items.type) and not items.null_count:
        return Column(items.to_numpy(), offsets, np.diff(offsets))
    return _nested(from_arrow(items), offsets)


def from_rows(rows: Sequence[Any]) -> Column:
    """Takes one column's cells: numbers, lists, arrays or tensors, nested to any depth."""
    if not all(is_sequence(row) for row in rows):
        return _scalars(rows)
    offsets = np.cumsum([0, *map(len, rows)])
    filled = [row for row in rows if len(row)]
    if filled and is_sequence(filled[0][0]):
        return _nested(from_rows([item for row in filled for item in row]), offsets)
    pieces = [_host_integers(row) for row in filled]
    readable = [piece for piece in pieces if piece is not None]
    values = np.concatenate(readable or [np.empty(0, np.int64)]) if len(readable) == len(pieces) else None
    return Column(values, offsets, np.diff(offsets))


def from_batch(batch: Mapping[str, Any]) -> dict[str, Column]:
    """Of a tensor on a device only the shape is read, since reading values would wait for the device."""
    columns = {}
    for name in CHECKED_COLUMNS:
        cells = batch.get(name)
        if isinstance(cells, torch.Tensor | np.ndarray):
            if cells.ndim and len(cells):
                columns[name] = _from_array(cells)
        elif isinstance(cells, list | tuple):
            columns[name] = from_rows(cells)
    embeddings = batch.get("inputs_embeds")
    if "input_ids" not in columns and isinstance(embeddings, torch.Tensor) and embeddings.ndim == 3:
        columns["input_ids"] = _from_array(embeddings[..., 0])
    return columns


def is_sequence(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0


def _from_array(cells: Any) -> Column:
    rows, values = len(cells), _host_integers(cells)
    size = cells.numel() if isinstance(cells, torch.Tensor) else cells.size
    return Column(
        None if values is None else values.ravel(),
        np.arange(rows + 1) * (size // rows),
        np.full(rows, cells.shape[-1]) if cells.ndim > 1 else None,
    )


def _nested(items: Column, offsets: np.ndarray) -> Column:
    lengths = np.diff(offsets) if items.lengths is None else per_row(np.maximum, items.lengths, offsets)
    return Column(items.values, items.offsets[offsets], lengths)


def _scalars(cells: Sequence[Any]) -> Column:
    numbers = [cell.item() if _is_host_scalar(cell) else cell for cell in cells]
    values = np.array(numbers, np.int64) if all(type(number) is int for number in numbers) else None
    return Column(values, np.arange(len(cells) + 1), None)


def _is_host_scalar(cell: Any) -> bool:
    return getattr(cell, "ndim", None) == 0 and getattr(cell, "is_cpu", True)


def _host_integers(cells: Any) -> np.ndarray | None:
    if isinstance(cells, torch.Tensor):
        if not cells.is_cpu or cells.is_floating_point():
            return None
        cells = cells.numpy()
    array = np.asarray(cells)
    return array if array.dtype.kind in "iub" else None
