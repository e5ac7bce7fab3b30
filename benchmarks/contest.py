"""Timing Trainers against each other on the same rows, with the same dropout, optimizer and precision."""

import resource
import sys
import tempfile
import time
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from transformers import (
    DataCollatorForSeq2Seq,
    DataCollatorWithPadding,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from hf_trainkit import PaddingFreeCallback

TOKENS_PER_DIALOGUE = 256  # about; it gives a packed step as many tokens as the others


class Contender(NamedTuple):
    name: str
    fast: bool = False
    trl: bool = False
    grouped: bool = False
    width: int | None = None  # what TRL packs to, or a classifier's collator pads to


OURS = Contender("hf_trainkit", fast=True)
PLAIN = [Contender("plain, random batches"), Contender("plain, grouped by length", grouped=True)]
ON_DIALOGUES = [
    OURS,
    *PLAIN,
    Contender("TRL, grouped by length", trl=True, grouped=True),
    Contender("TRL, packed to 512", trl=True, width=512),
]
ON_SENTENCES = [OURS, *PLAIN]
PADDED_TO_128 = [
    Contender("hf_trainkit, padded to 128", True, width=128),
    Contender("plain, padded to 128", width=128),
]


class Workload(NamedTuple):
    model: Any
    tokenizer: Any
    rows: Any
    batch: int


class Result(NamedTuple):
    seconds: float
    gibibytes: float


class PassClock(TrainerCallback):
    """The first pass warms up. On a CPU, which has no shapes to learn, one step of it is enough."""

    def __init__(self):
        self.marks = []

    def on_step_end(self, args, state, control, **kwargs):
        control.should_epoch_stop = args.use_cpu and not self.marks

    def on_epoch_end(self, args, *events, **kwargs):
        if not args.use_cpu:
            torch.cuda.synchronize()
        self.marks.append(time.perf_counter())


def contend(contender, workload, *, cuda, passes):
    """Return the time of the best pass. A CPU's peak memory is the whole process's."""
    model, tokenizer, rows, batch = workload
    is_causal, clock = model.can_generate(), PassClock()
    settings = {
        "num_train_epochs": 1 + passes,
        "per_device_train_batch_size": batch,
        "optim": "adamw_torch_fused",
        "bf16": cuda,
        "activation_checkpointing": False,
        "use_cpu": not cuda,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if contender.grouped:
        # Trainer's own grouping sorts only within a part of the data, which here may be one batch.
        lengths = [len(ids) for ids in rows["input_ids"]]
        rows = rows.select(sorted(range(len(rows)), key=lengths.__getitem__))
    if contender.grouped or not cuda:  # A CPU gets a few random batches that are drawn beforehand.
        settings["train_sampling_strategy"] = "sequential"
    callbacks = [clock, *[PaddingFreeCallback()] * contender.fast]
    parts = {"model": model, "train_dataset": rows, "processing_class": tokenizer, "callbacks": callbacks}
    with tempfile.TemporaryDirectory() as folder:
        if contender.trl:
            from trl import SFTConfig, SFTTrainer

            if contender.width:
                packed_rows = max(batch * TOKENS_PER_DIALOGUE // contender.width, 1)
                settings |= {"packing": True, "per_device_train_batch_size": packed_rows}
            trainer = SFTTrainer(
                args=SFTConfig(folder, max_length=contender.width or 1024, **settings), **parts
            )
        else:
            padding = {"padding": "max_length", "max_length": contender.width} if contender.width else {}
            collator = (DataCollatorForSeq2Seq if is_causal else DataCollatorWithPadding)(
                tokenizer, **padding
            )
            trainer = Trainer(args=TrainingArguments(folder, **settings), data_collator=collator, **parts)
        trainer.remove_callback(PrinterCallback)
        if cuda:
            torch.cuda.reset_peak_memory_stats()
        trainer.train()
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if cuda else on_host
    return Result(min(end - start for start, end in pairwise(clock.marks)), peak / 2**30)


def needed_operations(workload):
    """Return what one pass needs, forward and backward, for the real tokens and the supervised logits."""
    model, config = workload.model, workload.model.config
    lengths = [len(ids) for ids in workload.rows["input_ids"]]
    tables = [part for part in model.modules() if isinstance(part, torch.nn.Embedding)]
    body = sum(weight.numel() for weight in model.base_model.parameters())
    products = sum(lengths) * (body - sum(table.weight.numel() for table in tables))
    attention = config.num_hidden_layers * config.hidden_size * sum(length**2 for length in lengths)
    if not model.can_generate():
        return 6 * (products + 2 * attention)
    supervised = sum(label != -100 for labels in workload.rows["labels"] for label in labels)
    return 6 * (products + attention + supervised * config.hidden_size * config.vocab_size)


def print_table(title, results, operations, peak):
    """Every row is compared with the first."""
    print(f"\n{title}; matmul peak {peak / 1e9:,.0f} GFLOP/s")
    print(f"{'':28}{'seconds':>9}{'GiB':>6}{'of peak':>9}{'our speed':>11}{'our memory':>12}")
    ours = next(iter(results.values()))
    for contender, (seconds, memory) in results.items():
        print(
            f"{contender.name:28}{seconds:9.2f}{memory:6.1f}{operations / seconds / peak:9.0%}"
            f"{seconds / ours.seconds:10.2f}x{ours.gibibytes / memory:12.2f}",
            flush=True,
        )
