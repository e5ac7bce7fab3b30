"""Mistakes and healthy runs on real data, written after the checks' thresholds were fixed.

health_detection.py --fresh runs them. None of these models was used to set a threshold. To run on a CPU,
each keeps only its first two layers, and a mistake in the set-up gets a single step.
"""

import csv
import json
import random
from functools import cache, partial

import transformers as tf
from datasets import Dataset
from peft import LoraConfig, get_peft_model

GPT2, SMOL, T5 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
ROBERTA, MINILM = "FacebookAI/roberta-base", "sentence-transformers/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased"
FIXED = {"padding": "max_length", "truncation": True, "max_length": 32}
LONG = {
    "max_steps": 180,
    "per_device_train_batch_size": 8,
    "optim": "adamw_torch_fused",
    "learning_rate": 1e-4,
}
SCORED = {"eval_strategy": "steps", "eval_steps": 60, "logging_steps": 20}


@cache
def tokenizer(name, **options):
    return tf.AutoTokenizer.from_pretrained(name, **options)


def trainer(
    folder,
    callbacks,
    kind,
    name,
    rows,
    *,
    words=None,
    collator=None,
    held_out=None,
    change=None,
    metrics=None,
    config=None,
    **arguments,
):
    tf.set_seed(arguments["seed"])
    model = kind.from_pretrained(name, num_hidden_layers=2, **config or {}).float()
    model.get_input_embeddings().weight.requires_grad = False
    words = words or tokenizer(name)
    defaults = {"max_steps": 1, "per_device_train_batch_size": 16, "optim": "sgd", "save_strategy": "no"}
    args = tf.TrainingArguments(
        folder, report_to="none", use_cpu=True, disable_tqdm=True, **defaults | arguments
    )
    model = change(model) if change else model
    parts = {"processing_class": words, "compute_metrics": metrics, "callbacks": callbacks}
    return tf.Trainer(model, args, collator, rows, held_out, **parts)


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def lora(**config):
    return lambda model: get_peft_model(model, LoraConfig(**config))


def table(file):
    with open(file, encoding="utf-8-sig", newline="") as lines:
        return list(csv.reader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))[1:]


