"""Chats as people have them, in; a dataset of dialogues, out."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hf_trainkit._chats import formats
from hf_trainkit._chats.collect import collect
from hf_trainkit._chats.dialogues import Dialogues
from hf_trainkit._chats.errors import ChatFormatError
from hf_trainkit._chats.options import DEFAULT_GAP_HOURS, Options
from hf_trainkit._chats.redact import redact as redact_text
from hf_trainkit._chats.speakers import ASSISTANT, assign_roles, count_messages
from hf_trainkit._chats.threads import Drop, join_parts
from hf_trainkit._log import get_logger
from hf_trainkit._text import counted, printable

if TYPE_CHECKING:
    from datasets import Dataset

logger = get_logger(__name__)

StrPath = str | os.PathLike[str]
_WARNINGS_SHOWN = 10


@dataclass
class Chats:
    """The dialogues, and an account of how they came from the files."""

    dialogues: Dialogues
    paths: list[str]
    files: Counter[str]  # By format.
    skipped_files: int
    speakers: Counter[tuple[str, str]]  # Messages by name and role.
    drops: Counter[Drop]
    redacted_turns: int

    def describe_drops(self) -> str:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.drops.most_common())
        return reasons or "nothing"


def read_chats(
    path: StrPath | Iterable[StrPath],
    *,
    assistant: str | Sequence[str] | None = None,
    format: str | None = None,
    gap_hours: float = DEFAULT_GAP_HOURS,
    redact: bool = False,
    date_order: str | None = None,
    encoding: str | None = None,
    columns: Mapping[str, str] | None = None,
) -> "Dataset":
    """Read chat exports into a dataset with one column, "messages", of role/content turns.

    Args:
        path: A file, folder, glob or zip, or a list of them.
        assistant: The person whom the bot learns to be, or their several names. Everyone else is
            "user". By default: the roles in the file, the second speaker of a transcript, or the one
            person present in every thread.
        format: The reader to use, such as "whatsapp". By default each file's content decides.
        gap_hours: A longer silence starts a new dialogue.
        redact: Mask e-mail addresses, phone numbers and links, by pattern.
        date_order: "dmy", "mdy" or "ymd", for dates that can be read in several ways.
        encoding: For files without a byte-order mark that are not UTF-8.
        columns: A table's own headers, such as {"speaker": "Who", "text": "Said"}.

    Raises:
        ChatFormatError: A file is cut off, empty or unknown, or the assistant is not among the speakers.
    """
    names = () if assistant is None else (assistant,) if isinstance(assistant, str) else tuple(assistant)
    options = Options(names, format, gap_hours, redact, date_order, encoding, columns or {})
    chats = gather(path, options, progress=False)
    assistants = [name for (name, role), _ in chats.speakers.most_common() if role == ASSISTANT]
    logger.info(
        "Read %s (%s) into %s, with %s as the assistant. Dropped: %s.",
        counted(chats.speakers.total(), "message"),
        ", ".join(chats.files),
        counted(len(chats.dialogues), "dialogue"),
        printable(", ".join(map(repr, assistants[:5]))),
        chats.describe_drops(),
    )
    return chats.dialogues.to_dataset()


def gather(path: StrPath | Iterable[StrPath], options: Options, *, progress: bool) -> Chats:
    paths = [os.fsdecode(one) for one in ([path] if isinstance(path, str | bytes | os.PathLike) else path)]
    if not paths:
        raise ValueError("No path was given. Pass a file, a folder, a glob or a zip.")
    formats.check_name(options.format)
    collection = collect(paths, options, progress=progress)
    readings = collection.chats
    _log_warnings(
        [*collection.warnings, *(f"{one.source.path}: {text}" for one in readings for text in one.warnings)]
    )

    drops: Counter[Drop] = Counter()
    for reading in readings:
        drops.update(reading.drops)
    threads = join_parts((thread for reading in readings for thread in reading.threads), drops)
    files = Counter(reading.format.title for reading in readings if reading.format)
    read = [str(reading.source.path) for reading in readings]
    chats = Chats(Dialogues(), read, files, collection.skipped, Counter(), +drops, 0)
    if not any(thread.messages for thread in threads):
        raise ChatFormatError(
            f"{', '.join(paths[:3])}: no message has any text (read as {', '.join(files)}; "
            f"dropped: {chats.describe_drops()}). Export a chat with written messages."
        )

    for thread, roles in zip(threads, assign_roles(threads, options.assistant), strict=True):
        chats.dialogues.add(thread, roles, options.gap_hours * 3600)
        for name, count in count_messages([thread]).items():
            chats.speakers[name, roles[name]] += count
    if options.redact:
        contents = chats.dialogues.contents
        for turn, text in enumerate(contents):
            contents[turn] = redact_text(text)
            chats.redacted_turns += contents[turn] != text
    return chats


def _log_warnings(warnings: list[str]) -> None:
    for warning in warnings[:_WARNINGS_SHOWN]:
        logger.warning("%s", printable(warning))
    if len(warnings) > _WARNINGS_SHOWN:
        logger.warning("There are %s.", counted(len(warnings) - _WARNINGS_SHOWN, "more warning"))
