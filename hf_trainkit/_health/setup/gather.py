"""Taking the evidence about a set-up from a Trainer, without running its model."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase, Trainer

from hf_trainkit._health.check import Problem
from hf_trainkit._health.setup.eval_logits import eval_logits
from hf_trainkit._health.setup.evidence import Setup, Task, Tokens
from hf_trainkit._health.setup.order import ENOUGH_LABELS
from hf_trainkit._health.setup.rows import classes_of, rows_of
from hf_trainkit._health.setup.weights import frozen_head, vocabularies
from hf_trainkit._trainer import loss_code, schedule
from hf_trainkit._trainer.loaders import eval_sets, tokenizer_of
from hf_trainkit._trainer.model import inner_model

_MOST_ROWS, _FEWEST_ROWS, _MOST_TOKENS = 256, 32, 2**15
_TASKS = {
    Task.MASKED: "ForMaskedLM",
    Task.TOKENS: "ForTokenClassification",
    Task.SPANS: "ForQuestionAnswering",
    Task.ROWS: "For(Sequence|Image|Audio|Video)Classification|ForMultipleChoice",
    Task.CAUSAL: "ForCausalLM|LMHeadModel|ForConditionalGeneration",
}
_MAKES_ITS_OWN_MASK = ("xlm", "flaubert", "fsmt")


def gather(trainer: Trainer, first_batch: Mapping[str, Any] | None, *, is_shuffled: bool) -> Setup:
    """Return all but the rows, which `add_batch` adds."""
    model, args, tokenizer = inner_model(trainer), trainer.args, tokenizer_of(trainer)
    task, code, steps = task_of(model), loss_code.loss_code(trainer), schedule.planned_steps(trainer)
    keys = None if first_batch is None else list(first_batch)
    is_stock = getattr(inspect.unwrap(model.forward), "__module__", "").startswith("transformers.")
    source = getattr(getattr(model, "config", None), "name_or_path", "")
    factor, no_loss = loss_code.loss_factor(trainer, keys), loss_code.why_no_eval_loss(trainer, keys)
    return Setup(
        model=type(model).__name__,
        # Findings are uploaded with a model, so they name no local folder.
        source=source if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source) else "",
        task=task,
        tokens=tokens_of(model, tokenizer),
        shifts_labels=False if "shift_labels" in (keys or ()) else loss_code.shifts_labels(trainer),
        has_usual_loss=code.final is not None
        and "ignore_index" not in code.final.replace("ignore_index=-100", ""),
        needs_mask=is_stock and _takes_mask(model) and "attention_mask" not in "".join(code.overrides),
        vocabularies=vocabularies(model, tokenizer, args.device)
        if "input_ids" in (keys or ["input_ids"])
        else None,
        frozen_head=frozen_head(model) if task in (Task.ROWS, Task.TOKENS, Task.SPANS) else None,
        is_shuffled=is_shuffled,
        max_steps=steps,
        planned_rows=steps and steps * args.train_batch_size * args.gradient_accumulation_steps,
        warmup_steps=schedule.warmup_steps(trainer, steps or 0),
        best_metric=(args.metric_for_best_model, bool(args.greater_is_better))
        if args.metric_for_best_model
        else None,
        has_eval_set=bool(eval_sets(trainer)),
        scaled_loss=Problem(loss_code.describe_loss_factor(trainer, factor), loss_code.LOSS_FACTOR_FIX)
        if factor > 1
        else None,
        no_eval_loss=Problem(no_loss, loss_code.EVAL_LOSS_FIX) if no_loss else None,
        eval_logits=eval_logits(trainer, task, first_batch),
    )


def wants_rows(setup: Setup) -> bool:
    rows = setup.rows
    return len(rows) < _FEWEST_ROWS or (
        len(rows) < _MOST_ROWS and sum(len(row.ids) for row in rows) < _MOST_TOKENS
    )


def wants_classes(setup: Setup) -> bool:
    return 0 < len(setup.classes) < ENOUGH_LABELS


def add_batch(setup: Setup, batch: Mapping[str, Any]) -> None:
    if wants_rows(setup):
        setup.rows += rows_of(batch, _MOST_ROWS - len(setup.rows))
    if "start_positions" not in batch:
        setup.classes += classes_of(batch)


def task_of(model: torch.nn.Module) -> Task:
    names = " ".join(kind.__name__ for kind in type(model).__mro__)
    task = next((task for task, pattern in _TASKS.items() if re.search(pattern, names)), Task.OTHER)
    has_encoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    generates = task is Task.CAUSAL or (task is Task.OTHER and getattr(model, "can_generate", bool)())
    return Task.SEQ2SEQ if has_encoder and generates else task


def tokens_of(model: torch.nn.Module, tokenizer: PreTrainedTokenizerBase | None) -> Tokens:
    config = getattr(model, "config", None)
    size = getattr(config, "vocab_size", None) or 2**63
    # A config that was made from scratch keeps its class's default ids, so the tokenizer counts for more.
    sources = [config] if tokenizer is None else [tokenizer]

    def ids(*names: str, also: object = None) -> frozenset[int]:
        values = (getattr(source, f"{name}_token_id", None) for source in (*sources, also) for name in names)
        flat = (each for value in values for each in (value if isinstance(value, list) else [value]))
        return frozenset(each for each in flat if isinstance(each, int) and 0 <= each < size)

    added = (
        {}
        if tokenizer is None
        else {number: str(each) for number, each in tokenizer.added_tokens_decoder.items()}
    )
    is_whisper = getattr(config, "model_type", "") == "whisper"
    added_start = getattr(config, "decoder_start_token_id", None) if is_whisper else None
    generation = getattr(model, "generation_config", None) if getattr(config, "name_or_path", "") else None
    return Tokens(
        pad=min(ids("pad"), default=None),
        starts=ids("bos", "cls") | ({added_start} if added_start is not None else set()),
        ends=ids("eos", "sep", also=generation),
        special=frozenset(number for number, text in added.items() if text.strip()) - ids("unk"),
        added_start=added_start,
        names=added,
    )


def _takes_mask(model: torch.nn.Module) -> bool:
    kind = getattr(getattr(model, "config", None), "model_type", "")
    return kind not in _MAKES_ITS_OWN_MASK and "attention_mask" in inspect.signature(model.forward).parameters
