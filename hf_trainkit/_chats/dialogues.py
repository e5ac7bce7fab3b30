"""The one step that every format shares: from threads of messages to dialogues of turns."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hf_trainkit._chats.threads import Thread

if TYPE_CHECKING:
    from datasets import Dataset

_DIALOGUES_PER_CHUNK = 1000
_FIELDS = ["role", "content"]


@dataclass
class Dialogues:
    """All turns in two flat lists, which is how Arrow stores them. `starts` marks each dialogue."""

    roles: list[str] = field(default_factory=list)
    contents: list[str] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> list[dict[str, str]]:
        turns = range(self.starts[index], self._start(index + 1))
        return [{"role": self.roles[turn], "content": self.contents[turn]} for turn in turns]

    def roles_of(self, index: int) -> list[str]:
        return self.roles[self.starts[index] : self._start(index + 1)]

    def _start(self, index: int) -> int:
        return self.starts[index] if index < len(self.starts) else len(self.roles)

    def add(self, thread: Thread, roles: Mapping[str, str], gap_seconds: float) -> None:
        """Join each speaker's burst into a turn, and start a dialogue after each long silence.

        09:00 Ann  hi        user       hi\\nthere?
        09:00 Ann  there?
        09:02 Sam  yes       assistant  yes
        18:30 Sam  back      (a new dialogue) assistant  back
        """
        if not thread.messages:
            return
        bursts: list[list[str]] = []
        join_bursts = not thread.keep_turns
        before, speaking = thread.messages[0][0], None
        self.starts.append(len(self.roles))
        for time, speaker, text in thread.messages:
            if abs(time - before) > gap_seconds:
                self.starts.append(len(self.roles))
                speaking = None
            before = time
            if speaker == speaking and join_bursts:
                bursts[-1].append(text)
            else:
                speaking = speaker
                self.roles.append(roles[speaker])
                bursts.append([text])
        self.contents += map(_storable, map("\n".join, bursts))

    def to_dataset(self) -> "Dataset":
        import pyarrow as pa
        from datasets import Dataset

        chunks = []
        # Left to itself, datasets would pickle and hash the whole table for its cache key.
        fingerprint = hashlib.sha256()
        for first in range(0, len(self), _DIALOGUES_PER_CHUNK):
            last = min(first + _DIALOGUES_PER_CHUNK, len(self))
            start, end = self._start(first), self._start(last)
            offsets = pa.array([self._start(index) - start for index in range(first, last + 1)], pa.int32())
            columns = [pa.array(column[start:end], pa.string()) for column in (self.roles, self.contents)]
            chunks.append(pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays(columns, _FIELDS)))
            for array in (offsets, *columns):
                for buffer in array.buffers()[1:]:
                    fingerprint.update(buffer)
        table = pa.table({"messages": pa.chunked_array(chunks)})
        return Dataset(table, fingerprint=fingerprint.hexdigest()[:16])


def _storable(text: str) -> str:
    """JSON can spell half an emoji, which UTF-8 cannot hold."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text
