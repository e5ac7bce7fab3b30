"""Turning a batch of tensors into plain rows."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch

from hf_trainkit._health.setup.evidence import Row


def rows_of(batch: Mapping[str, Any], most: int) -> list[Row]:
    """Return up to `most` rows. Sequences that are packed into one row come apart again."""
    tensors = {name: part for name, part in batch.items() if isinstance(part, torch.Tensor) and part.ndim}

    def column(name: str, ndim: int) -> list[Any] | None:
        part = tensors.get(name)
        fits = part is not None and part.ndim == ndim and not part.is_complex()
        return part[:most].tolist() if part is not None and fits else None

    has_tokens = "labels" in tensors and tensors["labels"].dtype in (torch.int64, torch.int32)
    ids, labels = column("input_ids", 2), column("labels", 2) if has_tokens else None
    starts, ends = column("start_positions", 1), column("end_positions", 1)
    columns: tuple[list[Any] | None, ...] = (
        ids,
        column("attention_mask", 2) if ids else None,
        labels,
        list(zip(starts, ends, strict=True)) if starts and ends else None,
        None if labels else column("labels", 1) or column("labels", 2),
        column("position_ids", 2),
    )
    rows: list[Row] = []
    for index in range(len(ids or labels or columns[4] or ())):
        own, mask, targets, span, target, places = (
            part[index] if part and index < len(part) else None for part in columns
        )
        rows += _unpacked(Row(own or [], mask, targets, span, target), places)
    return rows[:most]


def classes_of(batch: Mapping[str, Any]) -> list[int]:
    labels = batch.get("labels")
    is_classes = isinstance(labels, torch.Tensor) and labels.ndim == 1 and not labels.is_floating_point()
    return [label for label in batch["labels"].tolist() if label >= 0] if is_classes else []


def _unpacked(row: Row, positions: list[int] | None) -> list[Row]:
    if not positions or row.mask is not None or not len(positions) == len(row.ids) == len(row.labels or ()):
        return [row]
    starts = [index for index, (one, other) in enumerate(pairwise(positions), start=1) if other < one]
    parts = (slice(*ends) for ends in pairwise([0, *starts, len(positions)]))
    # Padding at the end of a packed row has positions of 0 throughout.
    kept = (part for part in parts if any(positions[part]) or not starts)
    return [Row(row.ids[part], None, (row.labels or [])[part]) for part in kept]
