import copy
from functools import cache

import numpy as np
import pytest
import torch
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import (
    AutoTokenizer,
    BartForSequenceClassification,
    BertForMultipleChoice,
    BertForQuestionAnswering,
    BertForTokenClassification,
    DataCollatorForSeq2Seq,
    DataCollatorWithPadding,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

from hf_trainkit import LengthLimit, SequenceLengthError, SequenceLengthGuardCallback
from hf_trainkit._length.rules import Rules, read_rules
from hf_trainkit._length.special_tokens import read_special_tokens
from hf_trainkit._length.truncate import Truncator
from tests.support.length import (
    CLS,
    LIMIT,
    SEP,
    Stream,
    guarded_trainer,
    losses,
    rows,
    text,
    tiny_bart,
    tiny_gpt2,
    tokens,
    word_tokenizer,
)
from tests.support.trainers import same_weights, tiny_classifier

WORDS = st.sampled_from(["the", "cat", "unbelievably", "café", "42", "?!", "東京", "antidisestablishment"])
TEXTS = st.lists(WORDS, min_size=1, max_size=20).map(" ".join)


@cache
def published_tokenizer(name):
    try:
        return AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["google/bert_uncased_L-2_H-128_A-2", "FacebookAI/roberta-base", "google-t5/t5-small"]
)
@settings(max_examples=300)
@given(
    texts=st.lists(TEXTS, min_size=1, max_size=2),
    limit=st.integers(6, 30),
    side=st.sampled_from(["left", "right"]),
    padding_side=st.sampled_from(["left", "right", None]),
)
def test_truncation_equals_the_tokenizers_own(name, texts, limit, side, padding_side):
    tokenizer = published_tokenizer(name)
    tokenizer.truncation_side, tokenizer.padding_side = side, padding_side or "right"
    options = {"padding": "max_length" if padding_side else False, "return_special_tokens_mask": True}
    whole = tokenizer(*texts, **options, **({"max_length": 400} if padding_side else {}))
    cut, _ = Truncator(Rules("Model", LengthLimit(limit, True, "")), read_special_tokens(tokenizer)).cut_row(
        whole
    )
    assert dict(cut) == dict(tokenizer(*texts, **options, truncation=True, max_length=limit))


def truncator(model, tokenizer=None, max_length=None):
    return Truncator(read_rules(model, tokenizer, max_length, False), read_special_tokens(tokenizer))


@pytest.mark.parametrize("texts", [[f"w5 [SEP] {text(40)}"], [f"{text(30)} [SEP] w5", text(20)]])
def test_a_separator_spelled_in_the_text_is_no_boundary(texts):
    tokenizer = word_tokenizer()
    cut, _ = truncator(tiny_classifier(), tokenizer).cut_row(tokenizer(*texts))
    assert cut == dict(tokenizer(*texts, truncation=True, max_length=LIMIT))


def test_reading_the_layout_leaves_the_tokenizers_saved_settings():
    tokenizer = word_tokenizer()
    tokenizer("w5", truncation=True, max_length=9, padding="max_length")
    before = tokenizer.backend_tokenizer.to_str()
    read_special_tokens(tokenizer)
    assert tokenizer.backend_tokenizer.to_str() == before


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_aligned_columns_are_cut_together(kind):
    ids = [CLS, *tokens(38), SEP]
    row = {"input_ids": ids, "labels": list(range(40)), "bbox": [[i] * 4 for i in range(40)]}
    row |= {"position_ids": list(range(40)), "pixel_values": [0.5] * 40, "other": [1, 2]}
    tagger = BertForTokenClassification(tiny_classifier().config)
    cut, lost = truncator(tagger, word_tokenizer()).cut_row(
        {k: kind(v) for k, v in row.items()} | {"id": "x" * 40}
    )
    keep = [*range(31), 39]
    assert (lost, cut.pop("id")) == (8, "x" * 40)
    assert all(type(cell) is type(kind([1])) for cell in cut.values())
    assert {name: np.asarray(cell).tolist() for name, cell in cut.items()} == row | {
        "input_ids": [ids[i] for i in keep],
        "labels": keep,
        "bbox": [[i] * 4 for i in keep],
        "position_ids": list(range(32)),
    }


