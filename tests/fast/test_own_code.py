"""Models and losses of the user's own, which do more than the stock ones."""

import copy
import threading
from functools import partial

import pytest
import torch
from torch.distributed._composable import checkpoint as checkpoint_by_hooks
from torch.utils.checkpoint import checkpoint
from transformers import BertForSequenceClassification, LlamaForCausalLM, Trainer, set_seed
from transformers.modeling_outputs import SequenceClassifierOutput

from hf_trainkit._fast import cpu_kernels, route
from tests.support.architectures import (
    assert_same_training,
    collate,
    route_of,
    skipped,
    tiny,
    trainer_for,
)


class MasksSomeLabels(LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, labels=None):
        return super().forward(input_ids, attention_mask, labels=labels.where(labels != 98, -100))


class AddsATermInTraining(LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, labels=None):
        output = super().forward(input_ids, attention_mask, labels=labels)
        if self.training:
            output.loss = output.loss + 0.01 * output.logits.logsumexp(-1).square().mean()
        return output


class AveragesThePadding(BertForSequenceClassification):
    is_in_the_logits = False

    def forward(self, input_ids=None, attention_mask=None, labels=None):
        hidden = self.bert(input_ids, attention_mask).last_hidden_state
        logits = self.classifier(hidden.mean(1) if self.is_in_the_logits else hidden[:, 0])
        if labels is None:
            return SequenceClassifierOutput(logits=logits)
        extra = 0 if self.is_in_the_logits else hidden.mean(1).square().mean()
        return SequenceClassifierOutput(torch.nn.functional.cross_entropy(logits, labels) + extra, logits)


class BehindAHeadOfZeros(AveragesThePadding):
    is_in_the_logits = True

    def __init__(self, config):
        super().__init__(config)
        torch.nn.init.zeros_(self.classifier.weight)


@pytest.mark.parametrize(
    ("cls", "kind", "task", "expected"),
    [
        (MasksSomeLabels, "llama", "causal", ("FLAT", "SUPERVISED")),
        (AddsATermInTraining, "llama", "causal", ("WHOLE", "WHOLE")),
        (AveragesThePadding, "bert", "rows", ("WHOLE", "WHOLE")),
        (BehindAHeadOfZeros, "bert", "rows", None),
    ],
)
def test_a_loss_of_the_models_own_is_kept(tmp_path, cls, kind, task, expected):
    def build():
        config = tiny(kind, task, use_cache=False).config
        set_seed(0)
        return cls(config)

    assert route_of(assert_same_training(tmp_path, build, task)) == expected


class Checkpointed(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, hidden):
        return checkpoint(self.inner, hidden, use_reentrant=False) if self.training else self.inner(hidden)


def checkpoint_its_forward(block):
    block.forward = partial(checkpoint, block.forward, use_reentrant=False)


@pytest.mark.parametrize(
    "change",
    [
        checkpoint_its_forward,
        checkpoint_by_hooks,
        lambda block: setattr(block, "mlp", Checkpointed(block.mlp)),
    ],
    ids=["forward", "hooks", "module"],
)
def test_checkpointing_that_it_cannot_follow_keeps_the_padded_path(tmp_path, change):
    def build():
        model = tiny("gpt2", resid_pdrop=0.3, use_cache=False)
        change(model.transformer.h[0])
        return model

    assert route_of(assert_same_training(tmp_path, build, tolerance=0)) is None


class PenalisesGradients(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        result = super().compute_loss(model, inputs, return_outputs, **kwargs)
        if return_outputs:
            return result
        # torch cannot differentiate its fused attention twice, so these are the weights after it.
        weights = [*model.model.layers[-1].mlp.parameters(), model.model.norm.weight, model.lm_head.weight]
        return result + sum(
            each.square().sum() for each in torch.autograd.grad(result, weights, create_graph=True)
        )


@pytest.mark.parametrize("layout", ["cpu", "onednn", "accelerator"])
def test_a_gradient_penalty_gets_second_derivatives(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(cpu_kernels, "prefers_onednn", lambda: layout == "onednn")
    if layout == "accelerator":
        monkeypatch.setattr(route, "is_accelerator", lambda device: True)
        monkeypatch.setattr(cpu_kernels, "apply_to", lambda tensor: False)
    trainer = assert_same_training(tmp_path, partial(tiny, "llama"), cls=PenalisesGradients)
    assert route_of(trainer) == ("FLAT", "FUSED")


def test_a_new_model_in_the_trainer_is_probed_anew(tmp_path):
    def loss(fast):
        trainer = trainer_for(tmp_path, tiny("llama"), fast=fast)
        trainer.train()
        trainer.model = trainer.model_wrapped = tiny("bloom")
        value = trainer.evaluate()["eval_loss"]
        assert not fast or route_of(trainer)[0] == "LINEAR"
        return value

    assert loss(True) == pytest.approx(loss(False))


def test_a_loss_may_copy_the_model(tmp_path):
    class MakesATeacher(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            self.lock = threading.Lock()
            assert copy.deepcopy(model)(**inputs).logits.shape[:2] == inputs["input_ids"].shape
            return super().compute_loss(model, inputs, *args, **kwargs)

    assert min(skipped(assert_same_training(tmp_path, partial(tiny, "llama"), cls=MakesATeacher))) > 0.1


def test_narrow_ids_and_a_mask_of_flags_are_fine(tmp_path):
    def narrow(rows):
        batch = collate(rows)
        return batch | {
            "input_ids": batch["input_ids"].int(),
            "attention_mask": batch["attention_mask"].bool(),
        }

    trainer = assert_same_training(tmp_path, partial(tiny, "llama"), parts={"data_collator": narrow})
    assert min(skipped(trainer)) > 0.1
