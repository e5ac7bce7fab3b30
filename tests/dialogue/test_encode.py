import logging
import pickle
from functools import cache

import pytest
from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict
from hypothesis import given
from transformers import AutoTokenizer, DataCollatorForSeq2Seq, Trainer

from hf_trainkit import encode_dialogues
from tests.support.tokens import (
    KINDS,
    OWN_TEMPLATES,
    any_order,
    base_tokenizer,
    chat,
    exchanges,
    set_up,
    supervised,
    template_ids,
)
from tests.support.trainers import training_arguments

ROWS = [{"messages": chat(f"Hi {number}", "Hello", "one", "two"), "topic": "x"} for number in range(300)]


@pytest.fixture(scope="module")
def live_and_saved(tmp_path_factory):
    @cache
    def pair(kind):
        _, tokenizer = set_up(kind)
        folder = tmp_path_factory.mktemp(kind)
        tokenizer.save_pretrained(folder)
        return tokenizer, AutoTokenizer.from_pretrained(folder)

    return pair


@pytest.fixture
def tokenizer():
    return set_up()[1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@given(messages=any_order)
def test_ids_and_labels_equal_the_saved_templates_and_text_makes_no_boundary(live_and_saved, kind, messages):
    live, saved = live_and_saved(kind)
    [row] = encode_dialogues([messages], live)
    expected = saved.apply_chat_template(messages, return_dict=True, return_assistant_tokens_mask=True)
    assert row["input_ids"] == expected["input_ids"]
    pairs = zip(expected["input_ids"], expected["assistant_masks"], strict=True)
    assert row["labels"] == [id_ if kept else -100 for id_, kept in pairs]
    markers = [token for message in messages for token in (f"<|{message['role']}|>", "<EOL>")]
    special = [id_ for id_ in row["input_ids"] if id_ in live.all_special_ids]
    assert live.convert_ids_to_tokens(special) == ["<s>"] * (kind != "byte_level") + markers


@pytest.mark.slow
@pytest.mark.parametrize("kind", OWN_TEMPLATES)
@given(messages=exchanges)
def test_an_own_template_gives_its_ids_and_teaches_just_the_replies(live_and_saved, kind, messages):
    live, saved = live_and_saved(kind)
    [row] = encode_dialogues([messages], live)
    assert row["input_ids"] == template_ids(saved, messages)
    close = live.convert_tokens_to_ids("<|close|>")
    assert row["input_ids"].count(close) == len(messages) + (kind == "default_system_prompt")
    assert supervised([row]).count(close) == len(messages) // 2

    def words(text):
        # White space at a text's start may share a token with the template's.
        return "".join(text.replace("\u2060", "").replace("\U000f0000", "").split())

    replies = "".join(message["content"] + "<|close|>" for message in messages[1::2])
    assert words(live.decode(supervised([row]))) == words(replies)


def test_text_is_kept_as_it_is_and_a_marker_in_it_looks_the_same(tokenizer):
    [row] = encode_dialogues([chat("", "\n  say <EOL> \n")], tokenizer)
    assert tokenizer.decode(row["input_ids"]) == "<|user|><EOL><|assistant|> \n  say <\u2060EOL> \n<EOL>"


def test_a_spelling_that_overlaps_itself_stays_text():
    _, tokenizer = set_up(speakers={"user": "|me|"})
    messages = chat("|me|me|me|", "|me|me|")
    [row] = encode_dialogues([messages], tokenizer)
    assert row["input_ids"] == template_ids(tokenizer, messages)
    assert row["input_ids"].count(tokenizer.convert_tokens_to_ids("|me|")) == 1


@pytest.mark.parametrize(
    ("train_on", "expected"),
    [("assistant", " two<EOL>"), ("carol", " three<EOL>"), ("all", " one<EOL> two<EOL> three<EOL>")],
)
def test_train_on_chooses_whose_text_is_supervised(train_on, expected):
    _, tokenizer = set_up(speakers={"carol": "<|carol|>"})
    texts = {"system": "Hi", "user": "one", "assistant": "two", "carol": "three"}
    messages = [{"role": role, "content": text} for role, text in texts.items()]
    assert (
        tokenizer.decode(supervised(encode_dialogues([messages], tokenizer, train_on=train_on))) == expected
    )


def test_every_kind_of_input_gives_the_same_rows(tokenizer):
    def encode(dialogues):
        return encode_dialogues(dialogues, tokenizer, max_length=12)

    expected = encode(ROWS).to_list()
    assert len(expected) > len(ROWS)
    assert list(expected[0]) == ["input_ids", "labels"]
    dataset = Dataset.from_list(ROWS)
    unknown_columns = IterableDataset.from_generator(lambda: iter(ROWS))
    bare = (row["messages"] for row in ROWS)
    for dialogues in (dataset, dataset.with_format("numpy"), dataset.to_pandas()["messages"], bare):
        assert encode(dialogues).to_list() == expected
    splits = encode(DatasetDict(train=dataset, test=dataset.select([])))
    assert isinstance(splits, DatasetDict)
    assert (splits["train"].to_list(), len(splits["test"])) == (expected, 0)
    streams = encode(IterableDatasetDict(a=dataset.to_iterable_dataset(3), b=unknown_columns))
    assert isinstance(streams, IterableDatasetDict)
    assert list(streams["a"]) == list(streams["b"]) == expected
    assert list(pickle.loads(pickle.dumps(streams["a"]))) == expected


def test_a_stream_is_read_only_as_far_as_training_needs(tmp_path):
    def endless():
        while True:
            yield ROWS[0]

    model, tokenizer = set_up()
    rows = encode_dialogues(IterableDataset.from_generator(endless), tokenizer)
    arguments = training_arguments(tmp_path, max_steps=2, eval_strategy="no")
    assert Trainer(model, arguments, DataCollatorForSeq2Seq(tokenizer), rows).train().training_loss > 0


def test_truncation_and_padding_from_an_earlier_call_do_not_leak_in(tokenizer):
    expected = encode_dialogues(ROWS[:20], tokenizer).to_list()
    tokenizer(["Hi"], truncation=True, max_length=4, padding="max_length")
    assert encode_dialogues(ROWS[:20], tokenizer).to_list() == expected


def test_an_edited_template_is_followed(tokenizer):
    tokenizer.chat_template = tokenizer.chat_template.replace("{{- dialogue.bos -}}", "{{- 'Chat:' -}}")
    messages = chat("<EOL>", "Hello")
    [row] = encode_dialogues([messages], tokenizer)
    assert row["input_ids"] == template_ids(tokenizer, messages)
    assert tokenizer.decode(supervised([row])) == " Hello<EOL>"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "Hi"}, 'no "messages"'),
        ({"messages": None}, "not a list"),
        ({"messages": "Hi"}, "not a list"),
        ({"messages": ["Hi"]}, "message 0 is 'Hi', not a dict"),
        ({"messages": [{"from": "gpt", "value": "Hi"}]}, 'message 0 has no "role"'),
        ({"messages": chat("Hi", None)}, "message 1 has the content None"),
        ({"messages": chat("Hi", "\ud83d")}, "message 1 has half of a character"),
        ({"messages": [{"role": "bob", "content": "Hi"}]}, r"role 'bob'.*speakers=\{'bob': '<\|bob\|>'\}"),
    ],
)
def test_a_malformed_row_is_an_error_with_its_index(tokenizer, row, message):
    with pytest.raises(ValueError, match=f"row 300 of the split 'test': .*{message}"):
        encode_dialogues({"test": [*ROWS, row]}, tokenizer)


