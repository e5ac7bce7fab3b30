"""PaddingFreeCallback in other people's Trainers."""

import copy
import io
from functools import partial

import pytest
import torch
from accelerate import Accelerator
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import PromptTuningConfig, get_peft_model
from transformers import Trainer, TrainerCallback

from hf_trainkit import PaddingFreeCallback, ThroughputCallback, TrainingHealthCallback
from hf_trainkit._fast import attention, kernels, packing
from tests.support.architectures import (
    assert_same_training,
    collate,
    outcome,
    route_of,
    skipped,
    tiny,
    trainer_for,
    uneven_rows,
    with_lora,
)
from tests.support.processes import run_on_two_ranks

llama, bert = partial(tiny, "llama"), partial(tiny, "bert", "rows")


def messages(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("hf_trainkit")]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "bloom"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(
    "arguments",
    [
        {"gradient_accumulation_steps": 3},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": False}},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
    ],
    ids=["accumulation", "checkpointing", "reentrant checkpointing"],
)
def test_the_usual_savings_hold(tmp_path, kind, lora, arguments):
    trainer = assert_same_training(
        tmp_path, lambda: with_lora(tiny(kind)) if lora else tiny(kind), **arguments
    )
    assert min(skipped(trainer)) > 0.1


def test_noise_on_the_embeddings_is_the_same(tmp_path):
    assert min(skipped(assert_same_training(tmp_path, llama, neftune_noise_alpha=5.0))) > 0.1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["mixed", "pure"])
def test_bf16_stays_fast_and_close(tmp_path, dtype):
    trainer = assert_same_training(tmp_path, lambda: llama().to(dtype), tolerance=4e-3, bf16=True)
    assert route_of(trainer) == ("FLAT", "FUSED")


@pytest.fixture(scope="module", params=["mistral", "gpt_neo"])
def twins(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("twins")
    trainers = [
        trainer_for(folder, tiny(request.param), fast=fast, learning_rate=0) for fast in (False, True)
    ]
    for trainer in trainers:
        trainer.train()
    return trainers


@pytest.mark.slow
@settings(max_examples=25)
@given(
    st.lists(
        st.lists(st.tuples(st.booleans(), st.booleans()), min_size=20, max_size=20), min_size=1, max_size=4
    ),
    st.sampled_from([0, 10**12]),
    st.integers(0, 20),
)
def test_any_mask_and_any_labels_give_the_padded_loss_and_gradients(twins, flags, least_work, shared):
    mask, supervised = torch.tensor(flags).unbind(-1)
    supervised[0, 5] = True
    ids = torch.arange(mask.numel()).view(mask.shape) + 3
    for part in (ids, mask):
        part[1:3, :shared] = part[0, :shared]
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(supervised, -100)}

    def step(trainer):
        trainer.model.zero_grad()
        loss = trainer.training_step(trainer.model, dict(batch))
        return loss, [weight.grad for weight in trainer.model.parameters()]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "_LEAST_WORK_PER_CALL", least_work)
        torch.testing.assert_close(*map(step, twins), atol=2e-5, rtol=2e-4)


def test_it_says_its_route_once_and_what_it_skipped(tmp_path, caplog):
    rows = [{"input_ids": [token] * 9, "labels": [-100] * 5 + [5] * 4} for token in range(5, 13)]
    trainer_for(tmp_path, llama(), fast=True, width=16, parts={"train_dataset": rows}).train()
    assert messages(caplog) == [
        "PaddingFreeCallback runs the blocks on the real tokens alone, and computes logits only for "
        "supervised tokens.",
        "PaddingFreeCallback skipped 50% of the 128 positions in its batches, and 75% of the logits.",
    ]


def test_a_batch_with_nothing_to_skip_trains_bit_for_bit_as_before(tmp_path):
    rows = [{"input_ids": [5 + label] * 9, "labels": label} for label in (0, 1) * 4]
    parts = {"train_dataset": rows, "eval_dataset": rows}
    assert_same_training(tmp_path, partial(bert, hidden_dropout_prob=0.2), "rows", tolerance=0, parts=parts)


