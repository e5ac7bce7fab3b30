"""Keeping bars and escape codes out of output that goes to a file."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from transformers.utils.logging import disable_progress_bar, enable_progress_bar, is_progress_bar_enabled

_STYLE = re.compile(r"\x1b\[[0-9;]*m")


@contextmanager
def transformers_bars(*, shown: bool) -> Iterator[None]:
    """Its bars for loading and saving would break into the training bar at every checkpoint."""
    hide = is_progress_bar_enabled() and not shown
    if hide:
        disable_progress_bar()
    try:
        yield
    finally:
        if hide:
            enable_progress_bar()


@contextmanager
def plain_if_redirected() -> Iterator[None]:
    """transformers draws bars, and sets the title of its load report in bold, wherever they go."""
    is_terminal = sys.stderr.isatty()
    handlers = [] if is_terminal else list(logging.getLogger("transformers").handlers)
    for handler in handlers:
        handler.addFilter(_without_styles)
    try:
        with transformers_bars(shown=is_terminal):
            yield
    finally:
        for handler in handlers:
            handler.removeFilter(_without_styles)


def _without_styles(record: logging.LogRecord) -> bool:
    record.msg = _STYLE.sub("", str(record.msg))
    return True
