"""Timing Trainers against each other on the same rows, with the same dropout, optimizer and precision."""

import resource
import sys
import tempfile
import time
from typing import Any, NamedTuple

import torch
import transformers
from transformers.trainer_pt_utils import get_length_grouped_indices

from hf_trainkit import PaddingFreeCallback

GROUP, COMPLETION_TOKENS = 8, 32  # in GRPO


class Contender(NamedTuple):
    name: str
    fast: bool = False
    grouped: bool = False
    trainer: str | None = None  # in place of the workload's
    width: int | None = None  # what TRL packs to, or a classifier's collator pads to
    settings: tuple[tuple[str, Any], ...] = ()


OURS = Contender("with PaddingFreeCallback", fast=True)
RANDOM = Contender("without it")
GROUPED = Contender("grouped by length", grouped=True)
PACKED = Contender("TRL, packed to 512", trainer="SFT", width=512)
FLATTENED = Contender("TRL, padding_free", trainer="SFT", settings=(("padding_free", True),))
PADDED_TO_128 = [each._replace(name=f"{each.name}, at 128", width=128) for each in (OURS, RANDOM)]


class Workload(NamedTuple):
    model: Any
    tokenizer: Any
    rows: Any
    batch: int
    trainer: str = "plain"  # or "Seq2Seq", or the name of one of TRL's
    lora: bool = False
    settings: tuple[tuple[str, Any], ...] = ()


class Result(NamedTuple):
    seconds: float  # for as many rows as the workload's batch has
    gibibytes: float
    operations: float | None  # what those rows need, in a plain Trainer


class Clock(transformers.TrainerCallback):
    """Notes when each step ends, less the time in which GRPO has generated and scored."""

    def __init__(self, warm_up, between):
        self.marks, self.left_out, self.warm_up, self.between = [], 0.0, warm_up, between

    def now(self):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - self.left_out

    def leaving_out(self, function):
        def call(*args):
            began, result = self.now(), function(*args)
            self.left_out += self.now() - began
            return result

        return call

    def on_step_end(self, *events, **kwargs):
        self.marks.append(self.now())
        if len(self.marks) == self.warm_up and torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats()
        if len(self.marks) >= self.warm_up and self.between:
            self.leaving_out(self.between)()


def contend(contender, workload, *, cuda, steps, warm_up, callbacks=(), between=None):
    """Time `steps` batches that are typical of an epoch. A CPU's peak memory is the whole process's."""
    clock = Clock(warm_up, between)
    with tempfile.TemporaryDirectory() as folder:
        trainer = build_trainer(folder, contender, workload, cuda, warm_up + steps)
        for callback in (clock, *callbacks, *[PaddingFreeCallback()] * contender.fast):
            trainer.add_callback(callback)
        if workload.trainer == "GRPO":
            trainer._prepare_inputs, batches, share = clock.leaving_out(trainer._prepare_inputs), [], 1
        else:
            batches, in_an_epoch = typical_batches(trainer, steps, contender.grouped)
            share = in_an_epoch * workload.batch / len(workload.rows)
            order = [row for step in (*range(warm_up), *range(steps)) for row in batches[step % steps]]
            trainer._get_train_sampler = lambda *_: order
        trainer.train()
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if cuda else on_host
    rows = [trainer.train_dataset[row] for batch in batches for row in batch]
    operations = needed_operations(workload.model, rows) / steps if workload.trainer == "plain" else None
    return Result((clock.marks[-1] - clock.marks[warm_up - 1]) / steps * share, peak / 2**30, operations)


