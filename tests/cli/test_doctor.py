import json
import re

import pytest

from hf_trainkit._cli.main import main
from tests.support.histories import falling, training_logs, write_run
from tests.support.processes import run_python


def test_healthy_run_exits_0_and_says_how_much_was_judged(tmp_path, capsys):
    assert main(["doctor", str(write_run(tmp_path, training_logs(falling()), max_steps=800))]) == 0
    assert "50 training logs, up to step 500 of 800" in capsys.readouterr().out
    assert main(["doctor", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == []


def test_findings_exit_1_as_text_and_as_json(tmp_path, capsys):
    run = str(write_run(tmp_path, training_logs([*falling(), 9.0])))
    assert main(["doctor", run]) == 1
    text = capsys.readouterr().out
    assert main(["doctor", "--json", run]) == 1
    (finding,) = json.loads(capsys.readouterr().out)
    status, rest = text.split("\n\n", 1)
    assert status == "Ending unknown: its files stop at step 510."
    assert rest.startswith(f"loss-spike at step 510\n  {finding['evidence']}\n  Fix: {finding['fix']}\n")
    assert list(finding) == ["code", "step", "evidence", "fix"]


def test_several_runs_are_judged_each_under_its_name(tmp_path, capsys):
    good = str(write_run(tmp_path / "good", training_logs(falling())))
    bad = str(write_run(tmp_path / "bad", training_logs([*falling(), 9.0])))
    assert main(["doctor", good, bad]) == 1
    text = capsys.readouterr().out
    assert text.index(f"No findings in {good}") < text.index(f"== {bad}\n") < text.index("loss-spike at")
    assert main(["doctor", "--json", good, bad]) == 1
    assert [(each["run"], each["code"]) for each in json.loads(capsys.readouterr().out)] == [
        (bad, "loss-spike")
    ]


def test_it_says_how_many_checks_ran_and_why_the_others_did_not(tmp_path, capsys):
    main(["doctor", str(write_run(tmp_path, training_logs(falling())))])
    text = " ".join(capsys.readouterr().out.split())
    assert re.search(r"\d+ checks ran, and \d+ did not", text)
    assert "Skipped because there are too few evaluations with a loss: eval-oscillation, overfitting." in text


def test_short_history_is_not_called_healthy(tmp_path, capsys):
    main(["doctor", str(write_run(tmp_path, training_logs([1.0])))])
    assert "too few to judge" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("notes.txt", "", "holds no trainer_state.json"),
        ("trainer_state.json", '{"log_hist', "cut off"),
        ("health.json", '{"version": 1, "find', "cut off"),
        ("health.json", '{"status": "ok"}', "does not hold findings"),
        ("health.json", '{"version": 2}', "newer hf_trainkit"),
    ],
)
def test_bad_file_exits_2_with_one_line(tmp_path, capsys, name, content, message):
    (tmp_path / name).write_text(content)
    assert main(["doctor", str(tmp_path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.slow
def test_doctor_and_plot_load_neither_torch_nor_transformers(tmp_path):
    write_run(tmp_path, training_logs(falling()))
    script = (
        "import sys; from hf_trainkit._cli.main import main;"
        "assert main(['doctor', '.']) == main(['plot', '.']) == 0;"
        "assert not {'torch', 'transformers', 'matplotlib.pyplot'} & sys.modules.keys()"
    )
    code, output = run_python("-c", script, cwd=tmp_path)
    assert code == 0, output
