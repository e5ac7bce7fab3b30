"""Wording and escaping for text that people read."""

import re

# C0 and C1 controls but for tab and line feed, and the overrides that reverse the reading direction.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that a terminal shows them instead of obeying them."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """Return "1 row" or "1,204 rows"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
