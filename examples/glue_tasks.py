"""The nine GLUE tasks: their columns, their data and their metrics."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import datasets
import evaluate

try:
    from scipy.stats import pearsonr, spearmanr
    from sklearn.metrics import accuracy_score, f1_score, matthews_corrcoef
except ModuleNotFoundError as error:
    raise SystemExit(
        f"GLUE's metrics need scikit-learn and SciPy ({error}). "
        'In the clone, install them with: pip install ".[glue]"'
    ) from None


@dataclass(frozen=True)
class Task:
    folder: str
    texts: tuple[str, ...]  # as the Hub names them
    labels: tuple[str, ...]  # empty for regression
    metrics: tuple[str, ...] = ("accuracy",)
    tsv_columns: tuple[str, ...] = ()  # the texts and the label, where the TSV names them otherwise
    dev_sets: tuple[str, ...] = ("validation",)


PAIR = ("sentence1", "sentence2")
ENTAILMENT = ("entailment", "not_entailment")
TASKS = {
    "cola": Task("CoLA", ("sentence",), ("unacceptable", "acceptable"), ("matthews_correlation",)),
    "mnli": Task(
        "MNLI",
        ("premise", "hypothesis"),
        ("entailment", "neutral", "contradiction"),
        tsv_columns=(*PAIR, "gold_label"),
        dev_sets=("validation_matched", "validation_mismatched"),
    ),
    "mrpc": Task(
        "MRPC",
        PAIR,
        ("not_equivalent", "equivalent"),
        ("accuracy", "f1"),
        ("#1 string", "#2 string", "quality"),
    ),
    "qnli": Task("QNLI", ("question", "sentence"), ENTAILMENT),
    "qqp": Task(
        "QQP",
        ("question1", "question2"),
        ("not_duplicate", "duplicate"),
        ("accuracy", "f1"),
        ("question1", "question2", "is_duplicate"),
    ),
    "rte": Task("RTE", PAIR, ENTAILMENT),
    "sst2": Task("SST-2", ("sentence",), ("negative", "positive")),
    "stsb": Task("STS-B", PAIR, (), ("pearson", "spearmanr"), (*PAIR, "score")),
    "wnli": Task("WNLI", PAIR, ("not_entailment", "entailment")),
}
COLA_COLUMNS = ["source", "label", "original_mark", "sentence"]  # its files have no header
SCORERS = {
    "accuracy": accuracy_score,
    "f1": f1_score,
    "matthews_correlation": matthews_corrcoef,
    "pearson": lambda references, predictions: pearsonr(references, predictions)[0],
    "spearmanr": lambda references, predictions: spearmanr(references, predictions)[0],
}


class GlueMetric(evaluate.Metric):
    """The scores of `evaluate.load("glue", task)`, which cannot be loaded without the Hub."""

    def _info(self) -> evaluate.MetricInfo:
        number = datasets.Value("int64" if TASKS[self.config_name].labels else "float32")
        features = datasets.Features(predictions=number, references=number)
        return evaluate.MetricInfo(description="GLUE", citation="", features=features)

    def _compute(self, predictions: list[float], references: list[float]) -> dict[str, float]:
        names = TASKS[self.config_name].metrics
        return {name: float(SCORERS[name](references, predictions)) for name in names}


def load_task(name: str, data_dir: str | None) -> datasets.DatasetDict:
    """Return the training and dev sets, from the Hub or from the original TSV folders."""
    task = TASKS[name]
    splits = ("train", *task.dev_sets)
    if data_dir is None:
        everything = datasets.load_dataset("nyu-mll/glue", name)
        return datasets.DatasetDict({split: everything[split] for split in splits})
    folder = Path(data_dir).expanduser()
    if folder.name != task.folder:
        folder /= task.folder
    files = {split: folder / f"{split.replace('validation', 'dev')}.tsv" for split in splits}
    return datasets.DatasetDict({split: read_tsv(file, task) for split, file in files.items()})


def read_tsv(file: Path, task: Task) -> datasets.Dataset:
    """Return every row, or raise ValueError naming the line that cannot be read."""
    lines = _fields_by_line(file)
    header = COLA_COLUMNS if task.folder == "CoLA" else next(lines, (0, []))[1]
    header = [name.strip().lower() for name in header]
    *texts, label = wanted = task.tsv_columns or (*task.texts, "label")
    if not set(wanted) <= set(header):
        raise ValueError(f"{file} must start with a tab-separated header that names {', '.join(wanted)}.")
    rows = []
    for number, fields in lines:
        try:
            if len(fields) != len(header):
                raise ValueError(f"it has {len(fields)} tab-separated fields instead of {len(header)}")
            row = dict(zip(header, fields, strict=True))
            sentences = {name: row[column] for name, column in zip(task.texts, texts, strict=True)}
            rows.append(sentences | {"label": _label(row[label].strip(), task)})
        except ValueError as error:
            raise ValueError(f"{file}, line {number:,}: {error}. Mend or remove that line.") from None
    if not rows:
        raise ValueError(f"{file} has no rows.")
    return datasets.Dataset.from_list(rows)


def _fields_by_line(file: Path) -> Iterator[tuple[int, list[str]]]:
    # GLUE's quotation marks are plain text: a CSV reader would join rows at each unmatched one.
    try:
        with file.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, start=1):
                if line.strip():
                    yield number, line.removesuffix("\n").split("\t")
    except FileNotFoundError:
        raise ValueError(
            f"{file} does not exist. --data_dir is the folder that holds CoLA, SST-2..."
        ) from None
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None


def _label(text: str, task: Task) -> float:
    if not task.labels:
        if not 0 <= (score := float(text)) <= 5:
            raise ValueError(f"the score {text} is not between 0 and 5")
        return score
    for number, name in enumerate(task.labels):
        if text.lower() in (name, str(number)):
            return number
    raise ValueError(f"the label {text!r} is none of {', '.join(task.labels)}, nor the number of one")
