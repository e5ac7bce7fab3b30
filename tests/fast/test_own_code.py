"""Models and losses of the user's own, which do more than the stock ones."""

import copy
import itertools
import threading
from functools import partial, wraps
from types import MethodType

import pytest
import torch
from peft import IA3Config, LNTuningConfig, LoraConfig, get_peft_model
from torch.distributed._composable import checkpoint as checkpoint_by_hooks
from torch.nn.utils import prune
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint
from transformers import LlamaForCausalLM, Trainer, TrainerCallback
from transformers.loss import loss_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

from hf_trainkit._fast import cpu_kernels
from tests.support.architectures import (
    assert_same_training,
    collate,
    route_of,
    skipped,
    tiny,
    trainer_for,
)
from tests.support.gpu import as_on_an_accelerator


def with_a_late_term(forward):
    """No check at the first step could see this term."""
    calls = itertools.count()

    @wraps(forward)
    def patched(*args, **kwargs):
        output = forward(*args, **kwargs)
        if torch.is_grad_enabled() and next(calls):
            output.loss = output.loss + 0.1 * output.logits.logsumexp(-1).square().mean()
        return output

    return patched


def subclassed(monkeypatch):
    kind = type("Mine", (LlamaForCausalLM,), {"forward": with_a_late_term(LlamaForCausalLM.forward)})
    kind.__module__ = LlamaForCausalLM.__module__
    return kind(tiny("llama").config)


def patched_on_the_class(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(LlamaForCausalLM, "forward", with_a_late_term(LlamaForCausalLM.forward))
    return tiny("llama")


def patched_on_the_instance(monkeypatch):
    model = tiny("llama")
    model.forward = with_a_late_term(model.forward)
    return model


def by_place(logits, labels, **_):
    losses = torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none")
    return (losses * (1 + (torch.arange(losses.shape[1]) > 20))).mean()


def with_another_loss_function(monkeypatch):
    model = tiny("llama")
    model.loss_function = by_place
    return model


def with_another_loss_for_all(monkeypatch):
    monkeypatch.setitem(loss_utils.LOSS_MAPPING, "ForCausalLM", by_place)
    return tiny("llama")


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (subclassed, "Mine has code of its own"),
        (patched_on_the_class, "LlamaForCausalLM has code of its own"),
        (patched_on_the_instance, "the forward of LlamaForCausalLM was replaced"),
        (with_another_loss_function, "loss_function is not the stock one"),
        (with_another_loss_for_all, "loss_function is not the stock one"),
    ],
)
def test_a_loss_of_the_models_own_is_kept(tmp_path, monkeypatch, caplog, build, reason, bf16):
    trainer = assert_same_training(tmp_path, partial(build, monkeypatch), tolerance=0, bf16=bf16)
    assert skipped(trainer) == (0, 0)
    assert reason in caplog.text


def prune_the_head(model):
    prune.l1_unstructured(model.lm_head, "weight", 0.3)


def prune_a_projection(model):
    prune.l1_unstructured(model.model.layers[0].mlp.down_proj, "weight", 0.3)


def prune_a_norm(model):
    prune.l1_unstructured(model.model.norm, "weight", 0.3)


def reparametrise(model):
    weight_norm(model.model.layers[0].mlp.down_proj)


def change_the_loss(model):
    model.loss_function = by_place


