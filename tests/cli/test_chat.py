import io
import os
import shutil

import pytest

from hf_trainkit import Chatbot
from hf_trainkit._cli.main import main
from tests.support.bots import puppet, tiny_bot


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bot")
    for part in tiny_bot():
        part.save_pretrained(folder)
    return folder


class Keyboard(io.StringIO):
    """Lines, and exceptions for the keys that raise them."""

    def __init__(self, *keys):
        super().__init__()
        self.keys = iter(keys)

    def isatty(self):
        return True

    def readline(self):
        if (key := next(self.keys, "")) is KeyboardInterrupt:
            raise key
        return key


@pytest.fixture
def puppet_bot(monkeypatch):
    model, tokenizer = tiny_bot()
    script = puppet(model, tokenizer, " Red\x1b[0m\nline<EOL>")
    bot = Chatbot(model, tokenizer)
    monkeypatch.setattr(Chatbot, "from_pretrained", lambda *args, **options: bot)
    return bot, script


@pytest.mark.slow
def test_piped_lines_get_a_line_each_and_reset_starts_again(folder, monkeypatch, capsys):
    typed = b"\xef\xbb\xbfHi\r\n\r\nCaf\xe9?\n/reset\rHi"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed), encoding="ascii", newline="\n"))
    assert main(["chat", str(folder), "--seed", "3", "--max_new_tokens", "4", "--top_k", "20"]) == 0
    first, second, again = capsys.readouterr().out.splitlines()
    assert first == again != second


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1251"])
@pytest.mark.parametrize("through_pipe", [False, True])
def test_input_is_read_in_the_encoding_it_was_saved_in(
    puppet_bot, monkeypatch, capsys, encoding, through_pipe
):
    typed = "Привет, как дела? Я приду завтра вечером"
    data = f"{typed}\r\n".encode(encoding)
    reading, writing = os.pipe()
    os.write(writing, data)
    os.close(writing)
    with open(reading, encoding="utf-8") as pipe:
        monkeypatch.setattr(
            "sys.stdin", pipe if through_pipe else io.TextIOWrapper(io.BytesIO(data), "utf-8")
        )
        monkeypatch.setattr(puppet_bot[0], "reply", lambda text: text)
        assert main(["chat", "bot"]) == 0
    assert capsys.readouterr().out == f"{typed}\n"


@pytest.mark.parametrize(("last", "code"), [("", 0), ("/quit\n", 0), (KeyboardInterrupt, 130)])
def test_terminal_session_ends_cleanly(puppet_bot, monkeypatch, capsys, last, code):
    monkeypatch.setattr("sys.stdin", Keyboard("One\n", "/reset\n", "/what\n", "Two\n", last))
    assert main(["chat", "bot"]) == code
    assert capsys.readouterr().out.count("bot> Red\\x1b[0m\n     line\n") == 2
    assert [turn["content"] for turn in puppet_bot[0].history[::2]] == ["Two"]


def test_ctrl_c_during_a_reply_returns_to_the_prompt(puppet_bot, monkeypatch, capsys):
    bot, script = puppet_bot

    def interrupt_first_reply(*_):
        if len(script.prompts) == 1:
            raise KeyboardInterrupt

    bot.model.register_forward_hook(interrupt_first_reply)
    monkeypatch.setattr("sys.stdin", Keyboard("One\n", "Two\n"))
    assert main(["chat", "bot"]) == 0
    assert "stopped" in capsys.readouterr().out
    assert [turn["content"] for turn in bot.history[::2]] == ["Two"]


def test_bad_input_gets_one_message(folder, tmp_path, capsys):
    (tmp_path / "checkpoint-5").mkdir()
    for name, lost in (("cut", "model.safetensors"), ("garbled", "config.json")):
        (shutil.copytree(folder, tmp_path / name) / lost).write_text("?")
    for arguments, expected in [
        ([tmp_path / "cut"], "Cannot load"),
        ([tmp_path / "garbled"], "Cannot load"),
        ([tmp_path / "missing"], "There is no folder"),
        ([tmp_path], "checkpoint-5"),
        ([folder / "config.json"], "is a file"),
        ([folder, "--device", "abacus"], "Cannot use the device"),
        ([folder, "--top_p", "2"], "top_p must be"),
    ]:
        assert main(["chat", *map(str, arguments)]) == 2
        assert expected in capsys.readouterr().err
