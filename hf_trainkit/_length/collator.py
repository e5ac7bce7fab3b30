"""The collator that a guarded loader uses: it cuts, calls the user's collator, and checks the batch."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from hf_trainkit._length.columns import from_batch
from hf_trainkit._length.errors import SequenceLengthError
from hf_trainkit._length.faults import Fault, Kind, find_offenders, masks_end_token
from hf_trainkit._length.messages import describe, describe_refusal, without_echoes
from hf_trainkit._length.rules import Rules
from hf_trainkit._length.truncate import HarmfulCut, Truncator

_CUTS = 0  # the line before those of the kinds, whose values start at 1


class Ledger:
    """What a collator has to tell the main process, perhaps from a loader worker.

    Each worker writes to its own page of shared memory, so no lock is needed.
    """

    def __init__(self, workers: int) -> None:
        self._pages = torch.zeros(workers + 1, len(Kind) + 1, 3, dtype=torch.int64, device="cpu")
        if workers:
            self._pages.share_memory_()

    def note_cuts(self, lost: list[int]) -> None:
        self._own_page()[_CUTS, :2] += np.count_nonzero(lost), sum(lost)

    def note_first(self, fault: Fault) -> None:
        line = self._own_page()[fault.kind.value]
        if not line[0]:
            # The count goes last, since it tells the reader that the rest is there.
            line[1:] = fault.total, fault.worst
            line[0] = fault.count

    def cuts(self) -> tuple[int, int]:
        rows, tokens, _ = self._pages.numpy()[:, _CUTS].sum(0).tolist()
        return rows, tokens

    def faults(self) -> list[Fault]:
        pages = self._pages.numpy()
        written = np.argwhere(pages[:, 1:, 0]).tolist()
        return [Fault(Kind(line + 1), *pages[page, line + 1].tolist()) for page, line in written]

    def clear(self) -> None:
        self._pages.numpy()[:] = 0

    def _own_page(self) -> np.ndarray:
        worker = get_worker_info()
        return self._pages.numpy()[(worker.id + 1) % len(self._pages) if worker else 0]


class GuardedCollator:
    """Works on the CPU tensors that the collator returns, before any device sees them."""

    def __init__(
        self,
        collator: Callable[..., Any],
        rules: Rules,
        truncator: Truncator | None,
        split: str,
        ledger: Ledger,
    ) -> None:
        self.__wrapped__ = collator
        self._rules = rules
        self._truncator = truncator
        self._split = split
        self._ledger = ledger

    def __call__(self, rows: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            if self._truncator and isinstance(rows, list):
                cuts = [self._truncator.cut_row(row) for row in rows]
                rows = [row for row, _ in cuts]
                self._note_cuts([lost for _, lost in cuts])
            batch = self.__wrapped__(rows, *args, **kwargs)
            faults = batch_faults(batch, self._rules)
            if self._truncator and any(fault.kind.side for fault in faults):
                batch, lost = self._truncator.cut_batch(batch)
                self._note_cuts(lost)
                faults = batch_faults(batch, self._rules)
        except HarmfulCut as harm:
            raise SequenceLengthError(describe_refusal(harm, self._split)) from None
        if errors := [fault for fault in faults if fault.is_error(self._rules)]:
            truncating = self._truncator is not None
            texts = (describe(error, self._split, self._rules, truncating=truncating) for error in errors)
            raise SequenceLengthError("\n\n".join(texts))
        for fault in faults:
            self._ledger.note_first(fault)
        return batch

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def _note_cuts(self, lost: list[int]) -> None:
        if any(lost):
            self._ledger.note_cuts(lost)


def batch_faults(batch: Any, rules: Rules) -> list[Fault]:
    if not isinstance(batch, Mapping) or not (columns := from_batch(batch)):
        return []
    total = next(iter(columns.values())).rows
    faults = [Fault.of(offenders, total, in_batch=True) for offenders in find_offenders(columns, rules)]
    if rules.end_that_pads is not None and masks_end_token(columns, rules):
        faults.append(Fault(Kind.END_IS_PAD, total, total, rules.end_that_pads))
    return without_echoes(faults) if faults else faults
