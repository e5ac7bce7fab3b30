"""The command's flags, and the TrainingArguments that they and the defaults make."""

import argparse
import dataclasses
import math
import os
from typing import Any

import torch
from transformers import HfArgumentParser, IntervalStrategy, TrainingArguments

from hf_trainkit._cli.chat_options import add_chat_options

_DEFAULTS = {
    "num_train_epochs": 3,
    "per_device_train_batch_size": 4,
    "optim": "adamw_torch_fused",
    "eval_strategy": "steps",
    "eval_on_start": True,
    "save_total_limit": 1,  # While it trains, Trainer keeps the newest checkpoint beside the best.
    "report_to": "none",
    "ddp_find_unused_parameters": False,
}
_LEARNING_RATE, _LORA_LEARNING_RATE = 1e-4, 1e-3
_WARMUP_SHARE = 0.05
_LISTED = {
    "output_dir": ("DIR", "where the bot, its checkpoints and its curves go"),
    "num_train_epochs": ("N", "default: 3"),
    "per_device_train_batch_size": ("N", "default: 4"),
    "gradient_accumulation_steps": ("N", "default: 1"),
    "learning_rate": ("RATE", f"default: {_LEARNING_RATE:g}, or {_LORA_LEARNING_RATE:g} with --lora"),
    "eval_steps": ("N", "steps between evaluations and checkpoints (default: 4 to 20 of them in a run)"),
    "report_to": ("NAME", "wandb draws the curves there too"),
}


class _Parser(HfArgumentParser):
    """Takes every flag of TrainingArguments, but lists few, and keeps only those that were given."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(TrainingArguments, formatter_class=argparse.HelpFormatter, **kwargs)
        for action in self._actions:
            if action.dest != "help":
                action.default = argparse.SUPPRESS
                action.metavar, action.help = _LISTED.get(action.dest, (None, argparse.SUPPRESS))
                action.required = action.dest == "output_dir"
                # Both spellings still parse; the help shows the one with underscores.
                if action.dest in _LISTED:
                    del action.option_strings[1:]


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="hf-trainkit finetune",
        usage="%(prog)s DATA [DATA ...] --output_dir DIR [options]",
        description="Train a chatbot on your own chats. Ctrl-C saves a checkpoint; the same command resumes.",
        epilog="Every field of TrainingArguments is a flag too, such as --max_steps 500 or --bf16 false.",
        allow_abbrev=False,
        conflict_handler="resolve",  # transformers 4 has an --overwrite_output_dir of its own.
    )
    add_chat_options(parser)
    add = parser.add_argument_group("the bot").add_argument
    add("--model", default="openai-community/gpt2", help="a Hub name or a folder (default: %(default)s)")
    add("--lora", action="store_true", help="train small adapters, and merge them into the saved bot")
    add("--lora_rank", type=int, default=16, metavar="N", help="default: %(default)s")
    add(
        "--max_length",
        type=int,
        metavar="N",
        help="longer dialogues are cut into windows of this many tokens (default: at most 512)",
    )
    add(
        "--train_on",
        choices=("assistant", "all"),
        default="assistant",
        help="whose words are taught (default: %(default)s)",
    )
    add(
        "--validation_share",
        type=float,
        metavar="SHARE",
        help="the share of the dialogues to hold out; 0 for none (default: 0.1, but at most 500 dialogues)",
    )
    add("--prompts", nargs="+", metavar="TEXT", help="the messages that the sample replies answer")
    add("--replies_to_wandb", action="store_true", help="with --report_to wandb, send the sample replies too")
    add("--overwrite_output_dir", action="store_true", help="replace a finished bot or a different run")
    return parser


def check(options: argparse.Namespace) -> None:
    """Refuse, before anything is loaded, what would fail later or train nothing."""
    given = vars(options)
    for name in (
        "num_train_epochs",
        "learning_rate",
        "per_device_train_batch_size",
        "per_device_eval_batch_size",
        "gradient_accumulation_steps",
        "lora_rank",
        "max_length",
    ):
        if given.get(name) is not None and not 0 < given[name] < math.inf:
            raise ValueError(f"--{name} must be above 0, but is {given[name]}.")
    if not 0 <= (options.validation_share or 0) < 1:
        raise ValueError(f"--validation_share must be from 0 to below 1, but is {options.validation_share}.")
    if given.get("push_to_hub"):
        raise ValueError(
            "--push_to_hub would upload the whole folder, with the sample replies in its logs. "
            "Train without it, then upload the bot with model.push_to_hub and tokenizer.push_to_hub."
        )


def training_arguments(options: argparse.Namespace) -> TrainingArguments:
    """Under a launcher, this also joins the other processes."""
    fields = {field.name for field in dataclasses.fields(TrainingArguments)}
    given = {name: value for name, value in vars(options).items() if name in fields}
    values: dict[str, Any] = _DEFAULTS | given
    values.setdefault("learning_rate", _LORA_LEARNING_RATE if options.lora else _LEARNING_RATE)
    values.setdefault("per_device_eval_batch_size", values["per_device_train_batch_size"])
    # Without use_cpu, each of a launcher's CPU processes would think that it is alone.
    values.setdefault("use_cpu", not _has_accelerator())
    if not (values["use_cpu"] or given.keys() & {"bf16", "fp16"}):
        values |= _mixed_precision()

    if "eval_steps" in given or "save_steps" in given:
        values.setdefault("eval_steps", given.get("save_steps"))
        values.setdefault("save_steps", given.get("eval_steps"))
    if "eval_strategy" not in given and given.get("save_strategy") == "epoch":
        values["eval_strategy"] = "epoch"
    values.setdefault("save_strategy", "epoch" if values["eval_strategy"] == "epoch" else "steps")
    values.setdefault("load_best_model_at_end", _saves_only_what_it_scored(values))
    return TrainingArguments(**values)


def fit_to_data(args: TrainingArguments, options: argparse.Namespace, rows: int, *, validates: bool) -> None:
    """Fill in the defaults that depend on how long the run is."""
    per_step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    steps = (
        args.max_steps
        if args.max_steps > 0
        else math.ceil(math.ceil(rows / per_step) * args.num_train_epochs)
    )
    given = vars(options).keys()
    if not given & {"eval_steps", "save_steps"}:
        args.eval_steps = args.save_steps = math.ceil(steps / min(max(steps // 50, 4), 20))
    if "logging_steps" not in given:
        args.logging_steps = min(max(steps // 25, 1), 50)
    if not given & {"warmup_steps", "warmup_ratio"}:
        args.warmup_steps = int(steps * _WARMUP_SHARE)
    if not validates or args.eval_strategy == IntervalStrategy.NO:
        args.eval_strategy, args.metric_for_best_model = IntervalStrategy.NO, None
        args.eval_on_start = args.load_best_model_at_end = False


def _saves_only_what_it_scored(values: dict[str, Any]) -> bool:
    if values["eval_strategy"] == "no" or values["save_strategy"] not in (values["eval_strategy"], "best"):
        return False
    return not values.get("eval_steps") or values["save_steps"] % values["eval_steps"] == 0


def _has_accelerator() -> bool:
    if hasattr(torch, "accelerator"):
        return torch.accelerator.is_available()
    return torch.cuda.is_available() or torch.backends.mps.is_available() or torch.xpu.is_available()


def _mixed_precision() -> dict[str, bool]:
    if not torch.cuda.is_available() or os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no":
        return {}
    return {"bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16": True}
