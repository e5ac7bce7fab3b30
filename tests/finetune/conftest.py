import pytest

from hf_trainkit._cli.main import main
from tests.support.bots import everyday_dialogues, save_small_base_model, write_dialogues


@pytest.fixture(scope="session")
def command(tmp_path_factory):
    """Make the arguments of a run with checkpoints at steps 2, 4 and 5. The last is the best."""
    inputs = tmp_path_factory.mktemp("inputs")
    data = write_dialogues(inputs / "chats.jsonl", everyday_dialogues(10))
    base = save_small_base_model(inputs / "base")
    usual = ["--model", base, "--max_steps=5", "--eval_steps=2", "--learning_rate=0.02", "--prompts=Hi"]
    return lambda folder, *flags: list(map(str, ["finetune", data, "--output_dir", folder, *usual, *flags]))


@pytest.fixture(scope="session")
def finished(command, tmp_path_factory):
    """A folder to copy, with the bot and all three checkpoints."""
    folder = tmp_path_factory.mktemp("finished")
    assert main(command(folder, "--save_total_limit=0")) == 0
    return folder