def build_trainer(folder, contender, workload, cuda, steps):
    model, tokenizer, name = workload.model, workload.tokenizer, contender.trainer or workload.trainer
    settings = {
        "max_steps": steps,
        "per_device_train_batch_size": workload.batch,
        "optim": "adamw_torch_fused",
        "bf16": cuda,
        "activation_checkpointing": False,
        "use_cpu": not cuda,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        **dict(workload.settings + contender.settings),
    }
    parts = {"model": model, "train_dataset": workload.rows, "processing_class": tokenizer}
    if name in ("plain", "Seq2Seq"):
        padding = {"padding": "max_length", "max_length": contender.width} if contender.width else {}
        collator = "DataCollatorForSeq2Seq" if model.can_generate() else "DataCollatorWithPadding"
        parts["data_collator"] = getattr(transformers, collator)(tokenizer, **padding)
        prefix = "" if name == "plain" else name
        kind, config = (getattr(transformers, prefix + each) for each in ("Trainer", "TrainingArguments"))
    else:
        import peft
        import trl

        kind, config = getattr(trl, f"{name}Trainer"), getattr(trl, f"{name}Config")
        if workload.lora:
            parts["peft_config"] = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
        if name == "GRPO":
            parts["reward_funcs"] = share_of_even_tokens
            settings |= {"num_generations": GROUP, "max_completion_length": COMPLETION_TOKENS}
            settings["generation_kwargs"] = {"min_new_tokens": COMPLETION_TOKENS}
        elif name == "SFT" and "padding_free" in settings:
            settings["max_length"] = None
        elif contender.width:
            settings |= {"packing": True, "max_length": contender.width}
    trainer = kind(args=config(folder, **settings), **parts)
    if settings.get("packing"):  # A step keeps about as many tokens.
        rows = max(round(workload.batch * len(trainer.train_dataset) / len(workload.rows)), 1)
        trainer.args.per_device_train_batch_size = trainer._train_batch_size = rows
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def share_of_even_tokens(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def typical_batches(trainer, steps, grouped):
    """Draw from an epoch's batches those whose tokens, padding and labels are nearest to the epoch's mean."""
    rows, size, generator = trainer.train_dataset, trainer._train_batch_size, torch.Generator().manual_seed(0)
    collate, rows = trainer.get_train_dataloader().collate_fn, list(trainer._remove_unused_columns(rows))
    order = torch.randperm(len(rows), generator=generator).tolist()
    if grouped:  # as Trainer's own sampler does
        lengths = [collate([row])["input_ids"].numel() for row in rows]
        order = get_length_grouped_indices(lengths, size, generator=generator)
    epoch = [order[start : start + size] for start in range(0, len(order) - size + 1, size)]
    counts = torch.tensor([sizes(collate([rows[row] for row in batch])) for batch in epoch]).float()
    draws = torch.randint(len(epoch), (20_000, steps), generator=generator)
    best = (counts[draws].mean(1) / counts.mean(0) - 1).abs().amax(1).argmin()
    # The largest goes first, so that warming up grows the heap as a long run would have.
    chosen = sorted(draws[best].tolist(), key=lambda index: -counts[index, :2].sum())
    return [epoch[index] for index in chosen], len(rows) / size


def sizes(batch):
    ids = batch["input_ids"]
    supervised = batch["completion_mask"] if "completion_mask" in batch else batch["labels"] != -100
    real = batch.get("attention_mask", torch.ones_like(ids))
    return [ids.numel(), real.sum(), supervised.numel(), supervised.sum()]


def needed_operations(model, rows):
    """Return what these rows need, forward and backward, for the real tokens and the supervised logits."""
    config, lengths = model.config, [len(row["input_ids"]) for row in rows]
    tables = [part for part in model.modules() if isinstance(part, torch.nn.Embedding)]
    body = sum(weight.numel() for weight in model.base_model.parameters())
    products = sum(lengths) * (body - sum(table.weight.numel() for table in tables))
    attention = config.num_hidden_layers * config.hidden_size * sum(length**2 for length in lengths)
    if not model.can_generate():
        return 6 * (products + 2 * attention)
    supervised = sum(label != -100 for row in rows for label in row["labels"])
    return 6 * (products + attention + supervised * config.hidden_size * config.vocab_size)


def print_table(title, results, peak):
    """Every row is compared with the first."""
    ours = next(iter(results.values()))
    share = f", ours at {ours.operations / ours.seconds / peak:.0%} of it" if ours.operations else ""
    print(f"\n{title}; matmul peak {peak / 1e9:,.0f} GFLOP/s{share}")
    print(f"{'':34}{'ms a batch':>11}{'GiB':>6}{'our speed':>11}{'our memory':>12}")
    for contender, (seconds, memory, _) in results.items():
        print(
            f"{contender.name:34}{1000 * seconds:11,.0f}{memory:6.1f}"
            f"{seconds / ours.seconds:10.2f}x{ours.gibibytes / memory:12.2f}",
            flush=True,
        )
