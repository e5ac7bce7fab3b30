import random
from functools import partial

import pytest
import torch
from datasets import Dataset

from tests.support.health import codes, run, watched
from tests.support.trainers import classification_rows, same_weights, tiny_classifier

TRAIN = classification_rows(64).to_list()
FRESH = classification_rows(40, seed=1).to_list()


def findings(folder, train, held_out, **arguments):
    parts = {"train_dataset": train, "eval_dataset": held_out, "data_collator": pad}
    scenario = partial(run, model=tiny_classifier, parts=parts, max_steps=1, eval_strategy="no", **arguments)
    return watched(scenario, folder, ignore="missing-attention-mask")[0].findings


def pad(rows):
    ids = [torch.as_tensor(row["input_ids"]) for row in rows]
    labels = torch.tensor([int(row["labels"]) for row in rows])
    return {"input_ids": torch.nn.utils.rnn.pad_sequence(ids, batch_first=True), "labels": labels}


class Rows(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {name: torch.tensor(value) for name, value in self.rows[index].items()}


@pytest.mark.parametrize(
    "kind",
    [
        list,
        Rows,
        Dataset.from_list,
        lambda rows: Dataset.from_list(rows).shuffle(0).with_format("torch"),
        lambda rows: torch.utils.data.Subset(Rows(FRESH + rows), range(40, 40 + len(rows))),
    ],
)
def test_overlap_is_counted_in_every_kind_of_dataset(tmp_path, kind):
    (finding,) = findings(tmp_path, kind(TRAIN), kind(FRESH + TRAIN[:10]))
    assert finding.evidence.startswith("10 of 50 rows of the eval set (20%)")
    assert findings(tmp_path, kind(TRAIN), kind(FRESH)) == []


def test_padding_does_not_hide_an_overlap(tmp_path):
    def padded(rows, left, right):
        mask = [0] * left + [1] * 8 + [0] * right
        return Dataset.from_list(
            [
                row | {"input_ids": [0] * left + row["input_ids"] + [0] * right, "attention_mask": mask}
                for row in rows
            ]
        )

    assert codes(findings(tmp_path, padded(TRAIN, 0, 5), padded(TRAIN[:20], 2, 0))) == ["eval-in-train"]


def test_same_tokens_in_another_order_are_another_row(tmp_path):
    turned = [row | {"input_ids": row["input_ids"][::-1]} for row in TRAIN]
    assert findings(tmp_path, TRAIN, turned) == []


def test_short_rows_that_repeat_are_no_leak(tmp_path):
    greetings = [{"input_ids": [number], "labels": 0} for number in range(4, 14)]
    assert findings(tmp_path, TRAIN + greetings, FRESH + greetings) == []


def test_only_held_out_sets_are_judged_and_the_finding_names_its_set(tmp_path):
    assert findings(tmp_path, TRAIN, {"train": TRAIN, "dev": FRESH}) == []
    assert "'news'" in findings(tmp_path, TRAIN, {"dev": FRESH, "news": TRAIN})[0].evidence


class Augmented(Rows):
    def __init__(self, rows, rng=None):
        self.rows, self.rng, self.reads = rows, rng, 0

    def __getitem__(self, index):
        self.reads += 1
        row = super().__getitem__(index)
        row["input_ids"][self.reads % 8] = (self.rng or random).randrange(64)
        return row


@pytest.mark.parametrize("own_generator", [False, True])
def test_reading_the_rows_does_not_change_what_training_reads(tmp_path, own_generator):
    def scenario(folder, callbacks):
        rows = Augmented(TRAIN[:61], random.Random(0) if own_generator else None)
        return run(folder, callbacks, parts={"train_dataset": rows}, max_steps=4)

    plain = scenario(tmp_path, [])
    plain.train()
    assert same_weights(plain.model, watched(scenario, tmp_path)[1].model)
