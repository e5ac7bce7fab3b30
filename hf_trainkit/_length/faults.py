"""The checks: which rows of a block of columns the model cannot take, or cannot learn from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from hf_trainkit._length.columns import Column, per_row
from hf_trainkit._length.rules import LABEL_COLUMNS, Rules
from hf_trainkit._trainer.labels import IGNORED


class FaultKind(Enum):
    LONG_INPUTS = auto()
    LONG_LABELS = auto()
    PADDED_INPUTS = auto()  # too long only with their padding
    PADDED_LABELS = auto()
    TOKEN_ID = auto()
    TOKEN_TYPE = auto()
    LABEL_ID = auto()
    CLASS_LABEL = auto()
    UNSUPERVISED = auto()
    END_IS_PAD = auto()
    UNSEEN = auto()  # a batch in which the guard finds no tokens

    @property
    def side(self) -> str | None:
        """Which limit is passed, for the kinds that are about length."""
        return _SIDES.get(self)


_SIDES = {
    FaultKind.LONG_INPUTS: "inputs",
    FaultKind.PADDED_INPUTS: "inputs",
    FaultKind.LONG_LABELS: "labels",
    FaultKind.PADDED_LABELS: "labels",
}


class Offenders(NamedTuple):
    kind: FaultKind
    rows: np.ndarray
    values: np.ndarray  # each row's length, or its id or label that is out of range


@dataclass(frozen=True)
class Fault:
    """`count` of `total` rows have it. `row` is the worst one's index in a dataset, and None in a batch."""

    kind: FaultKind
    count: int
    total: int
    worst: int
    row: int | None = None

    @classmethod
    def of(cls, found: Offenders, total: int, *, in_batch: bool = False) -> "Fault":
        worst = int(np.abs(found.values).argmax())
        row = None if in_batch else int(found.rows[worst])
        return cls(found.kind, len(found.rows), total, int(found.values[worst]), row)

    def is_error(self, rules: Rules) -> bool:
        if side := self.kind.side:
            return rules.limit(side).hard
        if self.kind is FaultKind.CLASS_LABEL:
            return not rules.own_loss  # which may give labels a meaning of its own
        return self.kind in (FaultKind.TOKEN_ID, FaultKind.TOKEN_TYPE, FaultKind.LABEL_ID)


def find_offenders(block: Mapping[str, Column], rules: Rules) -> list[Offenders]:
    labels = next((block[name] for name in LABEL_COLUMNS if name in block), None)
    found = [*_long_inputs(block, rules), *_long_labels(block, labels, rules)]
    if (ids := block.get("input_ids")) and rules.vocabulary:
        # Images and sounds stand in the text as ids that no table holds, in some models as negative ones.
        size = max([rules.vocabulary, *(token + 1 for token in rules.placeholders)])
        found += _out_of_range(FaultKind.TOKEN_ID, ids, size, negatives=rules.multimodal)
    if (types := block.get("token_type_ids")) and rules.token_types:
        found += _out_of_range(FaultKind.TOKEN_TYPE, types, rules.token_types, negatives=False)
    if labels and labels.values is not None:
        if rules.classes:
            found += _out_of_range(FaultKind.CLASS_LABEL, labels, rules.classes, negatives=False)
        elif rules.label_vocabulary and not rules.placeholders and _is_flat(labels):
            found += _out_of_range(FaultKind.LABEL_ID, labels, rules.label_vocabulary, negatives=True)
        if labels.lengths is not None and rules.labels_every_row:
            highest = per_row(np.maximum, labels.values, labels.offsets, IGNORED)
            found.append(_where(FaultKind.UNSUPERVISED, highest == IGNORED, highest))
    return [offenders for offenders in found if len(offenders.rows)]


