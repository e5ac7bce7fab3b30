import copy
import inspect
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import PromptTuningConfig, get_peft_model
from transformers import GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM, Trainer

from hf_trainkit import DialogueCollator
from hf_trainkit._dialogue.fast import cpu_kernels, gpt2
from tests.support.fast_path import (
    TOKENIZER,
    gpt2_trainer,
    outcome,
    record_layouts,
    tiny_gpt2,
    uneven_rows,
    with_lora,
)
from tests.support.processes import run_on_two_ranks


def loss_and_gradients(model, batch):
    model.zero_grad()
    output = model(**batch)
    output.loss.backward()
    return output, {name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad}


def assert_fast_equals_plain(model, rows):
    plain, plain_gradients = loss_and_gradients(model, DialogueCollator(TOKENIZER)(rows))
    fast, fast_gradients = loss_and_gradients(model, DialogueCollator(TOKENIZER, model)(rows))
    assert plain.logits is not None
    assert fast.logits is None
    torch.testing.assert_close(fast.loss, plain.loss)
    torch.testing.assert_close(fast_gradients, plain_gradients, atol=1e-5, rtol=1e-4)


@settings(max_examples=20)
@given(st.lists(st.lists(st.tuples(st.integers(0, 699), st.booleans()), min_size=1, max_size=20), max_size=4))
def test_loss_and_gradients_equal_the_padded_paths_for_any_rows(pairs):
    rows = [
        {"input_ids": [t for t, _ in row], "labels": [t if supervised else -100 for t, supervised in row]}
        for row in [*pairs, [(5, False), (6, True)]]
    ]
    assert_fast_equals_plain(tiny_gpt2(), rows)


@pytest.mark.parametrize(
    "config",
    [
        {"tie_word_embeddings": False},
        {"activation_function": "relu"},
        {"scale_attn_by_inverse_layer_idx": True, "attn_implementation": "eager"},
        {"scale_attn_weights": False, "attn_implementation": "eager"},
        {"n_layer": 1},
    ],
)
def test_gpt2_variants_are_exact(config):
    assert_fast_equals_plain(tiny_gpt2(**config), uneven_rows(4).to_list())


@pytest.mark.parametrize("onednn", {False, cpu_kernels.prefers_onednn()})
def test_a_vocabulary_in_several_slices_is_exact(monkeypatch, onednn):
    monkeypatch.setattr(cpu_kernels, "_LOGITS_PER_SLICE", 1)
    monkeypatch.setattr(cpu_kernels, "prefers_onednn", lambda: onednn)
    assert_fast_equals_plain(tiny_gpt2(), uneven_rows(4).to_list())


def test_the_layout_for_accelerators_is_exact(monkeypatch):
    monkeypatch.setattr(gpt2, "attends_row_by_row", lambda device: False)
    monkeypatch.setattr(cpu_kernels, "is_cpu_float32", lambda tensor: False)
    assert_fast_equals_plain(tiny_gpt2(), uneven_rows(4).to_list())


def test_lora_with_trainable_tokens_is_exact():
    assert_fast_equals_plain(with_lora(tiny_gpt2()), uneven_rows(4).to_list())


@pytest.mark.parametrize("kind", ["resid_pdrop", "embd_pdrop", "attn_pdrop"])
def test_each_dropout_acts_in_training_alone(kind):
    model = tiny_gpt2(**{kind: 0.3})
    batch = DialogueCollator(TOKENIZER, model)(uneven_rows(4).to_list())
    assert model.train()(**batch).loss != model(**batch).loss
    assert model.eval()(**batch).loss == model(**batch).loss


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_keeps_its_rate_and_its_mean_at_every_place_of_a_random_word(rate):
    torch.manual_seed(0)
    kept = cpu_kernels.dropout(torch.ones(400_001, 4), rate)
    assert (kept == 0).float().mean(0).tolist() == pytest.approx([rate] * 4, abs=0.003)
    assert kept.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-4)
    torch.testing.assert_close(kept.T.corrcoef(), torch.eye(4), atol=0.01, rtol=0)
    assert not cpu_kernels.dropout(torch.ones(9), 1.0).any()


