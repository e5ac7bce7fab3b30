from functools import partial

import pytest
import torch
from torch.nn import functional

from hf_trainkit._fast import cpu_kernels, packing
from tests.support.architectures import (
    assert_same_training,
    collate,
    route_of,
    tiny,
    trainer_for,
    uneven_rows,
)

DROPOUTS = ["resid_pdrop", "embd_pdrop", "attn_pdrop"]


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("onednn", {False, hasattr(torch.ops.mkldnn, "_linear_pointwise")})
def test_either_multiplier_and_a_vocabulary_in_several_slices_are_exact(tmp_path, monkeypatch, onednn, kind):
    monkeypatch.setattr(cpu_kernels, "_LOGITS_PER_SLICE", 1)
    monkeypatch.setattr(cpu_kernels, "prefers_onednn", lambda: onednn)
    assert route_of(assert_same_training(tmp_path, partial(tiny, kind, vocab_size=700))) == ("FLAT", "FUSED")


@pytest.mark.parametrize("kind", DROPOUTS)
def test_each_dropout_acts_in_training_alone(tmp_path, kind):
    trainer = trainer_for(tmp_path, tiny("gpt2", **{kind: 0.3}), fast=True)
    trainer.train()
    batch = collate(uneven_rows("causal", 4))
    assert trainer.training_step(trainer.model, batch) != trainer.training_step(trainer.model, batch)
    assert trainer.evaluate()["eval_loss"] == trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_keeps_its_rate_and_its_mean_at_every_place_of_a_random_word(rate):
    torch.manual_seed(0)
    kept = cpu_kernels.dropout(torch.ones(400_001, 4), rate)
    assert (kept == 0).float().mean(0).tolist() == pytest.approx([rate] * 4, abs=0.003)
    assert kept.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-4)
    torch.testing.assert_close(kept.T.corrcoef(), torch.eye(4), atol=0.01, rtol=0)
    assert not cpu_kernels.dropout(torch.ones(9), 1.0).any()


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("least_work", [0, 10**12], ids=["by length", "padded"])
def test_the_kernels_for_dropout_are_exact_at_a_rate_that_drops_nothing(
    tmp_path, monkeypatch, side, least_work
):
    monkeypatch.setattr(cpu_kernels, "_QUERIES_PER_SLICE", 7)
    monkeypatch.setattr(packing, "_LEAST_WORK_PER_CALL", least_work)
    build = partial(tiny, "gpt2", **dict.fromkeys(DROPOUTS, 1e-12))
    assert route_of(assert_same_training(tmp_path, build, side=side))[0] == "FLAT"


@pytest.mark.parametrize("is_bias", [False, True])
def test_attention_with_dropout_treats_a_mask_as_torch_does(is_bias):
    torch.manual_seed(0)
    parts, mask = torch.randn(3, 2, 2, 5, 4), torch.rand(2, 1, 5, 5) < 0.6
    mask[0, 0, 2] = False
    mask = torch.randn(mask.shape).where(mask, -torch.inf) if is_bias else mask
    expected = functional.scaled_dot_product_attention(*parts, mask, scale=0.3)
    torch.testing.assert_close(cpu_kernels.attention_with_dropout(*parts, mask, 1e-12, 0.3), expected)


def test_checkpointing_recomputes_the_same_dropout(tmp_path):
    def weights(**arguments):
        model = tiny("gpt2", **dict.fromkeys(DROPOUTS, 0.3))
        trainer_for(tmp_path, model, fast=True, **arguments).train()
        return model.state_dict()

    torch.testing.assert_close(weights(gradient_checkpointing=True), weights())
