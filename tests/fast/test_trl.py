"""In TRL's trainers the weights and every logged metric are those of the plain run."""

import pytest
import torch
import trl

from hf_trainkit._fast import run
from tests.support.architectures import route_of, run_of, skipped
from tests.support.gpu import as_on_an_accelerator
from tests.support.trl_trainers import HAS_FUSED_HEAD, TRAINERS, assert_same_in_trl, rows_for, trl_trainer

pytestmark = pytest.mark.skipif(not HAS_FUSED_HEAD, reason="test_older_trl.py covers this TRL")
every_trainer = pytest.mark.parametrize("name", TRAINERS)
# Mistral's and Gemma's windows are shorter than the rows.
KINDS = [
    "llama",
    *(pytest.param(kind, marks=pytest.mark.slow) for kind in ["gpt2", "qwen3", "mistral", "gemma3_text"]),
]
# Without sharing, a fifth of these positions are padding.
LEAST_SKIPPED = {"SFT": 0.25, "DPO": 0.5, "KTO": 0.25, "Reward": 0.5, "GRPO": 0.6}


@every_trainer
@pytest.mark.parametrize("kind", KINDS)
def test_padding_and_shared_prompts_are_skipped(tmp_path, name, kind):
    trainer = assert_same_in_trl(tmp_path, name, kind)
    assert route_of(trainer) == ("FLAT", "WHOLE" if name == "Reward" else "SUPERVISED")
    assert skipped(trainer)[0] > LEAST_SKIPPED[name]
    assert skipped(trainer)[1] > 0.7 or name == "Reward"


@pytest.mark.slow
@every_trainer
def test_it_holds_with_lora_checkpointing_and_accumulation(tmp_path, name):
    options = {"lora": True, "gradient_checkpointing": True, "gradient_accumulation_steps": 2}
    assert skipped(assert_same_in_trl(tmp_path, name, "llama", **options))[0] > 0.25


@pytest.mark.slow
@pytest.mark.parametrize("name", ["DPO", "GRPO"])
@pytest.mark.parametrize(("kind", "flash"), [("llama", True), ("llama", False), ("gemma3_text", True)])
def test_it_holds_in_the_layout_for_a_gpu(tmp_path, monkeypatch, name, kind, flash):
    as_on_an_accelerator(monkeypatch, flash=flash)
    assert skipped(assert_same_in_trl(tmp_path, name, kind))[0] > LEAST_SKIPPED[name]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("SFT", "bloom", {}),
        ("SFT", "llama", {"loss_type": "dft"}),
        ("SFT", "llama", {"packing": True, "max_length": 64}),
        ("DPO", "mixtral", {"router_aux_loss_coef": 0.5}),
        ("DPO", "llama", {"ld_alpha": 0.5, "loss_type": ["sigmoid", "sft"], "use_weighting": True}),
        ("GRPO", "llama", {"temperature": 0.7, "top_entropy_quantile": 0.5}),
    ],
    ids=str,
)
def test_other_settings_are_exact(tmp_path, name, kind, options):
    assert skipped(assert_same_in_trl(tmp_path, name, kind, **options))[1] > 0.6


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"lora": True}, {"precompute_ref_log_probs": True}], ids=str)
def test_reference_passes_and_evaluation_skip_as_much(tmp_path, monkeypatch, options):
    def note(self, *arguments, _plan=run.FastRun._plan):
        fast = _plan(self, *arguments)
        shares.append(fast.positions / fast.inputs["input_ids"].numel())
        return fast

    shares = []
    monkeypatch.setattr(run.FastRun, "_plan", note)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    # The first rewards are ties, which rounding breaks where the reference saw other batches.
    tie = (0, "rewards/accuracies") if "precompute_ref_log_probs" in options else None
    assert_same_in_trl(tmp_path, "DPO", "llama", but=tie, **options)
    assert len(shares) >= 6  # two steps and an evaluation, in the policy and in the reference
    assert max(shares) < 0.6


def test_a_subclass_with_a_loss_and_a_collator_of_its_own_stays_fast(tmp_path):
    class Mine(trl.SFTTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            extra = model(**inputs, fused_lm_head=True).entropy.mean()
            return super().compute_loss(model, inputs, *args, **kwargs) + extra

    def on_the_left(rows):
        def padded(name, filler):
            return torch.tensor([[filler] * (60 - len(row[name])) + row[name] for row in rows])

        ids = padded("input_ids", 1)
        return {"input_ids": ids, "attention_mask": (ids != 1).long(), "labels": ids.where(ids > 50, -100)}

    trainer = assert_same_in_trl(tmp_path, "SFT", "llama", cls=Mine, parts={"data_collator": on_the_left})
    assert skipped(trainer)[0] > 0.3


def test_a_rewards_margin_counts(tmp_path):
    rows = rows_for("Reward", 16, 0).add_column("margin", [index / 8 for index in range(16)])
    assert skipped(assert_same_in_trl(tmp_path, "Reward", "llama", parts={"train_dataset": rows}))[0] > 0.5


def test_grpo_generates_without_a_word_about_it(tmp_path, caplog):
    trainer = trl_trainer(tmp_path, "GRPO", "llama", fast=True)
    trainer.train()
    assert run_of(trainer).positions
    assert "padded batch" not in caplog.text
