"""CSV, TSV and flat JSON records: a row for each message, or a row for each prompt and its response."""

from functools import cache

from hf_trainkit._chats.document import Document
from hf_trainkit._chats.errors import ChatFormatError
from hf_trainkit._chats.rows import Row, column_name, find_header, read_rows
from hf_trainkit._chats.speakers import ASSISTANT, SYSTEM, USER, clean_name, role_named
from hf_trainkit._chats.threads import Cast, Drop, Message, Thread, in_time_order
from hf_trainkit._chats.times import column_seconds

# For each kind of column, groups of headers. An earlier group wins; two of one group are ambiguous.
_HEADERS = {
    "speaker": (
        "role",
        "speaker speakername sender sendername author authorname from who character",
        "name user username person participant",
        "speakerid senderid authorid userid",
    ),
    "text": (
        "text message content utterance body messagetext msg",
        "line dialogue dialog sentence said value",
    ),
    "conversation": (
        "conversationid dialogueid dialogid convid chatid threadid sessionid",
        "conversation thread chat session dialogue dialog",
        "channel",
    ),
    "time": ("timestamp timestampms datetime createdat sentat ts", "time sent created when"),
    "date": ("date day",),
    "prompt": ("prompt question instruction query", "input", "context message text request", "user human"),
    "response": ("response answer completion reply output", "assistant bot gpt"),
    "system": ("system systemprompt",),
    "input": ("input",),
}
_MESSAGE_KINDS = ("speaker", "text", "conversation", "time", "date")
_PAIR_KINDS = ("prompt", "response", "conversation", "system", "input")
_HOW_TO_NAME = 'columns={"speaker": "Who", "text": "Said"} (--columns speaker=Who,text=Said)'

Columns = dict[str, list[int]]


def _columns(names: list[str], document: Document) -> Columns:
    """Return the candidates for each kind of column, or nothing if these headers make no chat."""
    given = {kind: column_name(header) for kind, header in document.options.columns.items()}
    if any(name and name not in names for name in given.values()):
        return {}

    def pick(kinds: tuple[str, ...]) -> Columns:
        taken = {names.index(name) for name in given.values() if name}
        found = {kind: [names.index(name)] for kind, name in given.items() if name and kind in kinds}
        for kind in kinds:
            if kind in given or (kind == "date" and given.get("time") == ""):
                continue
            for group in _HEADERS[kind]:
                if hits := [at for at, name in enumerate(names) if name in group.split() and at not in taken]:
                    found[kind] = hits
                    taken.update(hits)
                    break
        return found if kinds[0] in found and kinds[1] in found else {}

    pairs = {} if given.keys() & {"speaker", "text"} else pick(_PAIR_KINDS)
    return pairs or pick(_MESSAGE_KINDS)


def _json_keys(document: Document) -> list[str]:
    first = document.records[:20]
    flat = first and all(isinstance(record, dict) for record in first)
    return list(dict.fromkeys(key for record in first for key in record)) if flat else []


def matches(document: Document) -> bool:
    if document.is_json:
        return bool(_columns([column_name(key) for key in _json_keys(document)], document))
    header = find_header(document, lambda names: bool(_columns(names, document)))
    if header is None or document.suffix in (".csv", ".tsv"):
        return header is not None
    # In a .txt, a line such as "question, answer" may just be speech.
    below = [line for line in document.lines[header.position + 1 : header.position + 11] if line.strip()]
    return 2 * sum(header.delimiter in line for line in below) > len(below)


def is_doubtful(document: Document) -> bool:
    return document.is_json and document.suffix == ".json"


def no_header(document: Document) -> ChatFormatError:
    top = next(line for line in document.lines if line.strip())
    if given := document.options.columns:
        wanted = f"the columns {', '.join(map(repr, filter(None, given.values())))} and makes a chat"
    else:
        wanted = "speaker and text, or prompt and response"
    return document.error(
        f"no header names {wanted}; the file starts with {top[:80]!r}. "
        f"Add such a header, or say which columns they are: {_HOW_TO_NAME}."
    )


