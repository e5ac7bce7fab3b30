"""The choices that a caller can make about a read."""

import codecs
from collections.abc import Mapping
from dataclasses import dataclass, field

DATE_ORDERS = ("dmy", "mdy", "ymd")
COLUMN_KINDS = ("speaker", "text", "conversation", "time", "prompt", "response", "system")
DEFAULT_GAP_HOURS = 6.0


def option(name: str, value: str) -> str:
    """Spell an option for both audiences of an error: Python and the command line."""
    return f'{name}="{value}" (--{name} {value})'


@dataclass(frozen=True)
class Options:
    assistant: tuple[str, ...] = ()
    format: str | None = None
    gap_hours: float = DEFAULT_GAP_HOURS
    redact: bool = False
    date_order: str | None = None
    encoding: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not all(isinstance(name, str) for name in self.assistant):
            raise TypeError(f"assistant must be a name or a list of names, not {self.assistant!r}.")
        if not self.gap_hours > 0:
            raise ValueError(f"gap_hours must be above 0 (inf never splits), not {self.gap_hours!r}.")
        if self.date_order not in (None, *DATE_ORDERS):
            raise ValueError(f"date_order must be one of {', '.join(DATE_ORDERS)}, not {self.date_order!r}.")
        if self.encoding is not None:
            try:
                codecs.lookup(self.encoding)
                "".encode(self.encoding)
            except LookupError:
                raise ValueError(
                    f"encoding must be a text encoding such as utf-8 or cp1252, not {self.encoding!r}."
                ) from None
        if unknown := [kind for kind in self.columns if kind not in COLUMN_KINDS]:
            raise ValueError(f"The keys of columns are {', '.join(COLUMN_KINDS)}, not {unknown[0]!r}.")
