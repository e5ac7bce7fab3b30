"""Trained weights equal the padded path's, whichever route an architecture gets."""

from functools import partial

import pytest
from torch import nn
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

from hf_trainkit._fast import packing
from hf_trainkit._fast.route import Route
from tests.support.architectures import (
    assert_same_training,
    collate,
    route_of,
    run_of,
    skipped,
    tiny,
    uneven_rows,
    with_lora,
)

CAUSAL = {
    "FLAT": "gpt2 llama qwen2 qwen3 mistral gemma gemma3_text phi phi3 gpt_neox opt olmo2 starcoder2 cohere "
    "granite mixtral qwen3_moe",
    "LINEAR": "bloom mamba gpt_neo gpt_oss",
    # These have other attention code in each version of transformers.
    "either": "stablelm gemma2 falcon gptj llama4_text",
}
ENCODERS = {
    "FLAT": "bert roberta xlm-roberta distilbert albert",
    "LINEAR": "deberta-v2 mpnet",
    "either": "mobilebert electra modernbert",
}
QUICK = ("gpt2", "llama", "bloom", "bert")


def cases(table):
    return [
        pytest.param(kind, body, marks=() if kind in QUICK else pytest.mark.slow, id=kind)
        for body, kinds in table.items()
        for kind in kinds.split()
    ]


def assert_skips(trainer, body):
    assert route_of(trainer)[0] in (("FLAT", "LINEAR") if body == "either" else (body,))
    assert skipped(trainer)[0] > 0.2


@pytest.mark.parametrize(("kind", "body"), cases(CAUSAL))
def test_a_causal_model_skips_padding_and_logits(tmp_path, kind, body):
    trainer = assert_same_training(tmp_path, partial(tiny, kind), width=44)
    assert_skips(trainer, body)
    assert skipped(trainer)[1] > 0.6


@pytest.mark.parametrize("task", ["rows", "tokens"])
@pytest.mark.parametrize(("kind", "body"), cases(ENCODERS))
def test_an_encoder_skips_padding(tmp_path, kind, body, task):
    assert_skips(assert_same_training(tmp_path, partial(tiny, kind, task), task, width=44), body)


@pytest.mark.parametrize(
    ("kind", "task"),
    [("gpt2", "causal"), ("mistral", "causal"), ("bloom", "causal"), ("bert", "rows"), ("llama", "rows")],
)
def test_left_padding_is_skipped(tmp_path, kind, task):
    assert (
        skipped(assert_same_training(tmp_path, partial(tiny, kind, task), task, side="left", width=44))[0]
        > 0.2
    )


@pytest.mark.parametrize("kind", ["gpt2", "llama", "bloom"])
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_a_first_token_that_left_padding_predicts_is_exact(tmp_path, monkeypatch, kind, as_on_a_gpu):
    """DataCollatorForLanguageModeling makes such batches."""
    monkeypatch.setattr(Route, "wants_few_shapes", as_on_a_gpu)
    rows = [row | {"labels": row["input_ids"]} for row in uneven_rows("causal", 8)]
    options = {"side": "left", "width": 60, "parts": {"train_dataset": rows}}
    assert skipped(assert_same_training(tmp_path, partial(tiny, kind), **options))[1] > 0.4


def test_a_masked_language_model_skips_logits_too(tmp_path):
    trainer = assert_same_training(tmp_path, partial(tiny, "bert", "masked"), "masked")
    assert route_of(trainer) == ("FLAT", "SUPERVISED")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gpt2", {"tie_word_embeddings": False}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "scale_attn_weights": False}),
        ("gpt2", {"n_layer": 1}),
        ("llama", {"attn_implementation": "eager"}),
        ("llama", {"max_position_embeddings": 16, "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
        ("llama4_text", {"no_rope_layer_interval": 2, "floor_scale": 32}),
        ("opt", {"layerdrop": 0.5}),
        ("lfm2", {"full_attn_idxs": [1]}),
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 1.0}),
        ("gemma3_text", {"final_logit_softcapping": 30.0}),
    ],
    ids=str,
)
def test_settings_that_a_small_batch_does_not_show_are_exact(tmp_path, kind, changes):
    assert skipped(assert_same_training(tmp_path, partial(tiny, kind, **changes)))[1] > 0.5


@pytest.mark.parametrize("kind", ["convbert", "nystromformer"])
def test_a_model_whose_padding_reaches_the_result_keeps_it(tmp_path, kind, caplog):
    build = partial(tiny, kind, "rows", initializer_range=0.01)
    assert skipped(assert_same_training(tmp_path, build, "rows", tolerance=0)) == (0, 0)
    assert "runs the blocks on the padded batch. It cannot skip more with right padding" in caplog.text


