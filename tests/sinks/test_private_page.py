from huggingface_hub.utils import filter_repo_objects

from hf_trainkit._sinks.private_page import Shaded, Table, private_folder, write_section
from tests.support.pages import Page


def test_each_feature_replaces_its_own_section_and_keeps_the_others(tmp_path):
    write_section(tmp_path, "rows", "Rows", ["old"])
    write_section(tmp_path, "answers", "Answers", ["kept"])
    table = Table("Worst", ["row", "loss", "note"], [[1234567, 0.123456, None], [2, float("nan"), "odd"]])
    page = Page(write_section(tmp_path, "rows", "Rows", ["new", table]))
    assert page.within("h2") == ["Answers", "Rows"]
    assert page.within("p")[-2:] == ["kept", "new"]
    assert page.within("td") == ["1234567", "0.1235", "2", "nan"]


def test_text_stays_text(tmp_path):
    odd = '"><img src=x>{{ 1 }}\x1b\ud800'
    table = Table(odd, [odd], [[odd], [[Shaded(odd, 0.5, odd)]]])
    page = Page(write_section(tmp_path, "rows", odd, [odd, table]))
    assert "img" not in page.tags
    assert page.text.count(r'"><img src=x>{{ 1 }}\x1b\ud800') == 6


def test_push_to_hub_leaves_out_the_page_of_a_run_and_of_a_trial(tmp_path):
    for run_folder in (None, tmp_path, tmp_path / "run-0"):
        write_section(private_folder(tmp_path, run_folder), "rows", "Rows", ["secret"])
    files = [str(file.relative_to(tmp_path)) for file in tmp_path.rglob("*.html")]
    assert len(files) == 4
    assert not list(filter_repo_objects(files, ignore_patterns=["_*", "checkpoint-*"]))  # Trainer's patterns