def masks_end_token(batch: Mapping[str, Column], rules: Rules) -> bool:
    """Return whether a collated batch shows end tokens that were taken for padding.

    ids     Hi there <eos> <eos>
    labels  Hi there   -     -      the first <eos> was the text's own
    """
    ids, labels, mask = batch.get("input_ids"), batch.get("labels"), batch.get("attention_mask")
    if not ids or not labels or ids.values is None or labels.values is None or ids.lengths is None:
        return False
    if not np.array_equal(ids.offsets, labels.offsets) or (labels.values == rules.end_that_pads).any():
        return False
    lost = np.zeros(len(ids.values), bool)
    lost[1:] = (ids.values[1:] == rules.end_that_pads) & (labels.values[:-1] != IGNORED)
    lost[ids.offsets[:-1][ids.lengths > 0]] = False
    attended = mask.values if mask else None
    if attended is not None and len(attended) == len(lost) and attended[lost].any():
        return True
    # Otherwise they might be padding, unless the longest row, which has none, ends in one too.
    return bool(
        lost.any() and lost[ids.offsets[1:] - 1].any() and per_row(np.maximum, lost, ids.offsets).all()
    )


def _long_inputs(block: Mapping[str, Column], rules: Rules) -> Iterator[Offenders]:
    ids, limit = block.get("input_ids"), rules.inputs.tokens
    if not ids or ids.lengths is None or limit is None or ids.lengths.max(initial=0) <= limit:
        return
    lengths = _longest_packed(block, ids, rules) if rules.reads_positions else ids.lengths
    real, mask = lengths, block.get("attention_mask")
    if mask and mask.values is not None and _is_flat(ids) and np.array_equal(mask.offsets, ids.offsets):
        real = np.minimum(lengths, per_row(np.add, mask.values != 0, mask.offsets))
    yield _where(FaultKind.LONG_INPUTS, real > limit, real)
    yield _where(FaultKind.PADDED_INPUTS, (real <= limit) & (lengths > limit), lengths)


def _longest_packed(block: Mapping[str, Column], ids: Column, rules: Rules) -> np.ndarray:
    """Return each row's longest sequence: a packed row is legal at any width if its positions restart."""
    if (packed := block.get("seq_lengths")) and packed.values is not None and packed.lengths is not None:
        return per_row(np.maximum, packed.values, packed.offsets)
    if not (positions := block.get("position_ids")):
        return np.asarray(ids.lengths)
    if positions.values is None:
        return np.zeros(ids.rows, np.int64)  # on a device, so unknown
    highest = per_row(np.maximum, positions.values, positions.offsets)
    # One row of positions may serve the whole batch, and multimodal models have several for each.
    if positions.rows != ids.rows:
        highest = np.full(ids.rows, highest.max())
    return highest + 1 - rules.first_position


def _long_labels(block: Mapping[str, Column], labels: Column | None, rules: Rules) -> Iterator[Offenders]:
    text = labels or block.get("decoder_input_ids")
    limit = rules.decoder.tokens if rules.decoder else None
    if not text or text.lengths is None or limit is None or text.lengths.max(initial=0) <= limit:
        return
    real = text.lengths
    if text.values is not None:
        real = np.minimum(real, per_row(np.add, text.values != IGNORED, text.offsets))
    yield _where(FaultKind.LONG_LABELS, real > limit, real)
    yield _where(FaultKind.PADDED_LABELS, (real <= limit) & (text.lengths > limit), text.lengths)


def _out_of_range(kind: FaultKind, column: Column, size: int, *, negatives: bool) -> list[Offenders]:
    values = column.values
    if values is None or not len(values) or (values.max() < size and (negatives or values.min() >= 0)):
        return []
    if kind is FaultKind.CLASS_LABEL:
        values = np.where(values == IGNORED, 0, values)
    highest = per_row(np.maximum, values, column.offsets)
    lowest = np.zeros_like(highest) if negatives else per_row(np.minimum, values, column.offsets)
    return [_where(kind, (highest >= size) | (lowest < 0), np.where(highest >= size, highest, lowest))]


def _is_flat(column: Column) -> bool:
    """One sequence to a row, unlike multiple choice or the codebooks of a sound model."""
    return column.lengths is not None and np.array_equal(np.diff(column.offsets), column.lengths)


def _where(kind: FaultKind, offends: np.ndarray, values: np.ndarray) -> Offenders:
    rows = np.flatnonzero(offends)
    return Offenders(kind, rows, values[rows])
