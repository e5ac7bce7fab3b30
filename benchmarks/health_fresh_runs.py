"""20 mistakes and 20 healthy runs on tiny models, written after the checks' thresholds were fixed.

health_detection.py --fresh runs them. Ten mistakes rebuild a public bug report under Trainer, and are
named for it. Each mistake's code was chosen before its first run, and is NO_CODE if none names its cause.
"""

import csv
import json
import random
from functools import cache, partial

import torch
import transformers as tf
import trl
from datasets import Dataset
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from sklearn.datasets import load_digits
from torch.nn import functional

NO_CODE = "(no code names this)"
BERT = "google/bert_uncased_L-2_H-128_A-2"
SMALL = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
CHATML = (
    "{% for turn in messages %}<s>{{ turn.role }}\n{{ turn.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def run(folder, callbacks, *, model, rows, held_out=None, cls=tf.Trainer, parts=None, seed=0, **settings):
    tf.set_seed(seed)
    kind = settings.pop("arguments", tf.TrainingArguments)
    plain = {"max_steps": 160, "per_device_train_batch_size": 16, "learning_rate": 3e-4, "logging_steps": 10}
    scored = (
        {"eval_strategy": "steps", "eval_steps": 0.25, "per_device_eval_batch_size": 64} if held_out else {}
    )
    quiet = {"report_to": "none", "use_cpu": True, "disable_tqdm": True, "bf16": False, "save_strategy": "no"}
    args = kind(output_dir=folder, seed=seed, **quiet | plain | scored | settings)
    data = {"train_dataset": rows, "eval_dataset": held_out}
    return cls(model=model(), args=args, callbacks=list(callbacks), **data, **parts or {})


def resuming(first, **changes):
    def scenario(folder, callbacks, seed):
        saving = {"save_strategy": "steps", "save_steps": 40, "max_steps": 60, "seed": seed}
        first(folder, [], **saving).train()
        trainer = first(folder, callbacks, **saving | changes)
        trainer.train = partial(trainer.train, resume_from_checkpoint=f"{folder}/checkpoint-40")
        return trainer

    return scenario


def accuracy(prediction):
    return {"accuracy": float((prediction.predictions.argmax(-1) == prediction.label_ids).mean())}


@cache
def wordpieces(**options):
    return tf.AutoTokenizer.from_pretrained(BERT, **options)


def bert(kind=tf.AutoModelForSequenceClassification, **config):
    model = kind.from_pretrained(BERT, **config)
    model.get_input_embeddings().requires_grad_(False)  # for speed
    return model


def encoded(examples, words=None):
    words = words or wordpieces()
    return [dict(words(*texts, truncation=True, max_length=64), labels=label) for *texts, label in examples]


def table(file):
    with open(file, encoding="utf-8-sig", newline="") as lines:
        return list(csv.reader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))[1:]


class OwnHead(torch.nn.Module):
    def __init__(self, twist=None):
        super().__init__()
        self.twist, self.body = twist, bert(tf.AutoModel)
        self.heads = torch.nn.ModuleList(torch.nn.Linear(128, size) for size in (2, 40))

    def forward(self, input_ids, attention_mask, token_type_ids, labels):
        if self.twist == "swap" or (self.twist == "swap in eval" and not self.training):
            attention_mask, token_type_ids = token_type_ids, attention_mask
        states = self.body(input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)[0]
        by_position = (
            states.reshape(-1, len(states), 128) if self.twist == "reshape" else states.transpose(0, 1)
        )
        logits = self.heads[0](by_position[0])
        if self.twist == "one logit":
            chance = (logits[:, 1] - logits[:, 0]).sigmoid()
            return {
                "loss": -(labels * chance.log() + (1 - labels) * (1 - chance).log()).mean(),
                "logits": logits,
            }
        return {"loss": functional.cross_entropy(logits, labels), "logits": logits}


