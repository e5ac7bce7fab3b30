"""Leaving report.html in the output folder, and keeping a notebook's view of it up to date."""

import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any

from transformers import Trainer

from hf_trainkit._log import get_logger, note_swallowed
from hf_trainkit._report.page import REPORT_FILE, notebook_view, summarize_as_logged, write_page
from hf_trainkit._sinks.run_file import keep_run
from hf_trainkit._trainer.aside import preserved_random_state
from hf_trainkit._trainer.run import run_folder
from hf_trainkit._trainer.subscriber import Subscriber, call_last
from hf_trainkit._trainer.warn_once import WarnOnce

logger = get_logger(__name__)

_SHORTEST_PAUSE = 2.0  # seconds between two drawings in a notebook
_LARGEST_SHARE = 0.005  # of the run's time that those may take


class ReportCallback(Subscriber):
    """Writes the page when training ends or fails, and again after each later evaluation."""

    def __init__(self) -> None:
        self._warn = WarnOnce(__name__)
        self._display_id: str | None = None
        self._has_news = False
        self._next_drawing = 0.0

    def on_train_begin(self, *events: Any, **kwargs: Any) -> None:
        trainer = self._find_trainer()
        # The trials of a search, and the attempts of auto_find_batch_size, take turns in one view.
        if not trainer or not (trainer.state.is_hyper_param_search or trainer.args.auto_find_batch_size):
            self._display_id = None
        self._has_news, self._next_drawing = False, 0.0

    def on_epoch_begin(self, *events: Any, **kwargs: Any) -> None:
        if trainer := self._find_trainer():
            call_last(trainer, self)  # The page must have the others' closing findings and figures.

    def on_log(self, *events: Any, **kwargs: Any) -> None:
        self._has_news = True

    def on_step_begin(self, *events: Any, **kwargs: Any) -> None:
        # Only now has the last step been scored and judged.
        is_due = self._has_news and _in_notebook() and perf_counter() >= self._next_drawing
        if is_due and (trainer := self._find_trainer()) and trainer.state.is_world_process_zero:
            began = perf_counter()
            with self._contained(trainer):
                self._show(notebook_view(summarize_as_logged(trainer, is_training=True)))
            pause = max((perf_counter() - began) / _LARGEST_SHARE, _SHORTEST_PAUSE)
            self._has_news, self._next_drawing = False, began + pause

    def on_train_end(self, *events: Any, **kwargs: Any) -> None:
        if trainer := self._find_trainer():
            self._finish(trainer)

    def _on_train_error(self, trainer: Trainer, error: BaseException) -> None:
        self._finish(trainer)

    def on_evaluate(self, *events: Any, **kwargs: Any) -> None:
        if (trainer := self._find_trainer()) and not trainer.is_in_train:
            self._finish(trainer, quietly=True)

    def _finish(self, trainer: Trainer, *, quietly: bool = False) -> None:
        if not (trainer.state.is_world_process_zero and trainer.state.global_step):
            return
        with self._contained(trainer):
            keep_run(trainer)
            summaries, file = summarize_as_logged(trainer), Path(run_folder(trainer)) / REPORT_FILE
            if _in_notebook() and (self._display_id or not quietly):
                self._show(notebook_view(summaries))
            write_page(summaries, file)
            if not quietly:
                logger.info("The run on one page: %s", file)

    def _show(self, view: str) -> None:
        from IPython.display import display

        is_shown, self._display_id = self._display_id is not None, self._display_id or uuid.uuid4().hex
        bundle = {"text/html": view, "text/plain": "The run's report, which needs HTML to be shown."}
        display(bundle, raw=True, display_id=self._display_id, update=is_shown)

    @contextmanager
    def _contained(self, trainer: Trainer) -> Iterator[None]:
        try:
            with preserved_random_state(trainer.args.device):
                yield
        except Exception as error:
            note_swallowed(error)
            self._warn(
                f"The run's report could not be made ({error!r}). The run is not affected, and "
                "`hf-trainkit report` can make it later.",
                about="failure",
            )


def _in_notebook() -> bool:
    """IPython in a terminal has no kernel, and cannot show HTML."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
