"""Reading each file with the reader that it calls for, and telling chats from what lies beside them."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from tqdm import tqdm

from hf_trainkit._chats import formats
from hf_trainkit._chats.decoding import NotTextError, decode
from hf_trainkit._chats.document import Document
from hf_trainkit._chats.errors import ChatFormatError, LimitError
from hf_trainkit._chats.options import Options, option
from hf_trainkit._chats.sources import TEXT_SUFFIXES, Finder, Source, suffix_of
from hf_trainkit._chats.threads import Drop, Thread
from hf_trainkit._text import counted

_ATTACHMENT_FOLDER = re.compile(r"files|photos|videos|gifs|audio|media|attachments|__uploads|.+_Files")
_PAPERWORK = re.compile(r"(?i)(read_?me|licen[sc]e|notice|changelog|requirements|no-data|robots)\b.*")
_CHAT_FILE_NAME = re.compile(
    r"(?i)(message_\d+|result|conversations(-\d+)?|[\d-]{10})\.json|_chat\.txt|whatsapp.*"
)
_CHAT_KEY = re.compile(r'"(participants|messages|conversations|mapping|chats|guild|utterances|ts|role)"\s*:')
_HTML = re.compile(r"(?i)\s*<(!doctype html|html|head|meta|body)\b")
_HTML_CHAT_NAME = re.compile(r"(?i)messages?_?\d*\.html?")
_ASK_FOR_JSON = (
    "is HTML, which cannot be read. Request the download again and choose JSON as its format "
    "(Facebook, Instagram, Telegram and DiscordChatExporter all offer it)."
)


@dataclass
class Reading:
    """What came of one file. With neither a format nor an error, it is not a chat."""

    source: Source
    format: formats.Format | None = None
    # Any text passes for alternating lines, so such a file must be named or be all there is.
    doubtful: bool = False
    threads: list[Thread] = field(default_factory=list)
    drops: Counter[Drop] = field(default_factory=Counter)
    warnings: list[str] = field(default_factory=list)
    attachments: set[str] = field(default_factory=set)
    error: ChatFormatError | None = None
    digest: bytes = b""


@dataclass
class Collection:
    chats: list[Reading] = field(default_factory=list)
    skipped: int = 0
    warnings: list[str] = field(default_factory=list)


def collect(paths: Sequence[str], options: Options, *, progress: bool) -> Collection:
    with Finder() as finder:
        inputs = [finder.find(path) for path in paths]
        companion = _companions([source for sources in inputs for source in sources], options)
        size = sum(source.size for sources in inputs for source in sources)
        collection = Collection()
        empty_handed: list[ChatFormatError] = []
        seen: set[bytes] = set()
        with tqdm(
            desc="Reading",
            total=size,
            unit="B",
            unit_scale=True,
            leave=False,
            disable=None if progress else True,
        ) as bar:
            for path, sources in zip(paths, inputs, strict=True):
                readings = []
                for source in sources:
                    readings.append(_read(source, options, companion))
                    bar.update(source.size)
                chats = _chats_among(readings, collection.warnings)
                collection.skipped += len(readings) - len(chats)
                if not chats:
                    empty_handed.append(_nothing_in(path, readings))
                for chat in chats:
                    if chat.digest in seen:  # A zip beside its unpacked folder, or a path given twice.
                        count = sum(len(thread.messages) for thread in chat.threads)
                        chat = Reading(chat.source, chat.format, drops=Counter({Drop.DUPLICATE: count}))
                    seen.add(chat.digest)
                    collection.chats.append(chat)
    if not collection.chats:
        raise empty_handed[0]
    collection.warnings += map(str, empty_handed)
    return collection


def _companions(sources: list[Source], options: Options) -> Callable[[PurePosixPath], Any]:
    listed = {source.path: source.read for source in sources}

    @cache
    def companion(path: PurePosixPath) -> Any:
        read = listed.get(path) or (Path(path).read_bytes if os.path.isfile(path) else None)
        if read is None:
            return None
        return Document(path, decode(read(), str(path), options.encoding)[0], options, companion).records

    return companion


def _read(source: Source, options: Options, companion: Callable[[PurePosixPath], Any]) -> Reading:
    reading = Reading(source)
    if source.read is None or (not source.named and _PAPERWORK.fullmatch(source.path.name)):
        return reading
    document = None
    try:
        data = source.read()
        reading.digest = hashlib.sha1(data, usedforsecurity=False).digest()
        text, guessed = decode(data, str(source.path), options.encoding)
        del data
        document = Document(source.path, text, options, companion)
        if not text or text.isspace():
            raise document.error("the file is empty. Export or copy it again.")
        if _HTML.match(text):
            raise ChatFormatError(f"{source.path} {_ASK_FOR_JSON}")
        if guessed:
            document.warn(
                f"the file is not UTF-8 and was read as {guessed}. If its letters look wrong, name its "
                f"encoding, such as {option('encoding', 'cp1251' if guessed == 'cp1250' else 'cp1250')}."
            )
        reading.format = formats.choose(document, named=source.named)
        if reading.format is not None:
            reading.doubtful = not source.named and reading.format.is_doubtful(document)
            reading.threads = reading.format.read(document)
            reading.drops, reading.warnings = document.drops, document.warnings
            reading.attachments = document.attachments
    except LimitError:
        raise
    except ChatFormatError as error:
        reading.error = error
        reading.doubtful = reading.doubtful or not _was_meant_as_chat(reading, document)
    return reading


def _was_meant_as_chat(reading: Reading, document: Document | None) -> bool:
    """A broken chat stops the read. A broken file of some other kind is as unrelated as a whole one."""
    source = reading.source
    if isinstance(reading.error, NotTextError):
        return False
    if reading.format or document is None or _CHAT_FILE_NAME.fullmatch(source.path.name):
        return True
    # A shell turns `export/*` into a list that names the photos and settings too.
    if (
        source.named
        and document.suffix in TEXT_SUFFIXES
        and not (document.is_json and document.suffix == ".json")
    ):
        return True
    return document.is_json and bool(_CHAT_KEY.search(document.text, 0, 2**16))


def _chats_among(readings: list[Reading], warnings: list[str]) -> list[Reading]:
    exports = [reading for reading in readings if reading.format and reading.format.from_app]
    folders = {reading.source.path.parent for reading in exports}
    sent = {reading.source.path.parent / name for reading in exports for name in reading.attachments}

    def is_attachment(path: PurePosixPath) -> bool:
        return not sent.isdisjoint([path, *path.parents]) or any(
            _ATTACHMENT_FOLDER.fullmatch(parent.name) and not folders.isdisjoint(parent.parents)
            for parent in path.parents
        )

    found = [
        reading
        for reading in readings
        if (reading.format or reading.error) and not is_attachment(reading.source.path)
    ]
    chats = [reading for reading in found if not reading.doubtful]
    if not chats and not _html_chat(readings):
        chats = [reading for reading in found if reading.format and not reading.error]
    for chat in chats:
        if chat.error:
            raise chat.error
    kept = {id(chat) for chat in chats}
    if chats and (left := [reading.source.path for reading in found if id(reading) not in kept]):
        warnings.append(
            f"Skipped {counted(len(left), 'text file')} that may not hold chats, such as {left[0]}. "
            "Give such a file by its own path to read it."
        )
    if chats and (html := _html_chat(readings, beside=folders)):
        warnings.append(f"{html} {_ASK_FOR_JSON}")
    return chats


def _html_chat(readings: list[Reading], beside: set[PurePosixPath] | None = None) -> PurePosixPath | None:
    paths = (reading.source.path for reading in readings)
    return next(
        (
            path
            for path in paths
            if _HTML_CHAT_NAME.fullmatch(path.name) and path.parent not in (beside or ())
        ),
        None,
    )


def _nothing_in(path: str, readings: list[Reading]) -> ChatFormatError:
    if html := _html_chat(readings):
        return ChatFormatError(f"{html} {_ASK_FOR_JSON}")
    errors = [reading.error for reading in readings if reading.error]
    if len(readings) == 1 and errors:
        return errors[0]
    kinds = Counter(suffix_of(reading.source.path) or "other" for reading in readings)
    held = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common(5)) or "none"
    if errors:
        advice = f"The nearest was {errors[0]}"
    elif ".html" in kinds:
        advice = "HTML cannot be read: request the download again and choose JSON as its format."
    else:
        advice = "Check that the export includes messages, or give one file's path to see why it is not read."
    return ChatFormatError(f"{path}: no chats were found (files: {held}). {advice}")
