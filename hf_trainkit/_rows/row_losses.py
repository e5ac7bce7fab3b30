"""Turning one rank's batches into a loss for each row, on the CPU, whenever the device has them ready."""

import math
import zlib
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import Trainer

from hf_trainkit._rows.accounts import Account, RowKind, accounts_of
from hf_trainkit._rows.excerpts import Excerpt, Key, Passage, WorstVisits
from hf_trainkit._rows.groups import GroupLosses
from hf_trainkit._rows.ledger import Visits, joined
from hf_trainkit._rows.order import Drawn, RowsHidden
from hf_trainkit._trainer.averaging import devices_sharing_the_count
from hf_trainkit._trainer.events import Batch
from hf_trainkit._trainer.labels import IGNORED
from hf_trainkit._trainer.loss_form import known_form
from hf_trainkit._trainer.methods import only_libraries_define
from hf_trainkit._trainer.model import inner_model

_EXACT, _TOLERANCE, _TOLERANCE_IN_16_BITS = 2e-6, 2e-4, 2**-5
_SMALL_LOSS = 0.01  # below which rounding errors no longer shrink with the loss
_INPUTS = ("input_ids", "attention_mask", "position_ids")
_HIDDEN = (
    "the loss is not made of the rows' cross-entropies, squared errors or preferences in a way that it "
    "knows. A custom loss, such as one with class weights, hides each row's share"
)


class Weight(NamedTuple):
    """How Trainer counts one batch's loss in what it logs."""

    factor: float  # by which the loss is multiplied
    share: float  # of what the sum is divided by
    real_rows: int = 0  # of all ranks together, if the rest of an evaluation's last batches are repeats


class Share(NamedTuple):
    """What one rank has seen since it was last asked."""

    obstacle: str
    kind: RowKind | None
    visits: Visits
    groups: GroupLosses
    excerpts: dict[Key, Excerpt]
    confusion: Counter[tuple[int, int]]


class _Parcel(NamedTuple):
    """Copies that are on their way to the CPU."""

    drawn: Drawn
    step: int
    weight: Weight
    accounts: dict[str, Account[torch.Tensor]]
    tensors: dict[str, torch.Tensor]
    tolerance: float
    arrival: Any


