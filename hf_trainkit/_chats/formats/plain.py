# ruff: noqa: RUF001
"""Plain text: `Name: text` lines, or bare lines on which two speakers take turns."""

import re
from collections import Counter
from itertools import groupby, pairwise

from hf_trainkit._chats.document import Document
from hf_trainkit._chats.formats.corpora import alternating
from hf_trainkit._chats.options import option
from hf_trainkit._chats.speakers import ASSISTANT, USER, clean_name, role_named
from hf_trainkit._chats.threads import Cast, Drop, Thread

EOL = "<EOL>"
_SUFFIXES = ("", ".txt", ".text", ".log", ".md")
_LABEL = re.compile(r"\s*(?:\*\*)?([^\s:：?!,;\"“*#{<-][^:：?!,;\"“*]{0,39}?)(?:\*\*)?\s?[:：](?:\*\*)?(.*)")
_DIVIDER = re.compile(
    r"(?i)\s*(?:[-=*_~]{3,}|<\|endoftext\|>"
    r"|[-=#*\s]*(?:dialog(?:ue)?|conversation|chat|scene) #?\d+[-=:*\s]*)\s*"
)
_FRONT_MATTER = re.compile(
    r"(?i)title|date|exported.*|participants|source|note|topic|subject|created.*|generated.*"
)
_STAMPED = re.compile(r"\W{0,3}(?:\d{1,4}[./-] ?\d{1,2}[./, -]|\d{1,2}:\d\d)")
_CODE = re.compile(r'^[\d ,.|-]+\d$|[{}=;\[]$|",$|</\w+>$|/>$')
_WHICH = f"Pass {option('format', 'transcript')} for 'Name: text' lines, or {option('format', 'lines')}"
_WHICH += " if two unnamed speakers take turns."
_LINES_SAMPLED = 2000


def _labelled(line: str) -> tuple[str, str] | None:
    match = _LABEL.fullmatch(line)
    if not match:
        return None
    name, text = match.groups()
    link_or_time = text.startswith(("//", "\\")) or (name[-1].isdigit() and text[:2].isdigit())
    smiley = re.match(r"-?[()DPp/|*3](?!\w)", text)
    return None if link_or_time or smiley or len(name.split()) > 5 else (clean_name(name), text.strip())


def _lines(document: Document) -> list[str]:
    """Return the lines, with one for each turn where <EOL> parts several on a line."""
    if EOL not in document.text:
        return document.lines
    return [piece for line in document.lines for piece in re.split(rf"(?<={EOL})\s*(?=\S)", line)]


def _sample(document: Document) -> list[str]:
    return [
        line for line in _lines(document)[:_LINES_SAMPLED] if line.strip() and not _DIVIDER.fullmatch(line)
    ]


def _names(lines: list[str]) -> Counter[str]:
    return Counter(label[0] for label in map(_labelled, lines) if label)


def no_one_speaks_twice(document: Document) -> bool:
    """A note with "Date:" and "Place:" lines has labels too."""
    names = _names(_sample(document))
    return max(names.values(), default=0) < 2 and ASSISTANT not in map(role_named, names)


def matches_transcript(document: Document) -> bool:
    if document.is_json or document.suffix in (".csv", ".tsv", ".yaml", ".yml", ".py"):
        return False
    lines = _sample(document)
    names = _names(lines)
    if 2 * sum(bool(_STAMPED.match(line)) for line in lines) > len(lines):
        return False
    if {USER, ASSISTANT} <= set(map(role_named, names)):
        return True
    if document.suffix not in _SUFFIXES and no_one_speaks_twice(document):
        return False
    regulars = [count for count in names.values() if count > 1]
    if len(regulars) > 1 and 4 * sum(regulars) >= len(lines):
        return True
    return names.total() > 1 and 3 * names.total() >= 2 * len(lines)


