"""Turning a dataset's scan into errors and warnings, before the model sees any of it."""

import copy
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import datasets
import numpy as np
import torch

from hf_trainkit._data.rows import reading
from hf_trainkit._data.snapshot import CannotUndo
from hf_trainkit._data.untouched import untouched
from hf_trainkit._length import messages, scan
from hf_trainkit._length.collator import batch_faults
from hf_trainkit._length.faults import Fault, Kind, Offenders
from hf_trainkit._length.rules import LABEL_COLUMNS, Rules
from hf_trainkit._length.truncate import SPAN_COLUMNS, SUPERVISION_MASKS, HarmfulCut, Truncator
from hf_trainkit._log import get_logger
from hf_trainkit._trainer.notices import Notice
from hf_trainkit._trainer.own_inputs import OwnInputs

logger = get_logger(__name__)


@dataclass
class Review:
    split: str
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    kinds: set[Kind] = field(default_factory=set)  # warned of, so that batches need not repeat them
    notices: list[Notice] = field(default_factory=list)  # the warnings that are faults of the data
    counted_cuts: bool = False


@dataclass(frozen=True)
class Reviewer:
    rules: Rules
    truncator: Truncator | None
    collator: Callable[..., Any]
    used: Collection[str] | None
    device: torch.device
    own_inputs: OwnInputs | None

    def review(self, dataset: Any, split: str) -> Review:
        review = Review(split)
        scanned = scan.scan_dataset(dataset, self.rules, self.device, self.used, self.own_inputs)
        is_whole = not scanned.rows or scanned.rows == len(dataset)
        if scanned.obstacle:
            review.warnings.append(messages.describe_skipped_scan(scanned.obstacle, split))
        elif scanned.rows and is_whole:
            review.kinds.add(Kind.UNSEEN)
        elif not is_whole:
            review.warnings.append(messages.describe_partial_scan(scanned.rows, len(dataset), split))
        offenders = {found.kind: found for found in scanned.offenders}
        for fault in messages.without_echoes(Fault.of(found, scanned.rows) for found in scanned.offenders):
            if self.truncator and fault.kind.side and (not self.own_inputs or self.own_inputs.in_batches):
                self._plan_cuts(review, dataset, fault, offenders[fault.kind], self.truncator)
                review.counted_cuts &= is_whole
            elif not fault.is_error(self.rules):
                review.warnings.append(messages.describe(fault, split, self.rules))
                review.notices += messages.as_notices(fault, review.warnings[-1])
                review.kinds.add(fault.kind)
            elif self._survives_collator(review, dataset, fault):
                review.errors.append(messages.describe(fault, split, self.rules))
        return review

    def _plan_cuts(
        self, review: Review, dataset: Any, fault: Fault, found: Offenders, truncator: Truncator
    ) -> None:
        if fault.kind not in (Kind.LONG_INPUTS, Kind.LONG_LABELS):
            return  # only padding goes
        tokens = int(np.sum(found.values - self.rules.limit(fault.kind.side or "inputs").tokens))
        review.warnings.append(messages.describe_cuts_ahead(fault, tokens, review.split, self.rules))
        review.counted_cuts = True
        deadline = time.monotonic() + scan.PYTHON_SECONDS
        with reading(dataset, self.device):
            # Several times faster to fetch than Python lists.
            source = dataset.with_format("numpy") if isinstance(dataset, datasets.Dataset) else dataset
            for index in found.rows.tolist():
                row = self._row(source, index)
                try:
                    truncator.cut_row(row)
                except HarmfulCut as harm:
                    review.errors.append(messages.describe_refusal(harm, review.split, index))
                    return
                if not self._has_answer_to_lose(row, fault) or time.monotonic() > deadline:
                    return

    def _has_answer_to_lose(self, row: dict[str, Any], fault: Fault) -> bool:
        names = [*SPAN_COLUMNS, *SUPERVISION_MASKS]
        if not self.rules.one_label_per_row and (not self.rules.decoder or fault.kind is Kind.LONG_LABELS):
            names += LABEL_COLUMNS
        return bool(self.rules.placeholders) or any(name in row for name in names)

    def _survives_collator(self, review: Review, dataset: Any, fault: Fault) -> bool:
        """Some collators crop rows or renumber labels themselves. Their batches are still checked."""
        if self.own_inputs and (self.own_inputs.joined or self.own_inputs.measure):
            return True
        try:
            with reading(dataset, self.device), untouched(self.collator, device=self.device):
                batch = self.collator([copy.deepcopy(self._row(dataset, fault.row or 0))])
        except CannotUndo as error:
            review.warnings.append(
                f"{messages.describe(fault, review.split, self.rules)}\nYour collator may mend this. "
                f"It was not tried, because {error}, so the run stops only if a batch has the fault."
            )
            return False
        except Exception as error:
            logger.debug(
                "The collator failed on one row, so the stored row is all there is to go by: %r", error
            )
            return True
        return any(found.is_error(self.rules) for found in batch_faults(batch, self.rules))

    def _row(self, dataset: Any, index: int) -> dict[str, Any]:
        return {name: cell for name, cell in dataset[index].items() if self.used is None or name in self.used}
