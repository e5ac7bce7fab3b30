"""Training time and peak memory on a CPU, with PaddingFreeCallback and with its peers.

    python benchmarks/training_speed.py {sft,dpo,grpo,t5,smollm2,distilgpt2} DIALOGUES.jsonl
    python benchmarks/training_speed.py sentences GLUE/SST-2/train.tsv

Every contender trains in float32, in a process of its own.
"""

import argparse
import csv
import multiprocessing
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import contest
import datasets
import torch
import transformers
from contest import FLATTENED, GROUPED, OURS, PACKED, RANDOM, Workload

from hf_trainkit import encode_dialogues, read_chats, setup_dialogue
from hf_trainkit._fast.cpu_kernels import multiply

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
DIALOGUES, SENTENCES = 800, 5000


def pretrained(name, kind=transformers.AutoModelForCausalLM):
    return kind.from_pretrained(name, dtype=torch.float32), transformers.AutoTokenizer.from_pretrained(name)


def whole_dialogues(name, batch, data):
    model, tokenizer = pretrained(name)
    setup_dialogue(model, tokenizer)
    rows = encode_dialogues(read_chats(data).select(range(DIALOGUES)), tokenizer, max_length=512)
    return Workload(model, tokenizer, rows, batch)


def next_replies(data):
    """Return each dialogue up to one of its replies, and that reply."""
    rng, pairs = random.Random(0), []
    for messages in read_chats(data).select(range(DIALOGUES))["messages"]:
        end = rng.choice([at for at, message in enumerate(messages) if at and message["role"] == "assistant"])
        pairs.append((messages[:end], [messages[end]]))
    return pairs


def in_trl(trainer, data):
    prompts, replies = map(list, zip(*next_replies(data), strict=True))
    columns = {
        "SFT": {"completion": replies},
        "DPO": {"chosen": replies, "rejected": replies[1:] + replies[:1]},
        "GRPO": {},
    }[trainer]
    rows = datasets.Dataset.from_dict({"prompt": prompts, **columns})
    return Workload(*pretrained(SMOLLM2), rows, contest.GROUP if trainer == "GRPO" else 4, trainer, lora=True)


def t5(data):
    model, tokenizer = pretrained("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM)
    rows = [
        tokenizer(" ".join(each["content"] for each in prompt), text_target=reply["content"], truncation=True)
        for prompt, (reply,) in next_replies(data)
    ]
    return Workload(model, tokenizer, datasets.Dataset.from_list([*map(dict, rows)]), 16, "Seq2Seq")


def sentences(data):
    kind = transformers.AutoModelForSequenceClassification
    model, tokenizer = pretrained("distilbert/distilbert-base-uncased", kind)
    with open(data, encoding="utf-8", newline="") as file:
        table = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    rows = [
        {**tokenizer(row["sentence"]), "labels": int(row["label"])}
        for row in random.Random(0).sample(table, SENTENCES)
    ]
    return Workload(model, tokenizer, datasets.Dataset.from_list(rows), 32)


# How each is built, its timed steps, and its tables.
WORKLOADS = {
    "sft": (partial(in_trl, "SFT"), 3, [[OURS, RANDOM, GROUPED, FLATTENED, PACKED]]),
    "dpo": (partial(in_trl, "DPO"), 2, [[OURS, RANDOM, GROUPED]]),
    "grpo": (partial(in_trl, "GRPO"), 4, [[OURS, RANDOM]]),
    "t5": (t5, 3, [[OURS, RANDOM, GROUPED]]),
    "smollm2": (partial(whole_dialogues, SMOLLM2, 4), 3, [[OURS, RANDOM, GROUPED, PACKED]]),
    "distilgpt2": (
        partial(whole_dialogues, "distilbert/distilgpt2", 8),
        3,
        [[OURS, RANDOM, GROUPED, PACKED]],
    ),
    "sentences": (sentences, 8, [[OURS, RANDOM, GROUPED], contest.PADDED_TO_128]),
}


def contend(contender, options):
    build, steps, _ = WORKLOADS[options.workload]
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    workload, peaks = build(options.data), []
    # A whole model's optimizer makes its state in the first step, so the heap settles in the second.
    counts = {"steps": steps, "warm_up": 1 if workload.lora else 2}
    result = contest.contend(
        contender, workload, cuda=False, between=lambda: peaks.append(matmul_peak()), **counts
    )
    return result, statistics.mean(peaks)


def matmul_peak():
    """A shared machine's speed drifts, so this is measured between the timed steps."""
    left, right = torch.randn(2048, 768), torch.randn(768, 3072)
    best = float("inf")
    for product in (torch.matmul, multiply) * 4:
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
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("data", help=f"a messages file with {DIALOGUES} dialogues, or SST-2's train.tsv")
    parser.add_argument("--no_peers", action="store_true", help="time only with and without the callback")
    options = parser.parse_args()
    for contenders in WORKLOADS[options.workload][-1]:
        contenders = contenders[:2] if options.no_peers else contenders
        results, peaks = zip(*(in_new_process(contend, each, options) for each in contenders), strict=True)
        title = f"{options.workload}, {torch.get_num_threads()} threads"
        contest.print_table(title, dict(zip(contenders, results, strict=True)), peaks[0])
        print("The machine's peak in each of these runs:", *(f"{peak / 1e9:.0f}" for peak in peaks))


if __name__ == "__main__":
    main()
