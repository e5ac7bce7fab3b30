import os
import shutil

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from hf_trainkit import CombinedTensorBoardCallback
from tests.support.curves import LOSS, At, Crash, crash, logged, warnings_in, written
from tests.support.trainers import classifier_trainer

needs_full_device = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


def fill_disk(folder):
    """Make every further write to the folder's event files fail as on a full disk."""
    for file in list(folder.rglob("*tfevents*")):
        file.rename(file.with_name("kept"))
        file.symlink_to("/dev/full")


def free_disk(folder):
    for file in list(folder.rglob("*tfevents*")):
        if file.is_symlink():
            file.with_name("kept").replace(file)


@needs_full_device
@pytest.mark.swallows
def test_a_full_disk_is_one_warning_and_the_gap_is_filled_later(tmp_path, caplog):
    tb = tmp_path / "tb"
    faults = [At(5, lambda: fill_disk(tb)), At(11, lambda: free_disk(tb))]
    trainer = classifier_trainer(tmp_path, [CombinedTensorBoardCallback(tb), *faults], max_steps=12)
    trainer.train()
    (warning,) = warnings_in(caplog)
    assert "No space left on device" in warning
    assert str(tb) in warning
    assert trainer.state.global_step == 12
    assert sorted(set(written(tb / "train")[LOSS])) == logged(trainer.state.log_history, "loss")


@pytest.mark.swallows
def test_a_vanished_folder_is_one_warning_and_is_rebuilt_at_the_next_checkpoint(tmp_path, caplog):
    tb, seen = tmp_path / "tb", []
    steps = [At(5, lambda: shutil.rmtree(tb)), At(9, lambda: seen.extend(written(tb / "train")[LOSS]))]
    trainer = classifier_trainer(
        tmp_path, [CombinedTensorBoardCallback(tb), *steps], max_steps=12, save_strategy="steps", save_steps=8
    )
    trainer.train()
    losses = logged(trainer.state.log_history, "loss")
    assert len(warnings_in(caplog)) == 1
    assert seen == losses[:4]
    assert written(tb / "train")[LOSS] == losses


@pytest.mark.swallows
def test_a_folder_that_stays_unwritable_is_one_warning(tmp_path, caplog):
    tb = tmp_path / "tb"

    def block():
        shutil.rmtree(tb)
        tb.touch()

    trainer = classifier_trainer(
        tmp_path, [CombinedTensorBoardCallback(tb), At(3, block)], save_strategy="steps", save_steps=4
    )
    trainer.train()
    assert "eval_loss" in trainer.evaluate()
    (warning,) = warnings_in(caplog)
    assert "hf-trainkit backfill" in warning
    assert trainer.state.global_step == 8


def test_an_unwritable_log_dir_is_an_error_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    trainer = classifier_trainer(tmp_path, [CombinedTensorBoardCallback(tmp_path / "file" / "tb")])
    with pytest.raises(OSError, match=r"cannot write to .*tb .*Pass a writable folder as log_dir"):
        trainer.train()
    assert trainer.state.global_step == 0


class NoAppend(MemoryFileSystem):
    """An object store, which replaces a file that is opened for appending."""

    protocol = "noappend"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("noappend://"))

    def _open(self, path, mode="rb", **options):
        return super()._open(path, mode.replace("a", "w"), **options)


@pytest.mark.parametrize("file_bytes", [100, 2**16])
def test_a_store_that_cannot_append_gets_whole_curves_also_through_a_resume(
    tmp_path, monkeypatch, file_bytes
):
    fsspec.register_implementation("noappend", NoAppend, clobber=True)
    monkeypatch.setattr("hf_trainkit._sinks.event_files._REMOTE_FILE_BYTES", file_bytes)
    root, saving = f"noappend://bucket/{file_bytes}", {"save_strategy": "steps", "save_steps": 4}
    with pytest.raises(Crash):
        classifier_trainer(tmp_path, [CombinedTensorBoardCallback(root), At(5, crash)], **saving).train()
    trainer = classifier_trainer(tmp_path, [CombinedTensorBoardCallback(root)], **saving)
    trainer.train(resume_from_checkpoint=True)
    NoAppend().get(f"{root}/train", str(tmp_path / "fetched"), recursive=True)
    assert written(tmp_path / "fetched")[LOSS] == logged(trainer.state.log_history, "loss")
