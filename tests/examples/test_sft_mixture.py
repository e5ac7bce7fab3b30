import json
import runpy

import pytest

from tests.support.bots import save_small_base_model
from tests.support.processes import ROOT


@pytest.mark.slow
def test_each_source_gets_its_curves_and_the_answers_choose_the_checkpoint(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(ROOT / "examples/sft_mixture.py")["main"](
        str(save_small_base_model(tmp_path / "base", n_positions=64))
    )
    run = json.loads((tmp_path / "out/mixture/trainkit_run.json").read_text())
    keys = {key for entry in run["log_history"] for key in entry}
    sources = ("sums", "reversing", "initials")
    assert keys >= {f"{split}source/{source}_loss" for split in ("", "eval_") for source in sources}
    assert run["facts"]["metric_for_best_model"] == "exact_match"
    assert f"Kept out/mixture/checkpoint-{run['best_global_step']}," in capsys.readouterr().out
