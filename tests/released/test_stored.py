"""What a release stored opens, whole, in this one. `make.py` wrote each folder beside this file."""

import json
import shutil
from pathlib import Path

import pytest

import hf_trainkit as kit
from hf_trainkit._cli.main import main
from tests.released.make import stopped_run
from tests.support.curves import LOSS, logged, runs_under, steps, warnings_in, written


@pytest.fixture(autouse=True, params=["b1816cc"])
def _in_a_copy_of_the_release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "stored"))


def test_findings_are_read_and_drawn_from_the_record_and_the_checkpoint():
    recorded = [kit.Finding(**item) for item in json.loads(Path("run/health.json").read_text())["findings"]]
    assert [finding.code for finding in recorded] == ["softmax-twice"]
    assert kit.diagnose("run") == kit.diagnose("run/checkpoint-4") == recorded
    assert [axes.get_title() for axes in kit.plot_curves("run").axes] == ["loss", "accuracy"]


def test_a_run_resumes_into_its_own_curves_with_its_findings(caplog):
    trainer = stopped_run([])
    trainer.train(resume_from_checkpoint=True)
    assert runs_under(Path("run/tb")) == ["eval", "train", "train_sample"]
    for split, key in (("train", "loss"), ("eval", "eval_loss"), ("train_sample", "train_sample_loss")):
        curve = sorted(dict(written(f"run/tb/{split}")[LOSS]).items())
        assert curve == logged(trainer.state.log_history, key)
        assert steps(curve) == [2, 4, 6, 8]
    (summary,) = warnings_in(caplog)
    assert "1 finding: softmax-twice (step 1)" in summary


def test_backfill_knows_the_folder_in_which_a_hidden_nan_was_drawn_as_zero():
    assert written("nan/runs/train")[LOSS][-1] == (4, 0)
    assert main(["backfill", "nan"]) == 0
    assert runs_under(Path("nan/runs")) == ["train"]
    assert str(written("nan/runs/train")[LOSS][-1]) == "(4, nan)"


def test_prepared_dialogues_and_a_bot_give_the_same_ids_and_reply():
    expected = json.loads(Path("expected.json").read_text())
    bot = kit.Chatbot.from_pretrained("bot", temperature=0, max_new_tokens=6)
    kit.setup_dialogue(bot.model, bot.tokenizer)
    rows = kit.encode_dialogues(kit.read_chats("dialogues.jsonl"), bot.tokenizer)
    assert {"rows": rows.to_list(), "reply": bot.reply("Tea?")} == expected