def generation_runs(exchanges):
    def causal(name, rows, **options):
        return partial(trainer, kind=tf.AutoModelForCausalLM, name=name, rows=rows, **options)

    def seq2seq(rows, **options):
        return partial(trainer, kind=tf.AutoModelForSeq2SeqLM, name=T5, rows=rows, **options)

    gpt2, smol, t5 = tokenizer(GPT2, pad_token="<|endoftext|>"), tokenizer(SMOL), tokenizer(T5)
    left = tokenizer(GPT2, pad_token="<|endoftext|>", padding_side="left")
    texts = [f"{question}\n{answer}" for question, answer in exchanges]
    ended = [gpt2(text + gpt2.eos_token)["input_ids"] for text in texts]
    copied = [{"input_ids": ids, "labels": ids} for ids in ended]
    keeping, masking = tf.DataCollatorForSeq2Seq(gpt2), tf.DataCollatorForLanguageModeling(gpt2, mlm=False)
    stream = [token for ids in ended for token in ids]
    blocks = [{"input_ids": stream[start : start + 24]} for start in range(0, len(stream) - 24, 24)]

    def fixed(words, *, hide_padding, mask=True):
        rows = [dict(words(text + words.eos_token, **FIXED)) for text in texts]
        for row in rows:
            pairs = zip(
                row["input_ids"], row["attention_mask"] if mask else row.pop("attention_mask"), strict=True
            )
            row["labels"] = [token if real or not hide_padding else -100 for token, real in pairs]
        return rows

    def answers(limit):
        prompts = [len(gpt2(question + "\n")["input_ids"]) for question, _ in exchanges]
        return [
            {"input_ids": ids[:limit], "labels": ([-100] * size + ids[size:])[:limit]}
            for ids, size in zip(ended, prompts, strict=True)
        ]

    def chats(extra=""):
        turns = (
            [
                {"role": "system", "content": "Chat."},
                {"role": "user", "content": one},
                {"role": "assistant", "content": other},
            ]
            for one, other in exchanges
        )
        rows = (smol(extra + smol.apply_chat_template(each, tokenize=False))["input_ids"] for each in turns)
        return [{"input_ids": ids, "labels": ids} for ids in rows]

    def pairs(suffix="", **options):
        return [
            dict(t5(one), labels=t5(text_target=other + suffix, **options)["input_ids"])
            for one, other in exchanges
        ]

    on_gpt2, plain = partial(causal, GPT2, words=gpt2), tf.default_data_collator
    on_smol = partial(causal, SMOL, collator=tf.DataCollatorForSeq2Seq(smol), per_device_train_batch_size=8)
    on_t5 = partial(seq2seq, collator=tf.DataCollatorForSeq2Seq(t5))
    shifted = [{"input_ids": ids[:-1], "labels": ids[1:]} for ids in ended]
    # Backwards, so that these are no training texts.
    many = [{"input_ids": stream[::-1][start : start + 1024]} for start in range(100)] * 40
    scored = {"collator": masking, "held_out": many, "metrics": accuracy}
    yield "GPT-2, nanoGPT's labels", "labels-shifted", on_gpt2(shifted, collator=keeping)
    yield (
        "GPT-2, labels copied from padded ids",
        "padding-supervised",
        on_gpt2(fixed(gpt2, hide_padding=False), collator=plain),
    )
    yield (
        "GPT-2, plain texts",
        "no-end-token",
        on_gpt2([dict(gpt2(text)) for text in texts], collator=masking),
    )
    yield "GPT-2, pad = eos", "no-end-token", on_gpt2([{"input_ids": ids} for ids in ended], collator=masking)
    yield "GPT-2, answers truncated", "targets-lost", on_gpt2(answers(8), collator=keeping)
    yield (
        "GPT-2, left padding, mask dropped",
        "missing-attention-mask",
        on_gpt2(fixed(left, hide_padding=True, mask=False), collator=plain),
    )
    yield "GPT-2, accuracy over all logits", "eval-memory", on_gpt2(blocks, **scored)
    yield "SmolLM2, start token prepended", "special-tokens-doubled", on_smol(chats(smol.bos_token))
    yield (
        "SmolLM2, perplexity maximised",
        "best-metric-reversed",
        on_smol(chats(), metric_for_best_model="perplexity"),
    )
    yield "T5, targets padded by the tokenizer", "padding-supervised", on_t5(pairs(**FIXED))
    yield "T5, targets without special tokens", "no-end-token", on_t5(pairs(add_special_tokens=False))
    yield "T5, </s> written out", "special-tokens-doubled", on_t5(pairs("</s>"))
    yield "GPT-2, whole texts", None, on_gpt2(copied, collator=keeping)
    yield "GPT-2, packed blocks", None, on_gpt2(blocks, collator=masking)
    yield "GPT-2, answers only", None, on_gpt2(answers(64), collator=keeping)
    yield (
        "GPT-2, right padding, no mask",
        None,
        on_gpt2(fixed(gpt2, hide_padding=True, mask=False), collator=plain),
    )
    yield "GPT-2, left padding", None, on_gpt2(fixed(left, hide_padding=True), collator=plain)
    yield (
        "GPT-2, metrics by the batch",
        None,
        on_gpt2(blocks, **scored | {"metrics": lambda _, compute_result: {}}, batch_eval_metrics=True),
    )
    yield "SmolLM2, chat template", None, on_smol(chats())
    yield (
        "SmolLM2, LoRA and accumulation",
        None,
        on_smol(chats(), change=lora(task_type="CAUSAL_LM"), gradient_accumulation_steps=2),
    )
    yield "T5, collator pads", None, on_t5(pairs())
    yield (
        "T5, label smoothing",
        None,
        on_t5(
            pairs(),
            label_smoothing_factor=0.1,
            collator=tf.DataCollatorForSeq2Seq(
                t5,
                tf.T5ForConditionalGeneration(tf.T5Config(num_layers=0, d_model=8, decoder_start_token_id=0)),
            ),
        ),
    )


