"""What only a GPU can show: its random state, half precision, and waits for the device."""

import warnings
from functools import partial

import pytest
import torch
from transformers import DataCollatorWithPadding, Trainer

import hf_trainkit as kit
from hf_trainkit._cli import finetune
from tests.support import bots, length
from tests.support.gpu import PRECISIONS, CountWaits, every_precision, needs_one_gpu
from tests.support.health import FAULTS, HEALTHY, codes, run, watched
from tests.support.trainers import same_weights, tiny_classifier, training_arguments

pytestmark = needs_one_gpu


@every_precision
def test_the_callbacks_leave_the_weights_bit_for_bit(tmp_path, precision):
    callbacks = [
        kit.CombinedTensorBoardCallback(),
        kit.TrainMetricsCallback(4),
        kit.SequenceLengthGuardCallback("truncate"),
        kit.SampleRepliesCallback("Hi", max_new_tokens=4),
        kit.TrainingHealthCallback(),
    ]
    watched_bot = bots.trained_bot(tmp_path / "a", callbacks, **PRECISIONS[precision])
    assert watched_bot.device.type == "cuda"
    assert same_weights(watched_bot, bots.trained_bot(tmp_path / "b", [], **PRECISIONS[precision]))


@every_precision
def test_an_ordinary_step_adds_no_wait_for_the_device(tmp_path, precision):
    def waits(*callbacks):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            counter = CountWaits(caught)
            quiet = {"logging_steps": 100, "eval_strategy": "no"}
            run(
                tmp_path, [counter, *callbacks], model=tiny_classifier, **quiet | PRECISIONS[precision]
            ).train()
        return counter.waits

    ours = (kit.CombinedTensorBoardCallback, kit.SequenceLengthGuardCallback, kit.TrainingHealthCallback)
    assert waits(*ours) == waits() > 0


@every_precision
@pytest.mark.parametrize("name", FAULTS)
def test_planted_fault_gets_its_code(tmp_path, name, precision):
    code, scenario = FAULTS[name]
    if (name, precision) == ("an optimizer of another model", "fp16"):
        pytest.skip("torch's loss scaler refuses an optimizer without gradients")
    if name == "inputs that never arrive" and precision != "fp32":
        scenario = partial(scenario, max_steps=130)  # 16-bit outputs count as close, not as equal
    scenario = partial(scenario, **PRECISIONS[precision])
    callback, _ = watched(scenario, tmp_path, stall_seconds=0.2 if code == "stall" else 60)
    # fp16 may have 12 bad steps, by when the empty gradients have been reported too.
    also = ["weights-not-updating"] if (name, precision) == ("no labels at all", "fp16") else []
    assert codes(callback.findings) == [*also, code]


@every_precision
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_run_gets_no_finding(tmp_path, name, precision):
    callback, trainer = watched(partial(HEALTHY[name], **{"bf16": False} | PRECISIONS[precision]), tmp_path)
    trainer.save_state()
    assert callback.findings == kit.diagnose(tmp_path) == []


def test_the_guard_speaks_before_the_device_side_assert_and_can_truncate(tmp_path):
    def train(mode):
        rows = [row | {"labels": row["input_ids"]} for row in length.rows(long={9: 40})]
        Trainer(
            length.tiny_gpt2(),
            training_arguments(
                tmp_path, use_cpu=False, eval_strategy="no", per_device_train_batch_size=1, max_steps=16
            ),
            DataCollatorWithPadding(length.word_tokenizer()),
            length.Stream(rows),
            callbacks=[kit.SequenceLengthGuardCallback(mode)],
        ).train()

    with pytest.raises(kit.SequenceLengthError, match="40 tokens"):
        train("raise")
    train("truncate")
    torch.cuda.synchronize()  # A device-side assert would surface here.


@pytest.mark.parametrize("flags", [[], ["--lora"], ["--fp16"]], ids=str)
def test_finetune_uses_mixed_precision_and_its_bot_chats_on_the_gpu(tmp_path, flags):
    data = bots.write_dialogues(tmp_path / "chats.jsonl", bots.everyday_dialogues(20))
    base, folder = bots.save_base_model(tmp_path / "base"), tmp_path / "bot"
    assert finetune.main([str(data), "--model", str(base), "--output_dir", str(folder), *flags]) == 0
    used = torch.load(next(folder.glob("checkpoint-*/training_args.bin")), weights_only=False)
    assert used.bf16 or used.fp16
    bot = kit.Chatbot.from_pretrained(folder, seed=0, max_new_tokens=8)
    assert bot.model.device.type == "cuda"
    first = bot.reply("Hi")
    bot.reset()
    assert bot.reply("Hi") == first != ""
