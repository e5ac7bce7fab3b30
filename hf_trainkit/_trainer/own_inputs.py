"""Trainers that make the model's inputs themselves, from rows that have no `input_ids`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

from transformers import Trainer

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class OwnInputs:
    """How long a row will be, and which setting of the trainer decides that."""

    setting: str
    cap: int | None = None  # the trainer cuts rows to this length
    joined: tuple[tuple[str, ...], ...] = ()  # for each sequence of a row, the columns of ids that form it
    measure: Callable[[Rows], list[int]] | None = None  # for rows of text
    generated: int = 0  # tokens that sampling may add
    in_batches: bool = True  # whether the collator's batch holds the sequences whole


def own_inputs(trainer: Trainer) -> OwnInputs | None:
    args: Any = trainer.args
    model: Any = trainer.model
    libraries = {cls.__module__.partition(".")[0] for cls in type(trainer).__mro__}
    if "sentence_transformers" in libraries and hasattr(model, "max_seq_length"):
        measure = partial(_collated_lengths, trainer.data_collator)
        return OwnInputs("model.max_seq_length", model.max_seq_length, measure=measure)
    if "trl" not in libraries:
        return None
    configs = (cls for cls in type(args).__mro__ if cls.__module__.startswith("trl."))
    config = next(configs, type(args)).__name__
    if hasattr(args, "num_generations"):
        template_options = getattr(trainer, "chat_template_kwargs", None) or {}
        return OwnInputs(
            f"{config}.max_completion_length",
            getattr(args, "max_prompt_length", None),
            measure=partial(_prompt_lengths, trainer.processing_class, template_options),
            generated=getattr(args, "max_completion_length", None) or 1,
            in_batches=False,
        )
    if not hasattr(args, "max_length"):
        return None
    dataset = trainer.train_dataset if trainer.train_dataset is not None else trainer.eval_dataset
    columns = getattr(dataset, "column_names", None) or ()
    # Older versions of TRL spell these `prompt_input_ids`, and join them only in their loss.
    ending = "_input_ids" if "chosen_input_ids" in columns else "_ids"
    prompt = (f"prompt{ending}",) if f"prompt{ending}" in columns else ()
    answers = [name for part in ("chosen", "rejected", "completion") if (name := part + ending) in columns]
    return OwnInputs(
        f"{config}.max_length",
        args.max_length if prompt else None,  # Other rows were cut or dropped before they were stored.
        joined=tuple((*prompt, answer) for answer in answers),
        in_batches=not (prompt and ending == "_input_ids"),
    )


def _prompt_lengths(processor: Any, options: dict[str, Any], rows: Rows) -> list[int]:
    tokenizer = getattr(processor, "tokenizer", processor)
    prompts = [row["prompt"] for row in rows]
    if isinstance(prompts[0], str):
        return list(map(len, tokenizer(prompts, verbose=False)["input_ids"]))
    encoded = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, return_dict=True, **options)
    return list(map(len, encoded["input_ids"]))


def _collated_lengths(collator: Callable[[Rows], dict[str, Any]], rows: Rows) -> list[int]:
    lengths: list[int] = []
    # The sets of a DatasetDict come one after another, each with its own columns.
    for _, group in groupby(rows, key=lambda row: [*row, row.get("dataset_name")]):
        masks = [mask for name, mask in collator(list(group)).items() if name.endswith("attention_mask")]
        lengths += map(max, zip(*(mask.sum(1).tolist() for mask in masks), strict=True))
    return lengths
