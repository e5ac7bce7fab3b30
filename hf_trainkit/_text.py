"""Wording and escaping for text that people read."""

import re

# C0 and C1 controls but for tab and line feed, and the overrides that reverse the reading direction.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that a terminal shows them instead of obeying them."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def said_by(name: str | None, text: str) -> str:
    """Return "Ann: Lunch?". A name in the text, unlike one in a field, reaches the model in any template."""
    return f"{' '.join(name.split())}: {text}" if name and name.strip() else text


def in_bytes(size: float) -> str:
    """Return "330 MB" or "4.2 GB"."""
    if size >= 1e9:
        return f"{size / 1e9:,.1f} GB"
    return f"{size / 1e6:.0f} MB" if size >= 1e7 else f"{size / 1e3:,.0f} kB"


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """Return "1 row" or "1,204 rows"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
