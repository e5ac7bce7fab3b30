"""Mistakes of the five general kinds as real Trainer runs, and the nearest harmless twins.

As in `health.py`, a scenario takes a folder and the callbacks, and returns the Trainer.
"""

import random
from functools import partial

import torch
import transformers as tf
from datasets import ClassLabel, Dataset
from safetensors.torch import save_file
from torch.nn import functional

from tests.support.health import Net, language_run, run, text_rows, with_lora, with_rows
from tests.support.health_mistakes import (
    BERT,
    END,
    LONG,
    PAD,
    START,
    InOrder,
    bert,
    causal,
    classified,
    llama,
    padded,
    pair,
    question,
    short_run,
    skewed_rows,
    t5,
    texts,
    unrelated,
    whole,
    words,
)
from tests.support.trainers import classification_rows, training_arguments

UNKNOWN = 3
classifier = partial(short_run, model=bert, row=classified)


def answered(ids):
    return causal([START, *ids, END], [-100] * 3 + ids[2:] + [END])


def collated_by(make, **options):
    return partial(short_run, parts={"data_collator": make}, **options)


def by_length(rows, *, with_labels):
    batch = tf.default_data_collator(sorted(rows, key=lambda row: sum(row["attention_mask"])))
    return batch if with_labels else batch | {"labels": torch.tensor([row["labels"] for row in rows])}


def changing(change):
    return lambda rows: change(tf.default_data_collator(rows))


def head(outputs, cls=tf.BertForSequenceClassification, **config):
    return lambda: cls(tf.BertConfig(**BERT, num_labels=outputs, **config))


def labelled(outputs, label, **config):
    return partial(
        short_run, model=head(outputs, **config), row=lambda ids: classified(ids) | {"labels": label(ids)}
    )