def test_without_a_tokenizer_the_end_is_cut_and_a_multi_label_vector_is_left():
    cut, _ = truncator(tiny_classifier()).cut_row({"input_ids": list(range(40)), "labels": [1.0] * 40})
    assert cut == {"input_ids": list(range(32)), "labels": [1.0] * 40}


def test_each_choice_is_cut_by_itself():
    tokenizer = word_tokenizer()
    pairs = [text(9)] * 2, [text(5), text(40)]
    cut, _ = truncator(BertForMultipleChoice(tiny_classifier().config), tokenizer).cut_row(
        {**tokenizer(*pairs), "label": 1}
    )
    assert cut == {**tokenizer(*pairs, truncation=True, max_length=LIMIT), "label": 1}


def test_each_sequence_of_a_packed_row_is_cut_by_itself():
    row = {"input_ids": list(range(70)), "seq_lengths": [30, 40], "position_ids": [*range(30), *range(40)]}
    expected = {
        "input_ids": list(range(62)),
        "seq_lengths": [30, 32],
        "position_ids": [*range(30), *range(32)],
    }
    for dropped in ("seq_lengths", "position_ids"):
        cut, _ = truncator(tiny_gpt2()).cut_row({k: v for k, v in row.items() if k != dropped})
        assert cut == {k: v for k, v in expected.items() if k != dropped}


def test_a_collated_batch_is_cut_as_its_rows_would_have_been():
    tokenizer, model = word_tokenizer(), tiny_bart()
    collate = DataCollatorForSeq2Seq(tokenizer, model)

    def batch(**options):
        pairs = [(text(a), text(b, 1)) for a, b in ((40, 5), (5, 50), (31, 30))]
        return collate([tokenizer(source, text_target=target, **options) for source, target in pairs])

    cut, lost = truncator(model, tokenizer).cut_batch(batch())
    expected = batch(truncation=True, max_length=LIMIT)
    assert lost == [10, 20, 1]
    assert {k: v.tolist() for k, v in cut.items()} == {k: v.tolist() for k, v in expected.items()}


def pairs(tokenizer, **options):
    sizes = [(5, 40), (40, 5), (25, 25), (3, 3)] * 2
    return [
        {**tokenizer(text(a, a), text(b, i), **options), "label": i % 2} for i, (a, b) in enumerate(sizes)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "args",
    [{}, {"gradient_accumulation_steps": 2, "label_smoothing_factor": 0.1}, {"dataloader_num_workers": 1}],
    ids=["plain", "accumulated", "workers"],
)
def test_losses_and_predictions_equal_those_of_data_cut_beforehand(tmp_path, args):
    tokenizer = word_tokenizer()
    results = []
    for guard, options in (("truncate", {}), (None, {"truncation": True, "max_length": LIMIT})):
        data = Dataset.from_list(pairs(tokenizer, **options))
        trainer = guarded_trainer(
            tmp_path, data, guard, eval_dataset=data, args=args | {"eval_strategy": "epoch"}
        )
        results.append((losses(trainer), trainer.predict(data).predictions.tolist()))
    assert results[0] == results[1]


def test_the_users_rows_and_collator_are_left_as_they_were(tmp_path):
    collator = DataCollatorWithPadding(word_tokenizer())
    data, settings = pairs(collator.tokenizer), dict(vars(collator))
    before = copy.deepcopy(data)
    trainer = guarded_trainer(tmp_path, data, "truncate", data_collator=collator)
    trainer.train()
    assert (data, vars(collator)) == (before, settings)
    assert trainer.data_collator is collator
    assert trainer.get_eval_dataloader(Dataset.from_list(data)).collate_fn.__wrapped__ is collator


@pytest.mark.slow
def test_seq2seq_losses_and_generations_equal_those_of_data_cut_beforehand(tmp_path):
    tokenizer = word_tokenizer(model_input_names=["input_ids", "attention_mask"])
    args = {"cls": Seq2SeqTrainingArguments, "predict_with_generate": True, "generation_max_length": 5}
    results = []
    for guard, options in (("truncate", {}), (None, {"truncation": True, "max_length": LIMIT})):
        sizes = [(40, 5), (5, 50), (40, 40), (6, 6)]
        data = Dataset.from_list(
            [dict(tokenizer(text(a), text_target=text(b, 1), **options)) for a, b in sizes]
        )
        model = tiny_bart()
        parts = {
            "model": model,
            "data_collator": DataCollatorForSeq2Seq(tokenizer, model),
            "processing_class": tokenizer,
        }
        trainer = guarded_trainer(tmp_path, data, guard, cls=Seq2SeqTrainer, args=args, **parts)
        results.append((losses(trainer), [part.tolist() for part in trainer.predict(data)[:2]]))
    assert results[0] == results[1]