def test_a_malformed_row_in_a_stream_is_an_error_with_its_index(tokenizer):
    stream = Dataset.from_list([*ROWS, {"messages": chat("Hi", None)}]).to_iterable_dataset()
    with pytest.raises(ValueError, match="row 300: message 1"):
        list(encode_dialogues(stream, tokenizer))


def test_a_row_that_an_own_template_refuses_is_an_error_with_its_index():
    _, tokenizer = set_up("trims_and_alternates")
    with pytest.raises(ValueError, match=r"row 1: .*Roles must alternate"):
        encode_dialogues([chat("a", "b"), [*chat("a", "b"), {"role": "tool", "content": "c"}]], tokenizer)


@pytest.mark.parametrize(
    ("dialogues", "options", "message"),
    [
        (ROWS, {"max_length": 513}, "more than the 512 tokens"),
        (ROWS, {"max_length": 0}, "4 or more"),
        (ROWS, {"train_on": "both"}, "train_on must be"),
        ("chats.jsonl", {}, "read_chats"),
        (ROWS[0], {}, "a dataset or a list"),
        (Dataset.from_dict({"text": ["Hi"]}), {}, 'no "messages" column'),
    ],
)
def test_a_bad_argument_is_explained(tokenizer, dialogues, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        encode_dialogues(dialogues, tokenizer, **options)


def test_a_tokenizer_must_be_set_up_first():
    with pytest.raises(ValueError, match="Call setup_dialogue"):
        encode_dialogues(ROWS, base_tokenizer())


@pytest.mark.parametrize("streaming", [False, True])
def test_all_that_is_cut_or_skipped_is_counted_on_the_main_process(tokenizer, caplog, monkeypatch, streaming):
    long = " one" * 30
    system = [{"role": "system", "content": long}]
    dialogues = [[], chat("Hi"), chat("Hi", ""), chat("Hi", long), chat(long, "two"), system + chat("a", "b")]

    def encode():
        dataset = Dataset.from_dict({"messages": dialogues})
        caplog.clear()
        with caplog.at_level(logging.INFO, "hf_trainkit"):
            source = dataset.to_iterable_dataset() if streaming else dataset
            return list(encode_dialogues(source, tokenizer, max_length=16))

    rows = encode()
    [record] = caplog.records
    assert record.levelno == logging.WARNING
    summary, *lines = record.message.split("\n  ")
    tokens = sum(len(row["input_ids"]) for row in rows)
    assert (
        f"6 dialogues gave {len(rows)} rows and {tokens} tokens, {len(supervised(rows))} of them" in summary
    )
    assert lines == [
        "3 dialogues over 16 tokens, cut into windows",
        "1 message left out, in no reply's window",
        "2 dialogues skipped, with no message to supervise for train_on='assistant'",
        "1 reply longer than a row, and supervised in pieces",
        "1 reply supervised with the start of the prompt cut off",
        "1 window with no room for the system prompt",
        "1 reply with no text, which teaches the bot to say nothing",
    ]
    monkeypatch.setenv("RANK", "1")
    assert encode() == rows
    assert not caplog.records


def test_a_message_past_the_limit_is_refused_before_it_is_tokenized():
    _, tokenizer = set_up()
    dialogue = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "a" * 1_000_001}]
    with pytest.raises(ValueError, match=r"row 0: message 1 has 1,000,001 characters.*limit is 1,000,000"):
        encode_dialogues([dialogue], tokenizer)
