import importlib
import json
import math
import runpy
import sys

import datasets
import pytest
from transformers import AutoConfig, BertModel, BertTokenizerFast

from tests.support.curves import LOSS, runs_under, steps, written
from tests.support.processes import ROOT, run_on_two_ranks
from tests.support.trainers import tiny_classifier

EXAMPLES = ROOT / "examples"
TEXTS = [('"a good film', "a film"), ("a bad film", "n/a"), ("good\u2028good", 'bad "film')] * 2
MNLI = "index\tpromptID\tpairID\tgenre\tsentence1_binary_parse\tsentence2_binary_parse\tsentence1_parse\t"
MNLI += "sentence2_parse\tsentence1\tsentence2\tlabel1\tgold_label"
PAIR = "0\t{first}\t{second}\t{label}"
ENTAILMENT = ["entailment", "not_entailment", "entailment"]
BINARY = [0, 1, 0]
# For each task: its folder, the header and row of its original files, three labels, and its metrics.
LAYOUTS = {
    "cola": ("CoLA", None, "gj04\t{label}\t\t{first}", BINARY, ["matthews_correlation"]),
    "mnli": (
        "MNLI",
        MNLI,
        "0\t1\t1n\tfiction\t(a)\t(b)\t(c)\t(d)\t{first}\t{second}\tneutral\t{label}",
        ["entailment", "neutral", "contradiction"],
        ["matched_accuracy", "mismatched_accuracy"],
    ),
    "mrpc": (
        "MRPC",
        "\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String",
        "{label}\t1\t2\t{first}\t{second}",
        BINARY,
        ["accuracy", "f1"],
    ),
    "qnli": ("QNLI", "index\tquestion\tsentence\tlabel", PAIR, ENTAILMENT, ["accuracy"]),
    "qqp": (
        "QQP",
        "id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate",
        "0\t1\t2\t{first}\t{second}\t{label}",
        BINARY,
        ["accuracy", "f1"],
    ),
    "rte": ("RTE", "index\tsentence1\tsentence2\tlabel", PAIR, ENTAILMENT, ["accuracy"]),
    "sst2": ("SST-2", "sentence\tlabel", "{first}\t{label}", BINARY, ["accuracy"]),
    "stsb": (
        "STS-B",
        "index\tgenre\tfilename\tyear\told_index\tsource1\tsource2\tsentence1\tsentence2\tscore",
        "0\tnews\tMSRpar\t2012\t1\tnone\tnone\t{first}\t{second}\t{label}",
        [0.0, 1.0, 4.25],
        ["pearson", "spearmanr"],
    ),
    "wnli": ("WNLI", "index\tsentence1\tsentence2\tlabel", PAIR, BINARY, ["accuracy"]),
}


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    root = tmp_path_factory.mktemp("glue")
    for folder, header, row, labels, _ in LAYOUTS.values():
        rows = [row.format(first=a, second=b, label=c) for (a, b), c in zip(TEXTS, labels * 2, strict=True)]
        (root / folder).mkdir()
        for name in ("train", "dev_matched", "dev_mismatched") if folder == "MNLI" else ("train", "dev"):
            (root / folder / f"{name}.tsv").write_text("\n".join(filter(None, [header, *rows])), "utf-8")
    return root


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\ngood\nbad\nfilm\n")
    BertTokenizerFast.from_pretrained(folder).save_pretrained(folder)
    BertModel(tiny_classifier().config).save_pretrained(folder)
    return folder


