"""Runs whose rows are known: each one's own loss, and which were planted."""

import random

import pytest
import torch
from datasets import Dataset

from hf_trainkit import RowLossCallback
from tests.support.architectures import VOCABULARY, collate, tiny, trainer_for, uneven_rows

SOURCES = ("wiki", "code", "chat")
GARBAGE, FLIPPED = [5, 77, 130], [3, 50, 51, 120, 199]


def with_sources(rows):
    return [row | {"source": SOURCES[index % 3]} for index, row in enumerate(rows)]


def still_trainer(folder, model, task="causal", *, fast=False, parts=None, group_by="source", **arguments):
    """One epoch of 22 rows, in which the weights stand still, so that each row has one true loss."""
    sets = {"train_dataset": uneven_rows(task, 22), "eval_dataset": uneven_rows(task, 7, seed=1)}
    sets = {name: Dataset.from_list(with_sources(rows)) for name, rows in sets.items()}
    parts = sets | {"callbacks": [RowLossCallback(group_by=group_by)]} | (parts or {})
    settings = {"learning_rate": 0.0, "max_steps": -1, "num_train_epochs": 1, "per_device_eval_batch_size": 3}
    return trainer_for(folder, model, task, fast=fast, parts=parts, **settings | arguments)


def own_losses(model, rows, collator=collate):
    with torch.no_grad():
        return [model.eval()(**collator([row])).loss.item() for row in rows]


def assert_losses(frame, expected, tolerance=1e-4):
    assert dict(zip(frame.row, frame.loss, strict=True)) == pytest.approx(
        dict(enumerate(expected)), rel=tolerance, abs=tolerance / 10
    )


def counting_rows(count=160):
    """Each row counts upwards, apart from the GARBAGE."""
    rng, rows = random.Random(0), []
    for index in range(count):
        start = rng.randrange(3, 12)
        ids = [rng.randrange(30, VOCABULARY) if index in GARBAGE else start + at for at in range(10)]
        rows.append({"input_ids": ids, "labels": ids})
    return with_sources(rows)


def flipped_rows(count=200):
    """The label says which tokens a row has, apart from the FLIPPED."""
    rng, rows = random.Random(0), []
    for index in range(count):
        label = rng.randrange(2)
        ids = [rng.randrange(3, 9) + 6 * label for _ in range(rng.randrange(4, 9))]
        rows.append({"input_ids": ids, "labels": label ^ (index in FLIPPED)})
    return with_sources(rows)


def learning_trainer(folder, task, callbacks=(RowLossCallback,), parts=None, **arguments):
    model, rows = (
        (tiny("gpt2"), counting_rows()) if task == "causal" else (tiny("bert", task), flipped_rows())
    )
    model.accepts_loss_kwargs = task == "causal"
    parts = {"train_dataset": Dataset.from_list(rows), "eval_dataset": rows[:20], "callbacks": callbacks} | (
        parts or {}
    )
    settings = {"optim": "adamw_torch", "learning_rate": 0.005, "max_steps": -1, "num_train_epochs": 2}
    settings |= {"per_device_train_batch_size": 8, "logging_steps": 5}
    return trainer_for(folder, model, task, fast=False, parts=parts, **settings | arguments)


ROWS = with_sources(uneven_rows("rows", 22))
SAVING = {"save_strategy": "steps", "save_steps": 4}


class Mapped(torch.utils.data.Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index]


def classifier(folder, rows, parts=None, **arguments):
    parts = {"train_dataset": rows} | (parts or {})
    return still_trainer(folder, tiny("bert", "rows"), "rows", parts=parts, **arguments)
