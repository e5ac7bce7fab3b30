"""One or more runs as a page that needs no server, no network and no script."""

from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from hf_trainkit._errors import FileError, InputError
from hf_trainkit._files import replacing
from hf_trainkit._health.diagnose import examine
from hf_trainkit._history.importance import choose_metrics
from hf_trainkit._history.points import TRAIN
from hf_trainkit._history.run import RunPath, TrainerLike, load_run
from hf_trainkit._history.time_spent import duration
from hf_trainkit._report.chart import Chart, Drawn, Pen, chart
from hf_trainkit._report.runs import COLORS, Runs, as_list, distinct_names
from hf_trainkit._report.summary import Summary, settings_tables
from hf_trainkit._text import counted, printable

REPORT_FILE = "report.html"
_CHARTS, _CHARTS_IN_NOTEBOOK = 7, 6  # few, so that the findings are not far down
_MOST_FOLDED = 100  # charts behind "further metrics"
_OPTIMIZER = ("learning_rate", "grad_norm")
_DASHES = ("6 3", "2 3", "8 3 2 3", "12 4", "6 3 2 3 2 3")
_NEUTRAL = "#444444"


def write_report(runs: Runs, path: RunPath = REPORT_FILE) -> Path:
    """Write a page with the verdict, curves, findings, time and settings of one run or several.

    The file stands alone, and holds no secret, no folder and no logged text.

    Args:
        runs: Trainers, output folders, checkpoints or trainer_state.json files.
        path: The .html file to write, which is returned.
    """
    file = Path(path).expanduser()
    if file.is_dir() or file.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"Cannot write a page to {file}. Name a file that ends in .html.")
    write_page(summarize(runs), file)
    return file


def summarize(runs: Runs) -> list[Summary]:
    sources = as_list(runs)
    loaded = [load_run(source) for source in sources]
    return [
        Summary(name, source, run, examine(source))
        for name, source, run in zip(distinct_names(loaded), sources, loaded, strict=True)
    ]


def summarize_as_logged(trainer: TrainerLike, *, is_training: bool = False) -> list[Summary]:
    """Unlike `summarize`, this never loads a batch to check the set-up, so one rank may do it alone."""
    run = load_run(trainer)
    return [Summary(run.name, trainer, run, examine(run), is_training)]


def write_page(summaries: list[Summary], file: Path) -> None:
    page = _render("page.html", summaries, in_notebook=False)
    try:
        with replacing(file) as scratch:
            scratch.write_text(page, encoding="utf-8")
    except OSError as error:
        raise FileError(
            f"Cannot write {file}: {error.strerror}. Name a file in a writable folder."
        ) from error


def notebook_view(summaries: list[Summary]) -> str:
    """Return the page's body, with fewer charts and its later sections folded."""
    return _render("view.html", summaries, in_notebook=True)


def _render(template: str, summaries: list[Summary], in_notebook: bool) -> str:
    meanings = [summary.run.meaning for summary in summaries]
    choice = choose_metrics(meanings, _CHARTS_IN_NOTEBOOK if in_notebook else _CHARTS)
    logged = {line.metric for meaning in meanings for line in meaning.history}
    optimizer = [] if in_notebook else [metric for metric in _OPTIMIZER if metric in logged]
    folded = [] if in_notebook else choice.further[:_MOST_FOLDED]
    drawing = _Drawing(summaries, {*choice.shown, *optimizer, *folded})
    charts = [drawing.chart(metric) for metric in [*choice.shown, *optimizer]]
    return (
        _templates()
        .get_template(template)
        .render(
            summaries=summaries,
            in_notebook=in_notebook,
            title=summaries[0].name if len(summaries) == 1 else f"{len(summaries)} runs compared",
            colors=[COLORS[index % len(COLORS)] for index in range(len(summaries))],
            legend=drawing.legend(),
            charts=charts,
            folded=[drawing.chart(metric) for metric in folded],
            left_out=choice._replace(further=choice.further[len(folded) :]).left_out(),
            findings=drawing.findings,
            settings=settings_tables(summaries),
        )
    )


class _Drawing:
    """A split has its own dashes. The colour goes to the run, or to the split if there is one run."""

    def __init__(self, summaries: list[Summary], metrics: set[str]) -> None:
        self._summaries = summaries
        self._lines = [
            (index, line)
            for index, summary in enumerate(summaries)
            for line in summary.run.meaning.history
            if line.metric in metrics
        ]
        order = sorted(
            (line for _, line in self._lines), key=lambda line: (line.split != TRAIN, not line.held_out)
        )
        self._splits = list(dict.fromkeys(line.split for line in order))
        self._last_step = max(
            [1, *(line.steps[-1] for line in order)]
            + [(each.is_training and each.run.max_steps) or each.run.last_step for each in summaries]
        )
        self.findings = [(summary, finding) for summary in summaries for finding in summary.findings]

    def chart(self, metric: str) -> Chart:
        lines = [
            Drawn(line, self._pen(index, line.split), self._summaries[index].run.meaning.best_step)
            for index, line in self._lines
            if line.metric == metric
        ]
        marks = [(finding.step, count) for count, (_, finding) in enumerate(self.findings, start=1)]
        drawn = chart(metric, sorted(lines, key=lambda line: line.series.held_out), marks, self._last_step)
        higher = self._summaries[0].run.meaning.higher_is_better(metric)
        drawn.caption = "" if higher is None else "higher is better" if higher else "lower is better"
        return drawn

    def legend(self) -> list[Pen]:
        splits = [self._pen(0, split)._replace(label=split) for split in self._splits]
        if len(self._summaries) == 1:
            return splits
        runs = [
            self._pen(index, TRAIN)._replace(label=each.name) for index, each in enumerate(self._summaries)
        ]
        return runs + [pen._replace(color=_NEUTRAL) for pen in splits]

    def _pen(self, run: int, split: str) -> Pen:
        place = 0 if split == TRAIN else self._splits.index(split) + (TRAIN not in self._splits)
        dashes = _DASHES[(place - 1) % len(_DASHES)] if place else "none"
        if len(self._summaries) == 1:
            return Pen(split, COLORS[place % len(COLORS)], dashes)
        return Pen(f"{self._summaries[run].name}, {split}", COLORS[run % len(COLORS)], dashes)


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("hf_trainkit._report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals |= {"counted": counted, "duration": duration}
    return templates


def _visible(value: Any) -> Any:
    return printable(value) if type(value) is str else value  # Markup, which macros return, is a subclass.