def read_transcript(document: Document) -> list[Thread]:
    lines = _lines(document)
    names = _names(lines)
    if not names:
        raise document.error(f"no line starts with a name and a colon. {_WHICH}", "line 1")
    if document.options.format is None and len(names) > 8 and max(names.values()) == 1:
        raise document.error(f"no name comes twice, so this does not look like a chat. {_WHICH}")
    roles = {name: role_named(name) for name in names}
    if {USER, ASSISTANT} <= set(roles.values()):
        # Between two roles, "Step 1:" and "Note:" belong to an answer.
        speakers = {name: name.lower() for name, role in roles.items() if role}
    else:
        spellings = {name.casefold(): name for name, _ in reversed(names.most_common())}
        speakers = {name: spellings[name.casefold()] for name in names}
    # Where every turn is closed, whatever stands before the mark is part of it.
    regular_turns = sum(names[name] for name in speakers if names[name] > 1)
    closed = document.text.rstrip().endswith(EOL) and document.text.count(EOL) >= max(2, 0.9 * regular_turns)

    dialogues: list[list[tuple[str, list[str]]]] = []
    blanks, is_open, divided = 0, False, True
    for line in lines:
        text = line.rstrip().removesuffix(EOL).rstrip()
        label = _labelled(text)
        label = label if label and label[0] in speakers else None
        if label and closed and is_open and names[label[0]] == 1:
            label = None
        if label and not dialogues and names[label[0]] == 1 and _FRONT_MATTER.fullmatch(label[0]):
            label = None
        if not line.strip():
            blanks += 1
            continue
        if label:
            if blanks or divided:
                dialogues.append([])
            dialogues[-1].append((speakers[label[0]], [label[1]]))
            divided = False
        elif divided or (
            not (closed and is_open) and (_DIVIDER.fullmatch(text) or (blanks and text[:1] == "#"))
        ):
            document.drops[Drop.HEADING] += 1
            divided = True
        else:
            if blanks and not (closed and is_open):
                document.warn(
                    f"{text[:40]!r} has no name, so it was kept with the turn above the blank line."
                )
            dialogues[-1][-1][1].extend([""] * blanks + [text])
        blanks, is_open = 0, not line.rstrip().endswith(EOL)
    del document.warnings[3:]

    if len(dialogues) > 1 and all(len(dialogue) == 1 for dialogue in dialogues):
        document.warn("a blank line follows every turn, so the file was read as one dialogue.")
        dialogues = [[turn for dialogue in dialogues for turn in dialogue]]
    threads = []
    for dialogue in dialogues:
        messages = [(0.0, name, text) for name, parts in dialogue if (text := "\n".join(parts).strip())]
        document.drops[Drop.EMPTY] += len(dialogue) - len(messages)
        threads.append(Thread(messages, Cast.TRANSCRIPT))
    return threads


def matches_lines(document: Document) -> bool:
    return (
        not document.is_json and document.suffix in _SUFFIXES and not document.text.lstrip().startswith("<?")
    )


def read_lines(document: Document) -> list[Thread]:
    blocks = [
        [line.strip().removesuffix(EOL) for line in block]
        for filled, block in groupby(
            _lines(document), lambda line: bool(line.strip()) and not _DIVIDER.fullmatch(line)
        )
        if filled
    ]
    document.drops[Drop.HEADING] += sum(bool(_DIVIDER.fullmatch(line)) for line in document.lines)
    if document.options.format != "lines":
        _refuse_other_text(document, blocks)
        document.warn(
            "no line names a speaker, so the lines were read as a user and an assistant taking turns."
        )
    if all(len(block) == 1 for block in blocks):
        blocks = [[line for block in blocks for line in block]]
    return [alternating(block, document) for block in blocks]


def _refuse_other_text(document: Document, blocks: list[list[str]]) -> None:
    """Any text would pass for alternating lines, so look for signs that it is something else."""
    lines = _sample(document)
    wrapped = sum(
        len(line) > 55 and line.rstrip()[-1] not in ".?!…\"')>" and following.lstrip()[:1].islower()
        for line, following in pairwise(lines)
    )
    signs = {
        "many lines start with a date or a time, in a layout that is not known": sum(
            bool(_STAMPED.match(line)) for line in lines
        ),
        "some lines start with a name and a colon and others do not": _names(lines).total(),
        "the lines look like rows of a table without a known header": sum(
            "\t" in line.strip() for line in lines
        ),
        "the lines look like code or data": sum(bool(_CODE.search(line.strip())) for line in lines),
        "the lines look like wrapped prose": wrapped if max(map(len, lines), default=0) <= 120 else 0,
    }
    for sign, count in signs.items():
        if count > 1 and 3 * count >= len(lines):
            raise document.error(f"this is no known chat format: {sign}. {_WHICH}")
    if all(len(block) == 1 for block in blocks):
        raise document.error(f"this is no known chat format: no line has a reply beneath it. {_WHICH}")
