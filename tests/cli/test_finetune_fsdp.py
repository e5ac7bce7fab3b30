import shutil

import pytest
import torch
import transformers

from hf_trainkit._cli.main import main
from tests.support import fsdp_on_cpus
from tests.support.bots import everyday_dialogues, notes_of, save_base_model, write_dialogues
from tests.support.fast_path import NO_DROPOUT
from tests.support.processes import run_on_two_ranks


def weights(folder):
    """Tied weights count once, so this also shows that the head is still tied."""
    return dict(transformers.AutoModelForCausalLM.from_pretrained(folder).named_parameters())


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="it cannot resume on CPU processes")
@pytest.mark.parametrize("adapters", [[], ["--lora"]], ids=["full", "lora"])
def test_a_sharded_run_and_its_resume_give_the_bot_of_one_process(tmp_path, adapters):
    data = write_dialogues(tmp_path / "chats.jsonl", everyday_dialogues(20))
    base = save_base_model(tmp_path / "base", initializer_range=0.5, **NO_DROPOUT)
    one, two = tmp_path / "one", tmp_path / "two"
    command = ["finetune", str(data), "--model", str(base), "--validation_share=0.2", *adapters]
    # With its usual epsilon, Adam would blow rounding noise in near-zero gradients up to whole steps.
    command += [
        "--adam_epsilon=1",
        "--learning_rate=0.1",
        "--max_steps=4",
        "--eval_steps=2",
        "--save_total_limit=2",
    ]
    assert main([*command, "--per_device_train_batch_size=8", f"--output_dir={one}"]) == 0
    expected = weights(one)

    def train_sharded():
        code, output = run_on_two_ranks(fsdp_on_cpus.__file__, *command, f"--output_dir={two}")
        assert code == 0, output
        assert output.count("Sample replies at step 4") == 1
        assert (two / "checkpoint-4/pytorch_model_fsdp.bin").exists()
        torch.testing.assert_close(weights(two), expected)
        assert notes_of(two)["perplexity_after"] == pytest.approx(notes_of(one)["perplexity_after"], rel=1e-4)
        return output

    train_sharded()
    assert notes_of(two)["perplexity_after"] < 0.99 * notes_of(two)["perplexity_before"]
    shutil.rmtree(two / "checkpoint-4")
    for name in ("model.safetensors", "trainer_state.json"):
        (two / name).unlink()
    assert "Resuming from" in train_sharded()
