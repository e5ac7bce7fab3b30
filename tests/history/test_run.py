import json
import os

import pytest

from hf_trainkit._history.run import load_run
from tests.support.histories import training_logs, write_run
from tests.support.trainers import classifier_trainer


def test_folder_checkpoint_and_file_of_a_real_run_are_all_read(tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 4, "metric_for_best_model": "loss"}
    trainer = classifier_trainer(tmp_path / "bert", max_steps=12, **saving)
    trainer.train()
    last = tmp_path / "bert" / "checkpoint-12"
    for path in (tmp_path / "bert", last, str(last / "trainer_state.json")):
        run = load_run(path)
        assert (run.name, run.output_dir, run.last_step) == ("bert", tmp_path / "bert", 12)
        assert run.best_step == trainer.state.best_global_step
        assert run.history == trainer.state.log_history[:-1]


def test_closing_state_gives_way_only_to_a_later_and_newer_checkpoint(tmp_path):
    write_run(tmp_path, training_logs([1, 1]))
    checkpoint = write_run(tmp_path / "checkpoint-30", training_logs([1, 1, 1]))
    assert load_run(tmp_path).last_step == 30
    os.utime(checkpoint / "trainer_state.json", (0, 0))
    assert load_run(tmp_path).last_step == 20


def test_checkpoint_that_is_still_being_written_is_passed_over(tmp_path):
    write_run(tmp_path / "checkpoint-10", training_logs([1]))
    (tmp_path / "checkpoint-20").mkdir()
    assert load_run(tmp_path).last_step == 10


@pytest.mark.parametrize("best", ["out/checkpoint-20", "C:\\out\\checkpoint-20", "out/checkpoint-20/"])
def test_best_step_of_an_older_trainer_comes_from_its_checkpoints_name(tmp_path, best):
    assert load_run(write_run(tmp_path, best_model_checkpoint=best)).best_step == 20


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_file_saved_again_on_windows_is_read(tmp_path, encoding):
    file = write_run(tmp_path, training_logs([1])) / "trainer_state.json"
    file.write_bytes(file.read_text().replace("\n", "\r\n").encode(encoding))
    assert load_run(file).history[0]["loss"] == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b'{"log_history": [{"loss": 1, "st', "cut off"),
        (b'{"a": "\xff\xfe"}', "cut off or damaged"),
        (b'{"a":' * 100_000, "cut off or damaged"),
        (b"\x89PNG\r\n", "is not JSON"),
        (b"[1, 2]", "no log_history"),
        (b'{"a": 1}\n{"a": 2}\n', "more follows its JSON on line 2"),
        (b'{"model_type": "bert"}', "no log_history"),
        (json.dumps({"log_history": [{"step": 1}, {"step": "two"}]}).encode(), "entry 2"),
        (b'{"log_history": [{"step": NaN}]}', "entry 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_file_gets_one_line_that_names_it(tmp_path, content, message):
    (tmp_path / "trainer_state.json").write_bytes(content)
    with pytest.raises(ValueError, match=message) as error:
        load_run(tmp_path)
    assert str(tmp_path) in str(error.value)
    assert "\n" not in str(error.value)


def test_wrong_folder_gets_a_pointer(tmp_path):
    with pytest.raises(ValueError, match="does not exist"):
        load_run(tmp_path / "typo")
    with pytest.raises(ValueError, match=r"save_state\(\)"):
        load_run(tmp_path)
    write_run(tmp_path / "run-0" / "checkpoint-10", training_logs([1]))
    with pytest.raises(ValueError, match=r"runs inside it, such as .*run-0"):
        load_run(tmp_path)
    (write_run(tmp_path / "run-0" / "checkpoint-20") / "trainer_state.json").write_text("{")
    with pytest.raises(ValueError, match=r"cut off.*before it is .*checkpoint-10"):
        load_run(tmp_path / "run-0")
