import pytest
import torch
from transformers import default_data_collator

from hf_trainkit import CombinedTensorBoardCallback, ThroughputCallback
from hf_trainkit._curves.tokens import TokenCounter
from tests.support.curves import warnings_in, written
from tests.support.trainers import classification_rows, classifier_trainer


@pytest.fixture
def spend(monkeypatch):
    """Return a function that moves a clock which otherwise stands still."""
    now = [0.0]
    monkeypatch.setattr("hf_trainkit._curves.throughput.perf_counter", lambda: now[0])
    monkeypatch.setattr("hf_trainkit._trainer.hooks.perf_counter", lambda: now[0])
    return lambda seconds: now.append(now.pop() + seconds)


def timed_trainer(folder, spend, loading, real, *callbacks, **arguments):
    def collate(rows):
        spend(loading * trainer.model.training)
        return default_data_collator(rows) | {"attention_mask": (torch.arange(8) < real).repeat(len(rows), 1)}

    callbacks = [ThroughputCallback, CombinedTensorBoardCallback(folder / "tb"), *callbacks]
    parts = {"data_collator": collate, "eval_dataset": classification_rows(8)}
    trainer = classifier_trainer(folder, callbacks, trainer=parts, **arguments)
    trainer.model_accepts_loss_kwargs = False
    trainer.model.register_forward_hook(lambda *call: spend(1))
    return trainer


def closing_line(caplog):
    return [message for message in caplog.messages if message.startswith("Time: ")][-1]


def test_rates_leave_out_evaluations_and_totals_outlast_a_resume(tmp_path, spend, caplog):
    saving = {"save_strategy": "steps", "save_steps": 4, "gradient_accumulation_steps": 2}
    timed_trainer(tmp_path, spend, 0, 2, max_steps=4, **saving).train()
    timed_trainer(tmp_path, spend, 0, 2, **saving).train(resume_from_checkpoint=True)
    curves = written(tmp_path / "tb/train")
    assert curves["speed/real_tokens_per_second"] == [(step, 8) for step in (2, 4, 6, 8)]
    assert curves["speed/padding_share"][-1] == (8, 0.75)
    assert 0.05 < curves["speed/peak_memory_gib"][-1][1] < 64
    assert "speed/slowest_rank_lag" not in curves
    assert closing_line(caplog).startswith(
        "Time: 17 s (94% training steps, 6% evaluation); 8 real tokens/s, 75%"
    )
    assert closing_line(caplog).endswith("To compute less padding, add PaddingFreeCallback().")
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(("loading", "share", "ending"), [(3, 0.75, "before training."), (0, 0, "GiB.")])
def test_a_slow_loader_gets_its_remedy_and_a_quick_one_none(tmp_path, spend, caplog, loading, share, ending):
    timed_trainer(tmp_path, spend, loading, 8, max_steps=4).train()
    assert written(tmp_path / "tb/train")["speed/data_wait_share"][-1] == (4, share)
    assert closing_line(caplog).endswith(ending)


def test_tokens_are_counted_in_pairs_without_masks_and_not_in_pictures():
    ids, counter = torch.tensor([[5, 6, 0, 0]]), TokenCounter(pad_id=0)
    counter.add({"chosen_input_ids": ids, "chosen_attention_mask": ids >= 0, "rejected_input_ids": ids})
    counter.add({"decoder_input_ids": ids, "labels": torch.tensor([[6, 7, 1, -100]])})
    counter.add({"pixel_values": torch.ones(1, 3, 4, 4)})
    counter.add([{"prompt": "Hi"}])
    assert counter.read() == (4 + 2 + 3, 12)
