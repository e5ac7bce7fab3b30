"""One decoded file, as a reader sees it."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from hf_trainkit._chats.errors import ChatFormatError
from hf_trainkit._chats.options import Options
from hf_trainkit._chats.sources import suffix_of
from hf_trainkit._chats.threads import Drop

_OPENS_AS_JSON = re.compile(r'\s*(\{\s*("|\}|$)|\[\s*(\{|\[|\]|$|"[^"\n]*"\s*[,\]]))')
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_DECODER = json.JSONDecoder(strict=False)
# What a record of the wrong shape raises when a reader takes it apart.
_WRONG_SHAPE = (KeyError, IndexError, TypeError, AttributeError, ValueError, OverflowError)


class Document:
    """A file's text, with the tally of what its reader drops and wants to warn of."""

    def __init__(
        self, path: PurePosixPath, text: str, options: Options, companion: Callable[[PurePosixPath], Any]
    ) -> None:
        self.path = path
        self.text = _without_fence(text)
        self.options = options
        # The JSON of another file of the same export, or None if there is none.
        self.companion = companion
        self.drops: Counter[Drop] = Counter()
        self.warnings: list[str] = []
        # Names of files that were sent in this chat, which are not chats themselves.
        self.attachments: set[str] = set()
        self._value_starts: list[int] = []

    @cached_property
    def suffix(self) -> str:
        return suffix_of(self.path)

    @cached_property
    def is_json(self) -> bool:
        return bool(_OPENS_AS_JSON.match(self.text))

    @cached_property
    def lines(self) -> list[str]:
        # Not splitlines(): U+2028 and form feeds are part of a message.
        return re.split(r"\r*\n|\r", self.text) if "\r" in self.text else self.text.split("\n")

    @cached_property
    def values(self) -> list[Any]:
        """The top-level JSON values: one for JSON, one a line for JSON Lines."""
        values, position = [], 0
        while start := _NOT_SPACE.search(self.text, position):
            try:
                value, position = _DECODER.raw_decode(self.text, start.start())
            except json.JSONDecodeError as error:
                raise self._bad_json(error) from None
            except RecursionError:
                raise self.error(
                    "the JSON is nested past the limit of about 1,000 levels, which no chat export is.",
                    self._line_at(start.start()),
                ) from None
            except ValueError as error:
                raise self.error(f"the JSON cannot be read: {error}", self._line_at(start.start())) from None
            values.append(value)
            self._value_starts.append(start.start())
        return values

    @cached_property
    def records(self) -> list[Any]:
        """The items of a JSON array or the lines of JSON Lines, or nothing for other text."""
        if not self.is_json:
            return []
        return self.values[0] if len(self.values) == 1 and isinstance(self.values[0], list) else self.values

    @cached_property
    def root(self) -> dict[str, Any]:
        """The file's one JSON object, or an empty one if it holds anything else."""
        alone = self.is_json and len(self.values) == 1 and isinstance(self.values[0], dict)
        return self.values[0] if alone else {}

    def place_of(self, record: int) -> str:
        if len(self.values) > 1:
            return self._line_at(self._value_starts[record])
        return f"record {record + 1:,}"

    def error(self, problem: str, place: str | None = None) -> ChatFormatError:
        return ChatFormatError(f"{self.path}, {place}: {problem}" if place else f"{self.path}: {problem}")

    def warn(self, problem: str) -> None:
        if problem not in self.warnings:
            self.warnings.append(problem)

    @contextmanager
    def expecting(self, shape: str, place: Callable[[], str | None]) -> Iterator[None]:
        """Turn a record of the wrong shape into an error. `place` is asked only then."""
        try:
            yield
        except ChatFormatError:
            raise
        except _WRONG_SHAPE as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            raise self.error(
                f"expected {shape}, but {cause}. Mend or remove it, or export the chat again.", place()
            ) from error

    def _line_at(self, position: int) -> str:
        line = self.text.count("\n", 0, position) + 1
        return f"line {line:,}"

    def _bad_json(self, error: json.JSONDecodeError) -> ChatFormatError:
        place = f"line {error.lineno:,}, column {error.colno:,}"
        if error.msg.startswith("Unterminated") or re.fullmatch(r"[\w\\.-]*\s*", self.text[error.pos :]):
            return self.error("the JSON is cut off. Download or copy the file again.", place)
        return self.error(f"this is not valid JSON ({error.msg}). Mend it, or export the file again.", place)


def _without_fence(text: str) -> str:
    """Data copied out of a chatbot's answer comes in a Markdown fence. The line numbers stay."""
    if text.startswith("```") and (inside := text.rstrip()).endswith("\n```"):
        return inside[inside.index("\n") : -3]
    return text


def first_has(records: object, *keys: str) -> bool:
    """Tell whether this is a list in which one of the first records has all these keys."""
    return isinstance(records, list) and any(
        isinstance(record, dict) and all(key in record for key in keys) for record in records[:20]
    )
