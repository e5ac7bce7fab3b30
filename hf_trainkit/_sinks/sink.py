"""What every place that shows a run can do."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from hf_trainkit._history.points import Point


class Sink(Protocol):
    """Text stays text in each: nothing in it is taken for markup."""

    def write_points(self, points: Iterable[Point]) -> None: ...

    def write_text(self, tag: str, text: str, step: int) -> None: ...

    def write_table(
        self, tag: str, columns: Sequence[str], rows: Sequence[Sequence[object]], step: int
    ) -> None: ...
