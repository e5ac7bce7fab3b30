from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_trainkit import encode_dialogues
from tests.support.tokens import (
    KINDS,
    OWN_TEMPLATES,
    any_order,
    chat,
    exchanges,
    set_up,
    supervised,
    template_ids,
)

sides = st.sampled_from(["assistant", "all"])


@cache
def tokenizer_of(kind):
    tokenizer = set_up(kind)[1]
    tokenizer.model_max_length = 10_000
    return tokenizer


def check_windows(tokenizer, messages, max_length, train_on):
    whole = encode_dialogues([messages], tokenizer, train_on=train_on)
    rows = encode_dialogues([messages], tokenizer, max_length=max_length, train_on=train_on).to_list()
    assert supervised(rows) == supervised(whole)
    for row in rows:
        assert len(row["input_ids"]) == len(row["labels"]) <= max_length
        assert row["labels"][0] == -100
        assert supervised([row])
        assert all(label in (-100, id_) for id_, label in zip(*row.values(), strict=True))
    return rows


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@given(messages=any_order, max_length=st.integers(4, 90), train_on=sides)
def test_every_supervised_token_is_supervised_once_in_rows_that_fit(kind, messages, max_length, train_on):
    tokenizer = tokenizer_of(kind)
    for row in check_windows(tokenizer, messages, max_length, train_on):
        assert tokenizer.decode(row["input_ids"]).removeprefix("<s>").startswith("<|")


@pytest.mark.slow
@pytest.mark.parametrize("kind", OWN_TEMPLATES)
@given(messages=exchanges, max_length=st.integers(4, 150), train_on=sides)
def test_with_an_own_template_too(kind, messages, max_length, train_on):
    check_windows(tokenizer_of(kind), messages, max_length, train_on)


@pytest.mark.parametrize("kind", [*KINDS, *OWN_TEMPLATES])
def test_a_window_is_the_template_of_whole_turns_with_earlier_ones_as_context(kind):
    tokenizer = tokenizer_of(kind)
    system = [] if kind == "trims_and_alternates" else [{"role": "system", "content": "Hi"}]
    turns = chat(*(f"{number} one" for number in range(16)))
    max_length = len(template_ids(tokenizer, system + turns[-8:]))
    slices = {
        tuple(template_ids(tokenizer, system + turns[start:end])): (start, end)
        for start in range(0, 16, 2 if kind == "trims_and_alternates" else 1)
        for end in range(start + 1, 17)
    }
    rows = check_windows(tokenizer, system + turns, max_length, "assistant")
    windows = [slices[tuple(row["input_ids"])] for row in rows]
    assert 2 < len(windows) <= 5
    assert (windows[0][0], windows[-1][1]) == (0, 16)
    for (_, end), (start, _) in pairwise(windows):
        assert start < end


def shown(messages, max_length):
    tokenizer = tokenizer_of("byte_level")
    rows = encode_dialogues([messages], tokenizer, max_length=max_length)
    return [(tokenizer.decode(row["input_ids"]), tokenizer.decode(supervised([row]))) for row in rows]


def test_a_reply_longer_than_a_row_goes_on_in_the_next_and_ends_once():
    assert shown(chat("one", "I am a bot. It is a fine day"), 8) == [
        ("<|user|> one<EOL><|assistant|> I am a bot", " I am a bot"),
        ("<|assistant|> am a bot. It is a", ". It is a"),
        ("<|assistant|> It is a fine day<EOL>", " fine day<EOL>"),
    ]


def test_a_prompt_too_long_for_its_reply_keeps_its_end():
    assert shown(chat("I am a bot. It is a fine day", "two"), 8) == [
        ("<|user|> a fine day<EOL><|assistant|> two<EOL>", " two<EOL>")
    ]


def test_the_models_limit_is_the_default_length():
    rows = encode_dialogues([chat(*["one two three"] * 400)], set_up()[1])
    assert 500 < max(map(len, rows["input_ids"])) <= 512