def encoder_runs(glue_dir):
    def classifier(name, rows, **options):
        return partial(trainer, kind=tf.AutoModelForSequenceClassification, name=name, rows=rows, **options)

    def encoded(name, examples, **options):
        options = {"truncation": True, "max_length": 24} | options
        return [dict(tokenizer(name)(*texts, **options), labels=label) for *texts, label in examples]

    reviews, dev = (
        [(text, int(label)) for text, label in table(glue_dir / f"SST-2/{part}.tsv")]
        for part in ("train", "dev")
    )
    reviews, dev, few = reviews[20_000:21_500], dev[300:428], reviews[:64]
    scores = [(row[7], row[8], float(row[9])) for row in table(glue_dir / "STS-B/train.tsv")[:1500]]
    no_mask = {"collator": tf.default_data_collator}
    padded = encoded(ROBERTA, few, padding="max_length")
    bare = [{"input_ids": row["input_ids"], "labels": row["labels"]} for row in padded]
    target = {"target_modules": ["q_lin", "v_lin"]}
    masked = [dict(tokenizer(DISTILBERT)(text)) for text, _ in few]
    yield "RoBERTa, ids only", "missing-attention-mask", classifier(ROBERTA, bare, **no_mask)
    yield (
        "RoBERTa, BERT's tokenizer",
        "tokenizer-mismatch",
        classifier(ROBERTA, encoded(DISTILBERT, few), words=tokenizer(DISTILBERT)),
    )
    yield "RoBERTa, 500 warm-up steps", "warmup-too-long", classifier(ROBERTA, padded, warmup_steps=500)
    yield (
        "DistilBERT, LoRA without a task",
        "frozen-head",
        classifier(DISTILBERT, encoded(DISTILBERT, few), change=lora(**target)),
    )
    yield (
        "DistilBERT, [CLS] written out",
        "special-tokens-doubled",
        classifier(DISTILBERT, encoded(DISTILBERT, [(f"[CLS] {text}", label) for text, label in few])),
    )
    yield (
        "DistilBERT, wrong label_names",
        "no-eval-loss",
        classifier(
            DISTILBERT, encoded(DISTILBERT, few), held_out=encoded(DISTILBERT, dev), label_names=["label"]
        ),
    )
    yield "RoBERTa, padded with a mask", None, classifier(ROBERTA, padded, **no_mask)
    yield (
        "RoBERTa, sentence pairs",
        None,
        classifier(ROBERTA, encoded(ROBERTA, scores[:64]), config={"num_labels": 1}),
    )
    yield (
        "MiniLM, DistilBERT's equal tokenizer",
        None,
        classifier(MINILM, encoded(DISTILBERT, few), words=tokenizer(DISTILBERT)),
    )
    yield (
        "DistilBERT, LoRA with a task",
        None,
        classifier(DISTILBERT, encoded(DISTILBERT, few), change=lora(task_type="SEQ_CLS", **target)),
    )
    yield (
        "DistilBERT, best F1",
        None,
        classifier(DISTILBERT, encoded(DISTILBERT, few), metric_for_best_model="f1"),
    )
    yield (
        "DistilBERT, masked words",
        None,
        partial(
            trainer,
            kind=tf.AutoModelForMaskedLM,
            name=DISTILBERT,
            rows=masked,
            collator=tf.DataCollatorForLanguageModeling(tokenizer(DISTILBERT)),
        ),
    )

    def long(examples, held_out=dev, **options):
        parts = {"held_out": encoded(MINILM, held_out), "metrics": accuracy} | LONG | SCORED | options
        return classifier(MINILM, encoded(MINILM, examples), **parts)

    def streamed(examples):
        return classifier(
            MINILM, Dataset.from_list(encoded(MINILM, examples)).to_iterable_dataset(), max_steps=12
        )

    labels = random.Random(0).sample([label for _, label in reviews], len(reviews))
    apart = [(text, label) for (text, _), label in zip(reviews, labels, strict=True)]
    skewed = [each for index, each in enumerate(reviews) if each[1] or index % 6 == 0]
    yield "MiniLM, sorted stream", "sorted-data", streamed(sorted(reviews[:192], key=lambda each: each[1]))
    yield "MiniLM, shuffled stream", None, streamed(reviews[:192])
    yield "long: MiniLM, rate 2e-7", "not-learning", long(reviews, learning_rate=2e-7)
    yield "long: MiniLM, rate 5e-3", "not-learning", long(reviews, learning_rate=5e-3)
    yield "long: MiniLM, labels shuffled apart", "not-learning", long(apart)
    yield (
        "long: MiniLM, eval labels swapped",
        "eval-mismatch",
        long(reviews, [(text, 1 - label) for text, label in dev]),
    )
    yield "long: MiniLM, SST-2", None, long(reviews)
    yield (
        "long: MiniLM, one label in eight",
        None,
        long(skewed, [each for index, each in enumerate(dev) if each[1] or index % 6 == 0]),
    )
    yield (
        "long: MiniLM, STS-B",
        None,
        classifier(MINILM, encoded(MINILM, scores), config={"num_labels": 1}, **LONG),
    )


def all_runs(glue_dir, dialogues):
    """Yield each run's name, the code that it must get or None, and its scenario."""
    chats = (
        json.loads(line)["messages"] for line in dialogues.read_text(encoding="utf-8").splitlines()[500:1200]
    )
    exchanges = [(turns[2]["content"], turns[3]["content"]) for turns in chats if len(turns) > 3]
    yield from generation_runs([each for each in exchanges if len("".join(each)) < 90][:96])
    yield from encoder_runs(glue_dir)
