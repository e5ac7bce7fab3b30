"""One reader per format: `matches(document)` recognises it, and `read(document)` returns its threads."""

from collections.abc import Callable
from dataclasses import dataclass

from hf_trainkit._chats.document import Document
from hf_trainkit._chats.formats import (
    chatgpt,
    corpora,
    discord,
    messenger,
    plain,
    roles,
    slack,
    table,
    telegram,
    whatsapp,
)
from hf_trainkit._chats.threads import Thread


@dataclass(frozen=True)
class Format:
    names: tuple[str, ...]  # What `format=` accepts for it.
    title: str
    matches: Callable[[Document], bool]
    read: Callable[[Document], list[Thread]]
    # An app's export, which has attachments lying beside it.
    from_app: bool = False
    # Whether a file that matches could well be something else.
    is_doubtful: Callable[[Document], bool] = lambda document: False


# The first that matches reads the file, so the more particular come first.
FORMATS = (
    Format(("messenger", "instagram"), "Messenger/Instagram", messenger.matches, messenger.read, True),
    Format(("telegram",), "Telegram", telegram.matches, telegram.read, True),
    Format(("discord",), "Discord", discord.matches, discord.read, True),
    Format(("slack",), "Slack", slack.matches, slack.read, True),
    Format(("chatgpt",), "ChatGPT", chatgpt.matches, chatgpt.read, True),
    Format(("sharegpt",), "ShareGPT", roles.matches_sharegpt, roles.read),
    Format(("messages",), "messages", roles.matches_messages, roles.read),
    Format(("personachat",), "PersonaChat", corpora.matches_personachat, corpora.read_personachat),
    Format(("whatsapp",), "WhatsApp", whatsapp.matches, whatsapp.read, True),
    Format(("dailydialog",), "DailyDialog", corpora.matches_dailydialog, corpora.read_dailydialog),
    Format(("csv", "tsv"), "table", table.matches, table.read, is_doubtful=table.is_doubtful),
    Format(
        ("transcript", "text"),
        "transcript",
        plain.matches_transcript,
        plain.read_transcript,
        is_doubtful=plain.no_one_speaks_twice,
    ),
    Format(
        ("lines", "text"),
        "alternating lines",
        plain.matches_lines,
        plain.read_lines,
        is_doubtful=lambda document: document.options.format is None,
    ),
)
NAMES = tuple(dict.fromkeys(name for known in FORMATS for name in known.names))


def check_name(name: str | None) -> None:
    if name is not None and name not in NAMES:
        raise ValueError(f"format must be one of {', '.join(NAMES)}, not {name!r}.")


def choose(document: Document, *, named: bool) -> Format | None:
    """Return the file's format. A file without one is an error only if the user `named` it."""
    asked = document.options.format
    candidates = [known for known in FORMATS if asked is None or asked in known.names]
    for known in candidates:
        if known.matches(document):
            return known
    if asked and (named or (asked in ("transcript", "lines") and document.suffix == ".txt")):
        return candidates[-1]
    if document.suffix in (".csv", ".tsv") and asked is None:
        raise table.no_header(document)
    if not named or slack.is_companion(document):
        return None
    if document.is_json:
        first = document.records[0] if document.records else None
        if not first:
            raise document.error("the JSON is empty. Export the chat again.")
        held = f"the keys {', '.join(list(first)[:8])}" if isinstance(first, dict) else "no objects"
        problem = f"this JSON, with {held}, is no known chat format"
    elif document.suffix in (".json", ".jsonl"):
        raise document.error(
            f"expected JSON, not {document.text.lstrip()[:30]!r}. Remove whatever stands before it.",
            "line 1",
        )
    else:
        problem = "this is no known chat format"
    raise document.error(
        f'{problem}. Write it as JSON Lines of {{"messages": [{{"role": ..., "content": ...}}]}}, '
        f"or pass format= (--format) with one of {', '.join(NAMES)}."
    )