class RowLosses:
    def __init__(self, trainer: Trainer, is_training: bool) -> None:
        self.obstacle = ""
        self._is_training, self._rank = is_training, trainer.args.process_index
        self._devices, self._skips_nan = (
            devices_sharing_the_count(trainer),
            trainer.args.logging_nan_inf_filter,
        )
        self._way: str | None = None  # the one that adds up to the loss
        self._kind: RowKind | None = None
        self._parcels: deque[_Parcel] = deque()
        self._worst = WorstVisits(follows_level=is_training)
        self._visits, self._groups, self._confusion = (
            list[Visits](),
            GroupLosses(),
            Counter[tuple[int, int]](),
        )

    def add(
        self, trainer: Trainer, batch: Batch, drawn: Drawn, weight: Weight, rewards: list[torch.Tensor]
    ) -> None:
        accounts, device = accounts_of(trainer, batch, rewards, self._way), batch.loss.device
        if self._way is None and _is_known_to_shift(trainer, batch):
            accounts.pop("own tokens", None)
        if not accounts:
            unseen = "it cannot see what the model returns, as after model.compile()"
            raise RowsHidden(unseen if batch.outputs is None else _HIDDEN)

        def sent(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.detach().to(device).to("cpu", non_blocking=True, copy=True)

        given = {name: batch.inputs.get(name) for name in _INPUTS}
        given |= {"loss": batch.loss.float(), "items": batch.num_items}
        tensors = {name: sent(each) for name, each in given.items() if isinstance(each, torch.Tensor)}
        if isinstance(batch.num_items, int | float):
            tensors["items"] = torch.tensor(batch.num_items)
        accounts = {
            name: Account(kind, sent(losses), *(each if each is None else sent(each) for each in rest))
            for name, (kind, losses, *rest) in accounts.items()
        }
        arrival = torch.get_device_module(device).Event()
        arrival.record()
        step = trainer.state.global_step + self._is_training
        self._parcels.append(
            _Parcel(drawn, step, weight, accounts, tensors, _tolerance(trainer, batch), arrival)
        )
        self.read_arrivals(waits=False)

    def read_arrivals(self, *, waits: bool) -> None:
        while self._parcels and not self.obstacle and (waits or self._parcels[0].arrival.query()):
            parcel = self._parcels.popleft()
            parcel.arrival.synchronize()
            with np.errstate(all="ignore"):
                self._read(parcel)

    def take(self) -> Share:
        visits, excerpts = joined(self._visits), self._worst.take()
        share = Share(self.obstacle, self._kind, visits, self._groups, excerpts, self._confusion)
        self._visits, self._groups, self._confusion = [], GroupLosses(), Counter()
        return share

    def _read(self, parcel: _Parcel) -> None:
        inputs = {name: tensor.numpy() for name, tensor in parcel.tensors.items()}
        account, scale = self._proven(parcel, inputs)
        self._kind, rows = account.kind, _Rows(account, inputs, parcel.drawn)
        numbers, losses = parcel.drawn.rows(len(rows.counts), self._rank), rows.totals / rows.counts
        if parcel.drawn.groups is not None and (np.isfinite(inputs["loss"]).all() or not self._skips_nan):
            self._add_to_groups(parcel, rows, scale * parcel.weight.factor)
        is_kept = rows.counts > 0
        if parcel.weight.real_rows:
            is_kept[max(parcel.weight.real_rows - self._rank * len(numbers), 0) :] = False
        visits = {"step": np.full(len(numbers), parcel.step, np.uint32), "row": numbers.astype(np.uint32)}
        visits |= {"loss": losses.astype(np.float32), **rows.columns()}
        if parcel.drawn.indices is None and self._is_training:
            visits["mark"] = rows.marks(parcel.step)
        self._visits.append({name: column[is_kept] for name, column in visits.items()})
        self._worst.add(self._visits[-1], lambda place: rows.passages(np.flatnonzero(is_kept)[place]))
        if not self._is_training and account.kind in (RowKind.CLASSES, RowKind.TAGS):
            self._confusion.update(rows.answers(is_kept))

    def _proven(self, parcel: _Parcel, inputs: dict[str, np.ndarray]) -> tuple[Account[np.ndarray], float]:
        """Return the account that adds up to the loss, and the factor with which it does."""
        loss, items = float(inputs["loss"].mean()), float(inputs["items"].flat[0]) if "items" in inputs else 0
        accounts, trials = {name: _in_full(each) for name, each in parcel.accounts.items()}, []
        for name, account in accounts.items():
            total, count = float(account.losses.sum(dtype=np.float64)), int(_counted(account).sum())
            scales = [times / by for by in (count, items) if by for times in (1, self._devices)]
            if count and math.isfinite(total + loss):
                error, scale = min((abs(total * scale - loss), scale) for scale in scales)
                trials.append((error / (abs(loss) + _SMALL_LOSS), name, scale))
        if not trials:  # A batch with no labels or a NaN proves nothing either way.
            return account, 1 / (items or count or 1)
        (error, name, scale), *others = sorted(trials)
        if error > parcel.tolerance:
            raise RowsHidden(_HIDDEN)
        # An untrained model's shifted and unshifted sums are close, and 16 bits may not tell them apart.
        if error < _EXACT or not others or others[0][0] > parcel.tolerance:
            self._way = name
        return accounts[name], scale

    def _add_to_groups(self, parcel: _Parcel, rows: "_Rows", scale: float) -> None:
        names, sums = parcel.drawn.groups or [], self._groups
        if len(names) != len(rows.counts):
            raise RowsHidden("the collator joins, splits or drops rows")
        sums.batches += parcel.weight.share
        for name, total, count in zip(names, rows.totals.tolist(), rows.counts.tolist(), strict=True):
            sums.weighted[name] += total * scale
            sums.weights[name] += count * scale


def _is_known_to_shift(trainer: Trainer, batch: Batch) -> bool:
    model: Any = inner_model(trainer)
    return bool(known_form(trainer, batch.inputs).shifts and getattr(model, "can_generate", bool)())


def _tolerance(trainer: Trainer, batch: Batch) -> float:
    # A router's penalty belongs to no row, and DataParallel averages the means of its devices.
    is_inexact = batch.loss.numel() > 1 or getattr(batch.outputs, "aux_loss", None) is not None
    if is_inexact and trainer.compute_loss_func is None and only_libraries_define(trainer, "compute_loss"):
        return math.inf
    logits = getattr(batch.outputs, "logits", batch.loss)
    is_rough = any(getattr(each, "itemsize", 4) < 4 for each in (batch.loss, logits))
    return _TOLERANCE_IN_16_BITS if is_rough or trainer.accelerator.mixed_precision != "no" else _TOLERANCE


def _in_full(account: Account[torch.Tensor]) -> Account[np.ndarray]:
    """Lay the supervised tokens out as their batch again."""
    kind, (losses, labels, predictions) = (
        account.kind,
        (each if each is None else each.numpy() for each in account[1:]),
    )
    if labels is None or labels.shape == losses.shape:
        return Account(kind, losses, labels, predictions)
    if np.count_nonzero(labels != IGNORED) > len(losses):
        labels[:, 0] = IGNORED  # No token predicts a causal row's first one.

    def spread(values: np.ndarray) -> np.ndarray:
        whole = np.zeros(labels.shape, values.dtype)
        whole[labels != IGNORED] = values
        return whole

    return Account(kind, spread(losses), labels, predictions if predictions is None else spread(predictions))


def _counted(account: Account[np.ndarray]) -> np.ndarray:
    if account.labels is None or account.kind is RowKind.VALUES:
        return np.ones(account.losses.shape, bool)
    return account.labels != IGNORED


class _Rows:
    """One batch as a flat run of losses, in which each row has a stretch."""

    def __init__(self, account: Account[np.ndarray], inputs: dict[str, np.ndarray], drawn: Drawn) -> None:
        self._account, self._ids, self._mask = account, inputs.get("input_ids"), inputs.get("attention_mask")
        self._is_counted, losses = _counted(account).ravel(), account.losses
        self._bounds = np.arange(len(losses) + 1) * (losses.size // len(losses))
        places = inputs.get("position_ids")
        if len(losses) == 1 and self._mask is None and places is not None and places.shape == losses.shape:
            self._bounds = self._flattened(places[0], drawn)
        self.totals = np.add.reduceat(losses.ravel(), self._bounds[:-1], dtype=np.float64)
        self.counts = np.add.reduceat(self._is_counted, self._bounds[:-1], dtype=np.uint32)

    def _flattened(self, places: np.ndarray, drawn: Drawn) -> np.ndarray:
        """A padding-free collator joins all rows into one, and counts each document's positions afresh."""
        bounds = np.r_[0, np.flatnonzero(np.diff(places) != 1) + 1, len(places)]
        if drawn.documents is not None:
            return bounds[np.r_[0, drawn.documents.cumsum(dtype=np.int64)]]
        expected = drawn.most_rows if drawn.indices is None else len(drawn.indices)
        # It may pad the whole to a round length.
        is_padded = len(bounds) > expected + 1 and not self._is_counted[bounds[-2] :].any()
        return bounds[[0, -1]] if expected == 1 else bounds[:-1] if is_padded else bounds

    def columns(self) -> Visits:
        kind, losses, labels, predictions = self._account
        if kind is RowKind.PAIRS:
            return {}
        if labels is None or predictions is None or kind is RowKind.TAGS:
            return {"tokens": self.counts}
        if kind is RowKind.CLASSES:
            return {"label": labels.astype(np.int32), "prediction": predictions.astype(np.int32)}
        costliest = np.arange(len(losses)), losses.argmax(1)
        which = {"output": costliest[1].astype(np.int32)} if losses.shape[1] > 1 else {}
        return which | {"label": labels[costliest], "prediction": predictions[costliest]}

    def answers(self, is_kept: np.ndarray) -> Iterator[tuple[int, int]]:
        chosen = np.flatnonzero(np.repeat(is_kept, np.diff(self._bounds)))
        chosen = chosen[self._is_counted[chosen]]
        return zip(*(np.ravel(each)[chosen].tolist() for each in self._account[2:]), strict=True)  # type: ignore[return-value]

    def marks(self, step: int) -> np.ndarray:
        """Return numbers that are the same whenever a stream gives the same tokens again."""
        passages = (self.passages(place).values() for place in range(len(self.counts)))
        marks = [zlib.crc32(b"".join(part.ids.tobytes() for part in each)) or step for each in passages]
        return np.array(marks, np.uint32)

    def passages(self, place: int) -> dict[str, Passage]:
        kind, losses, labels, predictions = self._account
        ids, mask = self._ids, self._mask
        has_ids = ids is not None and ids.ndim > 1 and ids.dtype.kind in "iu"
        is_real = mask.astype(bool) if ids is not None and getattr(mask, "shape", None) == ids.shape else None

        def text(row: int) -> Passage:
            assert ids is not None
            return Passage(ids[row].ravel() if is_real is None else ids[row][is_real[row]])

        if kind is RowKind.PAIRS:
            return {"chosen": text(place), "rejected": text(place + len(losses))} if has_ids else {}
        found = {"text": text(place)} if has_ids and len(ids) == len(self.counts) else {}
        if labels is None or kind in (RowKind.CLASSES, RowKind.VALUES):
            return found
        stretch = slice(*self._bounds[place : place + 2])
        labels, costs, is_counted = (
            labels.ravel()[stretch],
            losses.ravel()[stretch],
            self._is_counted[stretch],
        )
        if kind is RowKind.ANSWERS or not has_ids or ids.shape != losses.shape:
            is_text = kind is not RowKind.TAGS
            return found | ({"target": Passage(labels[is_counted], costs[is_counted])} if is_text else {})
        kept = slice(None) if is_real is None else is_real.ravel()[stretch] | is_counted
        tokens = ids.ravel()[stretch]
        if predictions is not None:
            return {
                "text": Passage(
                    *(each[kept] for each in (tokens, costs, labels, predictions.ravel()[stretch]))
                )
            }
        # A masked model's label is the token that was hidden.
        return {"text": Passage(np.where(is_counted, labels, tokens)[kept], costs[kept])}