def test_the_kernels_for_dropout_are_exact_at_a_rate_that_drops_nothing(monkeypatch):
    monkeypatch.setattr(cpu_kernels, "_QUERIES_PER_SLICE", 7)
    model = tiny_gpt2(resid_pdrop=1e-12, embd_pdrop=1e-12, attn_pdrop=1e-12)
    assert_fast_equals_plain(model.train(), uneven_rows(4).to_list())


def test_checkpointing_recomputes_the_same_dropout():
    model = tiny_gpt2(resid_pdrop=0.3, attn_pdrop=0.3)
    batch = DialogueCollator(TOKENIZER, model)(uneven_rows(4).to_list())
    calls = []
    model.transformer.h[0].ln_1.register_forward_hook(lambda *_: calls.append(1))
    torch.manual_seed(1)
    _, kept = loss_and_gradients(model, batch)
    model.gradient_checkpointing_enable()
    torch.manual_seed(1)
    _, recomputed = loss_and_gradients(model, batch)
    assert len(calls) == 3
    torch.testing.assert_close(recomputed, kept)


@pytest.mark.parametrize("wrap", [lambda model: model, with_lora], ids=["full", "lora"])
@pytest.mark.parametrize(
    "arguments", [{}, {"gradient_accumulation_steps": 3}, {"gradient_checkpointing": True}], ids=str
)
def test_trainer_gets_the_same_losses_and_weights(tmp_path, wrap, arguments):
    plain = outcome(gpt2_trainer(tmp_path, wrap(tiny_gpt2()), fast=False, **arguments))
    model = wrap(tiny_gpt2())
    layouts = record_layouts(model)
    fast = outcome(gpt2_trainer(tmp_path, model, fast=True, **arguments))
    assert set(layouts) == {"flat"}
    torch.testing.assert_close(fast, plain, atol=1e-5, rtol=1e-4)


def test_mixed_precision_stays_fast_and_close(tmp_path):
    plain = outcome(gpt2_trainer(tmp_path, tiny_gpt2(), fast=False, bf16=True))
    model = tiny_gpt2()
    layouts = record_layouts(model)
    fast = outcome(gpt2_trainer(tmp_path, model, fast=True, bf16=True))
    assert set(layouts) == {"flat"}
    torch.testing.assert_close(fast, plain, atol=2e-3, rtol=2e-3)


class ReadsLogits(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = outputs.loss + outputs.logits.square().mean()
        return (loss, outputs) if return_outputs else loss


@pytest.mark.parametrize(
    "arguments",
    [
        {"label_smoothing_factor": 0.1},
        {"cls": ReadsLogits},
        {"trainer": {"compute_loss_func": lambda outputs, labels, **_: outputs.logits.square().mean()}},
    ],
    ids=["label smoothing", "subclass", "compute_loss_func"],
)
def test_a_loss_that_reads_logits_gets_padded_ones(tmp_path, arguments):
    plain, marked = (outcome(gpt2_trainer(tmp_path, tiny_gpt2(), fast=f, **arguments)) for f in (False, True))
    torch.testing.assert_close(marked, plain, atol=0, rtol=0)


def test_compute_metrics_and_predict_get_whole_logits_while_training_stays_fast(tmp_path):
    model = tiny_gpt2()
    layouts = record_layouts(model)
    shapes = {"compute_metrics": lambda p: {"aligned": p.predictions.shape == (*p.label_ids.shape, 700)}}
    trainer = gpt2_trainer(tmp_path, model, fast=True, trainer=shapes)
    trainer.train()
    assert layouts[:4] == ["flat"] * 4
    assert trainer.evaluate()["eval_aligned"]
    trainer.compute_metrics = None
    assert trainer.predict(uneven_rows(3)).predictions.ndim == 3


def test_a_users_hook_on_a_block_still_runs():
    model = tiny_gpt2()
    batch = DialogueCollator(TOKENIZER, model)(uneven_rows(2).to_list())
    seen = []
    model.transformer.h[1].mlp.register_forward_hook(lambda *_: seen.append(1))
    assert model(**batch).logits is not None
    assert seen


def test_prompt_tuning_takes_the_padded_path():
    model = get_peft_model(
        tiny_gpt2(n_positions=64), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    rows = uneven_rows(2).to_list()
    assert (
        model(**DialogueCollator(TOKENIZER, model)(rows)).loss
        == model(**DialogueCollator(TOKENIZER)(rows)).loss
    )


def test_another_architecture_and_data_parallel_get_plain_batches(monkeypatch):
    plain = {"input_ids", "attention_mask", "labels"}
    rows = uneven_rows(2).to_list()
    llama = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=700, hidden_size=32, num_hidden_layers=1, intermediate_size=8, num_attention_heads=2
        )
    )
    assert DialogueCollator(TOKENIZER, llama)(rows).keys() == plain
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    model = tiny_gpt2()
    assert DialogueCollator(TOKENIZER, model)(rows).keys() == plain
    assert "forward" not in vars(model)


