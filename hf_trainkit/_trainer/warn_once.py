"""Telling the user a thing once, however often it happens and on however many ranks."""

import logging

from hf_trainkit._log import get_logger
from hf_trainkit._text import printable
from hf_trainkit._trainer.ranks import is_main_process


class WarnOnce:
    def __init__(self, logger_name: str) -> None:
        self._logger = get_logger(logger_name)
        self._told: set[str] = set()

    def __call__(
        self, message: str, *, about: str = "", level: int = logging.WARNING, on_any_rank: bool = False
    ) -> None:
        """Messages with the same `about` count as one. `on_any_rank` is for what one rank alone may meet."""
        if (about or message) not in self._told and (on_any_rank or is_main_process()):
            self._logger.log(level, "%s", printable(message))
        self._told.add(about or message)

    def forget(self, about: str) -> None:
        self._told.discard(about)
