"""Telling from its text whether a reply loops, or was copied from the training chats."""

import re
from collections.abc import Iterable, Sequence

# Chinese and Japanese put no spaces between words, so two characters count as one.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]{1,2}|\w+(?:'\w+)?")
_STUTTER = re.compile(r"(\S{1,10}?\s?)\1{9}")
_REPEATED_WORDS = 3
# Anyone says "Yes" or "Thank you", so a shorter reply is no copy.
_SHORTEST_COPY = 3
_COPIED_WORDS = 8

Words = tuple[str, ...]


def repeats_itself(text: str) -> bool:
    """Return whether three words in a row come twice, or a few characters ten times over."""
    runs = _runs(_words(text), _REPEATED_WORDS)
    return len(set(runs)) < len(runs) or bool(_STUTTER.search(text))


def which_are_copied(replies: Sequence[str], training: Iterable[str]) -> list[bool]:
    """A copy is a whole message of the training chats, or shares eight words in a row with one."""
    marks = [_marks(reply) for reply in replies]
    unseen = set().union(*marks)
    for text in training:
        # One turn may be a burst of messages, a line each.
        for part in {text, *text.splitlines()}:
            unseen -= _marks(part)
    return [not mine <= unseen for mine in marks]


def _marks(text: str) -> set[Words]:
    words = _words(text)
    return set(_runs(words, min(len(words), _COPIED_WORDS))) if len(words) >= _SHORTEST_COPY else set()


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold().replace("\u2019", "'"))


def _runs(words: list[str], size: int) -> list[Words]:
    return list(zip(*(words[start:] for start in range(size)), strict=False))
