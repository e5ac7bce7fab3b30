# ruff: noqa: RUF001
"""WhatsApp's exported text, from Android and iOS.

31/01/2024, 18:05 - Sam: Hello          Android
[1/31/24, 6:05:09 PM] Sam: Hello        iOS
"""

import re
from collections import Counter
from functools import cache, lru_cache
from typing import NamedTuple

from hf_trainkit._chats.document import Document
from hf_trainkit._chats.formats.whatsapp_stubs import Stubs
from hf_trainkit._chats.speakers import clean_name
from hf_trainkit._chats.threads import Drop, Message, Thread
from hf_trainkit._chats.times import (
    CLOCK,
    DATE,
    DAY,
    DIRECTION_MARKS,
    Stamp,
    period_start,
    seconds_of_day,
    settle_dates,
)
from hf_trainkit._text import counted

_MARKS = f"[{DIRECTION_MARKS}]*"
_WORDS = r"[^\d\[\]:\t;]"
_DATE_FIRST = rf"{DATE}(?P<before>{_WORDS}{{1,22}}){CLOCK}(?P<after>{_WORDS}{{0,22}}?)"
_TIME_FIRST = rf"(?P<before>){CLOCK}(?P<after>{_WORDS}{{1,22}}){DATE}"
_LAYOUTS = [
    re.compile(rf"{_MARKS}{opening}{_MARKS}{stamp}{closing}(?P<rest>.*)")
    for opening, closing in ((r"\[", r"\](?: - |:? |$)"), ("", r"\s[-–—](?:\s|$)"), ("", ": "))
    for stamp in (_DATE_FIRST, _TIME_FIRST)
]
_OLD_LAYOUTS = _LAYOUTS[-2:]
_MAY_BE_HEADER = re.compile(rf"{_MARKS}\[?{_MARKS}(?:\d|[A-Z][a-z]+\.? \d)")
_NAMED = re.compile(r"(.{1,100}?)[:：](?:\s|$)(.*)")
_HALF_A_HEADER = re.compile(rf"{_MARKS}(?:\[\d[\d./,: -]*(?:\s?[APap][Mm]?)?|{DATE},[\d: ]*)")
_TITLE_LINES = 5
# Changing time zone moves a clock back by a day at most. Further back, and only briefly, is a quotation.
_QUOTE_IS_OLDER_BY = DAY + 7200
_LONGEST_QUOTE = 50


class _Header(NamedTuple):
    line: int  # Counted from 0.
    style: object
    stamp: Stamp
    words: str
    rest: str


def _header(number: int, line: str) -> _Header | None:
    if _MAY_BE_HEADER.match(line):
        for layout, pattern in enumerate(_LAYOUTS):
            if (match := pattern.match(line)) and int(match["hour"]) <= 24 and int(match["minute"]) < 60:
                words = f"{match['before']} {match['after']}"
                # In "18:05 Sam: hi" the name must not pass for a word such as "PM".
                if (
                    pattern in _OLD_LAYOUTS
                    and re.search(r"\w", match["after"])
                    and period_start(words) is None
                ):
                    continue
                style = (layout, _date_style(match["date"]), "," in match["before"])
                stamp = Stamp(match["date"], seconds_of_day(match), number + 1)
                return _Header(number, style, stamp, words, match["rest"])
    return None


@lru_cache(maxsize=64)
def _date_style(date: str) -> str:
    return re.sub(rf"[\w\s{DIRECTION_MARKS}]", "", date)


def matches(document: Document) -> bool:
    if document.is_json:
        return False
    lines = [line for line in document.lines[:200] if line.strip()]
    headers = [header for number, line in enumerate(lines) if (header := _header(number, line))]
    if not headers or headers[0].line > _TITLE_LINES:
        return False
    # Under a title it takes more than one dated line, which any chat might quote.
    named = sum(bool(_NAMED.match(header.rest)) for header in headers)
    if headers[0].line:
        return (
            named > 1
            and 2 * len(headers) > len(lines) - headers[0].line
            and document.suffix not in (".csv", ".tsv")
        )
    return named > 0 or "whatsapp" in f"{document.path.name} {lines[0]}".lower() or "encrypted" in lines[0]


