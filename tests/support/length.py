"""Tiny models, tokenizers and rows for the length guard's tests. Every model takes LIMIT tokens."""

import random

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import (
    BartConfig,
    BartForConditionalGeneration,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
    Trainer,
    set_seed,
)

from hf_trainkit import SequenceLengthGuardCallback
from tests.support.trainers import tiny_classifier, training_arguments

LIMIT = 32
PAD, UNK, CLS, SEP = range(4)


def word_tokenizer(*, framed=True, **options):
    """Reads "w4 w5" as 4, 5. `framed` adds BERT's special tokens; without it, it is like GPT-2's."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *(f"w{i}" for i in range(4, 64))]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if framed:
        backend.post_processor = processors.BertProcessing(("[SEP]", SEP), ("[CLS]", CLS))
    defaults = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "eos_token": "[SEP]"}
    defaults["model_input_names"] = ["input_ids", *["token_type_ids"] * framed, "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=backend, **defaults | options)


def tokens(count, seed=0):
    rng = random.Random(seed)
    return [rng.randrange(4, 64) for _ in range(count)]


def text(count, seed=0):
    return " ".join(f"w{token}" for token in tokens(count, seed))


def rows(count=16, long=None):
    """Classification rows of 8 tokens, but for those in `long`, which maps an index to a length."""
    lengths = [(long or {}).get(i, 8) for i in range(count)]
    return [{"input_ids": [CLS, *tokens(n - 2, i), SEP], "labels": i % 2} for i, n in enumerate(lengths)]


def arrow_rows(count=16, long=None):
    return Dataset.from_list(rows(count, long))


def tiny_gpt2():
    set_seed(0)
    sizes = {"vocab_size": 64, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": LIMIT}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=CLS, eos_token_id=SEP, pad_token_id=PAD))


def tiny_bart(cls=BartForConditionalGeneration):
    set_seed(0)
    stacks = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{role}_{name}": size for role in ("encoder", "decoder") for name, size in stacks.items()}
    ids = {"pad_token_id": PAD, "bos_token_id": CLS, "eos_token_id": SEP, "decoder_start_token_id": SEP}
    return cls(BartConfig(vocab_size=64, d_model=16, max_position_embeddings=LIMIT, **sizes, **ids))


def guarded_trainer(output_dir, data, guard="raise", *, cls=Trainer, args=None, **parts):
    """One epoch over `data`. `guard` is a mode, a callback or None, and `args` overrides the arguments."""
    if "model" not in parts and "model_init" not in parts:
        parts["model"] = tiny_classifier()
    parts.setdefault("processing_class", word_tokenizer())
    arguments = {"max_steps": -1, "num_train_epochs": 1, "eval_strategy": "no", "logging_steps": 1}
    guard = SequenceLengthGuardCallback(guard) if isinstance(guard, str) else guard
    return cls(
        args=training_arguments(output_dir, **arguments | (args or {})),
        train_dataset=data,
        callbacks=[guard] if guard else [],
        **parts,
    )


def losses(trainer):
    """Train, and return every logged loss."""
    trainer.train()
    return [(key, entry[key]) for entry in trainer.state.log_history for key in entry if key.endswith("loss")]


def said(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("hf_trainkit")]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class ByIndex(torch.utils.data.Dataset):
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return {name: torch.tensor(cell) for name, cell in self.items[index].items()}
