"""Random conversations, written in each format and locale, come back whole."""

import re
from datetime import timedelta
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import chats
from tests.support.chats import delimited, expected_turns, json_lines, save, turns, zipped

PIECES = [
    *(
        "hi",
        "voilà",
        "Å",
        "😀",
        "你好",
        "مرحبا",
        "a, b",
        "x;y",
        '"so"',
        "it's",
        "1 < 2 & 3",
        "&amp;",
        "12:30",
    ),
    *("Note: this", "https://example.org/a?b=1", "\t", "\u2028", "\\n", "left the group", "image omitted?"),
]
lines = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map(" ".join).map(str.strip).filter(bool)
paragraphs = st.lists(lines, min_size=1, max_size=3).flatmap(
    lambda parts: st.sampled_from(["\n", "\n\n"]).map(lambda gap: gap.join(parts))
)


@st.composite
def conversations(draw):
    # From the 13th, so that the first date settles the order of day and month.
    time = chats.START.replace(month=draw(st.integers(1, 12)), day=draw(st.integers(13, 28)))
    conversation = [(time, "Sam", draw(paragraphs))]
    for _ in range(draw(st.integers(1, 10))):
        time += timedelta(minutes=draw(st.sampled_from([0, 1, 200, 360, 361, 700, 1440, 30_000])))
        name = draw(st.sampled_from(["Sam", "Zoé 🌻", "+44 7700 900123"]))
        conversation.append((time, name, draw(paragraphs)))
    return conversation


TIMED = {
    "messenger": chats.messenger,
    "messenger-encrypted": chats.messenger_encrypted,
    "telegram": chats.telegram,
    "telegram-account": chats.telegram_account,
    "discord": chats.discord,
    "discord-csv": chats.discord_csv,
    "slack": chats.slack,
    "csv": chats.table,
    "csv-semicolons": partial(chats.table, delimiter=";", time_format="%d.%m.%Y %H:%M"),
    "tsv": partial(chats.table, delimiter="\t", time_format="%m/%d/%Y %I:%M %p"),
    **{f"whatsapp-{locale}": partial(chats.whatsapp, locale=locale) for locale in chats.WHATSAPP_HEADERS},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TIMED)
@settings(max_examples=20)
@given(conversation=conversations())
def test_timed_conversation_comes_back_whole(tmp_path, name, conversation):
    path = save(tmp_path / "export.zip", zipped(TIMED[name](conversation)))
    assert turns(path, "Sam") == expected_turns(conversation, "Sam")


def with_roles(dialogue):
    return [("assistant" if index % 2 else "user", text) for index, text in enumerate(dialogue)]


def as_messages(dialogue):
    return {"messages": [{"role": role, "content": text} for role, text in with_roles(dialogue)]}


def as_sharegpt(dialogue):
    names = {"user": "human", "assistant": "gpt"}
    return {"conversations": [{"from": names[role], "value": text} for role, text in with_roles(dialogue)]}


def as_chatgpt(dialogue):
    mapping = {
        str(index): {
            "parent": str(index - 1) if index else None,
            "message": {"author": {"role": role}, "content": {"content_type": "text", "parts": [text]}},
        }
        for index, (role, text) in enumerate(with_roles(dialogue))
    }
    return {"mapping": mapping, "current_node": str(len(dialogue) - 1)}


def as_personachat(dialogue):
    steps = range(1, len(dialogue), 2)
    utterances = [{"history": dialogue[:step], "candidates": ["decoy", dialogue[step]]} for step in steps]
    return {"personality": [], "utterances": utterances}


def as_pairs(dialogues):
    rows = [[i, *one[at : at + 2]] for i, one in enumerate(dialogues) for at in range(0, len(one), 2)]
    return delimited([["conversation", "prompt", "response"], *rows])


def as_transcript(dialogues, ending=""):
    names = {"user": "Zoé", "assistant": "Sam"}
    return "\n".join(
        "".join(f"{names[role]}: {text}{ending}\n" for role, text in with_roles(one)) for one in dialogues
    )


UNTIMED = {
    "messages.jsonl": lambda dialogues: json_lines(map(as_messages, dialogues)),
    "messages.json": lambda dialogues: list(map(as_messages, dialogues)),
    "sharegpt.json": lambda dialogues: list(map(as_sharegpt, dialogues)),
    "conversations.json": lambda dialogues: list(map(as_chatgpt, dialogues)),
    "personachat.json": lambda dialogues: {"train": list(map(as_personachat, dialogues))},
    "pairs.csv": as_pairs,
    "dailydialog.txt": lambda dialogues: "".join(" __eou__ ".join(one) + " __eou__\n" for one in dialogues),
    "transcript.txt": as_transcript,
    "closed.txt": partial(as_transcript, ending=" <EOL>"),
    "bare.txt": lambda dialogues: "\n\n".join("\n".join(one) for one in dialogues),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", UNTIMED)
@settings(max_examples=20)
@given(data=st.data())
def test_untimed_dialogues_come_back_whole(tmp_path, name, data):
    text = lines if name.endswith(".txt") else paragraphs
    if name == "bare.txt":  # Marks like these, or short lines that recur, make a file ambiguous.
        text = text.filter(lambda line: not re.search("[:\t;]", line)).map(lambda line: f"{line}.")
    dialogue = st.lists(st.tuples(text, text), min_size=1, max_size=3).map(lambda pairs: [*sum(pairs, ())])
    dialogues = data.draw(st.lists(dialogue, min_size=1, max_size=3))
    assert turns(save(tmp_path / name, UNTIMED[name](dialogues))) == list(map(with_roles, dialogues))