@pytest.fixture
def glue(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("glue")


@pytest.fixture
def flags(tmp_path, data_dir, model_dir):
    def for_task(task, **more):
        given = {
            "task_name": task,
            "data_dir": data_dir,
            "model_name_or_path": model_dir,
            "output_dir": tmp_path,
        }
        return [f"--{name}={value}" for name, value in (given | more).items() if value is not None]

    return for_task


def results(folder):
    return json.loads((folder / "eval_results.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("task", LAYOUTS)
def test_every_task_trains_evaluates_each_epoch_and_draws(glue, flags, tmp_path, task, capsys):
    glue.main(flags(task, num_train_epochs=2))
    assert {f"eval_{metric}" for metric in LAYOUTS[task][-1]} <= results(tmp_path).keys()
    (run,) = (tmp_path / "runs").iterdir()
    dev_sets = ["eval_matched", "eval_mismatched"] if task == "mnli" else ["eval"]
    assert runs_under(run) == [*dev_sets, "train", "train_sample"]
    assert all(steps(written(run / split)[LOSS]) == [1, 2] for split in runs_under(run))
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert AutoConfig.from_pretrained(tmp_path).num_labels == {"mnli": 3, "stsb": 1}.get(task, 2)
    suspects = capsys.readouterr().out.partition("Suspect training rows")[2].splitlines()[1:]
    assert len(suspects) == len(TEXTS)
    assert all(repr(TEXTS[int(line.split()[1].rstrip(","))][0]) in line for line in suspects)


@pytest.mark.parametrize("task", LAYOUTS)
def test_no_row_is_lost_and_labels_are_numbered_as_on_the_hub(glue, data_dir, task):
    for rows in glue.load_task(task, data_dir).values():
        assert list(rows["label"]) == {"mnli": [0, 1, 2], "stsb": [0, 1, 4.25]}.get(task, BINARY) * 2
        for place, column in enumerate(glue.TASKS[task].texts):
            assert list(rows[column]) == [texts[place] for texts in TEXTS]


@pytest.mark.parametrize(
    ("task", "predictions", "references", "expected"),
    [
        ("mrpc", [1, 1, 1, 0], [1, 1, 0, 0], {"accuracy": 0.75, "f1": 0.8}),
        ("cola", [1, 1, 1, 0], [1, 1, 0, 0], {"matthews_correlation": 3**-0.5}),
        ("stsb", [0.5, 1.5, 5.5], [1.0, 2.0, 3.0], {"pearson": 5 / 28**0.5, "spearmanr": 1.0}),
    ],
)
def test_metrics_have_their_known_values(glue, task, predictions, references, expected):
    metric = glue.GlueMetric(task, keep_in_memory=True)
    assert metric.compute(predictions=predictions, references=references) == pytest.approx(expected)


def test_without_data_dir_it_asks_the_hub_and_can_only_evaluate(glue, flags, tmp_path, monkeypatch):
    rows = datasets.Dataset.from_dict({"sentence": ["good", "bad"], "label": [1, 0], "idx": [0, 1]})
    hub = {("nyu-mll/glue", "sst2"): dict.fromkeys(["train", "validation", "test"], rows)}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: hub[name])
    glue.main(flags("SST-2", data_dir=None, do_train="false"))
    assert "eval_accuracy" in results(tmp_path)
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "train.tsv does not exist"),
        (b"sentence,label\ngood,1\n", "tab-separated header that names sentence, label"),
        (b"sentence\tlabel\ngood\t1\nbad\n", "line 3: it has 1 tab-separated fields instead of 2"),
        (b"sentence\tlabel\ngood\t2\n", "line 2: the label '2'"),
        (b"sentence\tlabel\ncaf\xe9\t1\n", "not UTF-8"),
        (b"sentence\tlabel\n", "has no rows"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(glue, flags, tmp_path, content, message):
    (tmp_path / "SST-2").mkdir()
    if content:
        (tmp_path / "SST-2/train.tsv").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        glue.main(flags("sst2", data_dir=tmp_path))


def test_a_score_outside_the_scale_is_refused_whatever_the_headers_case(glue, tmp_path):
    (tmp_path / "STS-B").mkdir()
    (tmp_path / "STS-B/train.tsv").write_bytes(b"Sentence1\tSentence2\t Score\r\na\tb\t5\r\n\t\t27.5\r\n")
    with pytest.raises(ValueError, match=r"line 3: the score 27\.5 is not between 0 and 5"):
        glue.load_task("stsb", tmp_path / "STS-B")


@pytest.mark.parametrize("missing", ["sklearn.metrics", "scipy.stats"])
def test_without_the_extra_it_says_what_to_install(missing, monkeypatch):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(SystemExit, match=rf'{missing}.*pip install "\.\[glue\]"'):
        runpy.run_path(EXAMPLES / "glue_tasks.py")


def test_a_diverged_run_fails_and_saves_no_model(glue, flags, tmp_path):
    with pytest.raises(SystemExit, match="No model was saved"):
        glue.main(flags("sst2", learning_rate=1e38, per_device_train_batch_size=1))
    assert not list(tmp_path.rglob("model.safetensors"))


@pytest.mark.slow
def test_it_runs_unchanged_on_two_processes(flags, tmp_path):
    arguments = flags("mnli", num_train_epochs=1, per_device_train_batch_size=1)
    code, output = run_on_two_ranks(EXAMPLES / "glue.py", *arguments)
    assert code == 0, output
    (run,) = (tmp_path / "runs").iterdir()
    # Six rows make three steps on two processes, and the model still guesses among three labels.
    guess = pytest.approx(math.log(3), abs=0.05)
    assert written(run / "train")[LOSS] == [(1, guess), (2, guess), (3, guess)]
    assert written(run / "eval_matched")[LOSS] == [(3, guess)]
