"""Tiny real tokenizers of each kind, models to match, and dialogues with awkward text."""

import json
from functools import cache

import torch
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from hf_trainkit import setup_dialogue

KINDS = ["byte_level", "sentencepiece", "legacy_sentencepiece"]
_CORPUS = ["A: Hi there, how are you?\nB: Hello, I am a bot. It is a fine day.\n\nC: one two three"] * 3

# Each has a trait of some well-known family's template.
OWN_TEMPLATES = {
    "default_system_prompt": (
        "{% if messages[0].role != 'system' %}<|open|>system\nBe fine<|close|>\n{% endif %}"
        "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
    ),
    "trims_and_alternates": (
        "{{ bos_token }}{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
        "{{ raise_exception('Roles must alternate') }}{% endif %}"
        "<|open|>{{ m.role }}\n{{ m.content | trim }}<|close|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
    ),
    "marks_the_last_reply": (
        "{% for m in messages %}<|open|>{{ m.role }}\n{% if loop.last and m.role == 'assistant' %}(now):"
        "{% endif %}{{ m.content }}<|close|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|open|>assistant\n(now):{% endif %}"
    ),
}


@cache
def _trained(kind):
    if kind == "byte_level":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        backend.train_from_iterator(
            _CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
        )
        return backend.to_str()
    backend = Tokenizer(models.BPE(byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    first = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    lines = [line for text in _CORPUS for line in text.split("\n")]
    backend.train_from_iterator(lines, trainers.BpeTrainer(special_tokens=first, show_progress=False))
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    if kind == "legacy_sentencepiece":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return json.dumps(json.loads(backend.to_str()) | {"added_tokens": []})


def base_tokenizer(kind="byte_level", **tokens):
    backend = Tokenizer.from_str(_trained(kind))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, **{"bos_token": "<s>", "eos_token": "</s>"} | tokens
    )


def base_model(tokenizer, **config):
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 512, "vocab_size": len(tokenizer)}
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(**sizes | ends | config))


def set_up(kind="byte_level", **options):
    """Return a model and a tokenizer after setup_dialogue. `kind` may name one of OWN_TEMPLATES."""
    tokenizer = base_tokenizer(kind if kind in KINDS else "byte_level")
    if kind in OWN_TEMPLATES:
        tokenizer.add_tokens(["<|open|>", "<|close|>"], special_tokens=True)
        tokenizer.chat_template = OWN_TEMPLATES[kind]
    model = base_model(tokenizer)
    setup_dialogue(model, tokenizer, **options)
    return model, tokenizer


def chat(*texts):
    """The user and the assistant take turns."""
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def template_ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


def supervised(rows):
    return [label for row in rows for label in row["labels"] if label != -100]


_PIECES = ["<EOL>", "<|user|>", "<|assistant|>", "<|system|>", "<s>", "</s>", "<|open|>", "<|close|>", "<EO"]
_PIECES += [
    "L>",
    "<",
    " ",
    "  ",
    "\n",
    "\t",
    "\u2060",
    "\ufdd0",
    "\ufdd1",
    "\U000f0000",
    "▁",
    "{{ 1 }}",
    "Hello",
    "é",
    "🙂",
]
awkward_text = st.lists(st.sampled_from(_PIECES) | st.text(max_size=3), max_size=6).map("".join)
exchanges = st.lists(awkward_text, min_size=2, max_size=8).map(lambda texts: chat(*texts))
any_order = st.lists(
    st.fixed_dictionaries(
        {"role": st.sampled_from(["user", "assistant", "system"]), "content": awkward_text}
    ),
    min_size=1,
    max_size=8,
).filter(lambda messages: any(message["role"] == "assistant" for message in messages))
