import json
import shutil

import pytest

from hf_trainkit import CombinedTensorBoardCallback
from hf_trainkit._cli.main import main
from tests.support.curves import LOSS, At, Crash, crash, runs_under, steps, written
from tests.support.trainers import classifier_trainer


def backfill(*arguments):
    return main(["backfill", *map(str, arguments)])


def save_history(folder, *losses):
    history = [{"loss": loss, "step": step} for step, loss in enumerate(losses, start=1)]
    folder.mkdir(exist_ok=True)
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    return folder


def files_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*tfevents*")}


def test_it_writes_what_the_callback_wrote(tmp_path, capsys):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = classifier_trainer(
        tmp_path / "out",
        [CombinedTensorBoardCallback(tmp_path / "live")],
        **best | {"save_strategy": "steps", "save_steps": 4, "learning_rate": 1e-2, "max_steps": 16},
    )
    trainer.train()
    trainer.evaluate()
    trainer.save_state()
    assert backfill(tmp_path / "out") == 0
    assert f"tensorboard --logdir {tmp_path / 'out/runs'}" in capsys.readouterr().out
    assert runs_under(tmp_path / "out") == ["runs/backfill/eval", "runs/backfill/train"]
    for split in ("train", "eval"):
        live = {tag: curve for tag, curve in written(tmp_path / "live" / split).items() if "/" in tag}
        assert written(tmp_path / "out/runs/backfill" / split) == live


def test_a_second_time_changes_nothing(tmp_path, capsys):
    run = save_history(tmp_path, 3.0, float("nan"), 1.0)
    backfill(run)
    before = files_in(run)
    assert backfill(run) == 0
    assert files_in(run) == before
    assert "already has the curves of train up to step 3" in capsys.readouterr().out


@pytest.mark.parametrize("first_loss", [3.0, 4.0])
def test_another_run_in_the_same_output_folder_hides_nothing(tmp_path, first_loss):
    backfill(save_history(tmp_path, 3.0, 2.0, 1.0))
    backfill(save_history(tmp_path, first_loss, 2.5))
    backfill(tmp_path)
    assert runs_under(tmp_path / "runs") == ["backfill-2/train", "backfill/train"]
    assert written(tmp_path / "runs/backfill/train")[LOSS] == [(1, 3), (2, 2), (3, 1)]
    assert written(tmp_path / "runs/backfill-2/train")[LOSS] == [(1, first_loss), (2, 2.5)]


def test_it_completes_the_callbacks_own_folder_and_keeps_points_after_the_checkpoint(tmp_path):
    trainer = classifier_trainer(
        tmp_path, [CombinedTensorBoardCallback, At(7, crash)], save_strategy="steps", save_steps=4
    )
    with pytest.raises(Crash):
        trainer.train()
    (folder,) = (tmp_path / "runs").iterdir()
    shutil.rmtree(folder / "eval")
    assert backfill(tmp_path) == 0
    assert list((tmp_path / "runs").iterdir()) == [folder]
    assert steps(written(folder / "train")[LOSS]) == [2, 4, 6]
    assert steps(written(folder / "eval")[LOSS]) == [4]


def test_runs_given_one_log_dir_are_named_after_their_folders(tmp_path):
    for name in ("small", "large"):
        backfill(save_history(tmp_path / name, len(name), ord(name[0])), "--log_dir", tmp_path / "tb")
    assert runs_under(tmp_path / "tb") == ["large/train", "small/train"]


def test_runs_that_start_alike_keep_their_own_names(tmp_path):
    backfill(save_history(tmp_path / "short", 3.0), "--log_dir", tmp_path / "tb")
    backfill(save_history(tmp_path / "long", 3.0, 2.0), "--log_dir", tmp_path / "tb")
    assert runs_under(tmp_path / "tb") == ["long/train", "short/train"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        ('{"log_history": [{"lo', "cut off"),
        ('{"name": "bert"}', "not a Trainer's state"),
        ('{"log_history": []}', "no loss or metric"),
    ],
)
def test_a_bad_file_is_one_line_and_exit_code_2(tmp_path, capsys, content, message):
    file = tmp_path / "trainer_state.json"
    if content:
        file.write_text(content)
    assert backfill(file) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "runs").exists()


def test_an_unwritable_folder_names_the_flag(tmp_path, capsys):
    (save_history(tmp_path, 1.0) / "runs").touch()
    assert backfill(tmp_path) == 2
    assert "--log_dir" in capsys.readouterr().err
