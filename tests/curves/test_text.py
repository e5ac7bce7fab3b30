import pytest
from transformers import TrainerCallback

from hf_trainkit import CombinedTensorBoardCallback
from hf_trainkit._curves.text import write_text
from tests.support.curves import runs_under, warnings_in, written
from tests.support.trainers import classifier_trainer


class Remarks(TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        write_text(self, args, state, "remark", "Hi <EOL>\n*there*")

    on_train_end = on_train_begin


@pytest.mark.parametrize(
    ("others", "beside"), [([CombinedTensorBoardCallback], "combined/loss"), ([], "remark")]
)
def test_text_is_shown_literally_beside_the_curves_if_there_are_any(tmp_path, others, beside):
    classifier_trainer(tmp_path, [Remarks, *others], max_steps=2).train()
    (found,) = (tags for run in runs_under(tmp_path) if "remark" in (tags := written(tmp_path / run)))
    assert found["remark"] == [(step, "    Hi <EOL>\n    *there*") for step in (0, 2)]
    assert beside in found


def test_text_that_cannot_be_written_stops_nothing(tmp_path, caplog):
    (tmp_path / "runs").touch()
    trainer = classifier_trainer(tmp_path, [Remarks], max_steps=2)
    trainer.train()
    assert trainer.state.global_step == 2
    assert len(warnings_in(caplog)) == 1


def test_text_cannot_put_off_the_error_for_an_unwritable_log_dir(tmp_path):
    (tmp_path / "runs").touch()
    with pytest.raises(OSError, match="Pass a writable folder"):
        classifier_trainer(tmp_path, [Remarks, CombinedTensorBoardCallback]).train()