def test_the_model_still_copies_pickles_saves_and_generates(tmp_path):
    model, untouched = tiny_gpt2().eval(), tiny_gpt2().eval()
    collator = DialogueCollator(TOKENIZER, model)
    batch = pickle.loads(pickle.dumps(collator))(uneven_rows(2).to_list())
    assert inspect.signature(model.forward) == inspect.signature(untouched.forward)
    model.save_pretrained(tmp_path)
    loss = model(**batch).loss
    others = [
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        GPT2LMHeadModel.from_pretrained(tmp_path),
    ]
    prompt = torch.tensor([[4, 5]])
    assert torch.equal(model.generate(prompt, max_new_tokens=5), untouched.generate(prompt, max_new_tokens=5))
    model.lm_head.weight.data.zero_()
    for other in others:
        torch.testing.assert_close(other(**batch).loss, loss)


def test_a_compiled_model_gives_the_same_loss():
    model = tiny_gpt2()
    batch = DialogueCollator(TOKENIZER, model)(uneven_rows(2).to_list())
    torch.testing.assert_close(torch.compile(model, backend="eager")(**batch).loss, model(**batch).loss)


def test_padding_is_masked_by_position_not_by_id():
    batch = DialogueCollator(TOKENIZER)(
        [{"input_ids": [7, 0, 0], "labels": [7, 0, 0]}, {"input_ids": [7], "labels": [7]}]
    )
    assert batch["attention_mask"].tolist() == [[1, 1, 1], [1, 0, 0]]
    assert batch["labels"].tolist() == [[-100, 0, 0], [-100, -100, -100]]


def test_mistakes_name_the_fix():
    with pytest.raises(TypeError, match="a tokenizer and then a model"):
        DialogueCollator(tiny_gpt2(), TOKENIZER)
    with pytest.raises(ValueError, match="encode_dialogues"):
        DialogueCollator(TOKENIZER)([{"messages": []}])
    with pytest.raises(ValueError, match="equally long"):
        DialogueCollator(TOKENIZER)([{"input_ids": [1, 2], "labels": [1]}])


def test_two_ranks_get_the_padded_paths_result_whichever_path_each_takes(tmp_path):
    code, output = run_on_two_ranks("-m", "tests.support.fast_path", tmp_path)
    assert code == 0, output
    alone = outcome(gpt2_trainer(tmp_path, tiny_gpt2(), fast=False, gradient_accumulation_steps=2))
    for rank in (0, 1):
        outcomes = torch.load(tmp_path / f"rank{rank}.pt", weights_only=False)
        assert [paths for _, paths in outcomes.values()] == [
            {"padded"},
            {"flat"},
            {"flat" if rank else "padded"},
        ]
        for result, _ in outcomes.values():
            assert result["eval_loss"]
            torch.testing.assert_close(result, outcomes["plain"][0], atol=1e-5, rtol=1e-4)
            torch.testing.assert_close(result["weights"], alone["weights"], atol=1e-5, rtol=1e-4)
