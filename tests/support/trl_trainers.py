"""TRL's trainers on tiny models, with or without PaddingFreeCallback."""

import copy
import random

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, set_seed
from trl.trainer import utils as trl_utils

from hf_trainkit import PaddingFreeCallback
from tests.support.architectures import VOCABULARY, tiny
from tests.support.trainers import training_arguments

TRAINERS = ("SFT", "DPO", "KTO", "Reward", "GRPO")
# An older TRL reads whole logits, so that only its reward models can skip anything.
HAS_FUSED_HEAD = hasattr(trl_utils, "add_fused_lm_head")


def word_tokenizer():
    words = ["<unk>", "<pad>", "<end>", *(f"w{number}" for number in range(3, VOCABULARY))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    names = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<end>", model_input_names=names
    )


def rows_for(name, count, seed):
    """Every prompt begins with the same words, and is longer than the tiny models' sliding window."""
    rng = random.Random(seed)

    def text(fewest, most):
        return "".join(f" w{rng.randrange(3, VOCABULARY)}" for _ in range(rng.randrange(fewest, most)))

    def row(index):
        prompt, one, other = "w3 w4 w5 w6 w7 w8" + text(11, 34), text(1, 12), text(1, 12)
        return {"prompt": prompt} | {
            "SFT": {"completion": one},
            "KTO": {"completion": one, "label": index % 3 > 0},
            "GRPO": {},
        }.get(name, {"chosen": one, "rejected": other})

    return Dataset.from_list([row(index) for index in range(count)])


def first_words(completion_ids, **_):
    return [sum(ids[:2]) / 100 for ids in completion_ids]


def trl_trainer(folder, name, kind, *, fast, lora=False, cls=None, parts=None, **arguments):
    is_reward = name == "Reward"
    model = tiny(kind, "rows", num_labels=1) if is_reward else tiny(kind)
    # TRL loads its reference model from where the policy came from.
    model.save_pretrained(folder / "base")
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    model = type(model).from_pretrained(folder / "base", use_kernels=False)
    settings = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 2, "logging_steps": 1, "eval_steps": 2}
    settings |= {"bf16": False, "per_device_eval_batch_size": 4, "gradient_checkpointing": False}
    parts = {"processing_class": word_tokenizer(), "callbacks": [PaddingFreeCallback()] * fast} | (
        parts or {}
    )
    if name == "GRPO":
        settings |= {"num_generations": 4, "max_completion_length": 6, "beta": 0.1, "num_iterations": 2}
        settings["per_device_train_batch_size"] = 8
        parts["reward_funcs"] = first_words
    if lora:
        task = "SEQ_CLS" if is_reward else "CAUSAL_LM"
        parts["peft_config"] = LoraConfig(
            task_type=task, target_modules="all-linear", init_lora_weights=False
        )
    args = training_arguments(folder, getattr(trl, f"{name}Config"), **settings | arguments)
    sets = {"train_dataset": rows_for(name, 16, 0), "eval_dataset": rows_for(name, 4, 1)}
    set_seed(0)
    return (cls or getattr(trl, f"{name}Trainer"))(model=model, args=args, **sets | parts)


def assert_same_in_trl(folder, name, kind, tolerance=2e-5, *, but=None, **options):
    """Compare the weights and every logged number but the times. Return the Trainer that had the callback."""

    def outcome(fast):
        trainer = trl_trainer(folder, name, kind, fast=fast, **options)
        trainer.train()
        logs = {
            (index, key): value
            for index, entry in enumerate(trainer.state.log_history)
            for key, value in entry.items()
            if not key.endswith(("time", "per_second")) and (index, key) != but
        }
        # Copies, since transformers 4 maps the weights from the file that the next run overwrites.
        return trainer, logs, copy.deepcopy(trainer.model.state_dict())

    (_, plain_logs, plain_weights), (trainer, logs, weights) = outcome(False), outcome(True)
    assert logs == pytest.approx(plain_logs, abs=5 * tolerance, rel=10 * tolerance, nan_ok=True)
    assert any(key == "grad_norm" and value > 0 for (_, key), value in logs.items())
    torch.testing.assert_close(weights, plain_weights, atol=tolerance, rtol=10 * tolerance)
    return trainer
