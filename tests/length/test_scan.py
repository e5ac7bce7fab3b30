import pytest
from datasets import Dataset, Features, LargeList, Sequence, Value, concatenate_datasets
from hypothesis import given
from hypothesis import strategies as st

from hf_trainkit import LengthLimit, SequenceLengthError
from hf_trainkit._length import scan
from hf_trainkit._length.faults import FaultKind
from hf_trainkit._length.rules import Rules
from tests.support.length import ByIndex, arrow_rows, guarded_trainer, rows, said

RULES = Rules("Model", LengthLimit(4, True, ""), vocabulary=10, labels_every_row=True, reads_positions=True)


def found(dataset):
    result = scan.scan_dataset(dataset, RULES)
    assert result.rows == len(dataset)
    return {o.kind: list(zip(o.rows.tolist(), o.values.tolist(), strict=True)) for o in result.offenders}


def by_loop(dataset):
    ids, labels = [row["input_ids"] for row in dataset], [row["labels"] for row in dataset]
    expected = {
        FaultKind.LONG_INPUTS: [(i, len(row)) for i, row in enumerate(ids) if len(row) > 4],
        FaultKind.TOKEN_ID: [(i, max(row)) for i, row in enumerate(ids) if max(row, default=0) >= 10],
        FaultKind.UNSUPERVISED: [(i, -100) for i, row in enumerate(labels) if set(row) <= {-100}],
    }
    return {kind: offenders for kind, offenders in expected.items() if offenders}


@given(st.lists(st.lists(st.integers(0, 11), max_size=6), min_size=2, max_size=20), st.data())
def test_finds_what_a_python_loop_finds_however_the_rows_were_selected(monkeypatch, ids, data):
    monkeypatch.setattr(scan, "ARROW_BLOCK_ROWS", 3)
    monkeypatch.setattr(scan, "_SPARSE_SELECTION", data.draw(st.sampled_from([0.0, 9.0])))
    kind = data.draw(st.sampled_from([Sequence, LargeList]))(Value("int32"))
    columns = {"input_ids": ids, "labels": [[token if token % 2 else -100 for token in row] for row in ids]}
    stored = Dataset.from_dict(columns, Features(dict.fromkeys(columns, kind)))
    picks = data.draw(st.lists(st.integers(0, len(ids) - 1), min_size=1))
    joined = concatenate_datasets([stored.select(range(1, len(ids))), stored])
    for dataset in (stored, stored.select(picks), joined, joined.shuffle(0), stored.to_list()):
        assert found(dataset) == by_loop(dataset)


def test_reads_choices_fixed_sizes_and_missing_cells():
    choices = [{"input_ids": [[1, 2, 3], [1, 2, 3]]}, {"input_ids": [[1], [1, 2, 3, 4, 5]]}]
    assert found(choices) == found(Dataset.from_list(choices)) == {FaultKind.LONG_INPUTS: [(1, 5)]}
    fixed = Dataset.from_dict({"input_ids": [[1] * 5]}, Features({"input_ids": Sequence(Value("uint16"), 5)}))
    assert found(fixed.with_format("torch")) == {FaultKind.LONG_INPUTS: [(0, 5)]}
    assert found(Dataset.from_dict({"input_ids": [None, [1, None], [1] * 5]})) == {
        FaultKind.LONG_INPUTS: [(2, 5)]
    }


def test_tells_stored_padding_and_packing_from_long_text():
    padded = {"input_ids": [[1] * 6] * 2, "attention_mask": [[1] * 5 + [0], [1, 1] + [0] * 4]}
    assert found(Dataset.from_dict(padded)) == {
        FaultKind.LONG_INPUTS: [(0, 5)],
        FaultKind.PADDED_INPUTS: [(1, 6)],
    }
    for packing in (
        {"seq_lengths": [[4, 2], [1, 5]]},
        {"position_ids": [[0, 1, 2, 3, 0, 1], [0, 0, 1, 2, 3, 4]]},
    ):
        assert found(Dataset.from_dict({"input_ids": [[1] * 6] * 2} | packing)) == {
            FaultKind.LONG_INPUTS: [(1, 5)]
        }


def test_a_long_row_that_was_filtered_out_raises_nothing(tmp_path):
    data = arrow_rows(long={3: 40}).filter(lambda row: len(row["input_ids"]) < 40)
    assert guarded_trainer(tmp_path, data).train().global_step == 4


def test_a_slow_dataset_is_left_to_the_batches(tmp_path, monkeypatch, caplog):
    clock = iter(range(0, 1000, 12))
    monkeypatch.setattr("hf_trainkit._data.rows.time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    with pytest.raises(SequenceLengthError, match="in a training batch"):
        guarded_trainer(tmp_path, ByIndex(rows(long={15: 40}))).train()
    assert said(caplog) == ["Scanned 3 of 16 training rows. The rest are checked as they are loaded."]
