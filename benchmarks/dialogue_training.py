"""Supervised tokens per second and peak memory of dialogue fine-tuning, against its peers, on a CPU.

    python benchmarks/dialogue_training.py DIALOGUES.jsonl

Every contender trains the same model on the same 32 dialogues, in float32 with the model's own
dropout and fused AdamW, in a process of its own. The first pass warms up; the best later one counts.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from hf_trainkit import DialogueCollator, encode_dialogues, read_chats, setup_dialogue
from hf_trainkit._dialogue.fast.cpu_kernels import multiply

GROUPED = {"train_sampling_strategy": "group_by_length"}
OURS = "hf_trainkit"
CONTENDERS = {
    OURS: {},
    "plain, random batches": {},
    "plain, grouped by length": GROUPED,
    "TRL, grouped by length": GROUPED | {"max_length": 1024},
    # Rows are as long as they may be without cutting a dialogue, about 2,048 tokens to a step.
    "TRL, packed 4 x 512": {"packing": True, "max_length": 512, "per_device_train_batch_size": 4},
    "TRL, packed 2 x 1024": {"packing": True, "max_length": 1024, "per_device_train_batch_size": 2},
}


class PassClock(TrainerCallback):
    def __init__(self):
        self.marks = []

    def on_train_begin(self, *args, **kwargs):
        self.marks.append(time.perf_counter())

    on_epoch_end = on_train_begin


def load(options):
    """Return the model, the tokenizer, and 8 neighbours at each of four length quantiles."""
    model = AutoModelForCausalLM.from_pretrained(options.model)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    setup_dialogue(model, tokenizer)
    rows = encode_dialogues(read_chats(options.data).select(range(800)), tokenizer, max_length=512)
    lengths = [len(ids) for ids in rows["input_ids"]]
    order = sorted(range(len(rows)), key=lengths.__getitem__)
    picked = [order[len(order) * eighth // 8 + offset] for eighth in (1, 3, 5, 7) for offset in range(-4, 4)]
    return model, tokenizer, rows.select(picked)


def contend(name, options):
    model, tokenizer, rows = load(options)
    clock = PassClock()
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "num_train_epochs": options.passes,
            "per_device_train_batch_size": 8,
            "optim": "adamw_torch_fused",
            "bf16": False,
            "activation_checkpointing": False,
            "use_cpu": True,
            "save_strategy": "no",
            "logging_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        } | CONTENDERS[name]
        parts = {"model": model, "train_dataset": rows, "processing_class": tokenizer, "callbacks": [clock]}
        if name.startswith("TRL"):
            from trl import SFTConfig, SFTTrainer

            trainer = SFTTrainer(args=SFTConfig(**settings), **parts)
        else:
            collator = (
                DialogueCollator(tokenizer, model) if name == OURS else DataCollatorForSeq2Seq(tokenizer)
            )
            trainer = Trainer(args=TrainingArguments(**settings), data_collator=collator, **parts)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    return min(end - start for start, end in pairwise(clock.marks[1:])), peak


def needed_work(options):
    """Return the tokens, the supervised tokens, and the operations that one pass needs."""
    model, _, rows = load(options)
    lengths = [len(ids) for ids in rows["input_ids"]]
    supervised = sum(label != -100 for labels in rows["labels"] for label in labels)
    width, layers, words = model.config.n_embd, model.config.n_layer, model.config.vocab_size
    body, head = sum(lengths) * 12 * layers * width**2, supervised * width * words
    attention = 6 * layers * width * sum(length**2 for length in lengths)
    return sum(lengths), supervised, 6 * (body + head) + attention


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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a messages file with at least 800 dialogues")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--passes", type=int, default=2, choices=range(2, 11))
    parser.add_argument("--against", nargs="*", default=list(CONTENDERS)[1:], choices=list(CONTENDERS)[1:])
    options = parser.parse_args()

    tokens, supervised, operations = in_new_process(needed_work, options)
    stock_peak, own_peak = matmul_peak(torch.matmul), matmul_peak(multiply)
    results = {name: in_new_process(contend, name, options) for name in (OURS, *options.against)}
    print(f"\n{tokens:,} tokens, {supervised:,} supervised, {torch.get_num_threads()} threads")
    print(
        f"matmul peak: {stock_peak / 1e9:.0f} GFLOP/s with torch.matmul, {own_peak / 1e9:.0f} with our kernel"
    )
    print(f"{'':26}{'tokens/s':>9}{'GiB':>6}{'of peak':>9}{'our speed':>11}{'our memory':>12}")
    our_seconds, our_memory = results[OURS]
    for name, (seconds, memory) in results.items():
        share = operations / seconds / max(stock_peak, own_peak)
        print(
            f"{name:26}{supervised / seconds:9.0f}{memory:6.1f}{share:9.0%}"
            f"{seconds / our_seconds:10.2f}x{our_memory / memory:12.2f}"
        )


if __name__ == "__main__":
    main()