class TwoLists(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.data = [rows, [row["labels"] for row in rows]]

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.data[0][index]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class OwnLoss(tf.Trainer):
    """Weights the classes, and distils where the batch has a teacher's logits."""

    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        teacher, outputs = inputs.pop("teacher_logits", None), model(**inputs)
        loss = functional.cross_entropy(outputs.logits, inputs["labels"], torch.tensor([4.0, 1.0]))
        loss = loss if teacher is None else loss + functional.mse_loss(outputs.logits, teacher)
        return (loss, outputs) if return_outputs else loss


class Contrastive(tf.Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        one, other = (functional.normalize(model(**inputs)[0][:, 0]) for _ in range(2))
        return functional.cross_entropy(20 * one @ other.T, torch.arange(len(one)))


def lora(model, **config):
    return lambda: get_peft_model(model(), LoraConfig(**config))


def from_prefixed_weights():
    model = tf.AutoModelForSequenceClassification.from_config(tf.AutoConfig.from_pretrained(BERT))
    model.load_state_dict(
        {f"module.{name}": part for name, part in bert().state_dict().items()}, strict=False
    )
    return model


def linear_probe():
    (model := bert()).bert.requires_grad_(False)
    return model


def encoder_runs(glue_dir):
    reviews, dev = (
        [(text, int(label)) for text, label in table(glue_dir / f"SST-2/{part}.tsv")]
        for part in ("train", "dev")
    )
    reviews, dev = reviews[30_000:32_600], dev[500:756]
    scores = [(row[7], row[8], float(row[9])) for row in table(glue_dir / "STS-B/train.tsv")[:1400]]
    rows, words = encoded(reviews), {"processing_class": wordpieces()}
    plain = partial(run, model=bert, rows=rows, parts=words)
    scored, short = (
        partial(plain, held_out=encoded(dev), parts=words | {"compute_metrics": accuracy}),
        partial(plain, max_steps=20),
    )
    leaked = [encoded([(f"{label} {text}", label) for text, label in part]) for part in (reviews, dev)]
    columns = [row | {"labels": [float(row["labels"])]} for row in rows]
    shouted = encoded([(text.title(), label) for text, label in reviews], wordpieces(do_lower_case=False))
    taught = Dataset.from_list(
        [row | {"teacher_logits": [1.0 - row["labels"], row["labels"] + 0.0]} for row in rows]
    )
    unlabelled = [{"input_ids": row["input_ids"]} for row in rows]
    skewed = [row for index, row in enumerate(rows) if row["labels"] or index % 4 == 0]
    by_length = (
        {"train_sampling_strategy": "group_by_length"}
        if hasattr(tf.TrainingArguments, "train_sampling_strategy")
        else {"group_by_length": True}
    )

    def tags(row):
        pieces = wordpieces().convert_ids_to_tokens(row["input_ids"])
        return row | {
            "labels": [-100 if piece.startswith(("#", "[")) else int(len(piece) > 5) for piece in pieces]
        }

    yield (
        "allennlp 2145: mask and token types swapped",
        NO_CODE,
        partial(scored, model=partial(OwnHead, "swap")),
    )
    yield (
        "leemengtaiwan.github.io 9: swapped in evaluation only",
        "eval-mismatch",
        partial(scored, model=partial(OwnHead, "swap in eval")),
    )
    yield (
        "transformers 4406: reshape for transpose",
        NO_CODE,
        partial(scored, model=partial(OwnHead, "reshape")),
    )
    yield "DexiNed 98: __len__ is always 2", NO_CODE, partial(scored, rows=TwoLists(rows))
    yield (
        "self-attention-HAR 4: the label is in the input",
        "label-leak",
        partial(scored, rows=leaked[0], held_out=leaked[1]),
    )
    yield (
        "UML 4: labels of shape (1,)",
        "loss-broadcast",
        partial(short, model=partial(OwnHead, "one logit"), rows=columns),
    )
    yield (
        "speechbrain 1410: a rate too high for the encoder",
        "not-learning",
        partial(scored, learning_rate=2e-2),
    )
    yield (
        "an unsplit stream in two workers",
        "batch-mismatch",
        partial(short, rows=Stream(rows), dataloader_num_workers=2),
    )
    yield "a teacher's logits dropped", "column-dropped", partial(short, rows=taught, cls=OwnLoss)
    yield "capitals for an uncased vocabulary", "unexpected-inputs", partial(short, rows=shouted)
    yield "three outputs for two classes", "head-mismatch", partial(short, model=partial(bert, num_labels=3))
    yield (
        "a state dict with a prefix",
        "weights-not-loaded",
        partial(short, model=from_prefixed_weights, learning_rate=3e-5),
    )
    yield "a new rate on a resume", "setting-ignored", resuming(plain, learning_rate=1e-5)
    yield (
        "LoRA at a rate of 2e-6",
        "not-learning",
        partial(scored, model=lora(bert, task_type="SEQ_CLS"), learning_rate=2e-6),
    )
    yield (
        "SST-2 with warm-up and a cosine",
        None,
        partial(scored, warmup_steps=16, lr_scheduler_type="cosine"),
    )
    yield "STS-B", None, partial(plain, model=partial(bert, num_labels=1), rows=encoded(scores), max_steps=80)
    yield "class weights on skewed labels", None, partial(scored, rows=skewed, cls=OwnLoss)
    yield "distillation", None, partial(short, rows=taught, cls=OwnLoss, remove_unused_columns=False)
    yield "a linear probe", None, partial(scored, model=linear_probe, learning_rate=3e-3)
    yield (
        "LoRA for a classifier",
        None,
        partial(scored, model=lora(bert, task_type="SEQ_CLS"), learning_rate=2e-3),
    )
    yield "a second head that waits for its task", None, partial(scored, model=OwnHead)
    yield "rows grouped by length", None, partial(short, **by_length)
    yield (
        "a stream with accumulation",
        None,
        partial(
            short,
            rows=Dataset.from_list(rows).to_iterable_dataset(),
            model=OwnHead,
            gradient_accumulation_steps=2,
        ),
    )
    yield "a resume", None, resuming(plain)
    yield (
        "contrastive sentences",
        None,
        partial(plain, model=partial(bert, tf.AutoModel), rows=unlabelled, cls=Contrastive, max_steps=40),
    )
    yield (
        "tags",
        None,
        partial(
            short,
            model=partial(bert, tf.AutoModelForTokenClassification),
            rows=[*map(tags, rows)],
            parts={"data_collator": tf.DataCollatorForTokenClassification(wordpieces())},
        ),
    )
    yield (
        "masked words",
        None,
        partial(
            short,
            model=partial(bert, tf.AutoModelForMaskedLM),
            rows=unlabelled,
            parts={"data_collator": tf.DataCollatorForLanguageModeling(wordpieces())},
        ),
    )


def byte_pairs(texts, **options):
    base = tf.AutoTokenizer.from_pretrained("FacebookAI/roberta-base")
    words = base.train_new_from_iterator([texts], 1000, show_progress=False).backend_tokenizer
    words.post_processor = None
    special = {f"{name}_token": getattr(base, f"{name}_token") for name in ("bos", "eos", "pad", "mask")}
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=words, model_input_names=["input_ids", "attention_mask"], **special, **options
    )


def generation_runs(exchanges):
    texts = [text for pair in exchanges for text in pair]
    words, chatting = byte_pairs(texts), byte_pairs(texts, chat_template=CHATML)
    ids = {f"{name}_token_id": getattr(words, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    end = [words.eos_token_id]

    def qwen():
        return tf.Qwen2ForCausalLM(tf.Qwen2Config(vocab_size=1000, num_key_value_heads=2, **SMALL, **ids))

    def bart():
        sizes = {
            f"{side}_{name}": size
            for side in ("encoder", "decoder")
            for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 96))
        }
        return tf.BartForConditionalGeneration(tf.BartConfig(vocab_size=1000, d_model=48, **sizes, **ids))

    def masked(question, answer, *, search=False, early=0):
        prompt = words.encode(f"User: {question}\nAssistant:")
        tokens = prompt + words.encode(f" {answer}") + end
        alone = words.encode(answer) + end  # Without its space, the first word is another token.
        start = len(prompt) - early if not search or tokens[-len(alone) :] == alone else len(tokens)
        return {"input_ids": tokens, "labels": [-100] * start + tokens[start:]}

    padding = {"data_collator": tf.DataCollatorForSeq2Seq(words), "processing_class": words}
    causal = partial(run, model=qwen, parts=padding, learning_rate=3e-3, max_steps=30)
    pairs = [
        {"input_ids": words.encode(one) + end, "labels": words.encode(other) + end}
        for one, other in exchanges
    ]
    copies = [
        {
            "input_ids": row["input_ids"],
            "labels": (target := (row["labels"] * 16)[:15] + end),
            "decoder_input_ids": target,
        }
        for row in pairs
    ]
    stream = [token for text in texts for token in words.encode(text) + end]
    blocks = [{"input_ids": stream[start : start + 32]} for start in range(0, len(stream) - 32, 32)]
    turns = [
        ({"role": "user", "content": one}, {"role": "assistant", "content": other})
        for one, other in exchanges
    ]
    chats = Dataset.from_list([{"messages": list(pair)} for pair in turns])
    preferred = [
        {"prompt": [one], "chosen": [other], "rejected": [other | {"content": "No."}]}
        for one, other in turns[:400]
    ]
    tuned = partial(causal, parts={"processing_class": chatting}, gradient_checkpointing=False)
    answers = [masked(*pair) for pair in exchanges]
    tf.set_seed(0)
    reference = qwen()

    def collating(**options):
        return {"data_collator": tf.DataCollatorForLanguageModeling(words, **options)}

    def prompt_tuned():
        return get_peft_model(qwen(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4))

    yield (
        "bart-base-jax 6: decoder inputs equal the labels",
        "label-leak",
        partial(causal, model=bart, rows=copies, parts={"processing_class": words}),
    )
    yield (
        "Automodel 2061: the answer is searched for, tokenized alone",
        "targets-lost",
        partial(causal, rows=[masked(*pair, search=True) for pair in exchanges]),
    )
    yield (
        "trl 2172: the mask ends inside the speaker's name",
        NO_CODE,
        partial(causal, rows=[masked(*pair, early=2) for pair in exchanges]),
    )
    yield "mlm left on for a causal model", "labels-misfit", partial(causal, rows=blocks, parts=collating())
    yield (
        "pretraining on blocks",
        None,
        partial(causal, rows=blocks[64:], held_out=blocks[:64], parts=collating(mlm=False), max_steps=160),
    )
    yield "prompt tuning", None, partial(causal, model=prompt_tuned, rows=answers)
    yield "SFT on chats", None, partial(tuned, rows=chats, cls=trl.SFTTrainer, arguments=trl.SFTConfig)
    yield (
        "DPO",
        None,
        partial(
            tuned,
            rows=Dataset.from_list(preferred),
            cls=trl.DPOTrainer,
            arguments=trl.DPOConfig,
            parts={"processing_class": chatting, "ref_model": reference},
            learning_rate=1e-4,
        ),
    )
    yield (
        "BART from scratch",
        None,
        partial(causal, model=bart, rows=pairs[64:], held_out=pairs[:64], max_steps=60),
    )


def media_runs():
    pixels, digits = load_digits(return_X_y=True)
    pictures = [
        {"pixel_values": torch.tensor(each / 8 - 1).float().view(1, 8, 8), "labels": int(digit)}
        for each, digit in zip(pixels, digits, strict=True)
    ]
    random.Random(0).shuffle(pictures)

    def convnext():
        return tf.ConvNextForImageClassification(
            tf.ConvNextConfig(
                num_channels=1, patch_size=2, num_stages=1, hidden_sizes=[24], depths=[1], num_labels=10
            )
        )

    def wav2vec2():
        front = {"conv_dim": (16, 16), "conv_stride": (5, 4), "conv_kernel": (10, 4), "mask_time_prob": 0.0}
        return tf.Wav2Vec2ForSequenceClassification(
            tf.Wav2Vec2Config(num_conv_pos_embeddings=16, **front, **SMALL)
        )

    def tones(scale):
        time = torch.arange(800.0)
        return [
            {"input_values": scale * (time * (0.1 + 0.2 * (index % 2)) + index).sin(), "labels": index % 2}
            for index in range(320)
        ]

    def scenario(model, rows, **settings):
        return partial(run, model=model, rows=rows, learning_rate=3e-3, **settings)

    scores = {"compute_metrics": accuracy}
    yield "sound as 16-bit integers", "unexpected-inputs", scenario(wav2vec2, tones(20_000), max_steps=20)
    yield (
        "eval pictures on another scale",
        "eval-mismatch",
        scenario(
            convnext,
            pictures[256:],
            held_out=[row | {"pixel_values": (row["pixel_values"] + 1) / 510} for row in pictures[:256]],
            parts=scores,
        ),
    )
    yield "tones", None, scenario(wav2vec2, tones(1), max_steps=40)
    yield "digits", None, scenario(convnext, pictures[256:], held_out=pictures[:256], parts=scores)


def all_runs(glue_dir, dialogues):
    """Yield each run's name, the code that it must get or None, and its scenario."""
    lines = dialogues.read_text(encoding="utf-8").splitlines()[1200:2400]
    chats = (json.loads(line)["messages"] for line in lines)
    exchanges = [(turns[2]["content"], turns[3]["content"]) for turns in chats if len(turns) > 3]
    yield from encoder_runs(glue_dir)
    yield from generation_runs([each for each in exchanges if len("".join(each)) < 140])
    yield from media_runs()