class RowWeights(tf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        weight = inputs.pop("difficulty", 1.0)
        losses = functional.cross_entropy(model(**inputs).logits, inputs["labels"], reduction="none")
        return (losses * weight).mean()


class PlainLoss(tf.Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        return functional.cross_entropy(model(**inputs).logits, inputs["labels"])


def with_column(name, value, **options):
    return partial(classifier, row=lambda ids: classified(ids) | {name: value(ids)}, **options)


class Echo(torch.utils.data.IterableDataset):
    """Gives each batch of 4 rows `times` times, as that many loader workers do."""

    def __init__(self, times):
        self.times = times

    def __iter__(self):
        rows = classification_rows().to_list()
        return (row for start in range(0, 64, 4) for row in rows[start : start + 4] * self.times)


def echoing(times):
    parts = {"train_dataset": Echo(times)}
    return partial(run, parts=parts, max_steps=8, per_device_train_batch_size=4, eval_strategy="no")


def pictures(folder, callbacks, *, scale, processor=None, **arguments):
    tf.set_seed(0)
    rows = [{"pixel_values": scale(torch.rand(3, 4, 4)), "labels": index % 2} for index in range(32)]
    sizes = {name: size for name, size in BERT.items() if name != "vocab_size"}
    model = tf.ViTForImageClassification(tf.ViTConfig(image_size=4, patch_size=2, **sizes))
    args = training_arguments(folder, max_steps=2, eval_strategy="no", **arguments)
    processor = processor and tf.ImageProcessingMixin(do_normalize=True, image_mean=0.5, image_std=0.5)
    return tf.Trainer(model, args, train_dataset=rows, processing_class=processor, callbacks=list(callbacks))


def imagenet(pixels):
    return (pixels - torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)) / 0.225


def chatty():
    tokenizer = words()
    tokenizer.chat_template = (
        "{% for turn in messages %}w5 {{ 'w4' if turn.role == 'user' else 'w6' }} "
        "{{ turn.content }} </s> {% endfor %}"
    )
    return tokenizer


def with_class_token():
    tokenizer = words()
    tokenizer.cls_token = "<s>"
    return tokenizer


def loaded(folder, callbacks, *, load, saved=bert, scenario=classifier, **arguments):
    saved().save_pretrained(f"{folder}/base")
    return scenario(folder, callbacks, model=partial(load, f"{folder}/base"), **arguments)


def from_config(folder):
    return tf.BertForSequenceClassification(tf.BertConfig.from_pretrained(folder))


def trained_and_copied(folder):
    model = from_config(folder)
    model.load_state_dict(
        {name: part + 0.01 * torch.randn_like(part) for name, part in model.state_dict().items()}
    )
    return model


pretrained = partial(loaded, load=tf.AutoModelForSequenceClassification.from_pretrained)


def tagged(ids, *, by_token, pad=-100):
    """Each token above 40 goes on the word before it."""
    tags = [token % 2 if token <= 40 or not place else -100 for place, token in enumerate(ids)]
    tags = tags if by_token else [tag for tag in tags if tag != -100]
    return whole(ids) | {"labels": padded([-100, *tags, -100], pad)}


tagger = partial(short_run, model=partial(bert, tf.BertForTokenClassification))


def decoding(first, dropped=0):
    def row(ids):
        target = [*first, *ids, END]
        return whole(ids) | {
            "decoder_input_ids": padded(target[:-1]),
            "labels": padded(target[1 + dropped :], -100),
        }

    return partial(short_run, model=t5, row=row)


def named_classes(folder, callbacks, *, names, **arguments):
    trainer = classifier(folder, callbacks, model=head(2, id2label=dict(enumerate(names))), **arguments)
    rows = Dataset.from_list(trainer.train_dataset)
    trainer.train_dataset = rows.cast_column("labels", ClassLabel(names=["bad", "good"]))
    return trainer


def new_tokens(folder, callbacks, *, used=(64, 65), **lora):
    def tokenizer():
        (made := words()).add_tokens(["<a>", "<b>"], special_tokens=True)
        return made

    def model():
        (made := llama()).resize_token_embeddings(66)
        return made

    arguments = {"seed": lora.pop("seed", 0)}
    adapted = partial(with_lora, model, fan_in_fan_out=False, **lora)
    return short_run(
        folder,
        callbacks,
        model=adapted,
        tokenizer=tokenizer,
        row=lambda ids: whole([*ids, *used]),
        **arguments,
    )


def generating(folder, callbacks, **arguments):
    rows = [pair(ids) for ids in texts(32)]
    settings = {"max_steps": 1, "per_device_train_batch_size": 32, "eval_strategy": "no"} | arguments
    args = training_arguments(folder, tf.Seq2SeqTrainingArguments, **settings)
    held_out = [pair(ids) for ids in texts(4, 1)]
    return tf.Seq2SeqTrainer(
        t5(),
        args,
        None,
        rows,
        held_out,
        processing_class=words(),
        compute_metrics=dict,
        callbacks=list(callbacks),
    )


def own_optimizer(folder, callbacks, **arguments):
    parts = {"model": (model := Net()), "optimizers": (torch.optim.AdamW(model.parameters(), lr=5e-3), None)}
    return run(folder, callbacks, parts=parts, max_steps=2, **arguments)


def idle_interval(folder, callbacks, **arguments):
    trainer = short_run(folder, callbacks, **arguments)
    trainer.args.eval_steps = 10
    return trainer


def smaller(folder):
    return tf.BertForSequenceClassification(tf.AutoConfig.from_pretrained(folder, hidden_size=8))


def named_words():
    tokenizer = words()
    tokenizer.name_or_path = "words"
    return tokenizer


def drop_words(batch):
    ids = batch["input_ids"]
    return batch | {"input_ids": ids.masked_fill((ids > UNKNOWN) & (ids % 4 > 0), UNKNOWN)}


class RatesByLayer(tf.Trainer):
    def create_optimizer(self, *_):
        groups = [
            {"params": [weight], "lr": self.args.learning_rate * 0.9**depth}
            for depth, weight in enumerate(self.model.parameters(), start=1)
        ]
        self.optimizer = torch.optim.AdamW(groups)
        return self.optimizer


def several_classes(loss):
    class OwnLoss(tf.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return loss(model(inputs["input_ids"], inputs["attention_mask"]).logits, inputs["labels"])

    return partial(labelled(2, lambda ids: [ids[0] % 2.0, ids[1] % 2.0]), cls=OwnLoss)


quick = partial(run, max_steps=2)

# name: (the code it must get, some words of the finding, the scenario). These show before training too.
GENERAL = {
    "a collator that overwrites the prompt's mask": (
        "batch-mismatch",
        "copy of input_ids",
        collated_by(
            changing(
                lambda batch: batch | {"labels": batch["input_ids"].where(batch["attention_mask"] > 0, -100)}
            ),
            row=answered,
        ),
    ),
    "a collator that sorts only the inputs": (
        "batch-mismatch",
        "another row's label",
        collated_by(partial(by_length, with_labels=False), model=bert, row=classified),
    ),
    "a collator that gives all rows one class": (
        "batch-mismatch",
        "another row's label",
        collated_by(
            changing(lambda batch: batch | {"labels": batch["labels"] * 0}), model=bert, row=classified
        ),
    ),
    "a collator that rounds scores": (
        "batch-mismatch",
        "whole numbers",
        partial(
            labelled(1, lambda ids: ids[0] / 7),
            parts={"data_collator": changing(lambda batch: batch | {"labels": batch["labels"].floor()})},
        ),
    ),
    "a collator that repeats its first row": (
        "batch-mismatch",
        "same inputs",
        collated_by(lambda rows: tf.default_data_collator(rows[:1] * len(rows))),
    ),
    "a column for the loss": (
        "column-dropped",
        "'difficulty'",
        with_column("difficulty", len, cls=RowWeights),
    ),
    "a misspelt column": ("column-dropped", "'token_type_ids'", with_column("token_type_id", padded)),
    "a mask that no loss reads": (
        "column-dropped",
        "no effect on the loss",
        with_column("loss_mask", padded),
    ),
    "a column that the collator forgets": (
        "column-dropped",
        "pass it on",
        with_column(
            "token_type_ids",
            lambda _: padded([0, 1]),
            parts={"data_collator": changing(lambda batch: batch.pop("token_type_ids").any() and batch)},
        ),
    ),
    "unknown tokens": (
        "unexpected-inputs",
        "unknown token",
        partial(classifier, row=lambda ids: classified(ids[:1] + [UNKNOWN] * len(ids))),
    ),
    "a mask the wrong way round": (
        "unexpected-inputs",
        "attention_mask is 0",
        partial(classifier, row=lambda ids: classified(ids) | {"attention_mask": padded([0] * len(ids), 1)}),
    ),
    "the same text in each row": (
        "unexpected-inputs",
        "right column",
        partial(classifier, row=lambda ids: classified([7]) | {"labels": ids[0] % 2}),
    ),
    "pixels rescaled twice": (
        "unexpected-inputs",
        "255 twice",
        partial(pictures, scale=lambda x: imagenet(x / 255)),
    ),
    "pixels never rescaled": ("unexpected-inputs", "rescales", partial(pictures, scale=lambda x: x * 255)),
    "pixels not normalised": ("format-differs", "image_mean", partial(pictures, scale=abs, processor=True)),
    "most rows cut": (
        "rows-cut",
        "exactly 9 tokens",
        partial(
            classifier,
            row=lambda ids: classified(
                ids[: 7 if ids[0] % 8 else ids[1] % 4 + 1] + [9] * (7 - len(ids)) * bool(ids[0] % 8)
            ),
        ),
    ),
    "a collator that cuts the rows": (
        "rows-cut",
        "exactly 5 tokens",
        collated_by(changing(lambda batch: {name: part[:, :5].clone() for name, part in batch.items()})),
    ),
    "a collator that repeats one classified row": (
        "batch-mismatch",
        "same inputs",
        collated_by(
            lambda rows: tf.default_data_collator([classified([5, 6])] * len(rows)),
            model=bert,
            row=classified,
        ),
    ),
    "dialogues without the template": (
        "format-differs",
        "'w5 w6'",
        partial(short_run, row=lambda ids: answered([max(token, 7) for token in ids]), tokenizer=chatty),
    ),
    "rows without their class token": (
        "format-differs",
        "add_special_tokens=True",
        partial(pretrained, tokenizer=with_class_token, row=lambda ids: causal(ids) | {"labels": ids[0] % 2}),
    ),
    "the answer as a causal model's labels": (
        "labels-misfit",
        "Join the prompt",
        partial(short_run, row=lambda ids: causal([*ids, END], [*ids[::-1], END])),
    ),
    "a label for each word": (
        "labels-misfit",
        "word_ids",
        partial(tagger, row=partial(tagged, by_token=False)),
    ),
    "tags one place early": (
        "labels-misfit",
        "beside their tokens",
        partial(
            tagger, row=lambda ids: whole(ids) | {"labels": [*tagged(ids, by_token=True)["labels"][1:], -100]}
        ),
    ),
    "tags on the padding": (
        "padding-supervised",
        "are padding",
        partial(tagger, row=partial(tagged, by_token=True, pad=0)),
    ),
    "answers as positions of characters": (
        "labels-misfit",
        "char_to_token",
        partial(
            short_run,
            model=partial(bert, tf.BertForQuestionAnswering),
            row=lambda ids: question(ids, 0) | {"start_positions": ids[0], "end_positions": ids[0] + 9},
        ),
    ),
    "decoder inputs without their start": ("labels-misfit", "start token", decoding([])),
    "decoder inputs two behind": ("labels-misfit", "comes next", decoding([PAD], dropped=1)),
    "numbers taken for probabilities": (
        "labels-misfit",
        '"regression"',
        labelled(2, lambda ids: [ids[0] / 9, 1.0]),
    ),
    "class names in another order": (
        "labels-misfit",
        "wrong names",
        partial(named_classes, names=["good", "bad"]),
    ),
    "a head with too many outputs": ("head-mismatch", "num_labels=2", labelled(5, lambda ids: ids[0] % 2)),
    "a head with one output for two classes": (
        "head-mismatch",
        "regressor",
        labelled(1, lambda ids: ids[0] % 2.0),
    ),
    "one class in all rows": ("head-mismatch", "nothing to tell apart", labelled(2, lambda _: 1)),
    "prices as labels": ("head-mismatch", "Standardise", labelled(1, lambda ids: 1e3 * ids[0])),
    "a model built from a checkpoint's config": (
        "weights-not-loaded",
        "from_pretrained",
        partial(loaded, load=from_config, learning_rate=5e-5),
    ),
    "LoRA over new tokens": ("untrainable-tokens", "<a>", new_tokens),
    "eval_steps with no evaluation": ("setting-ignored", "eval_dataset", idle_interval),
    "epochs beside max_steps": ("setting-ignored", "overrides", partial(quick, num_train_epochs=5)),
    "a rate that the optimizer lacks": (
        "setting-ignored",
        "has 0.005",
        partial(own_optimizer, learning_rate=1e-4),
    ),
    "a best model that is never saved": (
        "setting-ignored",
        "only the last step",
        partial(run, max_steps=4, eval_steps=2, save_strategy="steps", load_best_model_at_end=True),
    ),
    "metrics that are never computed": (
        "setting-ignored",
        "never called",
        partial(quick, prediction_loss_only=True),
    ),
    "eval rows that are dropped": (
        "setting-ignored",
        "4 of 16",
        partial(quick, dataloader_drop_last=True, per_device_eval_batch_size=12),
    ),
    "beams without generation": (
        "setting-ignored",
        "predict_with_generate",
        partial(generating, generation_num_beams=4),
    ),
    "generations shorter than their targets": (
        "setting-ignored",
        "caps the scores",
        partial(generating, predict_with_generate=True, generation_max_length=6),
    ),
    "masked end tokens inside packed blocks": (
        "no-end-token",
        "pad token of its own",
        partial(
            short_run,
            tokenizer=partial(words, "</s>"),
            row=lambda ids: causal(([*ids, END] * 4)[:16], ([*ids, -100] * 4)[:16]),
        ),
    ),
    "a masked end token in rows of equal length": (
        "no-end-token",
        "pad token of its own",
        partial(
            short_run,
            tokenizer=partial(words, "</s>"),
            row=lambda ids: causal([*ids[:4], END], [*ids[:4], -100], pad=END),
        ),
    ),
}
GENERAL_TWINS = {
    "a collator that masks more": collated_by(
        changing(lambda batch: batch | {"labels": batch["labels"].index_fill(1, torch.arange(3), -100)})
    ),
    "a collator that sorts whole rows": collated_by(
        partial(by_length, with_labels=True), model=bert, row=classified
    ),
    "a collator that numbers the classes anew": collated_by(
        changing(lambda batch: batch | {"labels": 1 - batch["labels"]}), model=bert, row=classified
    ),
    "one example, to see that it can be learnt": partial(short_run, row=lambda _: whole([5, 6, 7])),
    "a column that is kept": with_column("difficulty", len, cls=RowWeights, remove_unused_columns=False),
    "an index beside a loss of one's own": with_column("idx", sum, cls=RowWeights),
    "a spare column beside the stock loss": with_column("year", sum),
    "a few unknown tokens": partial(classifier, row=lambda ids: classified([*ids, UNKNOWN])),
    "normalised pixels": partial(pictures, scale=imagenet, processor=True),
    "plain pixels for a model without a processor": partial(pictures, scale=abs),
    "a collator that drops words": collated_by(changing(drop_words), model=bert, row=classified),
    "codes of one length, from a named tokenizer": partial(
        classifier, tokenizer=named_words, row=lambda ids: classified([4 + token % 8 for token in ids[:4]])
    ),
    "names of classes as targets": partial(
        short_run,
        model=t5,
        tokenizer=named_words,
        row=lambda ids: whole(ids) | {"labels": [5 + ids[0] % 2, END]},
    ),
    "a smaller model from a borrowed config": partial(loaded, load=smaller, learning_rate=5e-5),
    "a rate for each layer": partial(classifier, cls=RatesByLayer, learning_rate=1e-3),
    "a few rows cut": partial(classifier, row=lambda ids: classified(ids[:10])),
    "rows of one length by nature": partial(classifier, row=lambda ids: classified(ids[:4])),
    "dialogues in the template": partial(short_run, row=lambda ids: answered([5, 6, *ids]), tokenizer=chatty),
    "plain text beside a template": partial(
        short_run, row=lambda ids: whole([max(token, 7) for token in ids]), tokenizer=chatty
    ),
    "rows with their class token": partial(pretrained, tokenizer=with_class_token, learning_rate=5e-5),
    "a label on each word's first token": partial(tagger, row=partial(tagged, by_token=True)),
    "decoder inputs with their start": decoding([PAD]),
    "several numbers to a row": labelled(2, lambda ids: [ids[0] / 9, 1.0], problem_type="regression"),
    "several classes to a row": labelled(2, lambda ids: [ids[0] % 2.0, ids[1] % 2.0]),
    "class names in the same order": partial(named_classes, names=["BAD", "GOOD"]),
    "a class that the first batches lack": partial(
        labelled(3, lambda ids: 2 if ids == texts(400)[-1] else ids[0] % 2),
        count=400,
        per_device_train_batch_size=8,
    ),
    "padded rows with an end token, in both splits": partial(
        short_run, parts={"eval_dataset": [whole(ids) for ids in texts(8, 1)]}
    ),
    "training from scratch": partial(classifier, learning_rate=5e-5),
    "training from scratch with a borrowed config": partial(loaded, load=from_config),
    "weights from a state dict": partial(loaded, load=trained_and_copied, learning_rate=5e-5),
    "LoRA that trains its new tokens": partial(new_tokens, modules_to_save=["embed_tokens", "lm_head"]),
    "LoRA beside new tokens that are not used": partial(new_tokens, used=()),
    "an optimizer with the arguments' rate": own_optimizer,
    "generations as long as their targets": partial(generating, predict_with_generate=True),
}


class Regressor(Net):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def forward(self, input_ids, labels):
        outputs = self.head(self.hidden(self.embed(input_ids).mean(dim=1)))[:, :1]
        return {"loss": self.loss(outputs, labels.float()), "logits": outputs}


def regressing(loss):
    return partial(quick, model=partial(Regressor, loss), eval_strategy="no")


class FewRows(tf.Trainer):
    def _get_train_sampler(self, *_):
        return [index % 12 for index in range(len(self.train_dataset))]


class SpareParts(Net):
    """A second tower that never runs, and a small head whose output goes unused."""

    def __init__(self):
        super().__init__()
        self.tower, self.spare = Net(), torch.nn.Linear(16, 2)

    def forward(self, input_ids, labels):
        self.spare(self.embed(input_ids))
        return super().forward(input_ids, labels)


def resumed(folder, callbacks, *, forget=False, **arguments):
    """The Trainer resumes whenever it is told to train."""
    scenario = partial(
        run, max_steps=50, save_strategy="steps", save_steps=40, eval_strategy="no", **arguments
    )
    scenario(folder, []).train()
    if forget:
        renamed = {"embed.weight": Net(seed=1).embed.weight.detach()}
        save_file(renamed, f"{folder}/checkpoint-40/model.safetensors")
    trainer = scenario(folder, callbacks, model=Resumable)
    trainer.train = partial(trainer.train, resume_from_checkpoint=f"{folder}/checkpoint-40")
    return trainer


class Resumable(Net):
    _keys_to_ignore_on_save = None  # Trainer reads this when a checkpoint lacks some weights.


def in_16_bits(dtype, **arguments):
    model = partial(llama, initializer_range=0.2)
    return partial(short_run, model=lambda: model().to(dtype), per_device_train_batch_size=4, **arguments)


def rare_rows(count=2000, seed=0):
    """One row in twenty has class 1, and nothing shows which."""
    rows, rng = classification_rows(count, seed).to_dict(), random.Random(seed)
    return Dataset.from_dict(rows | {"labels": [int(rng.random() < 0.05) for _ in range(count)]})


def curriculum(folder, callbacks, **arguments):
    rows = text_rows(480, counting=True).to_list() + text_rows(320).to_list()
    trainer = language_run(folder, [])
    sizes = {"max_steps": 100, "eval_steps": 25, "per_device_train_batch_size": 8, "learning_rate": 3e-3}
    args = training_arguments(folder, **sizes | arguments)
    return InOrder(trainer.model, args, None, rows, text_rows(32, 1), callbacks=list(callbacks))


skewed = partial(with_rows, max_steps=100, per_device_train_batch_size=16, eval_strategy="no")

# These show only in training.
GENERAL_IN_TRAINING = {
    "each batch twice": ("batch-mismatch", "get_worker_info", echoing(2)),
    "a sampler that keeps to a few rows": (
        "batch-mismatch",
        "only 12 different",
        partial(short_run, cls=FewRows, count=256, max_steps=4, per_device_train_batch_size=32),
    ),
    "squared errors that broadcast": ("loss-broadcast", "[8, 8]", regressing(functional.mse_loss)),
    "absolute errors that broadcast": (
        "loss-broadcast",
        "[8, 1]",
        regressing(lambda y, t: (y - t).abs().mean()),
    ),
    "weights that broadcast": (
        "loss-broadcast",
        "[8, 8]",
        with_column(
            "difficulty",
            lambda ids: [len(ids) / 8],
            cls=RowWeights,
            remove_unused_columns=False,
            per_device_train_batch_size=8,
        ),
    ),
    "a softmax over several classes to a row": (
        "head-mismatch",
        "classes compete",
        several_classes(functional.cross_entropy),
    ),
    "a layer that is never called": (
        "not-learning",
        "not known. The layers of these trainable weights never ran: tower.embed.weight",
        partial(
            with_rows, model=SpareParts, train=unrelated, learning_rate=1e-3, **LONG | {"eval_strategy": "no"}
        ),
    ),
    "smoothing that a loss leaves out": (
        "setting-ignored",
        "label_smoothing_factor",
        partial(classifier, cls=PlainLoss, label_smoothing_factor=0.1),
    ),
    "a checkpoint that train() is not told of": (
        "setting-ignored",
        "began at step 0",
        partial(quick, resume_from_checkpoint="checkpoint-4"),
    ),
    "a resume that loses the weights": ("resume-mismatch", "did not restore", partial(resumed, forget=True)),
    "a resume that loses the schedule": (
        "resume-mismatch",
        "starts over",
        partial(resumed, save_only_model=True),
    ),
    "updates that round away": (
        "weights-not-updating",
        "bfloat16",
        in_16_bits(torch.bfloat16, max_steps=18, learning_rate=2e-5),
    ),
    "weights in float16": ("non-finite", "They are float16", in_16_bits(torch.float16, optim="adamw_torch")),
    "only the majority class": (
        "constant-predictions",
        "majority class, 0",
        partial(skewed, train=rare_rows),
    ),
}
GENERAL_IN_TRAINING_TWINS = {
    "a sigmoid for each class": several_classes(functional.binary_cross_entropy_with_logits),
    "each batch once": echoing(1),
    "squared errors of equal shapes": regressing(lambda y, t: functional.mse_loss(y[:, 0], t)),
    "a loss over pairs of rows": regressing(lambda y, t: functional.mse_loss(y - y.T, t[:, None] - t)),
    "a resume that goes on": resumed,
    "bfloat16 at a rate that moves it": in_16_bits(torch.bfloat16, max_steps=18),
    "bfloat16 in its warm-up": in_16_bits(torch.bfloat16, max_steps=70, warmup_steps=35),
    "parts that are idle by design": partial(run, model=SpareParts, max_steps=18),
    "a rare class that is learnt": partial(skewed, train=skewed_rows),
    "a curriculum": curriculum,
}