@pytest.mark.parametrize("step", [0, 1], ids=["from the start", "during training"])
@pytest.mark.parametrize(
    "change", [prune_the_head, prune_a_projection, prune_a_norm, reparametrise, change_the_loss]
)
def test_no_shortcut_goes_past_a_change_to_the_model(tmp_path, change, step):
    class Changes(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            if state.global_step == step:
                change(model)

    trainer = assert_same_training(
        tmp_path, partial(tiny, "llama"), max_steps=3, parts={"callbacks": [Changes]}
    )
    assert skipped(trainer)[0] > 0.1 or change in (change_the_loss, reparametrise)


@pytest.mark.parametrize(
    "config",
    [
        LNTuningConfig(task_type="CAUSAL_LM"),
        IA3Config(task_type="CAUSAL_LM"),
        LoraConfig(target_modules="all-linear", use_dora=True, modules_to_save=["lm_head", "norm"]),
    ],
    ids=["layer norms", "ia3", "dora and whole modules"],
)
def test_other_adapters_are_fast_and_exact(tmp_path, config):
    assert min(skipped(assert_same_training(tmp_path, lambda: get_peft_model(tiny("llama"), config)))) > 0.1


def test_a_subclass_that_only_builds_itself_and_a_kernel_from_the_hub_stay_fast(tmp_path):
    class Built(LlamaForCausalLM):
        def __init__(self):
            super().__init__(tiny("llama").config)
            norm = self.model.norm
            norm.forward = MethodType(lambda self, hidden: 2 * type(self).forward(self, hidden), norm)
            norm._kernel_repo = "kernels-community/a-norm"

    assert min(skipped(assert_same_training(tmp_path, Built))) > 0.1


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
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model.train(), inputs)
        # torch cannot differentiate its fused attention twice, so these are the weights after it.
        weights = [*model.model.layers[-1].mlp.parameters(), model.model.norm.weight, model.lm_head.weight]
        gradients = torch.autograd.grad(loss, weights, create_graph=True)
        self.accelerator.backward(loss + sum(each.square().sum() for each in gradients))
        return loss.detach()


@pytest.mark.parametrize("layout", ["cpu", "onednn", "accelerator"])
def test_a_gradient_penalty_gets_second_derivatives(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(cpu_kernels, "prefers_onednn", lambda: layout == "onednn")
    if layout == "accelerator":
        as_on_an_accelerator(monkeypatch)
    trainer = assert_same_training(tmp_path, partial(tiny, "llama"), cls=PenalisesGradients)
    assert route_of(trainer) == ("FLAT", "FUSED")


def test_a_new_model_in_the_trainer_is_checked_anew(tmp_path):
    def loss(fast):
        trainer = trainer_for(tmp_path, tiny("llama"), fast=fast)
        trainer.train()
        trainer.model = trainer.model_wrapped = tiny("bloom")
        value = trainer.evaluate()["eval_loss"]
        assert not fast or route_of(trainer)[0] == "LINEAR"
        return value

    assert loss(True) == pytest.approx(loss(False))


def test_a_step_may_copy_the_model(tmp_path):
    class MakesATeacher(Trainer):
        def training_step(self, model, inputs, *args, **kwargs):
            self.lock = threading.Lock()
            assert copy.deepcopy(model)(**inputs).logits.shape[:2] == inputs["input_ids"].shape
            return super().training_step(model, inputs, *args, **kwargs)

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


class AtStepTwo(TrainerCallback):
    def __init__(self, monkeypatch, change):
        self.monkeypatch, self.change = monkeypatch, change

    def on_step_begin(self, args, state, control, model, **kwargs):
        self.monkeypatch.undo()
        if state.global_step:
            self.change(self.monkeypatch, model)


def rotate_otherwise(monkeypatch, model):
    monkeypatch.setattr(modeling_llama, "rotate_half", partial(lambda by, heads: heads.roll(by, -1), 1))


def attend_otherwise(monkeypatch, model):
    def attend(layer, query, *args, _stock=ALL_ATTENTION_FUNCTIONS["sdpa"], **kwargs):
        return _stock(layer, query * (1 + (query.shape[2] > 50)), *args, **kwargs)

    monkeypatch.setitem(type(ALL_ATTENTION_FUNCTIONS)._global_mapping, "sdpa", attend)


@pytest.mark.parametrize(
    ("change", "name"), [(rotate_otherwise, "rotate_half"), (attend_otherwise, '"sdpa"')]
)
def test_a_function_that_the_layers_call_may_be_replaced_late(tmp_path, monkeypatch, caplog, change, name):
    parts = {"callbacks": [AtStepTwo(monkeypatch, change)]}
    assert skipped(assert_same_training(tmp_path, partial(tiny, "llama"), parts=parts))[0] > 0
    assert f"{name} is not transformers' own" in caplog.text


def test_a_setting_that_is_switched_on_late_gets_a_new_check(tmp_path, monkeypatch):
    callback = AtStepTwo(monkeypatch, lambda _, model: setattr(model.config, "final_logit_softcapping", 0.5))
    build = partial(tiny, "gemma3_text", final_logit_softcapping=None)
    assert route_of(assert_same_training(tmp_path, build, parts={"callbacks": [callback]}))[1] == "SUPERVISED"
