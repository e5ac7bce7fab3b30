"""The share of the training time that recommended_callbacks() take, apart from the extra evaluation.

    python benchmarks/callback_cost.py --glue_dir GLUE --dialogues train.jsonl

Whole runs are too noisy to compare, so the callbacks' events, the hooks that deliver them, each look at a
batch and the guard's part of the collator are timed inside one run. The stock TensorBoardCallback runs beside
them. There is no evaluation, so TrainMetricsCallback never scores its sample.
Start-up counts: the scans of the whole training set and the early probes weigh more here than in a long run.
"""

import argparse
import csv
import json
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from functools import wraps
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    DataCollatorWithPadding,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.integrations import TensorBoardCallback

from hf_trainkit import LossTermsCallback, recommended_callbacks
from hf_trainkit._health.monitor import Monitor
from hf_trainkit._length.collator import GuardedCollator
from hf_trainkit._rows.loop import Loop
from hf_trainkit._trainer.hooks import Hooks

STOCK = "TensorBoardCallback"
HOOKED = [
    "_maybe_log_save_evaluate",
    "compute_loss",
    "get_batch_samples",
    "get_train_dataloader",
    "log",
    "training_step",
]
OWN_EVENTS = ["_on_loader", "_on_batches", "_loss_watcher", "_before_logging", "_training_logs"]
EVENTS = [name for name in vars(TrainerCallback) if name.startswith("on_")]


class Stopwatch:
    """Charges time to the innermost timed call only."""

    def __init__(self):
        self.seconds, self._accounts, self._since = Counter(), [("training", "")], time.perf_counter()

    def book(self):
        now = time.perf_counter()
        self.seconds[self._accounts[-1]] += now - self._since
        self._since = now

    def timing(self, owner, method, account):
        original = getattr(owner, method)

        @wraps(original)
        def timed(*args, **kwargs):
            self.book()
            self._accounts.append((account, method))
            try:
                return original(*args, **kwargs)
            finally:
                self.book()
                self._accounts.pop()

        return patch.object(owner, method, timed)

    def total(self, account):
        return sum(seconds for (name, _), seconds in self.seconds.items() if name == account)


def bert_tiny(glue_dir):
    name = "google/bert_uncased_L-2_H-128_A-2"
    tokenizer = AutoTokenizer.from_pretrained(name)

    def rows(split):
        with open(glue_dir / "SST-2" / f"{split}.tsv", encoding="utf-8-sig", newline="") as file:
            table = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
        tokens = tokenizer([row["sentence"] for row in table])
        return Dataset.from_dict({**tokens, "labels": [int(row["label"]) for row in table]})

    model = AutoModelForSequenceClassification.from_pretrained(name)
    return model, DataCollatorWithPadding(tokenizer), rows("train")


def distilgpt2(dialogues):
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    lines = dialogues.read_text(encoding="utf-8").splitlines()
    texts = ["\n".join(turn["content"] for turn in json.loads(line)["messages"]) for line in lines]
    rows = Dataset.from_dict({**tokenizer(texts, truncation=True, max_length=128)})
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return model, collator, rows


def measure(title, parts, **arguments):
    model, collator, train = parts
    callbacks = {type(each).__name__: each for each in [*recommended_callbacks(), TensorBoardCallback()]}
    watch = Stopwatch()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as patches:
        for account, callback in callbacks.items():
            for event in EVENTS + OWN_EVENTS * (account != STOCK):
                patches.enter_context(watch.timing(callback, event, account))
        patches.enter_context(watch.timing(Hooks, "_call", "hooks"))
        for method in filter(vars(Trainer).get, [*HOOKED, "_inner_training_loop", "_run_epoch"]):
            patches.enter_context(watch.timing(Trainer, method, "training"))
        patches.enter_context(watch.timing(LossTermsCallback, "_see", "LossTermsCallback"))
        patches.enter_context(watch.timing(Loop, "see", "RecommendedRowLossCallback"))
        patches.enter_context(watch.timing(Monitor, "see_batch", "TrainingHealthCallback"))
        patches.enter_context(watch.timing(GuardedCollator, "__call__", "SequenceLengthGuardCallback"))
        patches.enter_context(watch.timing(type(collator), "__call__", "training"))
        quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
        args = TrainingArguments(folder, logging_steps=10, use_cpu=True, **quiet, **arguments)
        trainer = Trainer(
            model,
            args,
            collator,
            train_dataset=train,
            callbacks=list(callbacks.values()),
        )
        trainer.remove_callback(PrinterCallback)
        watch.book()
        del watch.seconds["training", ""]
        trainer.train()
        watch.book()

    training = watch.total("training")
    print(f"\n{title}: {args.max_steps} steps of {args.train_batch_size} rows, {training:.1f} s of training")
    for account in ["hooks", *callbacks]:
        seconds = watch.total(account)
        once = watch.seconds[account, "on_train_begin"] + watch.seconds[account, "on_train_end"]
        print(f"  {account:<30}{seconds / training:7.2%}  {seconds:.3f} s, {once:.3f} at the start and end")
    ours = sum(map(watch.total, {"hooks", *callbacks} - {STOCK}))
    print(f"  {'recommended_callbacks()':<30}{ours / training:7.2%}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--glue_dir", type=Path, required=True, help="the folder that holds SST-2/train.tsv")
    parser.add_argument("--dialogues", type=Path, required=True, help="JSON Lines with a messages column")
    parser.add_argument("--bert_steps", type=int, default=300)
    parser.add_argument("--gpt2_steps", type=int, default=20)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} CPU threads, logging_steps=10")
    bert = {"max_steps": options.bert_steps, "per_device_train_batch_size": 32}
    measure("BERT-Tiny on SST-2", bert_tiny(options.glue_dir), **bert)
    gpt2 = {"max_steps": options.gpt2_steps, "per_device_train_batch_size": 2}
    measure("distilgpt2 on dialogues", distilgpt2(options.dialogues), **gpt2)


if __name__ == "__main__":
    main()