def test_other_calls_of_the_model_are_as_before_and_it_is_left_as_it_was(tmp_path):
    class Looks(TrainerCallback):
        def on_step_end(self, *events, model, **kwargs):
            batch = collate(uneven_rows("causal", 3))
            assert torch.equal(model(**batch).logits, copy.deepcopy(model)(**batch).logits)
            shapes.append(model(**batch).logits.shape[:2] == batch["input_ids"].shape)

    model, shapes = llama(), []
    attributes = [set(vars(part)) for part in model.modules()]
    trainer_for(tmp_path, model, fast=True, parts={"callbacks": [Looks()]}).train()
    assert shapes == [True, True]
    added = {
        name
        for part, known in zip(model.modules(), attributes, strict=True)
        for name in vars(part).keys() - known
    }
    assert added <= {"_is_accelerate_prepared"}
    torch.save(model, saved := io.BytesIO())
    assert b"hf_trainkit" not in saved.getvalue()


class EditsTheMask(Trainer):
    def training_step(self, model, inputs, *args, **kwargs):
        inputs["attention_mask"][:, 0] = 0
        return super().training_step(model, inputs, *args, **kwargs)


def test_a_wrapper_around_the_step_stays_fast_and_its_edits_count(tmp_path):
    assert min(skipped(assert_same_training(tmp_path, llama, cls=EditsTheMask))) > 0.1


@pytest.mark.swallows
def test_an_error_while_the_route_is_chosen_means_stepping_aside(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(kernels, "_kernel_for", lambda *_: 1 / 0)
    assert skipped(assert_same_training(tmp_path, llama, tolerance=0)) == (0, 0)
    assert "choosing a route raised ZeroDivisionError" in caplog.text


class ReadsLogits(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = outputs.loss + outputs.logits.square().mean()
        return (loss, outputs) if return_outputs else loss


class AsksForLogits(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **kwargs)
        loss = loss + outputs.logits.square().mean()
        return (loss, outputs) if return_outputs else loss


def hooked():
    model = llama()
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: output - output.mean(1, True))
    return model


def prompt_tuned():
    return get_peft_model(llama(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


def with_positions_to_keep(rows):
    return collate(rows) | {"logits_to_keep": 0}


SQUARES = {"compute_loss_func": lambda outputs, labels, **_: outputs.logits.square().mean()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "options", "reason"),
    [
        (llama, {"label_smoothing_factor": 0.1}, "label smoothing reads the logits"),
        (llama, {"cls": ReadsLogits}, "ReadsLogits's own compute_loss may read"),
        (llama, {"cls": AsksForLogits}, "AsksForLogits's own compute_loss may read"),
        (llama, {"parts": SQUARES}, "compute_loss_func may read"),
        (llama, {"parts": {"data_collator": with_positions_to_keep}}, "batches hold logits_to_keep"),
        (partial(llama, output_hidden_states=True), {}, "the model is set to return hidden states"),
        (hooked, {}, "a hook on LlamaMLP"),
        (prompt_tuned, {}, "the adapter depends on a token's place"),
    ],
)
def test_it_steps_aside_with_a_word(tmp_path, caplog, build, options, reason):
    assert skipped(assert_same_training(tmp_path, build, tolerance=0, **options)) == (0, 0)
    (message,) = messages(caplog)
    assert message.startswith(f"PaddingFreeCallback trains on the padded batch, because {reason}")


def test_a_row_classifier_stays_fast_under_a_loss_of_the_users(tmp_path):
    assert skipped(assert_same_training(tmp_path, bert, "rows", cls=ReadsLogits))[0] > 0.1


def test_compute_metrics_and_predict_get_the_padded_logits(tmp_path):
    def predictions(fast):
        parts = {"compute_metrics": lambda output: {"sum": output.predictions.sum()}}
        trainer = trainer_for(tmp_path, llama(), fast=fast, learning_rate=0, parts=parts)
        trainer.train()
        assert not fast or min(skipped(trainer)) > 0.1
        return trainer.evaluate()["eval_sum"], trainer.predict(trainer.eval_dataset).predictions.tolist()

    assert predictions(True) == predictions(False)


@pytest.mark.swallows
def test_a_route_that_fails_later_costs_the_speed_and_not_the_run(tmp_path, monkeypatch, caplog):
    def attend(query, *args, _attend=attention.attend, **kwargs):
        if len(query) > 50:
            raise IndexError("too long")
        return _attend(query, *args, **kwargs)

    monkeypatch.setattr(attention, "attend", attend)
    assert route_of(assert_same_training(tmp_path, partial(tiny, "gpt2"), tolerance=0)) is None
    assert "its own route raised IndexError('too long')" in caplog.text


def test_two_of_them_act_as_one(tmp_path):
    plain = outcome(trainer_for(tmp_path, llama(), fast=False))
    twice = trainer_for(tmp_path, llama(), fast=True, parts={"callbacks": [PaddingFreeCallback]})
    torch.testing.assert_close(outcome(twice), plain, atol=2e-5, rtol=2e-4)


def test_a_resumed_run_with_dropout_ends_as_an_unbroken_one(tmp_path):
    def weights(**options):
        model = tiny("gpt2", resid_pdrop=0.2, attn_pdrop=0.2)
        trainer_for(tmp_path, model, fast=True, max_steps=4, save_strategy="steps", save_steps=2).train(
            **options
        )
        return model.state_dict()

    torch.testing.assert_close(
        weights(), weights(resume_from_checkpoint=f"{tmp_path}/checkpoint-2"), atol=0, rtol=0
    )


@pytest.mark.slow
def test_the_health_check_still_sees_constant_predictions(tmp_path):
    model, health = tiny("gpt2"), TrainingHealthCallback()
    model.transformer.ln_f.weight.requires_grad_(False).zero_()
    trainer = trainer_for(tmp_path, model, fast=True, max_steps=40, parts={"callbacks": [health]})
    trainer.train()
    assert route_of(trainer) == ("FLAT", "FUSED")
    assert "constant-predictions" in [finding.code for finding in health.findings]


@pytest.mark.parametrize("fast", [False, True])
def test_throughput_names_it_until_it_is_there(tmp_path, caplog, fast):
    trainer_for(tmp_path, llama(), fast=fast, width=60, parts={"callbacks": [ThroughputCallback()]}).train()
    assert ("To compute less padding" in caplog.text) == ("add PaddingFreeCallback()" in caplog.text) != fast


@pytest.mark.parametrize(("width", "remedy"), [(60, "not to max_length."), (None, "group_by_length")])
def test_throughput_has_other_remedies_where_it_would_step_aside(tmp_path, caplog, width, remedy):
    options = {"cls": ReadsLogits, "per_device_train_batch_size": 8, "max_steps": 4}
    rows = [{"input_ids": [5] * length, "labels": [5] * length} for length in [4] * 29 + [40, 45, 50]]
    parts = {"callbacks": [ThroughputCallback()], "train_dataset": rows}
    trainer_for(tmp_path, llama(), fast=False, width=width, parts=parts, **options).train()
    assert remedy in caplog.text
    assert "PaddingFreeCallback" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "task"), [("llama", "causal"), ("bert", "rows")])
