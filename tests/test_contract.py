"""What every public callback promises. A new one is tested here as soon as it is in `__all__`."""

import io
import json
import random

import numpy as np
import pytest
import torch
import wandb
from datasets import Dataset
from transformers import Trainer, TrainerCallback, set_seed

import hf_trainkit
from tests.support.curves import At, Crash, crash, warnings_in
from tests.support.tokens import set_up
from tests.support.trainers import classifier_trainer, same_weights, training_arguments

PUBLIC = [getattr(hf_trainkit, name) for name in hf_trainkit.__all__]
CALLBACKS = [kind for kind in PUBLIC if isinstance(kind, type) and issubclass(kind, TrainerCallback)]
SAVING = {"save_strategy": "steps", "save_steps": 4}

every_callback = pytest.mark.parametrize("callback", CALLBACKS)


def token_rows(count, seed):
    rng = random.Random(seed)
    ids = [[rng.randrange(64) for _ in range(8)] for _ in range(count)]
    return Dataset.from_dict({"input_ids": ids, "labels": ids})


def chat_trainer(output_dir, callbacks=(), lora=False, **arguments):
    """A causal model with dropout and a chat template, which gives every callback something to do."""
    set_seed(0)
    model, tokenizer = set_up()
    if lora:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    return Trainer(
        model=model,
        args=training_arguments(output_dir, **arguments),
        train_dataset=token_rows(16, seed=0),
        eval_dataset=token_rows(8, seed=1),
        processing_class=tokenizer,
        callbacks=list(callbacks),
    )


def trained(trainer, **options):
    trainer.train(**options)
    return trainer


def scores(trainer):
    history = trainer.state.log_history
    return [(e["step"], key, e[key]) for e in history for key in ("loss", "eval_loss") if key in e]


def next_random_numbers():
    return random.random(), np.random.random(), torch.rand(()).item()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return trained(chat_trainer(tmp_path_factory.mktemp("plain")))


@pytest.fixture(autouse=True)
def _no_wandb_run_is_left():
    yield
    wandb.finish()


@pytest.fixture(autouse=True, scope="module")
def _no_wandb_service_is_left():
    yield
    wandb.teardown()


def test_the_callbacks_are_found():
    named = [name for name in hf_trainkit.__all__ if name.endswith("Callback")]
    assert {callback.__name__ for callback in CALLBACKS} >= set(named) > {"CombinedTensorBoardCallback"}


@every_callback
def test_given_as_a_class_it_changes_nothing_and_leaves_the_model_savable(callback, plain, tmp_path, caplog):
    trainer = trained(chat_trainer(tmp_path, [callback]))
    assert same_weights(trainer.model, plain.model)
    assert scores(trainer) == scores(plain)
    assert warnings_in(caplog) == []
    torch.save(trainer.model, saved := io.BytesIO())
    assert b"hf_trainkit" not in saved.getvalue()


@every_callback
def test_an_instance_trains_twice_and_then_serves_another_trainer(callback, plain, tmp_path, caplog):
    instance = callback()
    twice = trained(trained(chat_trainer(tmp_path / "twice", [instance], max_steps=4)))
    assert same_weights(twice.model, trained(trained(chat_trainer(tmp_path / "plain", max_steps=4))).model)
    assert same_weights(trained(chat_trainer(tmp_path / "next", [instance])).model, plain.model)
    assert warnings_in(caplog) == []


@every_callback
@pytest.mark.parametrize(("before", "after"), [(True, True), (True, False), (False, True)])
def test_a_run_resumes_with_or_without_it(callback, before, after, plain, tmp_path, caplog):
    with pytest.raises(Crash):
        chat_trainer(tmp_path, [callback] * before + [At(7, crash)], **SAVING).train()
    trainer = chat_trainer(
        tmp_path, [callback] * after, restore_callback_states_from_checkpoint=True, **SAVING
    )
    trainer.train(resume_from_checkpoint=True)
    assert same_weights(trainer.model, plain.model)
    assert scores(trainer) == scores(plain)
    assert json.loads((tmp_path / "checkpoint-8/trainer_state.json").read_text())["global_step"] == 8
    assert warnings_in(caplog) == []


@every_callback
def test_it_evaluates_and_predicts_without_training(callback, tmp_path, caplog):
    def outcome(*callbacks):
        trainer = chat_trainer(tmp_path, callbacks)
        trainer.train_dataset = None
        metrics = trainer.evaluate() | trainer.predict(trainer.eval_dataset).metrics
        return set(metrics), metrics["eval_loss"], metrics["test_loss"], next_random_numbers()

    assert outcome(callback()) == outcome()
    assert warnings_in(caplog) == []


@every_callback
def test_it_leaves_a_classifier_without_a_tokenizer_or_an_eval_set_unchanged(callback, tmp_path):
    def model(*callbacks):
        parts = {"eval_dataset": None}
        return trained(classifier_trainer(tmp_path, callbacks, trainer=parts, eval_strategy="no")).model

    assert same_weights(model(callback), model())


@pytest.mark.parametrize("callbacks", [CALLBACKS, CALLBACKS[::-1]], ids=["forwards", "backwards"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_all_of_them_work_together_in_any_order(callbacks, lora, tmp_path, caplog):
    def train(callbacks):
        # The logging steps miss the evaluations, so the curve callbacks add logs.
        trainer = chat_trainer(tmp_path, callbacks, lora, logging_steps=3, gradient_accumulation_steps=2)
        trainer.evaluate()
        return trained(trainer).model, next_random_numbers()

    (with_all, drawn_next), (without, expected) = train(callbacks), train([])
    assert same_weights(with_all, without)
    assert drawn_next == expected
    assert warnings_in(caplog) == []
