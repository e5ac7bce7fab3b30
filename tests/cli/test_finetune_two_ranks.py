import signal
import threading

import psutil
import pytest

from hf_trainkit import Chatbot
from hf_trainkit._cli.main import main
from tests.support.bots import everyday_dialogues, notes_of, save_base_model, write_dialogues
from tests.support.processes import free_port, run_python, started

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    data = write_dialogues(folder / "chats.jsonl", everyday_dialogues(12))
    base = save_base_model(folder / "base", n_positions=32, initializer_range=0.5)
    return ["finetune", str(data), "--model", str(base), "--validation_share", "0.25"]


def test_accelerate_launch_says_everything_once_and_scores_as_one_process(command, tmp_path):
    flags = ["--max_steps", "2", "--eval_steps", "2", "--per_device_eval_batch_size", "4"]
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2, "--num_machines", 1]
    address = ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    code, output = run_python(
        *launcher, *address, "-m", "hf_trainkit", *command, *flags, "--output_dir", tmp_path / "two"
    )
    assert code == 0, output
    for message in (
        "Speakers",
        "Encoding: 9 dialogues",
        "Sample replies at step 2",
        "Perplexity",
        "Talk to it",
    ):
        assert output.count(message) == 1, output
    assert Chatbot.from_pretrained(tmp_path / "two").reply("Hi")

    assert (
        main([*command, *flags, "--per_device_eval_batch_size", "3", "--output_dir", str(tmp_path / "one")])
        == 0
    )
    one, two = notes_of(tmp_path / "one"), notes_of(tmp_path / "two")
    assert two["settings"]["the number of devices"] == 2
    assert two["perplexity_before"] == pytest.approx(one["perplexity_before"], rel=1e-5)


def test_ctrl_c_on_one_rank_ends_both_with_a_checkpoint(command, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_addr", "127.0.0.1"]
    flags = ["--max_steps", 1_000_000, "--output_dir", tmp_path]
    with started(*launcher, "--master_port", free_port(), "-m", "hf_trainkit", *command, *flags) as process:
        deadline = threading.Timer(300, process.terminate)
        deadline.start()
        try:
            assert any("Sample replies at step 0" in line for line in process.stdout)
        finally:
            deadline.cancel()
        ranks = {child.environ().get("RANK"): child for child in psutil.Process(process.pid).children()}
        ranks["1"].send_signal(signal.SIGINT)
        output, _ = process.communicate(timeout=120)
    assert output.count("Run the same command to resume") == 1, output
    assert not any(rank.is_running() for rank in ranks.values())
    (checkpoint,) = tmp_path.glob("checkpoint-*")
    saved = {file.name for file in checkpoint.iterdir()}
    assert {"trainer_state.json", "optimizer.pt", "rng_state_0.pth", "rng_state_1.pth"} <= saved
