"""Supervised tokens per second and peak memory of dialogue fine-tuning, against its peers.

    python benchmarks/dialogue_training.py DIALOGUES.jsonl [--cuda]

Every contender trains the same model on the same dialogues, with the model's own dropout and fused AdamW,
in a process of its own: 32 dialogues in float32 on a CPU, or 800 in bf16 on a GPU. The first pass warms
up; the best later one counts.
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
from torch.utils.benchmark import Timer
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

# The rows come sorted by length, so this is perfect grouping. Trainer's "group_by_length" sorts only within
# a quarter of the data, which on 32 rows is one batch.
GROUPED = {"train_sampling_strategy": "sequential"}
OURS = "hf_trainkit"
CONTENDERS = {
    OURS: {},
    "plain, random batches": {},
    "plain, grouped by length": GROUPED,
    "TRL, grouped by length": GROUPED | {"max_length": 1024},
    "TRL, packed to 512": {"packing": True, "max_length": 512},
    "TRL, packed to 1024": {"packing": True, "max_length": 1024},
}
TOKENS_PER_DIALOGUE = 256  # about; it gives a packed step as many tokens as the others


class PassClock(TrainerCallback):
    def __init__(self):
        self.marks = []

    def on_train_begin(self, *args, **kwargs):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.marks.append(time.perf_counter())

    on_epoch_end = on_train_begin


def load(options):
    """Return the model, the tokenizer and the rows by length: for a CPU, 8 neighbours at four quantiles."""
    model = AutoModelForCausalLM.from_pretrained(options.model)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    setup_dialogue(model, tokenizer)
    rows = encode_dialogues(read_chats(options.data).select(range(800)), tokenizer, max_length=512)
    lengths = [len(ids) for ids in rows["input_ids"]]
    order = sorted(range(len(rows)), key=lengths.__getitem__)
    if options.cuda:
        return model, tokenizer, rows.select(order)
    picked = [order[len(order) * eighth // 8 + offset] for eighth in (1, 3, 5, 7) for offset in range(-4, 4)]
    return model, tokenizer, rows.select(picked)


def contend(name, options):
    model, tokenizer, rows = load(options)
    clock = PassClock()
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "num_train_epochs": options.passes,
            "per_device_train_batch_size": options.batch,
            "optim": "adamw_torch_fused",
            "bf16": options.cuda,
            "activation_checkpointing": False,
            "use_cpu": not options.cuda,
            "save_strategy": "no",
            "logging_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        } | CONTENDERS[name]
        if settings.get("packing"):
            packed_rows = options.batch * TOKENS_PER_DIALOGUE // settings["max_length"]
            settings["per_device_train_batch_size"] = max(packed_rows, 1)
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
    return min(end - start for start, end in pairwise(clock.marks[1:])), peak_bytes(options) / 2**30


def peak_bytes(options):
    if options.cuda:
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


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


def gpu_matmul_peak():
    square = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    timing = Timer("square @ square", globals={"square": square}).blocked_autorange()
    return 2 * 8192**3 / timing.median


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a messages file with at least 800 dialogues")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--cuda", action="store_true", help="train on one GPU")
    parser.add_argument("--batch", type=int, default=8, help="dialogues to a step")
    parser.add_argument("--passes", type=int, default=2, choices=range(2, 11))
    parser.add_argument("--against", nargs="*", default=list(CONTENDERS)[1:], choices=list(CONTENDERS)[1:])
    options = parser.parse_args()

    tokens, supervised, operations = in_new_process(needed_work, options)
    if options.cuda:
        device, peak = torch.cuda.get_device_name(), in_new_process(gpu_matmul_peak)
    else:
        device, peak = f"{torch.get_num_threads()} threads", max(map(matmul_peak, (torch.matmul, multiply)))
    results = {name: in_new_process(contend, name, options) for name in (OURS, *options.against)}
    print(f"\n{tokens:,} tokens, {supervised:,} supervised, {device}, matmul peak {peak / 1e9:,.0f} GFLOP/s")
    print(f"{'':26}{'tokens/s':>9}{'GiB':>6}{'of peak':>9}{'our speed':>11}{'our memory':>12}")
    our_seconds, our_memory = results[OURS]
    for name, (seconds, memory) in results.items():
        share = operations / seconds / peak
        print(
            f"{name:26}{supervised / seconds:9.0f}{memory:6.1f}{share:9.0%}"
            f"{seconds / our_seconds:10.2f}x{our_memory / memory:12.2f}"
        )


if __name__ == "__main__":
    main()
