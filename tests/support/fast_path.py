"""A tiny GPT-2 and uneven rows, on the fast path or the plain one. Run as a script, it trains a rank."""

import random
import sys
from types import SimpleNamespace

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, set_seed

from hf_trainkit import DialogueCollator
from tests.support.trainers import training_arguments

TOKENIZER = SimpleNamespace(pad_token_id=0, save_pretrained=str)
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


def tiny_gpt2(**config):
    set_seed(0)
    sizes = {"vocab_size": 700, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 48}
    tokens = {"bos_token_id": 1, "eos_token_id": 1, "initializer_range": 0.2}
    return GPT2LMHeadModel(GPT2Config(**sizes | tokens | NO_DROPOUT | config))


def with_lora(model):
    config = LoraConfig(
        task_type="CAUSAL_LM", fan_in_fan_out=True, init_lora_weights=False, trainable_token_indices=[3, 699]
    )
    return get_peft_model(model, config)


def record_layouts(model):
    """Return a list that gets "flat" or "padded" for each forward pass."""
    layouts = []
    model.base_model.get_submodule(
        "ln_f" if type(model) is GPT2LMHeadModel else "transformer.ln_f"
    ).register_forward_hook(lambda _, inputs, __: layouts.append("flat" if inputs[0].ndim == 2 else "padded"))
    return layouts


def uneven_rows(count, seed=0):
    rng = random.Random(seed)
    ids = [[rng.randrange(700) for _ in range(rng.randrange(3, 48))] for _ in range(count)]
    labels = [[t if i == 1 or (i and rng.random() < 0.4) else -100 for i, t in enumerate(row)] for row in ids]
    return Dataset.from_dict({"input_ids": ids, "labels": labels})


def gpt2_trainer(folder, model, *, fast, cls=Trainer, trainer=None, **arguments):
    # Adam would blow rounding noise in near-zero gradients up to whole steps.
    defaults = {"optim": "sgd", "learning_rate": 0.1, "max_steps": 4, "per_device_eval_batch_size": 4}
    return cls(
        model=model,
        args=training_arguments(folder, **defaults | arguments),
        data_collator=DialogueCollator(TOKENIZER, model if fast else None),
        train_dataset=uneven_rows(32),
        eval_dataset=uneven_rows(9, seed=1),
        **trainer or {},
    )


def outcome(trainer):
    trainer.train()
    history = trainer.state.log_history
    logged = {key: [entry[key] for entry in history if key in entry] for key in ("loss", "eval_loss")}
    return logged | {"weights": trainer.model.state_dict()}


if __name__ == "__main__":
    folder = sys.argv[1]
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
    outcomes = {}
    for name in ("plain", "fast", "fast on rank 1"):
        model = tiny_gpt2()
        trainer = gpt2_trainer(folder, model, fast=name != "plain", gradient_accumulation_steps=2, **sizes)
        assert trainer.args.world_size == 2
        if name == "fast on rank 1" and trainer.args.process_index == 0:
            model.transformer.h[0].register_forward_hook(lambda *_: None)
        layouts = record_layouts(model)
        outcomes[name] = outcome(trainer), set(layouts)
    torch.save(outcomes, f"{folder}/rank{trainer.args.process_index}.pt")
