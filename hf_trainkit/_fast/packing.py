"""Where the needed tokens of a padded batch go in one flat run, and in the rows that attention sees."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

# Below this many multiplications for each call, one call on padded rows beats a call for each length.
_LEAST_WORK_PER_CALL = 4_000_000
_SHORT_ROW_STEP, _LONG_ROW_STEP = 32, 128


class Grid(NamedTuple):
    """Rows that attend in one call, each with its needed tokens moved to the left."""

    rows: torch.Tensor  # (rows,) their places in the batch
    columns: torch.Tensor  # (rows, width) each token's place in its row of the batch
    is_token: torch.Tensor | None  # (rows, width), or None if the rows are equally long


class Packing(NamedTuple):
    """Either each grid is a stretch of the flat run, or `slots` places the run in the only grid."""

    shape: tuple[int, int]  # the batch's
    places: torch.Tensor  # each flat token's place in the flattened batch
    grids: tuple[Grid, ...]
    slots: torch.Tensor | None
    filler: float = 0.0  # the size of what stands in for the skipped tokens

    def pack(self, padded: torch.Tensor) -> torch.Tensor:
        """(rows or 1, length, ...) -> (1, tokens, ...)"""
        whole = padded.expand(*self.shape, *padded.shape[2:])
        return whole.flatten(0, 1).index_select(0, self.places)[None]

    def unpack(self, flat: torch.Tensor) -> torch.Tensor:
        """(1, tokens, ...) -> (rows, length, ...)"""
        rows, length = self.shape
        return spread(flat.squeeze(0), self.places, rows * length, self.filler).unflatten(0, (rows, length))


def spread(values: torch.Tensor, places: torch.Tensor, size: int, filler: float = 0.0) -> torch.Tensor:
    """The backward pass of `index_copy` is one `index_select`, where that of `[]` would sort."""
    empty = values.new_zeros(size, *values.shape[1:])
    if filler:  # A wave, since a normalisation would take a constant out again.
        width = values.shape[-1]
        empty += filler * torch.linspace(1, filler * width, width, device=values.device).sin()
    return empty.index_copy_(0, places, values)


def bucket(count: int) -> int:
    """Round up to one of eight sizes between two powers of two, so that a run meets few shapes."""
    step = max(2 ** (count.bit_length() - 4), 64)
    return count + -count % step


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.to(device, non_blocking=device.type == "cuda")


def plan_packing(
    needed: torch.Tensor, hidden_size: int, device: torch.device, round_up: Callable[[int], int] | None
) -> Packing:
    """`needed` is on the CPU, so nothing here waits for the device. With `round_up`, shapes are few."""
    shape = (len(needed), needed.shape[1])
    lengths = needed.sum(1)
    # Each row's needed columns in order, and then the others.
    columns = (~needed).argsort(dim=1, stable=True)
    distinct, longest = lengths[lengths > 0].unique().tolist(), int(lengths.max())
    work = len(needed) * longest**2 * hidden_size
    if not round_up and (len(distinct) == 1 or work >= _LEAST_WORK_PER_CALL * len(distinct)):
        groups = [((lengths == length).nonzero()[:, 0], length) for length in distinct]
        grids = tuple(Grid(rows, columns[rows, :length], None) for rows, length in groups)
        places = torch.cat([(grid.rows[:, None] * shape[1] + grid.columns).flatten() for grid in grids])
        return Packing(shape, places, grids, None)

    width, count = longest, int(lengths.sum())
    if round_up:
        width += -longest % (_SHORT_ROW_STEP if longest <= _LONG_ROW_STEP else _LONG_ROW_STEP)
        count = min(round_up(count), len(needed) * min(width, shape[1]))
    is_token = torch.arange(width) < lengths[:, None]
    # Skipped tokens fill the run up to its bucket. Attention hides them, and nothing reads their results.
    places, slots = ((~flags).flatten().argsort(stable=True)[:count] for flags in (needed, is_token))
    columns = functional.pad(columns, (0, width - shape[1]))
    # A spare slot attends as its row's last token does: some kernels give NaN for one that sees nothing.
    columns = columns.where(is_token, columns.gather(1, (lengths[:, None] - 1).clamp(min=0)))
    grid = Grid(*(to_device(part, device) for part in (torch.arange(len(needed)), columns, is_token)))
    return Packing(shape, to_device(places, device), (grid,), to_device(slots, device))
