import pytest

from hf_trainkit._cli.main import main
from tests.support.histories import falling, training_logs, write_run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "start"), [("a.png", b"\x89PNG"), ("new/b.PDF", b"%PDF"), ("c.svg", b"<?xml")]
)
def test_picture_has_the_format_of_its_name(tmp_path, name, start):
    runs = [str(write_run(tmp_path / run, training_logs(falling()))) for run in ("one", "two")]
    assert main(["plot", *runs, "-o", str(tmp_path / name), "--smooth", "0.6", "--tail", "0.5"]) == 0
    picture = (tmp_path / name).read_bytes()
    assert picture.startswith(start)
    assert b"/Type3" not in picture


@pytest.mark.parametrize("extra", [["missing"], ["-o", "trainer_state.json"], ["-o", "."], ["--tail", "0"]])
def test_bad_input_exits_2_with_one_line_and_writes_nothing(tmp_path, monkeypatch, capsys, extra):
    monkeypatch.chdir(write_run(tmp_path, training_logs(falling())))
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    assert main(["plot", ".", *extra]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
