"""Trainers with prompts to answer, and the answers as a plain loop over one row at a time gives them."""

import random

import torch
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

from tests.support.architectures import PAD, VOCABULARY, tiny
from tests.support.trainers import training_arguments
from tests.support.trl_trainers import word_tokenizer

END = 2
SEQ2SEQ = ("t5", "bart")


class Recorder:
    """A metric that keeps what it is given."""

    def __init__(self):
        self.calls = []

    def __call__(self, *, predictions, references):
        self.calls.append(list(zip(predictions, references, strict=True)))
        return {"rows": len(predictions)}


def words(ids):
    return " ".join(f"w{id_}" if id_ else "<unk>" for id_ in ids if id_ not in (PAD, END))


def pairs(count, seed=0, longest=12):
    """Each prompt is different, and each reference closes with the end token."""
    rng = random.Random(seed)

    def ids(most):
        return [rng.randrange(3, VOCABULARY) for _ in range(rng.randint(1, most))]

    return [([3 + index % 90, *ids(longest)], [*ids(3), END]) for index in range(count)]


def rows_of(pairs, is_seq2seq=False):
    if is_seq2seq:
        return [{"input_ids": prompt, "labels": answer} for prompt, answer in pairs]
    return [{"input_ids": p + answer, "labels": [-100] * len(p) + answer} for p, answer in pairs]


def model_that_sometimes_stops(kind, **changes):
    model = tiny(kind, "seq2seq" if kind in SEQ2SEQ else "causal", **{"eos_token_id": END} | changes)
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(std=0.4) if weight.ndim == 2 else None
        model.get_output_embeddings().weight[END] *= 2
    return model


@torch.no_grad()
def greedy(model, prompt, most):
    model.eval()
    said = []
    while len(said) < most and END not in said:
        if model.config.is_encoder_decoder:
            inputs = {"input_ids": [prompt], "decoder_input_ids": [[END, *said]]}
        else:
            inputs = {"input_ids": [prompt + said]}
        logits = model(**{name: torch.tensor(ids) for name, ids in inputs.items()}, use_cache=False).logits
        said.append(int(logits[0, -1].argmax()))
    return said


def expected(model, pairs, most):
    return sorted((words(greedy(model, prompt, most)), words(answer)) for prompt, answer in pairs)


def answering_trainer(folder, callbacks, model, pairs, *, parts=None, **arguments):
    tokenizer, rows = word_tokenizer(), rows_of(pairs, model.config.is_encoder_decoder)
    given = {"train_dataset": rows, "eval_dataset": rows, "data_collator": DataCollatorForSeq2Seq(tokenizer)}
    given |= parts or {}
    args = training_arguments(folder, given.pop("args", TrainingArguments), **arguments)
    model = None if "model_init" in given else model
    return given.pop("cls", Trainer)(model, args, callbacks=callbacks, **given)