def test_bart_classification_keeps_the_end_token_that_it_needs(tmp_path):
    tokenizer = word_tokenizer(model_input_names=["input_ids", "attention_mask"])
    parts = {"model": tiny_bart(BartForSequenceClassification), "processing_class": tokenizer}
    assert guarded_trainer(tmp_path, rows(4, long={1: 40}), "truncate", **parts).train().global_step == 1


@pytest.mark.slow
def test_a_peft_prompt_leaves_less_room(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5)
    tokenizer, results = word_tokenizer(framed=False), []
    for guard, length in (("truncate", 30), (None, 27)):
        data = [{name: [*tokens(length - 1, i), SEP] for name in ("input_ids", "labels")} for i in range(8)]
        model = peft.get_peft_model(tiny_gpt2(), config)
        results.append(
            losses(guarded_trainer(tmp_path, data, guard, model=model, processing_class=tokenizer))
        )
    assert results[0] == results[1]


@pytest.mark.slow
@pytest.mark.parametrize("packing", [False, True])
def test_works_in_trls_sft_trainer(tmp_path, packing):
    trl = pytest.importorskip("trl")
    args = {"cls": trl.SFTConfig, "max_length": 64, "packing": packing, "bf16": False}

    def trainer(guard, length):
        data = Dataset.from_dict({"text": [text(n, n % 2) + " " for n in (length, 8, 8, 8)]})
        parts = {"model": tiny_gpt2(), "processing_class": word_tokenizer(framed=False), "eval_dataset": data}
        return guarded_trainer(tmp_path, data, guard, cls=trl.SFTTrainer, args=args, **parts)

    with pytest.raises(SequenceLengthError, match=r"training rows? is longer .*longest: 36 tokens"):
        trainer("raise", 35).train()
    guarded = trainer("truncate", 35)
    guarded.train()
    expected = trainer("raise", 31)
    expected.train()
    assert same_weights(guarded.model, expected.model)
    assert guarded.evaluate()["eval_loss"] == expected.evaluate()["eval_loss"]


def question(question_length, context_length, answer_at):
    start = question_length + 2 + answer_at
    encoded = word_tokenizer()(text(question_length), text(context_length, 1))
    return {**encoded, "start_positions": start, "end_positions": start + 1}


def test_an_answer_span_moves_with_its_tokens():
    row = question(40, 10, 3)
    cut, _ = truncator(BertForQuestionAnswering(tiny_classifier().config), word_tokenizer()).cut_row(row)
    assert cut == question(19, 10, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "where"), [(Dataset.from_list, "training row 2"), (Stream, "a row of a training batch")]
)
def test_a_cut_that_would_destroy_the_answer_is_refused(tmp_path, kind, where):
    data = kind([question(5, 40, 3), question(5, 9, 3), question(5, 40, 23)])
    parts = {"model": BertForQuestionAnswering(tiny_classifier().config), "args": {"max_steps": 1}}
    with pytest.raises(SequenceLengthError, match=f"{where} would remove its answer span.*stride"):
        guarded_trainer(tmp_path, data, "truncate", **parts).train()

    ids = [*tokens(39), SEP]
    data = kind([{"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]} for prompt in (0, 30, 31)])
    parts |= {"model": tiny_gpt2(), "processing_class": word_tokenizer(framed=False)}
    with pytest.raises(SequenceLengthError, match=f"{where} would remove all its supervised tokens"):
        guarded_trainer(tmp_path, data, "truncate", **parts).train()


def test_a_limit_too_small_for_the_special_tokens_is_refused(tmp_path):
    with pytest.raises(SequenceLengthError, match="no room"):
        guarded_trainer(tmp_path, rows(4), SequenceLengthGuardCallback("truncate", max_length=1)).train()