def read(document: Document) -> list[Thread]:
    header = None
    if document.is_json:
        names = [column_name(key) for key in _json_keys(document)]
    else:
        header = find_header(document, lambda names: bool(_columns(names, document)))
        names = header.names if header else []
    candidates = _columns(names, document)
    if not candidates:
        raise no_header(document)
    for kind, hits in candidates.items():
        if len(hits) > 1 and kind != "date":
            first, second = (names[at] for at in hits[:2])
            raise document.error(
                f"both {first!r} and {second!r} could be the {kind} column. Choose with "
                f'columns={{"{kind}": "{first}"}} (--columns {kind}={first}).'
            )
    columns = {kind: hits[0] for kind, hits in candidates.items()}
    rows = read_rows(document, header) if header else _json_rows(document, set(columns.values()))
    return (_read_pairs if "prompt" in columns else _read_messages)(document, rows, columns)


def _json_rows(document: Document, used: set[int]) -> list[Row]:
    keys = _json_keys(document)
    rows = []
    index = 0
    with document.expecting("a record of plain values", lambda: document.place_of(index)):
        for index, record in enumerate(document.records):
            cells = [record.get(key) if at in used else None for at, key in enumerate(keys)]
            if any(isinstance(cell, dict | list) for cell in cells):
                raise ValueError("one is a list or an object")
            rows.append((index + 1, ["" if cell is None else str(cell) for cell in cells]))
    return rows


def _conversations(rows: list[Row], columns: dict[str, int]) -> list[str]:
    """A conversation's id holds until the next, as people write it once and merge the cells below."""
    current = ""
    if "conversation" not in columns:
        return [current] * len(rows)
    return [current := cells[columns["conversation"]].strip() or current for _, cells in rows]


def _read_messages(document: Document, rows: list[Row], columns: dict[str, int]) -> list[Thread]:
    @cache
    def name_of(cell: str) -> str:
        name = clean_name(cell)
        return name.lower() if role_named(name) else name

    spoken = []
    for conversation, (line, cells) in zip(_conversations(rows, columns), rows, strict=True):
        if not cells[columns["text"]].strip():
            document.drops[Drop.EMPTY] += 1
        elif not name_of(cells[columns["speaker"]]):
            if not document.drops[Drop.NO_SPEAKER]:
                document.warn(f"rows without a speaker are dropped, the first on line {line:,}.")
            document.drops[Drop.NO_SPEAKER] += 1
        else:
            spoken.append((conversation, line, cells))
    times = column_seconds([(line, _when(cells, columns)) for _, line, cells in spoken], document)
    threads: dict[str, list[Message]] = {}
    for time, (conversation, _, cells) in zip(times, spoken, strict=True):
        message = (time, name_of(cells[columns["speaker"]]), cells[columns["text"]].strip())
        threads.setdefault(conversation, []).append(message)
    return [Thread(in_time_order(messages), Cast.LABELS) for messages in threads.values()]


def _when(cells: list[str], columns: dict[str, int]) -> str:
    date, time = (cells[columns[kind]].strip() if kind in columns else "" for kind in ("date", "time"))
    is_clock = ":" in time[:6] or ("." in time[:3] and len(time) < 9)
    return f"{date} {time}" if date and is_clock else time or date


def _read_pairs(document: Document, rows: list[Row], columns: dict[str, int]) -> list[Thread]:
    threads: dict[object, list[Message]] = {}
    for conversation, (line, cells) in zip(_conversations(rows, columns), rows, strict=True):
        system, prompt, extra, response = (
            cells[columns[kind]].strip() if kind in columns else ""
            for kind in ("system", "prompt", "input", "response")
        )
        prompt = "\n\n".join(filter(None, (prompt, extra)))
        if not prompt or not response:
            document.drops[Drop.EMPTY] += 1
            continue
        messages = threads.setdefault(conversation or line, [])
        if system and not messages:
            messages.append((0, SYSTEM, system))
        messages += [(0, USER, prompt), (0, ASSISTANT, response)]
    return [Thread(messages, Cast.LABELS, keep_turns=True) for messages in threads.values()]
