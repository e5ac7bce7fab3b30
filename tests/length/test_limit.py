import json
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from transformers import CONFIG_MAPPING, AutoConfig

from hf_trainkit import length_limit
from hf_trainkit._length.rules import read_rules
from tests.support.length import LIMIT, tiny_bart, tiny_gpt2
from tests.support.trainers import tiny_classifier

MEASURED = json.loads(Path(__file__).with_name("length_limits.json").read_text())
IS_V4 = transformers.__version__.startswith("4.")
SIZES = {
    "vocab_size": 128,
    "max_position_embeddings": 48,
    **dict.fromkeys(["hidden_size", "d_model", "dim", "embedding_size", "word_embed_proj_dim"], 32),
    **dict.fromkeys(["intermediate_size", "hidden_dim", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim"], 32),
    **dict.fromkeys(["num_hidden_layers", "n_layers", "num_layers", "encoder_layers", "decoder_layers"], 1),
    **dict.fromkeys(["num_attention_heads", "n_heads", "attention_heads"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
}
REFORMER = {"axial_pos_embds_dim": [16, 16], "attn_layers": ["local"], "local_attn_chunk_length": 4}


def small_config(model_type, **overrides):
    known = AutoConfig.for_model(model_type).to_dict()
    return AutoConfig.for_model(model_type, **{k: v for k, v in SIZES.items() if k in known} | overrides)


def small_model(model_type, head, **overrides):
    return getattr(transformers, f"AutoModel{head}").from_config(small_config(model_type, **overrides))


def runs(model, side, length):
    long, short = torch.full((1, length), 9), torch.full((1, 6), 9)
    inputs = {"input_ids": long, "attention_mask": torch.ones_like(long)}
    if side == "labels":
        inputs = {"input_ids": short, "attention_mask": torch.ones_like(short), "labels": long}
    elif model.config.is_encoder_decoder and model.can_generate():
        inputs["labels"] = short
    try:
        with torch.no_grad():
            model.eval()(**inputs)
    except (IndexError, RuntimeError, ValueError):
        return False
    return True


def assert_true_to_forward_passes(model):
    for side in ["inputs", *["labels"] * (model.config.is_encoder_decoder and model.can_generate())]:
        limit = length_limit(model, side)
        assert runs(model, side, limit.tokens), limit
        assert runs(model, side, limit.tokens + 1 if limit.hard else 144) != limit.hard, limit


@pytest.mark.slow
@pytest.mark.parametrize("row", MEASURED, ids=lambda row: row["model_type"])
def test_agrees_with_every_measured_architecture_on_the_meta_device(row):
    if row["model_type"] not in CONFIG_MAPPING:
        pytest.skip("not in this version of transformers")
    try:
        config = AutoConfig.for_model(row["model_type"], **row["config_kwargs"])
        with torch.device("meta"):
            model = getattr(transformers, row["auto_class"]).from_config(config)
    except Exception:
        if IS_V4:
            pytest.skip("these settings are written for transformers 5")
        raise
    for side, key in (("inputs", "input_limit"), ("labels", "label_limit")):
        if key in row:
            limit = length_limit(model, side)
            assert (limit.tokens if limit.hard else None) == row[key], limit
    # Too small a size would be a false alarm.
    rules, size = read_rules(model, None, None, False), row["config_kwargs"].get("vocab_size", 0)
    assert all(found is None or found >= size for found in (rules.vocabulary, rules.label_vocabulary))


@pytest.mark.parametrize(
    ("model_type", "head", "overrides"),
    [
        *((name, "ForSeq2SeqLM", {}) for name in ("bart", "blenderbot-small", "m2m_100", "plbart")),
        *((name, "ForCausalLM", {}) for name in ("opt", "xglm", "trocr", "falcon")),
        *(
            (name, "ForMaskedLM", {})
            for name in ("distilbert", "convbert", "deberta-v2", "xlm-roberta", "tapas")
        ),
        ("tapas", "ForMaskedLM", {"reset_position_index_per_cell": False}),
        ("mpnet", "ForMaskedLM", {"pad_token_id": 3}),
        ("deberta-v2", "ForMaskedLM", {"position_biased_input": False, "relative_attention": True}),
        ("longformer", "ForMaskedLM", {"attention_window": 10}),
        ("reformer", "ForMaskedLM", REFORMER | {"axial_pos_shape": [4, 8]}),
        ("reformer", "ForMaskedLM", REFORMER | {"axial_pos_shape": [6, 8], "local_attn_chunk_length": 10}),
        ("reformer", "ForMaskedLM", REFORMER | {"axial_pos_embds": False}),
        ("clip_text_model", "", {}),
        (
            "led",
            "ForQuestionAnswering",
            {
                "max_encoder_position_embeddings": 48,
                "max_decoder_position_embeddings": 24,
                "attention_window": 4,
            },
        ),
    ],
)
def test_other_architectures_run_at_the_limit_and_crash_past_a_hard_one(model_type, head, overrides):
    assert_true_to_forward_passes(small_model(model_type, head, **overrides))


def test_a_composed_model_has_a_limit_for_each_side():
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(
        small_config("roberta"), small_config("bert", max_position_embeddings=20)
    )
    config.pad_token_id, config.decoder_start_token_id = 1, 0
    model = transformers.EncoderDecoderModel(config)
    assert (length_limit(model).tokens, length_limit(model, side="labels").tokens) == (46, 20)
    assert_true_to_forward_passes(model)


def test_image_and_sound_towers_set_no_limit_on_text():
    with torch.device("meta"):
        whisper = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig())
        clip = transformers.CLIPModel(transformers.CLIPConfig())
        vit = transformers.ViTModel(transformers.ViTConfig())
    assert [length_limit(model).tokens for model in (whisper, clip, vit)] == [None, 77, None]
    assert length_limit(whisper, "labels")[:2] == (448, True)


def test_roberta_takes_512_and_says_why():
    with torch.device("meta"):
        model = transformers.RobertaModel(transformers.RobertaConfig(max_position_embeddings=514))
    assert length_limit(model) == (
        512,
        True,
        "the table position_embeddings has 514 rows, 2 of them reserved",
    )


@pytest.mark.slow
@pytest.mark.parametrize("build", [tiny_gpt2, tiny_bart])
@pytest.mark.parametrize("method", ["PromptTuningConfig", "PrefixTuningConfig", "LoraConfig"])
def test_peft_prompts_take_their_virtual_tokens_off(build, method):
    peft = pytest.importorskip("peft")
    is_gpt2 = build is tiny_gpt2
    options = {"num_virtual_tokens": 5}
    if method == "LoraConfig":
        options = {"target_modules": ["wpe" if is_gpt2 else "q_proj"]}
    config = getattr(peft, method)(task_type="CAUSAL_LM" if is_gpt2 else "SEQ_2_SEQ_LM", **options)
    model = peft.get_peft_model(build(), config)
    assert_true_to_forward_passes(model)
    assert length_limit(torch.compile(nn.DataParallel(model))) == length_limit(model)


def test_a_users_own_module_is_looked_through_and_never_run():
    model = nn.ModuleDict({"body": tiny_classifier(), "head": nn.Linear(2, 2)})
    for module in model.modules():
        module.forward = None
    assert length_limit(model)[:2] == (LIMIT, True)
    assert length_limit(nn.ModuleDict({"pos_emb": nn.Embedding(10, 4)}))[:2] == (10, True)
    assert length_limit(nn.Linear(2, 2))[:2] == (None, False)


@pytest.mark.parametrize("shard", [torch.empty(0), torch.empty(7)], ids=["zero3", "fsdp"])
def test_sharded_weights_change_nothing(shard):
    model = small_model("roberta", "ForMaskedLM")
    for parameter in model.parameters():
        parameter.data = shard
    assert length_limit(model)[:2] == (46, True)


def test_bad_arguments_are_echoed():
    with pytest.raises(ValueError, match="side='decoder'"):
        length_limit(tiny_gpt2(), "decoder")
    with pytest.raises(TypeError, match="Received: str"):
        length_limit("gpt2")
