import pytest

from hf_trainkit import Chatbot
from tests.support.bots import everyday_dialogues, save_base_model, write_dialogues
from tests.support.processes import ROOT, free_port, run_python


@pytest.mark.slow
def test_example_trains_a_bot_on_two_processes(tmp_path):
    data = write_dialogues(tmp_path / "chats.jsonl", everyday_dialogues(10))
    flags = ["--model", save_base_model(tmp_path / "base", n_positions=32), "--num_train_epochs", 1]
    config = ROOT / "examples" / "accelerate" / "two_cpus.yaml"
    launcher = [
        "-m",
        "accelerate.commands.launch",
        "--config_file",
        config,
        "--main_process_port",
        free_port(),
    ]
    code, output = run_python(*launcher, ROOT / "examples" / "chatbot.py", data, *flags, cwd=tmp_path)
    assert code == 0, output
    for message in ("Read 40 messages", "Sample replies at step", "Go on with: hf-trainkit chat bot"):
        assert output.count(message) == 1, output
    assert len(list((tmp_path / "bot").glob("checkpoint-*/rng_state_*.pth"))) == 2
    assert (tmp_path / "bot" / "curves.png").read_bytes().startswith(b"\x89PNG")
    bot = Chatbot.from_pretrained(tmp_path / "bot")
    assert bot.model.config.use_cache
    assert bot.reply("Hi")
