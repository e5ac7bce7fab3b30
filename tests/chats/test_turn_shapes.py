"""Turns with further fields, turns that are spelled out in one text, and Gemini's parts."""

import pytest
from datasets import Dataset

from hf_trainkit import ChatFormatError
from tests.support.chats import delimited, json_lines, read, save, turns

HELLO = [("user", "hi, you"), ("assistant", "hello")]


@pytest.mark.parametrize("further", [{"sentiment": "Glad"}, {"timestamp": 5}, {"validated": True}])
@pytest.mark.parametrize("keys", [("agent", "message"), ("sender", "text")])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda said: {"a": {"content": said}},
        lambda said: {"a": said},
        lambda said: [{"id": 1, "messages": said}, {"id": 2, "messages": []}],
        lambda said: {"messages": said},
    ],
)
def test_further_field_does_not_hide_the_turns(tmp_path, further, keys, wrap):
    said = [dict(zip(keys, one, strict=True)) | further for one in (("p1", "hi, you"), ("p2", "hello"))]
    assert turns(save(tmp_path / "a.json", wrap(said)), "p2") == [HELLO]


@pytest.mark.parametrize("key", ["messages", "conversations"])
def test_one_list_of_timed_messages_is_still_sorted(tmp_path, key):
    said = [
        {"sender": "Sam", "text": "hello", "time": "2024-01-15 10:05"},
        {"sender": "Ann", "text": "hi, you", "time": "2024-01-15 10:04"},
    ]
    assert turns(save(tmp_path / "a.json", {key: said}), "Sam") == [HELLO]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("### Human: hi, you### Assistant: hello", HELLO),
        ("###\xa0Human: hi, you###Assistant: hello", HELLO),
        ("### Human: hi, you\n\n### Assistant: hello\n### Human: bye", [*HELLO, ("user", "bye")]),
        ("Be kind.\n### User:\nhi, you\n### Assistant:\nhello", [("system", "Be kind."), *HELLO]),
        ("\n\nHuman: hi, you\n\nAssistant: hello", HELLO),
        ("### Human: hi, you### Assistant: ### Step: one", [HELLO[0], ("assistant", "### Step: one")]),
    ],
)
def test_dialogue_in_a_text_column_is_split_into_turns(tmp_path, text, expected):
    for given in (
        save(tmp_path / "a.jsonl", json_lines([{"text": text}])),
        save(tmp_path / "alone.csv", delimited([["text"], [text]])),
        save(tmp_path / "a.tsv", delimited([["id", "Text"], [1, text]], "\t")),
        Dataset.from_dict({"text": [text]}),
    ):
        assert turns(given) == [expected]


def test_columns_with_the_turns_outrank_a_text_that_was_made_from_them(tmp_path):
    row = {"prompt": "hi, you", "response": "hello", "text": "### Human: a### Assistant: b"}
    assert turns(save(tmp_path / "a.json", [row])) == [HELLO]


def test_row_that_names_no_speaker_is_an_error_with_its_line(tmp_path):
    rows = [{"text": "### Human: hi### Assistant: hello"}, {"text": "Just prose."}]
    with pytest.raises(ChatFormatError, match=r"line 2: .*'Just prose\.' names no speaker"):
        read(save(tmp_path / "a.jsonl", json_lines(rows)))


def test_geminis_parts_give_their_text_and_nothing_else(tmp_path):
    record = {
        "systemInstruction": {"parts": [{"text": "Be kind."}]},
        "contents": [
            {"role": "user", "parts": [{"text": "hi, you"}, {"inlineData": {"data": "AAAA"}}]},
            {"role": "model", "parts": [{"functionCall": {"name": "wave"}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "wave"}}]},
            {"role": "model", "parts": [{"text": "A greeting.", "thought": True}, {"text": "hello"}]},
        ],
    }
    for given in (save(tmp_path / "a.jsonl", json_lines([record])), Dataset.from_list([record])):
        assert turns(given) == [[("system", "Be kind."), *HELLO]]
        assert read(given).drops == {"tool call or reasoning": 2}
    bare = [{"role": "user", "parts": ["hi, you"]}, {"role": "model", "parts": ["hello"]}]
    assert turns(save(tmp_path / "a.json", bare)) == [HELLO]
