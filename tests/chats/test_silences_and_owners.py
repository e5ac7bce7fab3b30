"""Where a dialogue ends, and whose export this is. The chats are model-written."""

from datetime import timedelta

import pytest

from hf_trainkit import ChatFormatError, read_chats
from hf_trainkit._cli.main import main
from tests.support import chats
from tests.support.chats import SMALL_TALK, START, expected_turns, save, turns, zipped


def export(folder, said, write=chats.whatsapp):
    conversation = [(START + timedelta(hours=hours), name, text) for hours, name, text in said]
    return save(folder / "export.zip", zipped(write(conversation)))


@pytest.mark.parametrize("write", [chats.whatsapp, chats.table, chats.messenger])
@pytest.mark.parametrize(
    ("said", "lengths"),
    [
        ([(0, "Ann", "I am home"), (23, "Sam", "Good")], [2]),
        ([(0, "Ann", "Home?"), (24, "Sam", "Yes")], [1, 1]),
        ([(0, "Ann", "Home?"), (8, "Sam", "Yes"), (16, "Ann", "New day"), (16, "Sam", "So it is")], [2, 2]),
        ([(0, "Ann", "Home?"), (0, "Sam", "Yes, and you?"), (8, "Ann", "Now I am")], [3]),
        ([(0, "Sam", "I am home"), (8, "Ann", "Good")], [2]),
        ([(0, "Ann", "Home?"), (0, "Sam", "Yes"), (8, "Sam", "Morning")], [2, 1]),
    ],
)
def test_unanswered_message_waits_for_up_to_a_day(tmp_path, write, said, lengths):
    assert list(map(len, turns(export(tmp_path, said, write), "Sam"))) == lengths


def test_no_reply_is_found_in_another_conversation(tmp_path):
    rows = "conversation,time,speaker,text\n1,2024-01-15 23:00,Ann,Home?\n2,2024-01-16 07:00,Sam,Yes\n"
    assert turns(save(tmp_path / "a.csv", rows), "Sam") == [[("user", "Home?")], [("assistant", "Yes")]]


def test_gap_that_is_given_splits_at_every_longer_silence(tmp_path, capsys):
    path = export(tmp_path, [(0, "Ann", "Home?"), (8, "Sam", "Yes")])
    assert [len(read_chats(path, assistant="Sam", **gap)) for gap in ({}, {"gap_hours": 6.0})] == [1, 2]
    for flags, dialogues in ([], 1), (["--gap_hours=6"], 2):
        assert main(["prepare", str(path), "--assistant=Sam", *flags]) == 0
        assert f"Dialogues  {dialogues}," in capsys.readouterr().out


def test_replies_without_a_prompt_are_counted(tmp_path, capsys, caplog):
    path = export(tmp_path, [(0, "Ann", "Home?"), (30, "Sam", "Yes"), (60, "Sam", "Hi"), (60, "Ann", "Hi")])
    assert main(["prepare", str(path), "--assistant=Sam"]) == 0
    assert "2 replies have no prompt" in capsys.readouterr().out
    opened = {"messages": [{"role": role, "content": "Hi"} for role in ("system", "assistant")]}
    read_chats(save(tmp_path / "a.json", [opened]))
    assert "1 reply has no prompt" in caplog.text


def telegram_of(**profile):
    return {
        "result.json": chats.telegram_account(SMALL_TALK)["result.json"] | {"personal_information": profile}
    }


def facebook_of(name, thread="zoe_1"):
    profile = {"profile_v2": {"name": {"full_name": chats.garbled(name)}}}
    path = "personal_information/profile_information/profile_information.json"
    return chats.messenger(SMALL_TALK, thread=thread) | {path: profile}


INSTAGRAM_PROFILE = {
    "personal_information/personal_information/personal_information.json": {
        "profile_user": [{"string_map_data": {"Name": {"value": "Sam"}}}]
    }
}


@pytest.mark.parametrize(
    ("files", "owner"),
    [
        (telegram_of(user_id=2), "Sam"),
        (telegram_of(first_name="Zoé", last_name=""), "Zoé"),
        (facebook_of("Zoé"), "Zoé"),
        (chats.messenger(SMALL_TALK) | INSTAGRAM_PROFILE, "Sam"),
        (chats.table([(time, name.replace("Sam", "Me"), text) for time, name, text in SMALL_TALK]), "Sam"),
    ],
)
def test_export_that_names_its_owner_needs_no_assistant(tmp_path, files, owner):
    path = save(tmp_path / "export.zip", zipped(files))
    assert turns(path) == expected_turns(SMALL_TALK, owner)


def test_assistant_outranks_the_owner(tmp_path):
    assert turns(save(tmp_path / "a.zip", zipped(facebook_of("Zoé"))), "Sam") == expected_turns(
        SMALL_TALK, "Sam"
    )


@pytest.mark.parametrize(
    "exports",
    [
        [facebook_of("Someone Else")],
        [facebook_of("Sam"), facebook_of("Zoé", "sam_1")],
        [chats.telegram_account(SMALL_TALK)],
        [chats.messenger(SMALL_TALK) | dict.fromkeys(INSTAGRAM_PROFILE, '{"profile_user": [')],
    ],
)
def test_without_one_owner_who_speaks_the_read_asks(tmp_path, exports):
    paths = [save(tmp_path / f"{at}.zip", zipped(files)) for at, files in enumerate(exports)]
    with pytest.raises(ChatFormatError, match="do not say whom"):
        turns(paths)
