"""Training time and peak memory on a CPU, with PaddingFreeCallback and with its peers.

    python benchmarks/training_speed.py dialogues DIALOGUES.jsonl [--model NAME] [--batch 8]
    python benchmarks/training_speed.py sentences GLUE/SST-2/train.tsv
    python benchmarks/training_speed.py unpadded GLUE/SST-2/train.tsv

Every contender trains in float32, in a process of its own. `unpadded` has nothing to skip, and times the
callback's own work inside one run.
"""

import argparse
import csv
import functools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import contest
import torch
from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    set_seed,
)

from hf_trainkit import encode_dialogues, read_chats, setup_dialogue
from hf_trainkit._fast.cpu_kernels import multiply
from hf_trainkit._trainer.hooks import Hooks

SENTENCE_STEPS, UNPADDED_WIDTH = 12, 16


def dialogues(options):
    """Four batches: as many neighbours as a batch holds, at each of four quantiles of length."""
    name = options.model or "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    setup_dialogue(model, tokenizer)
    rows = encode_dialogues(read_chats(options.data).select(range(800)), tokenizer, max_length=512)
    lengths = [len(ids) for ids in rows["input_ids"]]
    order, batch = sorted(range(len(rows)), key=lengths.__getitem__), options.batch or 8
    starts = [len(order) * eighth // 8 - batch // 2 for eighth in (1, 3, 5, 7)]
    picked = [index for start in starts for index in order[start : start + batch]]
    return contest.Workload(model, tokenizer, rows.select(picked), batch)


def sentences(options):
    name, batch = options.model or "distilbert/distilbert-base-uncased", options.batch or 32
    model = AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    with open(options.data, encoding="utf-8", newline="") as file:
        table = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    rows = Dataset.from_list(table).shuffle(seed=0).select(range(SENTENCE_STEPS * batch))
    cut = {"max_length": UNPADDED_WIDTH, "truncation": True} if options.workload == "unpadded" else {}
    rows = rows.map(
        lambda row: {
            **tokenizer(row["sentence"] * (UNPADDED_WIDTH if cut else 1), **cut),
            "labels": int(row["label"]),
        },
        remove_columns=rows.column_names,
    )
    return contest.Workload(model, tokenizer, rows, batch)


def load(options):
    set_seed(0)
    return (dialogues if options.workload == "dialogues" else sentences)(options)


def contend(contender, options):
    return contest.contend(contender, load(options), cuda=False, passes=options.passes)


def describe(options):
    workload = load(options)
    tokens = sum(map(len, workload.rows["input_ids"]))
    title = f"{workload.model.name_or_path}: {len(workload.rows)} rows, {tokens:,} tokens"
    return f"{title}, {torch.get_num_threads()} threads", contest.needed_operations(workload)


def idle_share(options):
    """Two runs differ by more than the callback costs, so its share of one run's steps is measured."""
    workload, steps, hooks, passes = load(options), [], [], []

    def timed(owner, name, seconds):
        function = getattr(owner, name)

        @functools.wraps(function)
        def call(*args, **kwargs):
            start = time.perf_counter()
            result = function(*args, **kwargs)
            seconds.append(time.perf_counter() - start)
            return result

        return patch.object(owner, name, call)

    # All that the hooks hold but the model's own pass counts as the callback's cost, even loading the batch.
    with (
        timed(Trainer, "training_step", steps),
        timed(Hooks, "_call", hooks),
        timed(type(workload.model), "forward", passes),
    ):
        contest.contend(contest.OURS, workload, cuda=False, passes=1)
    # The last steps come after the probe. Each has two hooks: for the batch, and for the loss.
    cost = sum(hooks[-2 * SENTENCE_STEPS :]) - sum(passes[-SENTENCE_STEPS:])
    return cost / sum(steps[-SENTENCE_STEPS:])


def matmul_peak(product):
    left, right = torch.randn(2048, 768), torch.randn(768, 3072)
    best = float("inf")
    for _ in range(30):
        start = time.perf_counter()
        product(left, right)
        best = min(best, time.perf_counter() - start)
    return 2 * 2048 * 768 * 3072 / best


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workload", choices=["dialogues", "sentences", "unpadded"])
    parser.add_argument("data", help="a messages file with at least 800 dialogues, or SST-2's train.tsv")
    parser.add_argument("--model")
    parser.add_argument("--batch", type=int, help="rows to a step")
    parser.add_argument("--passes", type=int, default=1, help="timed passes, of which the best counts")
    options = parser.parse_args()
    if options.workload == "unpadded":
        print(f"With nothing to skip, the callback takes {idle_share(options):.2%} of a step.")
        return
    title, operations = in_new_process(describe, options)
    peak = max(map(matmul_peak, (torch.matmul, multiply)))
    is_dialogues = options.workload == "dialogues"
    for contenders in (
        [contest.ON_DIALOGUES] if is_dialogues else [contest.ON_SENTENCES, contest.PADDED_TO_128]
    ):
        results = {contender: in_new_process(contend, contender, options) for contender in contenders}
        contest.print_table(title, results, operations, peak)


if __name__ == "__main__":
    main()
