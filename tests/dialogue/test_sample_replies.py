import pickle

import pytest
from transformers import Trainer

from hf_trainkit import CombinedTensorBoardCallback, DialogueCollator, SampleRepliesCallback, encode_dialogues
from tests.support.bots import everyday_dialogues, fresh_wandb, puppet, tiny_bot
from tests.support.curves import wandb_runs, warnings_in, written
from tests.support.trainers import classifier_trainer, same_weights, training_arguments


def bot_trainer(folder, callbacks, says=None, **parts):
    model, tokenizer = tiny_bot()
    rows = encode_dialogues(everyday_dialogues(4), tokenizer)
    trainer = Trainer(
        model=model,
        args=training_arguments(folder, max_steps=2, eval_steps=1, per_device_train_batch_size=2),
        data_collator=DialogueCollator(tokenizer),
        callbacks=callbacks,
        **{"train_dataset": rows, "eval_dataset": rows.take(1)} | parts,
    )
    if says:
        puppet(model, tokenizer, says)
    return trainer


def replies_in(folder):
    files = {file.parent for file in folder.rglob("*tfevents*")}
    return [entry for run in files for entry in written(run).get("sample_replies", [])]


def test_each_evaluation_shows_replies_and_training_is_unchanged(tmp_path):
    plain = bot_trainer(tmp_path / "plain", [])
    plain.train()
    callbacks = [SampleRepliesCallback(max_new_tokens=3), CombinedTensorBoardCallback]
    watched = bot_trainer(tmp_path / "watched", callbacks)
    watched.train()
    assert same_weights(plain.model, watched.model)
    assert [step for step, _ in replies_in(tmp_path)] == [1, 2]
    assert pickle.loads(pickle.dumps(callbacks[0])).prompts == callbacks[0].prompts


@pytest.mark.parametrize(
    ("says", "shown"),
    [
        (" <b>Hi</b> \x1b[2J<EOL>", ["2 of 2 stopped by themselves (100%)", "bot> <b>Hi</b> \\x1b[2J\n"]),
        (" on", ["0 of 2 stopped by themselves (0%)", "on on [did not stop]"]),
    ],
)
def test_console_and_tensorboard_get_the_literal_text_and_the_share(tmp_path, caplog, says, shown):
    conversation = [{"role": "system", "content": "Be kind"}, {"role": "user", "content": "Well?"}]
    bot_trainer(tmp_path, [SampleRepliesCallback(["Hi", conversation], max_new_tokens=16)], says).evaluate()
    ((_, text),) = replies_in(tmp_path)
    for part in [*shown, "you> Well?"]:
        assert part in caplog.text
        assert part in text


def test_several_eval_sets_get_one_sample(tmp_path):
    trainer = bot_trainer(tmp_path, [SampleRepliesCallback], " Yes<EOL>")
    trainer.evaluate({"a": trainer.eval_dataset, "b": trainer.eval_dataset})
    assert len(replies_in(tmp_path)) == 1


def test_model_that_cannot_chat_gets_one_warning(tmp_path, caplog):
    trainer = classifier_trainer(tmp_path, [SampleRepliesCallback])
    assert trainer.train().global_step == 8
    (warning,) = warnings_in(caplog)
    assert "not a causal language model" in warning


def test_failing_generation_does_not_end_the_run(tmp_path, caplog):
    trainer = bot_trainer(tmp_path, [SampleRepliesCallback])
    trainer.model.generation_config.repetition_penalty = -1.0
    assert trainer.train().global_step == 2
    (warning,) = warnings_in(caplog)
    assert "penalty" in warning


@pytest.mark.parametrize("asked", [False, True])
def test_wandb_gets_chat_text_only_on_request(tmp_path, caplog, asked):
    trainer = bot_trainer(tmp_path, [SampleRepliesCallback(to_wandb=asked)], " My secret<EOL>")
    with fresh_wandb() as wandb, wandb.init():
        trainer.evaluate()
    (run,) = wandb_runs(tmp_path)
    sent = b"".join(file.read_bytes() for file in run.folder.rglob("*") if file.is_file())
    assert (b"My secret" in sent) == ("My secret" in caplog.text) == asked
    assert "4 of 4 stopped" in caplog.text
    assert "My secret" in replies_in(tmp_path)[0][1]


@pytest.mark.parametrize("prompts", [[], [3], [[]], [{"role": "user", "content": "Hi"}]])
def test_bad_prompts_are_refused_at_once(prompts):
    with pytest.raises(ValueError, match=r"[Pp]rompt"):
        SampleRepliesCallback(prompts)
