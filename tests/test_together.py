"""Every part in one Trainer."""

import pytest
from accelerate.commands.config.config_args import load_config_from_file
from transformers import Trainer

import hf_trainkit as kit
from tests.support.bots import everyday_dialogues, tiny_bot
from tests.support.processes import ROOT
from tests.support.trainers import same_weights, training_arguments


def trained_bot(folder, callbacks):
    model, tokenizer = tiny_bot()
    rows = kit.encode_dialogues(everyday_dialogues(20), tokenizer)
    trainer = Trainer(
        model=model,
        args=training_arguments(folder, max_steps=10, gradient_accumulation_steps=2),
        train_dataset=rows.select(range(16)),
        eval_dataset=rows.select(range(16, 20)),
        data_collator=kit.DialogueCollator(tokenizer, model),
        processing_class=tokenizer,
        callbacks=callbacks,
    )
    trainer.train()
    return model


@pytest.mark.parametrize("order", [list, reversed])
def test_all_callbacks_leave_the_fast_path_and_its_dropout_untouched(tmp_path, order):
    # One step on the padded path would draw other dropout masks, and so change the weights.
    callbacks = [
        kit.CombinedTensorBoardCallback(),
        kit.TrainMetricsCallback(4),
        kit.SequenceLengthGuardCallback("truncate"),
        kit.SampleRepliesCallback("Hi", max_new_tokens=4),
        kit.TrainingHealthCallback(),
    ]
    assert same_weights(trained_bot(tmp_path / "a", list(order(callbacks))), trained_bot(tmp_path / "b", []))


@pytest.mark.parametrize("name", ["multi_gpu", "fsdp", "two_cpus"])
def test_accelerate_reads_the_shipped_config(name):
    assert load_config_from_file(f"{ROOT}/examples/accelerate/{name}.yaml").num_processes == 2
