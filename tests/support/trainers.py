"""A real Trainer on a tiny model and an easy task."""

import random

import torch
from datasets import Dataset
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed


def tiny_classifier(**config):
    set_seed(0)
    sizes = {
        "vocab_size": 64,
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
        "max_position_embeddings": 32,
    }
    return BertForSequenceClassification(BertConfig(**sizes | config))


def classification_rows(count=64, seed=0):
    """The label says which half of the vocabulary a row's tokens come from."""
    rng = random.Random(seed)
    labels = [rng.randrange(2) for _ in range(count)]
    ids = [[rng.randrange(4, 34) + 30 * label for _ in range(8)] for label in labels]
    return Dataset.from_dict({"input_ids": ids, "labels": labels})


def accuracy(prediction):
    return {"accuracy": float((prediction.predictions.argmax(-1) == prediction.label_ids).mean())}


def training_arguments(output_dir, cls=TrainingArguments, **overrides):
    defaults = {
        "max_steps": 8,
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-3,
        "logging_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 4,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    arguments = defaults | overrides
    # The health check notes an interval that does nothing.
    if arguments["eval_strategy"] != "steps":
        del arguments["eval_steps"]
    return cls(output_dir=str(output_dir), **arguments)


def classifier_trainer(output_dir, callbacks=(), *, trainer=None, **arguments):
    """`trainer` overrides Trainer's arguments, and the other keywords TrainingArguments'."""
    parts = {
        "train_dataset": classification_rows(),
        "eval_dataset": classification_rows(16, seed=1),
        "compute_metrics": accuracy,
    } | (trainer or {})
    if "model" not in parts and "model_init" not in parts:
        parts["model"] = tiny_classifier()
    cls = parts.pop("cls", Trainer)
    return cls(args=training_arguments(output_dir, **arguments), callbacks=list(callbacks), **parts)


def same_weights(one, other):
    pairs = zip(one.state_dict().values(), other.state_dict().values(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)
