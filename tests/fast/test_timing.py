"""On an accelerator the packed path is kept only where it measures faster and no larger.

The device here is the CPU, with a clock and a memory that go by whether a pass is packed.
"""

import json
from functools import partial

import pytest

from hf_trainkit._fast import timing
from tests.support.architectures import assert_same_training, tiny, trainer_for
from tests.support.gpu import simulated_device

llama = partial(tiny, "llama")
LONG = {"max_steps": 40, "width": 60, "learning_rate": 0.01}


@pytest.mark.parametrize(
    ("seconds", "memory", "packs"),
    [(0.7, 0.5, True), (1.1, 0.5, False), (0.7, 1.2, False)],
    ids=["faster and smaller", "slower", "larger"],
)
def test_the_measurement_decides_and_is_told(tmp_path, monkeypatch, caplog, seconds, memory, packs):
    turns = simulated_device(monkeypatch, seconds, memory)
    assert_same_training(tmp_path, partial(tiny, "bert", "rows"), "rows", **LONG)
    assert turns[:28] == [True, False] * 14
    assert set(turns[28:]) == {packs}
    assert f"took {seconds:.2f} of the time of padded ones, and held {memory:.2f} of their" in caplog.text


@pytest.mark.parametrize(("device", "measures_again"), [("one", False), ("another", True)])
def test_the_choice_survives_a_resume_on_the_same_kind_of_device(
    tmp_path, monkeypatch, device, measures_again
):
    turns = simulated_device(monkeypatch, 1.5, 0.5)
    monkeypatch.setattr(timing, "device_name", lambda _: "one")
    options = LONG | {"save_strategy": "steps", "save_steps": 30}
    trainer_for(tmp_path, llama(), fast=True, **options).train()
    state = json.loads((tmp_path / "checkpoint-30/trainer_state.json").read_text())
    assert state["stateful_callbacks"]["hf_trainkit"]["padding_free"]["packs"] is False
    turns.clear()
    monkeypatch.setattr(timing, "device_name", lambda _: device)
    trainer_for(tmp_path, llama(), fast=True, **options).train(f"{tmp_path}/checkpoint-30")
    assert any(turns) == measures_again


def test_a_padded_batch_that_might_not_fit_is_never_tried(tmp_path, monkeypatch, caplog):
    turns = simulated_device(monkeypatch, 1.5, 0.5)
    monkeypatch.setattr(timing, "free_bytes", lambda _: 1000)
    trainer_for(tmp_path, llama(), fast=True, **LONG).train()
    assert all(turns)
    assert "might not fit" in caplog.text


def test_batches_of_other_sizes_and_a_compilation_do_not_mislead():
    sizes = [100, 900, 200, 700, 150, 800, 120, 500, 300, 950]  # The packed ones happen to be small.
    samples = [
        timing.Sample(index % 2 == 0, size, size * (1.2 if index % 2 == 0 else 1), size)
        for index, size in enumerate(sizes)
    ]
    assert timing._packed_over_padded([*samples, timing.Sample(False, 500, 60_000, 500)]) == pytest.approx(
        (1.2, 1)
    )


def test_both_paths_get_their_share_of_the_batches_that_reduce_the_gradients(tmp_path, monkeypatch):
    turns = simulated_device(monkeypatch, 0.7, 0.5)
    trainer_for(
        tmp_path, llama(), fast=True, **LONG | {"max_steps": 14}, gradient_accumulation_steps=2
    ).train()
    assert sum(turns[::2]) == sum(turns[1::2]) == 7
