"""Every part in one Trainer."""

import pytest
from accelerate.commands.config.config_args import load_config_from_file

import hf_trainkit as kit
from tests.support.bots import trained_bot
from tests.support.processes import ROOT
from tests.support.trainers import same_weights


@pytest.mark.slow
@pytest.mark.parametrize("order", [list, reversed])
def test_all_callbacks_leave_padding_free_training_and_its_dropout_untouched(tmp_path, order):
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