def read(document: Document) -> list[Thread]:
    lines = document.lines
    dated = [header for number, line in enumerate(lines) if (header := _header(number, line))]
    if not dated:
        raise document.error(
            "expected a line such as '31/01/2024, 18:05 - Sam: Hello'. Export the chat from WhatsApp again.",
            "line 1",
        )
    headers = _true_headers(dated, document)
    document.drops[Drop.HEADING] += sum(bool(line.strip()) for line in lines[: dated[0].line])
    _check_day_periods(dated, document)

    name_of = cache(clean_name)
    entries = []
    ends = [header.line for header, _ in headers[1:]] + [len(lines)]
    for (header, time), end in zip(headers, ends, strict=True):
        if named := _speaker_and_text(header.rest):
            body = "\n".join([named[1], *lines[header.line + 1 : end]])
            entries.append((time, name_of(named[0]), body, lines[header.line][0] in DIRECTION_MARKS))
        else:
            document.drops[Drop.NOTICE] += 1
    _check_ending(document, headers[-1][0], {name for _, name, _, _ in entries})

    ios = lines[dated[0].line].lstrip(DIRECTION_MARKS).startswith("[")
    stubs = Stubs([body for _, _, body, _ in entries], document, ios=ios)
    messages: list[Message] = []
    for time, name, body, flagged in entries:
        text = stubs.typed_text(body, flagged=flagged)
        if isinstance(text, Drop):
            document.drops[text] += 1
        else:
            messages.append((time, name, text))
    # File order is the order of arrival. The stamps tie, and jump when the phone changes zone.
    return [Thread(messages)]


def _speaker_and_text(rest: str) -> tuple[str, str] | None:
    """Android's notices have no name, but one can quote a group's title with a colon in it."""
    match = _NAMED.match(rest)
    if not match:
        return None
    name = match[1]
    in_quotes = name.count('"') % 2 or len(re.findall("[“”„«»「」]", name)) % 2
    return None if in_quotes and name.count(" ") > 1 else (name, match[2])


def _true_headers(dated: list[_Header], document: Document) -> list[tuple[_Header, float]]:
    """Return the headers with their times, without the lines that were pasted into a message."""
    alike = [header for header in dated if header.style == dated[0].style]
    times = settle_dates([header.stamp for header in alike], document)
    if times[0] is None:
        raise document.error(
            f"{alike[0].stamp.date} is not a date. Mend or remove the line.", f"line {alike[0].stamp.line:,}"
        )
    timed = [(header, time) for header, time in zip(alike, times, strict=True) if time is not None]
    headers = timed[:1]
    index = 1
    while index < len(timed):
        previous, latest = headers[-1]
        # The first line is often a notice with a later date than the chat beneath it.
        if timed[index][1] < latest - _QUOTE_IS_OLDER_BY and _is_speech(previous):
            ahead = timed[index : index + _LONGEST_QUOTE + 1]
            if quoted := next((count for count, (_, time) in enumerate(ahead) if time >= latest), 0):
                index += quoted
        headers.append(timed[index])
        index += 1
    if len(headers) < len(dated):
        kept = {header.line for header, _ in headers}
        first = next(header for header in dated if header.line not in kept)
        document.warn(
            f"{counted(len(dated) - len(headers), 'dated line')}, from line {first.stamp.line:,}, did not "
            "fit the dates around and stayed part of the message above, as pasted text. "
            "If several exports were joined, give them as separate files."
        )
    return headers


def _is_speech(header: _Header) -> bool:
    named = _speaker_and_text(header.rest)
    return named is not None and not named[1].startswith("\u200e")


def _check_day_periods(headers: list[_Header], document: Document) -> None:
    words = Counter(header.words for header in headers if header.style == headers[0].style)
    unknown = [text.strip(" ,") for text in words if period_start(text) is None and re.search(r"\w", text)]
    if unknown and len(words) > 1:
        document.warn(
            f"{unknown[0]!r} is not a known word for a part of the day, so dialogues may be split in the "
            "wrong places. Export again with the phone set to a 24-hour clock."
        )


def _check_ending(document: Document, last: _Header, names: set[str]) -> None:
    line = document.lines[-1]
    half_a_name = last.line == len(document.lines) - 1 and any(name.startswith(last.rest) for name in names)
    if half_a_name or _HALF_A_HEADER.fullmatch(line):
        raise document.error(
            "the file is cut off in the middle of a line. Export it again, or remove that line.",
            f"line {len(document.lines):,}",
        )
