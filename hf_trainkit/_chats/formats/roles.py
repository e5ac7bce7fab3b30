"""Files that already hold turns: `messages` with role and content, and ShareGPT with from and value."""

from typing import Any

from hf_trainkit._chats.document import Document
from hf_trainkit._chats.speakers import ASSISTANT, SYSTEM, clean_name, role_named
from hf_trainkit._chats.threads import Cast, Drop, Message, Thread

_TURN_LISTS = ("messages", "conversations", "conversation", "dialogue", "dialog", "turns", "chat")
_WRAPPERS = ("data", "train", "dialogues", "conversations")
_SPEAKER_KEYS = ("role", "from", "speaker")
_TEXT_KEYS = ("content", "value", "text")
_TOOL_ROLES = {"tool", "function", "function_call", "tool_call", "tool_response", "observation", "ipython"}
_TEXT_PARTS = ("text", "input_text", "output_text")
# Scraped ShareGPT dumps name the product that answered.
_PRODUCTS = {"bing", "bard"}


def _get(record: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in record:
            return record[key]
    for key, value in record.items():
        if key.strip().lower() in keys:
            return value
    raise KeyError(keys[0])


def _is_turn(value: object, speaker_keys: tuple[str, ...] = _SPEAKER_KEYS) -> bool:
    keys = {key.strip().lower() for key in value} if isinstance(value, dict) else set()
    return not keys.isdisjoint(speaker_keys) and not keys.isdisjoint(_TEXT_KEYS)


def _turns(record: Any) -> Any:
    return record if isinstance(record, list) else _get(record, _TURN_LISTS)


def _dialogues(document: Document) -> list[Any]:
    records = document.records
    for key in _WRAPPERS:
        inner = document.root.get(key)
        if inner and isinstance(inner, list) and not any(map(_is_turn, inner[:5])):
            return inner
    # A bare list of turns is one dialogue. With more keys, such as an id, it is read as a table.
    if records and all(_is_turn(record) and len(record) == 2 for record in records):
        return [records]
    return records


def _has_turns(document: Document, speaker_keys: tuple[str, ...]) -> bool:
    for record in _dialogues(document)[:20]:
        try:
            if any(_is_turn(turn, speaker_keys) for turn in _turns(record)):
                return True
        except (KeyError, TypeError, AttributeError):
            continue
    return False


def matches_messages(document: Document) -> bool:
    return _has_turns(document, ("role", "speaker"))


def matches_sharegpt(document: Document) -> bool:
    return _has_turns(document, ("from",))


def read(document: Document) -> list[Thread]:
    if not document.is_json:
        raise document.error("expected JSON or JSON Lines, with a list of turns for each dialogue.", "line 1")
    threads = []
    index = 0
    dialogues = _dialogues(document)
    with document.expecting(
        "a list of turns, each with a role and content", lambda: document.place_of(index)
    ):
        for index, record in enumerate(dialogues):  # noqa: B007
            messages = [message for turn in _turns(record) if (message := _message(turn, document))]
            prompt = _text(record.get("system")) if isinstance(record, dict) else ""
            if prompt.strip() and messages and role_named(messages[0][1]) != SYSTEM:
                messages.insert(0, (0, SYSTEM, prompt))
            threads.append(Thread(messages, Cast.LABELS, keep_turns=True))
    labels = {speaker for thread in threads for _, speaker, _ in thread.messages}
    unknown = sorted(label for label in labels if not role_named(label))
    if unknown and ASSISTANT in map(role_named, labels) and not document.options.assistant:
        document.warn(
            f"the unknown role {unknown[0]!r} is read as a user. Pass assistant= to teach it instead."
        )
    return threads


def _message(turn: dict[str, Any], document: Document) -> Message | None:
    label = _get(turn, _SPEAKER_KEYS)
    if not isinstance(label, str | int) or label == "":
        raise ValueError(f"a turn's role is {label!r}")
    speaker = label if label in ("user", ASSISTANT) else clean_name(str(label))
    folded = str(speaker).lower()
    calls_tool = turn.get("tool_calls") or turn.get("function_call")
    content = turn.get("content") if calls_tool else _get(turn, _TEXT_KEYS)
    text = "" if folded in _TOOL_ROLES else _text(content)
    if not text or text.isspace():
        parts = isinstance(content, list) and content
        document.drops[
            Drop.TOOL if calls_tool or folded in _TOOL_ROLES else Drop.MEDIA if parts else Drop.EMPTY
        ] += 1
        return None
    if turn.get("weight") == 0 and role_named(folded) == ASSISTANT:
        document.warn('replies with "weight": 0 are taught like any other. Remove those that should not be.')
    return 0, ASSISTANT if folded in _PRODUCTS else folded if role_named(folded) else str(speaker), text


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        return "\n".join(filter(None, map(_text, content)))
    if isinstance(content, dict):
        return _text(_get(content, _TEXT_KEYS)) if content.get("type", "text") in _TEXT_PARTS else ""
    if isinstance(content, bool) or content != content:
        raise ValueError(f"a turn's content is {content!r}")
    return str(content)
