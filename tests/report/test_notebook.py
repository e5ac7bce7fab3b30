import base64

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.processes import ROOT

CELLS = [
    """
import hf_trainkit as kit
from tests.support.histories import falling, training_logs, write_run
from tests.support.trainers import classifier_trainer
arguments = dict(max_steps=40, eval_steps=20, disable_tqdm=False)
trainer = classifier_trainer("out", kit.recommended_callbacks(), **arguments)
""",
    "trainer.train();",
    "kit.plot_curves(trainer)",
    'kit.diagnose(write_run(__import__("pathlib").Path("nan"), training_logs([*falling(), float("nan")])))',
    "_[0]",
    "kit.diagnose(trainer)",
]


@pytest.mark.slow
def test_a_notebook_shows_one_view_that_follows_the_run_and_results_show_themselves(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    drawings = []

    class Client(NotebookClient):
        def process_message(self, message, *where):
            if 'class="trainkit' in (view := message["content"].get("data", {}).get("text/html", "")):
                drawings.append((message["msg_type"], view))
            return super().process_message(message, *where)

    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    Client(notebook, timeout=300, resources={"metadata": {"path": str(tmp_path)}}).execute()
    _, training, figure, findings, finding, none = (
        [output.data for output in cell.outputs if "data" in output] for cell in notebook.cells
    )
    (first, early), *updates = drawings
    assert first == "display_data"
    assert "step 2 of 40" in early
    assert {kind for kind, _ in updates} == {"update_display_data"}
    assert len(updates) < 15  # of 20 logs
    table, view = (shown["text/html"] for shown in training)
    assert "Validation Loss" in table
    assert "40 steps" in view
    assert "so far" not in view
    assert base64.b64decode(figure[0]["image/png"]).startswith(b"\x89PNG")
    assert "non-finite" in findings[0]["text/html"]
    assert "Fix:" in finding[0]["text/html"]
    assert "No findings" in none[0]["text/html"]
