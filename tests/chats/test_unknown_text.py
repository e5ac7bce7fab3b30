"""Text is read only where it plainly has a format, and what an error advises works."""

import pytest

from hf_trainkit import ChatFormatError
from tests.support import chats
from tests.support.chats import SMALL_TALK, read, save, texts, turns

EXCHANGE = [
    ("15", "Ann", "Lunch?"),
    ("16", "Sam", "Yes, at one"),
    ("17", "Ann", "Where?"),
    ("18", "Sam", "Here"),
]
EXPECTED = [[("assistant" if name == "Sam" else "user", text) for _, name, text in EXCHANGE]]


def written(layout):
    return "".join(
        layout.format(minute=minute, name=name, text=text) + "\n" for minute, name, text in EXCHANGE
    )


@pytest.mark.parametrize(
    "layout",
    [
        "[08:{minute}] {name}: {text}",
        "8:{minute} PM - {name}: {text}",
        "(08:{minute}:02) {name}: {text}",
        "2024-01-15 08:{minute} {name}: {text}",
        "2024-01-15T08:{minute}:02.120+01:00 | {name}: {text}",
        "[Mon, Jan 15, 2024 at 8:{minute} AM] {name}: {text}",
        "[15/1, 8:{minute} am] {name}: {text}",
        "08:{minute}:02\t From {name} to Everyone : {text}",
        "[{minute}:45] {name}: {text}",
        "2024년 1월 15일 오전 8:{minute}, {name} : {text}",
        "<{name}> {text}",
        "08:{minute} <@{name}> {text}\n08:{minute} -!- bob has joined #lunch",
        "[2024-01-15 08:{minute}:02] <{name}> {text}\n* bob waves",
        "Jan 15 08:{minute}:02 <{name}>\t{text}",
    ],
)
def test_time_or_nick_before_the_text(tmp_path, layout):
    assert turns(save(tmp_path / "a.log", written(layout))) == EXPECTED


def test_timed_transcript_keeps_further_lines_and_splits_at_silences(tmp_path):
    content = "15 Jan 2024\n[23:58] Ann: a\nNote: b\n\nc\n[23:59] Sam: d\n17 Jan 2024\n[00:01] Ann: e\n"
    assert turns(save(tmp_path / "a.txt", content)) == [
        [("user", "a\nNote: b\n\nc"), ("assistant", "d")],
        [("user", "e")],
    ]


def test_bots_log_in_whatsapps_layout_keeps_its_roles(tmp_path):
    content = "[2024-01-15 08:00:00] User: hi\n[2024-01-15 08:00:09] Bot: hello\n"
    assert turns(save(tmp_path / "a.txt", content)) == [[("user", "hi"), ("assistant", "hello")]]


def test_irc_line_that_addresses_someone_keeps_the_address(tmp_path):
    content = "[2024-01-15 08:00:00] <ann> sam: hi\n[2024-01-15 08:00:09] <sam> ann: hello\n"
    assert texts(save(tmp_path / "a.txt", content)) == ["sam: hi", "ann: hello"]


@pytest.mark.parametrize(
    "aside",
    [
        "Note: bring cash",
        "PS: Bring cash",
        "Platform: 4",
        "One more thing: Cash",
        "Kit:\nboots",
        "9:00 Tea: hot\n9:30 Walk: far",
    ],
)
def test_one_off_label_within_a_turn_is_no_speaker(tmp_path, aside):
    content = written("{name}: {text}").replace("at one", f"at one\n{aside}")
    assert texts(save(tmp_path / "a.txt", content)) == ["Lunch?", f"Yes, at one\n{aside}", "Where?", "Here"]


def test_someone_who_speaks_once_is_a_speaker_and_is_pointed_out(tmp_path, caplog):
    content = written("{name}: {text}").replace("at one", "at one\nBob: Me too")
    assert turns(save(tmp_path / "a.txt", content))[0][1:3] == [
        ("assistant", "Yes, at one"),
        ("user", "Me too"),
    ]
    assert "'Bob', which only line 3" in caplog.text


@pytest.mark.parametrize(
    "layout",
    [
        "Jan 15, 2024  8:{minute}:02 AM\n{name}\n{text}\n",
        "{name} 님과 카카오톡 대화\n2024년 1월 15일 오전 8:{minute}, {name} : {text}",
        "Name: {name}\nSays: {text}\n",
        "January 15, 2024 at 8:{minute} AM, {name} : {text} [{name}]\n[{name}] [8:{minute} AM] {text}",
        "[{name}] [오전 8:{minute}] {text}",
        "08:{minute}\t{name}\t{text}",
        "08:{minute} {name} {text}",
        "From: {name}\nType: incoming\nSent: Mon, 15 Jan 2024 08:{minute}:02 +0100\n\n{text}\n",
        "From: {name}\nDate: Monday\nMessage: {text}\n",
        "{name} — Today at 8:{minute} AM\n{text}",
        "{name}\n  8:{minute} AM\n{text}",
        "{name}, [15.01.2024 08:{minute}]\n{text}\n",
        "[8:{minute} AM] {name}\n{text}",
        "[15/01/2024, 08:{minute}] {name}\n{text}",
        "{name} (08:{minute}): {text}",
        "{name}\n{text}",
        "+1555010{minute}23\n{text}",
        "[{name}] {text}",
        "{name} - {text}",
        "{name}> {text}",
        "{minute}\n00:00:{minute},000 --> 00:00:{minute},900\n{name}: {text}\n",
        "2024-01-15 08:{minute}:02 INFO: {text}\n2024-01-15 08:{minute}:03 ERROR: {text}",
        '<smses><sms address="{name}" body="{text}" /></smses>',
    ],
)
def test_layout_without_a_reader_is_refused_with_the_shape_to_convert_to(tmp_path, layout):
    with pytest.raises(ChatFormatError, match=r"no known chat format.*conversation,time,speaker,text"):
        read(save(tmp_path / "a.txt", written(layout)))


def test_shape_that_the_refusal_gives_is_read(tmp_path):
    content = "conversation,time,speaker,text\n" + written('1,2024-01-31 18:{minute},{name},"{text}"')
    assert turns(save(tmp_path / "a.csv", content), "Sam") == EXPECTED


@pytest.mark.parametrize("format", ["transcript", "lines", "whatsapp", "dailydialog", "csv"])
@pytest.mark.parametrize("position", [0, 199])
def test_forced_format_that_fits_few_lines_is_an_error(tmp_path, format, position):
    lines = [f"08:15 Ann says number {number}" for number in range(200)]
    lines[position] = "15/01/2024, 18:05 - Sam: hi" if format == "whatsapp" else "Sam: hi __eou__"
    with pytest.raises(ChatFormatError, match=r"a\.txt"):
        read(save(tmp_path / "a.txt", "\n".join(lines)), "Sam", format=format)


def test_wrong_format_names_the_right_one(tmp_path):
    path = save(tmp_path / "a.txt", chats.whatsapp(SMALL_TALK)["_chat.txt"])
    with pytest.raises(ChatFormatError, match="looks like whatsapp"):
        read(path, "Sam", format="lines")
