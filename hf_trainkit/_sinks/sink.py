"""What a tracker must be able to take. A back end is one class with these methods."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Protocol

from transformers import Trainer

from hf_trainkit._history.points import Point

Rows = Sequence[Sequence[object]]


class Sink(Protocol):
    """One run in one tracker. Any method may raise, and does nothing if the tracker has no use for it."""

    def write_points(self, points: Iterable[Point]) -> None: ...

    def write_text(self, tag: str, text: str, step: int) -> None: ...

    def write_table(self, tag: str, columns: Sequence[str], rows: Rows, step: int, as_text: str) -> None:
        """A tracker that has no tables shows `as_text`."""

    def write_findings(self, findings: Mapping[str, str], new: Collection[str], step: int) -> None:
        """`findings` has the text of each code that stands now, and `new` the codes not yet told."""

    def write_status(self, status: str, detail: str, step: int) -> None:
        """`status` is one of `Stage`."""

    def write_page(self, file: Path, is_final: bool) -> None: ...

    def before_kill(self) -> None:
        """A signal is about to end the process, without its exit handlers. Send what is held back."""
        return  # Only a tracker that buffers has anything to do.


class OwnsSink:
    """A callback that has a run in a tracker, to which the other callbacks may write."""

    _tracker: ClassVar[str]  # its name in messages

    def _sink_for(self, trainer: Trainer) -> Sink | None:
        raise NotImplementedError
