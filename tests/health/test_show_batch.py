import sys
from types import SimpleNamespace

import pytest
import torch
import transformers as tf

from hf_trainkit import diagnose, show_batch
from hf_trainkit._errors import InputError
from tests.support import health_mistakes as mistakes
from tests.support import stateful
from tests.support.health_mistakes import END, PAD, START, causal, short_run
from tests.support.trainers import same_weights

PROMPT_AND_ANSWER = causal([START, 4, 5, 6, END], [-100, -100, -100, 6, END])


@pytest.mark.parametrize(
    ("model", "row", "lines"),
    [
        (mistakes.llama, PROMPT_AND_ANSWER, ["input  <s> w4 w5 [[w6 </s>]] {11 x <pad>}"]),
        (mistakes.llama, causal([4, END], label_pad=PAD), ["input  [[w4 </s>]] [[{14 x <pad>}]]"]),
        (mistakes.llama, mistakes.shifted([4]), ["input  [[<s> w4]] {14 x <pad>}", "labels [[w4 </s>]]"]),
        (mistakes.llama, causal([4, PAD], mask=False), ["input  [[w4 <pad>]] {14 x <pad>}"]),
        (mistakes.t5, mistakes.pair([4]), ["input  <s> w4 </s> {13 x <pad>}", "labels [[w4 </s>]]"]),
        (mistakes.bert, mistakes.classified([5]), ["input  <s> w5 </s> {13 x <pad>}", "label  [[1]]"]),
        (
            lambda: mistakes.bert(tf.BertForQuestionAnswering),
            {"input_ids": [4, 5, 6, 7], "start_positions": 1, "end_positions": 2},
            ["input  w4 [[w5 w6]] w7"],
        ),
    ],
)
def test_rows_are_decoded_with_padding_and_supervised_tokens_marked(tmp_path, capsys, model, row, lines):
    show_batch(short_run(tmp_path, [], model=model, row=lambda _: row), rows=1)
    assert [line.strip() for line in capsys.readouterr().out.partition("Row 1\n")[2].splitlines()] == lines


def test_a_notebook_gets_html_in_which_tokens_stay_text(tmp_path, capsys, monkeypatch):
    trainer, shown = short_run(tmp_path, [], row=lambda _: PROMPT_AND_ANSWER), []
    shell = SimpleNamespace(kernel=None, display_pub=SimpleNamespace(publish=shown.append))
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    show_batch(trainer)
    assert shown[0]["text/html"].count("w6 &lt;/s&gt;</span>") == 3
    assert "<s>" not in shown[0]["text/html"]
    assert capsys.readouterr().out == ""


def test_bad_arguments_are_refused(tmp_path):
    trainer = short_run(tmp_path, [])
    with pytest.raises(TypeError, match="takes a Trainer"):
        show_batch(trainer.train_dataset)
    with pytest.raises(InputError, match="above 0"):
        show_batch(trainer, rows=0)
    trainer.train_dataset = None
    with pytest.raises(InputError, match="no train_dataset"):
        show_batch(trainer)
    assert diagnose(trainer) == []


def trained(folder, setup, look):
    trainer = stateful.chat_trainer(folder, setup=setup, max_steps=2, eval_strategy="no")
    look(trainer)
    trainer.train()
    return trainer.model


def look_twice(trainer):
    diagnose(trainer)
    show_batch(trainer)


@pytest.mark.slow
@pytest.mark.parametrize("place", [*stateful.PLACES, None])
def test_a_look_before_training_leaves_the_weights_bit_for_bit(place, tmp_path):
    def setup():
        return stateful.PLACES[place](stateful.in_a_closure()) if place else stateful.edited_in_place()

    assert same_weights(trained(tmp_path, setup, look_twice), trained(tmp_path, setup, id))


def test_a_stock_collator_that_masks_at_random_leaves_the_random_state(tmp_path):
    (tokenizer := mistakes.words()).mask_token = "<unk>"
    collator = tf.DataCollatorForLanguageModeling(tokenizer)
    trainer = short_run(tmp_path, [], row=lambda ids: {"input_ids": ids}, parts={"data_collator": collator})
    before = torch.get_rng_state()
    look_twice(trainer)
    assert torch.get_rng_state().equal(before)
