"""Second runs, kills, full disks, workers and several ranks, in real processes."""

import signal
import time
from functools import partial

import pytest
from transformers import AutoTokenizer, Gemma3Config, Gemma3ForConditionalGeneration, set_seed

from hf_trainkit._cli.main import main
from tests.support import commands
from tests.support.bots import notes_of
from tests.support.commands import run, run_two_ranks

pytestmark = pytest.mark.slow


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


def is_same_bot(one, other):
    return (one / "model.safetensors").read_bytes() == (other / "model.safetensors").read_bytes()


def test_a_second_run_is_refused_until_the_first_is_killed(command, finished, tmp_path, capsys):
    folder, paused = tmp_path / "bot", tmp_path / "paused"
    with commands.running(command(folder), partial(commands.pause_at, 5, paused)) as (first, log):
        while not paused.exists():
            assert first.is_alive(), log.read_text()
            time.sleep(0.1)
        assert main(command(folder, "--overwrite_output_dir", "--seed=1")) == 2
        assert "Another finetune run is using" in capsys.readouterr().err
    assert first.exitcode == -signal.SIGKILL
    assert checkpoints(folder) == ["checkpoint-2", "checkpoint-4"]  # One to fall back to.
    assert main(command(folder)) == 0
    assert is_same_bot(folder, finished)
    assert checkpoints(folder) == ["checkpoint-5"]


# The weights take 135 kB and the optimizer 280 kB.
@pytest.mark.parametrize("largest_file", [100_000, 200_000])
def test_a_full_disk_is_one_message_and_the_run_resumes(command, finished, tmp_path, largest_file):
    code, output = run(command(tmp_path), partial(commands.fill_disk_at, 3, largest_file))
    assert code == 2, output
    assert "Cannot write to" in output
    assert "Traceback" not in output
    assert checkpoints(tmp_path) == ["checkpoint-2"]
    assert main(command(tmp_path)) == 0
    assert is_same_bot(tmp_path, finished)


def test_a_full_disk_is_one_message_on_two_ranks(command, tmp_path):
    codes, output = run_two_ranks(command(tmp_path), partial(commands.fill_disk_at, 3, 100_000))
    assert codes == [2, 2], output
    assert output.count("Cannot write to") == 1
    assert "Traceback" not in output
    assert checkpoints(tmp_path) == ["checkpoint-2"]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_ctrl_c_saves_although_the_workers_get_it_too(command, tmp_path, method):
    flags = ["--dataloader_num_workers=1", "--dataloader_prefetch_factor=1", "--validation_share=0"]
    before = partial(commands.start_workers_by, method), partial(commands.signal_at, 1, signal.SIGINT)
    code, output = run(command(tmp_path, *flags), *before)
    assert code == 130, output
    assert "Traceback" not in output
    assert checkpoints(tmp_path) == ["checkpoint-1"]


@pytest.mark.parametrize("flags", [["--save_steps=3"], ["--model=/no/such/model"]])
def test_bad_input_is_one_message_on_two_ranks(command, tmp_path, flags):
    codes, output = run_two_ranks(command(tmp_path, "--load_best_model_at_end", *flags))
    assert codes == [2, 2], output
    assert output.count("hf-trainkit finetune:") == 1


@pytest.mark.parametrize("flags", [["--lora"], ["--gradient_checkpointing"]])
def test_two_ranks_train_a_model_whose_vision_tower_is_idle(command, finished, tmp_path, flags):
    tokenizer = AutoTokenizer.from_pretrained(finished)
    set_seed(0)
    small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = small | {"vocab_size": len(tokenizer), "num_key_value_heads": 1, "head_dim": 4}
    vision = small | {"image_size": 8, "patch_size": 4}
    config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    for part in (Gemma3ForConditionalGeneration(config), tokenizer):
        part.save_pretrained(tmp_path / "base")
    flags = [*flags, "--model", tmp_path / "base", "--max_steps=2", "--max_length=32"]
    flags += ["--validation_share=0", "--learning_rate=0.003"]  # So that two steps surely lower the score.
    codes, output = run_two_ranks(command(tmp_path / "bot", *flags))
    assert codes == [0, 0], output
    notes = notes_of(tmp_path / "bot")
    assert notes["perplexity_after"] < notes["perplexity_before"]


def test_machines_without_a_shared_folder_score_and_save_the_best_weights(command, tmp_path):
    # The highest loss counts as the best, so the best checkpoint is the first.
    arguments = command(
        "bot", "--greater_is_better=true", "--metric_for_best_model=loss", "--validation_share=0.4"
    )
    arguments += ["--per_device_eval_batch_size=1"]
    shared, first, second = (tmp_path / name for name in ("shared", "first", "second"))
    for machines in ([shared, shared], [first, second]):
        for machine in machines:
            machine.mkdir(exist_ok=True)
        codes, output = run_two_ranks(arguments, machines=machines)
        assert codes == [0, 0], output
        assert "the best checkpoint: step 2 of 5" in output
    assert notes_of(first / "bot") == notes_of(shared / "bot")
    assert is_same_bot(first / "bot", first / "bot/checkpoint-2")
    assert checkpoints(second / "bot") == ["checkpoint-2"]

    (first / "bot/trainer_state.json").unlink()
    codes, output = run_two_ranks(arguments, machines=[first, second])
    assert codes == [2, 2], output
    assert output.count("Not every machine has") == 1
