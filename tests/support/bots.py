"""A tiny random GPT-2 with the real tokenizer, and ways to make it say what a test needs."""

import copy
import functools
import json
from contextlib import contextmanager
from functools import cache

import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel, Trainer, set_seed

from hf_trainkit import DialogueCollator, encode_dialogues, setup_dialogue
from hf_trainkit._cli.demo import DIALOGUES
from tests.support.trainers import training_arguments

GPT2 = "distilbert/distilgpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def fresh_wandb():
    """W&B reads its environment once, so it would write to an earlier test's folder."""
    import wandb

    wandb.teardown()
    try:
        yield wandb
    finally:
        wandb.teardown()


def tiny_model(tokenizer, **config):
    set_seed(0)
    sizes = {"vocab_size": len(tokenizer), "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 96}
    ends = {"bos_token_id": tokenizer.eos_token_id, "eos_token_id": tokenizer.eos_token_id}
    return GPT2LMHeadModel(GPT2Config(**sizes | ends | config))


def new_bot(name=GPT2, **setup):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = tiny_model(tokenizer)
    setup_dialogue(model, tokenizer, **setup)
    return model, tokenizer


_shared_bot = cache(new_bot)


def tiny_bot(name=GPT2):
    """Return a model of the caller's own, and a tokenizer that is shared."""
    model, tokenizer = _shared_bot(name)
    return copy.deepcopy(model), tokenizer


def save_base_model(folder, **config):
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    tiny_model(tokenizer, **config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_small_base_model(folder, **config):
    """With 600 tokens in place of 50,257, it trains and saves several times as fast."""
    tokenizer = AutoTokenizer.from_pretrained(GPT2).train_new_from_iterator([DIALOGUES.read_text()], 600)
    tiny_model(tokenizer, **{"n_embd": 32, "n_positions": 32} | config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def everyday_dialogues(count):
    return [json.loads(line) for line in DIALOGUES.read_text().splitlines()[:count]]


def trained_bot(folder, callbacks, **arguments):
    model, tokenizer = tiny_bot()
    rows = encode_dialogues(everyday_dialogues(20), tokenizer)
    trainer = Trainer(
        model=model,
        args=training_arguments(folder, max_steps=10, gradient_accumulation_steps=2, **arguments),
        train_dataset=rows.select(range(16)),
        eval_dataset=rows.select(range(16, 20)),
        data_collator=DialogueCollator(tokenizer, model),
        processing_class=tokenizer,
        callbacks=callbacks,
    )
    trainer.train()
    return model


def write_dialogues(path, dialogues):
    path.write_text("".join(json.dumps(dialogue) + "\n" for dialogue in dialogues))
    return path


class Puppet:
    """Makes a model want these tokens in every reply, and then the last one for ever. Keeps the prompts."""

    def __init__(self, model, ids):
        self.ids, self.prompts, self.position = ids, [], 0
        # Not a hook, since SampleRepliesCallback runs no model that has one.
        model.forward = functools.wraps(model.forward)(functools.partial(self.steer, model.forward))

    def steer(self, forward, *args, **kwargs):
        output = forward(*args, **kwargs)
        if kwargs["input_ids"].shape[1] > 1:
            self.prompts.append(kwargs["input_ids"][0].tolist())
            self.position = 0
        output.logits[:, -1, self.ids[min(self.position, len(self.ids) - 1)]] += torch.tensor(100.0)
        self.position += 1
        return output


def puppet(model, tokenizer, text):
    return Puppet(model, tokenizer.encode(text, add_special_tokens=False))


def notes_of(folder):
    """Return what `finetune` stored in a run's or a checkpoint's trainer state."""
    state = json.loads((folder / "trainer_state.json").read_text())
    return state["stateful_callbacks"]["hf_trainkit"]["finetune"]
