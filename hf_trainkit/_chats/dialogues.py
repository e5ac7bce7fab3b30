"""The one step that every format shares: from threads of messages to dialogues of turns."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_trainkit._chats.options import Options
from hf_trainkit._chats.redact import redact
from hf_trainkit._chats.speakers import ASSISTANT, SYSTEM, USER
from hf_trainkit._chats.threads import Message, Packed, Thread

if TYPE_CHECKING:
    from datasets import Dataset

_MESSAGES_PER_CHUNK = 10_000
_ROLES = (USER, ASSISTANT, SYSTEM)

Turns = list[dict[str, str]]


class Dialogues:
    """The dialogues, held in Arrow chunks as a dataset holds them."""

    def __init__(
        self, threads: Sequence[Thread], roles: Sequence[Mapping[str, str]], options: Options
    ) -> None:
        """`roles` gives, for each thread, the role of each of its speakers."""
        self.turn_count = self.redacted_turns = self.without_assistant = 0
        self._options = options
        self._chunks: list[pa.ListArray] = []
        waiting: list[tuple[Thread, Mapping[str, str]]] = []
        size = 0
        for thread, cast in zip(threads, roles, strict=True):
            if thread.packed or size >= _MESSAGES_PER_CHUNK:
                self._add_threads(waiting)
                waiting, size = [], 0
            if thread.packed:
                self._add(thread.packed, [cast.get(name, USER) for name in thread.packed.names], [0], False)
            elif thread.messages:
                waiting.append((thread, cast))
                size += len(thread.messages)
        self._add_threads(waiting)

    def __len__(self) -> int:
        return sum(map(len, self._chunks))

    def __iter__(self) -> Iterator[Turns]:
        for chunk in self._chunks:
            yield from chunk.to_pylist()

    def _add_threads(self, threads: list[tuple[Thread, Mapping[str, str]]]) -> None:
        """Pack short threads together, as a call of Arrow for each would be slow."""
        messages: list[Message] = []
        speakers: list[int] = []
        names: list[str] = []
        roles: list[str] = []
        starts = []
        for thread, cast in threads:
            positions = {name: position for position, name in enumerate(cast, len(names))}
            speakers += [positions[message[1]] for message in thread.messages]
            names += cast
            roles += cast.values()
            starts.append(len(messages))
            messages += thread.messages
        if messages:
            times = np.array([message[0] for message in messages], float)
            texts = pa.chunked_array([[_storable(message[2]) for message in messages]], pa.string())
            apart = np.repeat([thread.keep_turns for thread, _ in threads], np.diff([*starts, len(messages)]))
            self._add(Packed(times, np.array(speakers), names, texts), roles, starts, apart)

    def _add(self, packed: Packed, roles: list[str], starts: list[int], apart: np.ndarray | bool) -> None:
        """Join each speaker's burst into a turn, and start a dialogue after each long silence.

        09:00 Ann  hi        user       hi\\nthere?
        09:00 Ann  there?
        09:02 Sam  yes       assistant  yes
        18:30 Sam  back      (a new dialogue) assistant  back

        A thread begins at each of `starts`, and a message that is `apart` is a turn of its own.
        """
        if not len(packed.times):
            return
        opens_dialogue = np.r_[True, np.abs(np.diff(packed.times)) > self._options.gap_hours * 3600]
        opens_dialogue[starts] = True
        opens_turn = opens_dialogue | apart | np.r_[True, packed.speakers[1:] != packed.speakers[:-1]]
        role_codes = np.array([_ROLES.index(role) for role in roles], np.int8)[packed.speakers]
        openings = np.flatnonzero(opens_dialogue)
        cuts = openings[np.unique(openings // _MESSAGES_PER_CHUNK, return_index=True)[1]]
        for first, end in pairwise([*cuts.tolist(), len(opens_turn)]):
            turns = np.flatnonzero(opens_turn[first:end])
            bursts = _grouped(pa.concat_arrays(packed.texts[: end - first].chunks), turns)
            packed.texts = packed.texts[end - first :]  # Frees each chunk as it is done with.
            dialogues = np.flatnonzero(opens_dialogue[first + turns])
            self._store(role_codes[first + turns], pc.binary_join(bursts, "\n"), dialogues)

    def _store(self, role_codes: np.ndarray, contents: pa.Array, starts: np.ndarray) -> None:
        if self._options.redact:
            masked = pa.array([redact(text) for text in contents.to_pylist()], pa.string())
            self.redacted_turns += pc.sum(pc.not_equal(masked, contents)).as_py()
            contents = masked
        self.turn_count += len(contents)
        answered = np.logical_or.reduceat(role_codes == _ROLES.index(ASSISTANT), starts)
        self.without_assistant += int((~answered).sum())
        turns = pa.StructArray.from_arrays([pa.array(_ROLES).take(role_codes), contents], ["role", "content"])
        self._chunks.append(_grouped(turns, starts))

    def to_dataset(self) -> "Dataset":
        from datasets import Dataset

        # Left to itself, datasets would pickle and hash the whole table for its cache key.
        fingerprint = hashlib.sha256()
        for chunk in self._chunks:
            fingerprint.update(chunk.offsets.buffers()[1])
            for column in chunk.values.flatten():
                for buffer in column.buffers()[1:]:
                    fingerprint.update(buffer)
        table = pa.table({"messages": pa.chunked_array(self._chunks)})
        return Dataset(table, fingerprint=fingerprint.hexdigest()[:16])


def _grouped(items: pa.Array, starts: np.ndarray) -> pa.ListArray:
    return pa.ListArray.from_arrays(np.append(starts, len(items)).astype(np.int32), items)


def _storable(text: str) -> str:
    """JSON can spell half an emoji, which UTF-8 cannot hold."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text
