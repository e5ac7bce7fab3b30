"""Delimited text as spreadsheets save it: finding the header, and splitting the rows beneath it."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from hf_trainkit._chats.document import Document
from hf_trainkit._chats.threads import Drop

_DELIMITERS = ",\t;|"
_LINES_SEARCHED = 30
_LONGEST_HEADER = 10_000

Row = tuple[int, list[str]]  # The line on which it starts, and its cells.


class Header(NamedTuple):
    position: int
    delimiter: str
    names: list[str]
    spaced: bool


def column_name(cell: str) -> str:
    """Return "speakername" for " Speaker Name ", "speaker_name" and "speakerName" alike."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", cell).casefold())


def find_header(document: Document, fits: Callable[[list[str]], bool]) -> Header | None:
    """Return the first line near the top whose column names `fits` accepts."""
    for index, line in enumerate(document.lines[:_LINES_SEARCHED]):
        for delimiter in _DELIMITERS:
            if delimiter in line and len(line) < _LONGEST_HEADER:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                names = [column_name(cell) for cell in cells]
                if fits(names):
                    return Header(index, delimiter, names, f"{delimiter} " in line)
    return None


def read_rows(document: Document, header: Header) -> list[Row]:
    """Return the rows that hold anything, each exactly as wide as the header."""
    above = document.lines[: header.position]
    document.drops[Drop.HEADING] += sum(bool(line.strip(f'{_DELIMITERS} "')) for line in above)
    width = len(header.names)
    named_width = max(position for position, name in enumerate(header.names, 1) if name)
    first_name = header.names[0]
    rows = []
    split = [row for row in _split(document, header) if any(map(str.strip, row[1]))]
    for line, cells in split:
        repeats_header = (
            column_name(cells[0][:100]) == first_name and list(map(column_name, cells)) == header.names
        )
        if repeats_header or (len(cells) < named_width and cells[0].startswith("#")):
            document.drops[Drop.HEADING] += 1
        elif any(map(str.strip, cells[width:])):
            raise document.error(
                f"this row has {len(cells)} cells and the header has {width}. "
                f"Put double quotes around text that holds {header.delimiter!r}.",
                f"line {line:,}",
            )
        elif len(cells) == 1 or (len(cells) < named_width and line == len(document.lines)):
            raise document.error(
                f"this row has {len(cells)} of the header's {width} cells. The file is cut off, or text "
                "that spans lines lacks its double quotes. Mend or remove the row.",
                f"line {line:,}",
            )
        else:
            rows.append((line, cells[:width] + [""] * (width - len(cells))))
    return rows


def _split(document: Document, header: Header) -> list[Row]:
    first = header.position + 2
    lines = document.lines[header.position + 1 :]
    # Many programs write tabs with no quoting at all, and a quote in their text is just a quote.
    unquoted = header.delimiter == "\t" and all(
        line.count("\t") == len(header.names) - 1 for line in lines if line.strip()
    )
    reader = csv.reader(
        (f"{line}\n" for line in lines),
        delimiter=header.delimiter,
        skipinitialspace=header.spaced,
        strict=True,
    )
    rows: list[Row] = []
    start = first
    try:
        with _cells_as_long_as(len(document.text)):
            for cells in reader:
                rows.append((start, cells))
                start = first + reader.line_num
        if not unquoted or len(rows) == len(lines):
            return rows
    except csv.Error as error:
        if not unquoted:
            problem = (
                "a double quote opens here and never closes. The file is cut off, or the quote is stray"
                if "end of data" in str(error)
                else "text follows a closing double quote"
            )
            raise document.error(
                f'{problem}. Put such a cell in double quotes, and write each quote inside it as "".',
                f"line {start:,}",
            ) from None
    return [(number, line.split("\t")) for number, line in enumerate(lines, first)]


@contextmanager
def _cells_as_long_as(length: int) -> Iterator[None]:
    before = csv.field_size_limit(min(max(length, csv.field_size_limit()), 2**31 - 1))
    try:
        yield
    finally:
        csv.field_size_limit(before)
