import shutil
from functools import cache, partial

import pytest
import torch
import transformers

from hf_trainkit._cli.main import main
from tests.support.bots import everyday_dialogues, notes_of, save_small_base_model, write_dialogues
from tests.support.commands import fill_disk_at, run_two_ranks
from tests.support.fsdp_on_cpus import use_fsdp

pytestmark = pytest.mark.slow
IS_VERSION_4 = transformers.__version__.startswith("4.")
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
needs_fsdp_2 = pytest.mark.skipif(IS_VERSION_4, reason="the oldest Accelerate has no FSDP 2")


def weights(folder):
    """Tied weights count once, so this also shows that the head is still tied."""
    return dict(transformers.AutoModelForCausalLM.from_pretrained(folder).named_parameters())


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    @cache
    def train(lora, tied=True):
        folder = tmp_path_factory.mktemp("one")
        data = write_dialogues(folder / "chats.jsonl", everyday_dialogues(20))
        base = save_small_base_model(
            folder / "base", initializer_range=0.5, tie_word_embeddings=tied, **NO_DROPOUT
        )
        command = ["finetune", str(data), f"--model={base}", "--validation_share=0.2", "--prompts=Hi"]
        # With its usual epsilon, Adam would blow rounding noise in near-zero gradients up to whole steps.
        command += ["--adam_epsilon=1", "--learning_rate=0.1", "--max_steps=4", "--eval_steps=2"]
        command += ["--save_total_limit=2", *(["--lora"] if lora else [])]
        assert main([*command, "--per_device_train_batch_size=8", f"--output_dir={folder / 'bot'}"]) == 0
        return command, folder / "bot"

    return train


@pytest.mark.parametrize(
    ("lora", "tied", "fsdp"),
    [
        pytest.param(False, True, {"version": 2}, marks=needs_fsdp_2),
        pytest.param(True, True, {"version": 2}, marks=needs_fsdp_2),
        pytest.param(
            True, True, {"version": 2, "loads_on_one_rank": True, "state_dict": "SHARDED"}, marks=needs_fsdp_2
        ),
        pytest.param(True, False, {"version": 2, "loads_on_one_rank": True}, marks=needs_fsdp_2),
        (True, True, {"version": 1, "original_parameters": False}),
        (True, False, {"version": 1, "state_dict": "SHARDED"}),
    ],
    ids=str,
)
def test_a_sharded_run_and_its_resume_give_the_bot_of_one_process(one_process, tmp_path, lora, tied, fsdp):
    command, one = one_process(lora, tied)

    def train_sharded():
        codes, output = run_two_ranks([*command, "--output_dir", tmp_path], partial(use_fsdp, **fsdp))
        assert codes == [0, 0], output
        assert output.count("Sample replies at step 4") == 1
        assert any(tmp_path.glob("checkpoint-4/pytorch_model_fsdp*"))
        torch.testing.assert_close(weights(tmp_path), weights(one))
        after = notes_of(tmp_path)["perplexity_after"]
        assert after == pytest.approx(notes_of(one)["perplexity_after"], rel=1e-4)
        return output

    train_sharded()
    assert notes_of(tmp_path)["perplexity_after"] < 0.99 * notes_of(tmp_path)["perplexity_before"]
    shutil.rmtree(tmp_path / "checkpoint-4")
    for name in ("model.safetensors", "trainer_state.json"):
        (tmp_path / name).unlink()
    assert "Resuming from" in train_sharded()


@pytest.mark.parametrize("state_dict", ["FULL", "SHARDED"])
def test_a_full_disk_is_one_message(command, tmp_path, state_dict):
    full = partial(fill_disk_at, 3, 50_000)
    codes, output = run_two_ranks(command(tmp_path), partial(use_fsdp, 1, state_dict), full)
    assert codes == [2, 2], output
    assert output.count("Cannot write to") == 1
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]


@pytest.mark.parametrize("version", [1, pytest.param(2, marks=needs_fsdp_2)])
def test_machines_without_a_shared_folder_get_the_right_bot_or_a_refusal(one_process, tmp_path, version):
    command, one = one_process(True, True)
    machines = [tmp_path / "first", tmp_path / "second"]
    for machine in machines:
        machine.mkdir()
    codes, output = run_two_ranks(
        [*command, "--output_dir=bot"], partial(use_fsdp, version), machines=machines
    )
    if version == 1:
        assert codes == [2, 2], output
        assert output.count("The machines do not share") == 1
    else:
        assert codes == [0, 0], output
        torch.testing.assert_close(weights(machines[0] / "bot"), weights(one))