@pytest.mark.parametrize(
    ("build", "task"),
    [
        (partial(tiny, "trocr", decoder_layers=1, decoder_attention_heads=2, decoder_ffn_dim=8), "causal"),
        (partial(tiny, "convbert", "rows"), "rows"),
    ],
    ids=["labels that are not shifted", "convbert"],
)
def test_the_coarse_rounding_of_bf16_hides_no_wrong_route(tmp_path, build, task):
    assert skipped(assert_same_training(tmp_path, lambda: build().bfloat16(), task, tolerance=0)) == (0, 0)


def test_mixing_that_is_still_zero_at_the_first_step_is_found(tmp_path):
    def build():
        model = tiny("lfm2", full_attn_idxs=[1])
        nn.init.zeros_(model.model.layers[0].conv.out_proj.weight)
        return model

    assert route_of(assert_same_training(tmp_path, build, max_steps=4))[0] != "FLAT"


def test_a_model_that_would_rebuild_itself_for_short_rows_is_not_tried(tmp_path, caplog):
    build = partial(tiny, "big_bird", "rows", block_size=2, num_random_blocks=1)
    trainer = assert_same_training(tmp_path, build, "rows", tolerance=0, width=44)
    assert trainer.model.bert.attention_type == "block_sparse"
    assert "block-sparse attention" in caplog.text


@pytest.mark.parametrize("shifted_by_collator", [False, True])
@pytest.mark.parametrize(
    "kind",
    ["t5", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ["mt5", "bart", "mbart", "pegasus"])],
)
def test_an_encoder_decoder_skips_padding_and_logits(tmp_path, kind, shifted_by_collator):
    build = partial(tiny, kind, "seq2seq")
    shift = build().prepare_decoder_input_ids_from_labels

    def collator(rows):
        batch = collate(rows, width=44)
        return batch | ({"decoder_input_ids": shift(batch["labels"])} if shifted_by_collator else {})

    options = {
        "cls": Seq2SeqTrainer,
        "config": Seq2SeqTrainingArguments,
        "parts": {"data_collator": collator},
    }
    trainer = assert_same_training(tmp_path, build, "seq2seq", gradient_checkpointing=kind == "t5", **options)
    assert route_of(trainer) == ("LINEAR", "SUPERVISED")
    assert min(skipped(trainer)) > 0.3


def with_a_system_prompt(task="causal"):
    rows = uneven_rows(task, 16)
    prompt = list(range(10, 30))
    if task == "rows":
        return [row | {"input_ids": prompt + row["input_ids"]} for row in rows]
    # Some rows are the same throughout, some end inside others, and the prompt carries loss too.
    rows += [rows[0], rows[0], {name: cells[:3] for name, cells in rows[1].items()}] * 2
    return [{name: prompt + cells for name, cells in row.items()} for row in rows]


@pytest.mark.parametrize("least_work", [0, 10**12], ids=["by length", "in one grid"])
@pytest.mark.parametrize(("kind", "task"), [("gpt2", "causal"), ("mistral", "causal"), ("llama", "rows")])
def test_a_prompt_that_rows_share_is_computed_once(tmp_path, monkeypatch, kind, task, least_work):
    monkeypatch.setattr(packing, "_LEAST_WORK_PER_CALL", least_work)
    rows = with_a_system_prompt(task)
    options = {"parts": {"train_dataset": rows}, "per_device_train_batch_size": len(rows), "max_steps": 1}
    run = run_of(assert_same_training(tmp_path, partial(tiny, kind, task), task, **options))
    assert run.positions <= sum(len(row["input_ids"]) - 20 for row in rows) + 20


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (partial(tiny, "gpt2", resid_pdrop=1e-12), {}),
        (partial(tiny, "llama", attention_dropout=1e-12), {}),
        (lambda: with_lora(tiny("llama"), None, lora_dropout=1e-12), {}),
        (partial(tiny, "llama"), {"neftune_noise_alpha": 5.0}),
        (partial(tiny, "bert", "masked"), {}),
    ],
    ids=["dropout", "attention dropout", "lora dropout", "neftune", "an encoder"],
)
def test_nothing_is_shared_where_rows_would_differ(tmp_path, build, options):
    rows = [{"input_ids": [5] * length, "labels": [5] * length} for length in (30, 30, 30, 12)]
    options |= {"parts": {"train_dataset": rows}, "max_steps": 1}
    assert 98 <= run_of(assert_same_training(tmp_path, build, **options)).positions <= 102