def test_a_compiled_model_skips_padding_in_few_graphs_at_any_width(tmp_path, kind, task):
    torch._dynamo.reset()
    counters, widths = torch._dynamo.utils.counters, iter(range(50, 64))
    plain = trainer_for(tmp_path, tiny(kind, task), task, fast=False, max_steps=10)
    plain.train()
    parts = {"data_collator": lambda rows: collate(rows, width=next(widths))}
    options = {"torch_compile_backend": "eager", "max_steps": 10, "parts": parts}
    trainer = trainer_for(tmp_path, tiny(kind, task), task, fast=True, **options)
    counters.clear()
    trainer.train()
    torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict(), atol=2e-5, rtol=2e-4)
    assert route_of(trainer)[0] == "FLAT"
    assert skipped(trainer)[0] > 0.3
    # One for the first shapes, one for any shapes, and one when the width of attention first changes.
    assert 1 <= counters["stats"]["unique_graphs"] <= 3


@pytest.mark.slow
def test_a_compiled_model_with_checkpointing_skips_only_logits(tmp_path):
    plain = outcome(trainer_for(tmp_path, llama(), fast=False))
    options = {"torch_compile_backend": "eager", "gradient_checkpointing": True}
    trainer = trainer_for(tmp_path, llama(), fast=True, **options)
    torch.testing.assert_close(outcome(trainer), plain, atol=2e-5, rtol=2e-4)
    in_blocks, in_head = skipped(trainer)
    assert in_blocks == 0
    assert in_head > 0.5


@pytest.mark.slow
def test_two_ranks_with_different_tokens_get_the_padded_paths_weights(tmp_path):
    kinds = ["ddp", "fsdp1", *["fsdp2"] * hasattr(Accelerator, "is_fsdp2")]
    code, output = run_on_two_ranks("-m", "tests.support.padding_free_ranks", tmp_path, *kinds)
    assert code == 0, output
    assert [output.count(f"{kind} is as on the padded path") for kind in kinds] == [2] * len(kinds)
