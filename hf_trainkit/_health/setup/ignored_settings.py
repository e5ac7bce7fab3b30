"""Settings that Trainer accepts without a word, though they do nothing or cap a score."""

from collections.abc import Iterator, Sized
from dataclasses import fields
from typing import Any

from transformers import Seq2SeqTrainer, Trainer

from hf_trainkit._health.check import Problem
from hf_trainkit._trainer import schedule
from hf_trainkit._trainer.loaders import eval_sets
from hf_trainkit._trainer.loss_form import predicts_as_usual
from hf_trainkit._trainer.methods import only_libraries_define
from hf_trainkit._trainer.model import inner_model

_DEFAULT_GENERATED_TOKENS = 20
_TRIAL_STEPS = 20  # So short a run only tries out the settings of a longer one.
_BUILDERS = ("create_scheduler", "create_optimizer_and_scheduler")


def ignored_settings(trainer: Trainer) -> list[Problem]:
    """Call it before the first update, which changes the optimizer's rates."""
    args = trainer.args
    defaults = {each.name: each.default for each in fields(args)}

    def given(name: str) -> bool:
        return getattr(args, name, None) not in (defaults.get(name), None, {})

    return [
        Problem(f"{name}={_shown(getattr(args, name))} has no effect, because {reason}.", fix)
        for find in (_of_evaluation, _of_saving, _of_the_schedule, _of_the_optimizer)
        for name, reason, fix in find(trainer)
        if given(name)
    ] + list(_scores_left_out(trainer))


def _shown(value: object) -> str:
    return repr(getattr(value, "value", value))


# Each of these yields a setting that would do nothing if it were given, the reason, and the fix.
Ignored = Iterator[tuple[str, str, str]]


def _of_evaluation(trainer: Trainer) -> Ignored:
    args, steps = trainer.args, schedule.planned_steps(trainer)
    if args.eval_strategy != "steps":
        also = "" if eval_sets(trainer) else ", and give Trainer an eval_dataset"
        reason = f"eval_strategy is {_shown(args.eval_strategy)}"
        yield "eval_steps", reason, f'Set eval_strategy="steps"{also}.'
    elif steps and _TRIAL_STEPS < steps < (args.eval_steps or 0):
        yield (
            "eval_steps",
            f"the run has only {steps:,} steps",
            "Lower eval_steps, or give a share such as 0.1.",
        )
    generates = getattr(args, "predict_with_generate", False)
    for name in () if generates else ("generation_max_length", "generation_num_beams"):
        yield name, "predict_with_generate is False", "Set predict_with_generate=True."
    if type(trainer) is Trainer:
        yield "predict_with_generate", "Trainer never generates", "Use Seq2SeqTrainer."
    if trainer.compute_loss_func is not None and only_libraries_define(trainer, "compute_loss"):
        yield "label_smoothing_factor", "compute_loss_func makes the loss", "Smooth the labels in there."


def _of_saving(trainer: Trainer) -> Ignored:
    args, steps = trainer.args, schedule.planned_steps(trainer)
    if args.save_strategy != "steps":
        yield "save_steps", f"save_strategy is {_shown(args.save_strategy)}", 'Set save_strategy="steps".'
    if args.save_strategy == "no":
        yield "load_best_model_at_end", "no checkpoint is saved", "Set an eval_strategy and a save_strategy."
    elif args.save_strategy == "steps" and steps and (args.eval_steps or steps) < steps <= args.save_steps:
        reason = f"with save_steps={args.save_steps:g} only the last step is saved"
        yield "load_best_model_at_end", reason, "Set save_steps to eval_steps."
    if trainer.is_in_train and not trainer.state.global_step and isinstance(args.resume_from_checkpoint, str):
        fix = "Call trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)."
        yield "resume_from_checkpoint", "train() does not read it, and began at step 0", fix


def _of_the_schedule(trainer: Trainer) -> Ignored:
    args = trainer.args
    if args.max_steps > 0:
        yield "num_train_epochs", f"max_steps={args.max_steps} overrides it", "Leave one of the two out."
    if trainer.is_deepspeed_enabled:  # It builds the schedule from a file of its own.
        return
    warmups = ("warmup_steps", "warmup_ratio")
    if schedule.warmup_steps(trainer, 1) is None:
        # A create_scheduler of the user's may well read the arguments.
        is_passed_in = all(only_libraries_define(trainer, name) for name in _BUILDERS)
        for name in ("lr_scheduler_type",) if is_passed_in else ():
            yield name, "Trainer was given a scheduler", "Leave it out, or leave the scheduler to Trainer."
    elif args.lr_scheduler_type in ("constant", "reduce_lr_on_plateau"):
        reason = f"the schedule {_shown(args.lr_scheduler_type)} has no warm-up"
        for name in warmups:
            yield name, reason, 'Use a schedule that has one, such as "constant_with_warmup".'


def _of_the_optimizer(trainer: Trainer) -> Ignored:
    """An optimizer that was passed in, or restored from a checkpoint, keeps its own values."""
    args, groups = trainer.args, getattr(trainer.optimizer, "param_groups", None)
    if not groups or "layerwise" in args.optim or trainer.is_deepspeed_enabled:
        return
    is_resumed = trainer.is_in_train and trainer.state.global_step > 0
    fix = (
        "A resumed run keeps its checkpoint's optimizer. For new values, load the model and train anew."
        if is_resumed
        else "Set it where the optimizer is built."
    )
    for name, keys in (
        ("learning_rate", ("initial_lr", "max_lr", "lr")),
        ("weight_decay", ("weight_decay",)),
    ):
        values = [group[key] for key in keys for group in groups if isinstance(group.get(key), int | float)]
        # Without initial_lr, a rate that has fallen since the start says nothing.
        is_known = values and (
            name != "learning_rate" or "initial_lr" in groups[0] or not trainer.state.global_step
        )
        # Rates that differ from layer to layer may all be multiples of the argument.
        is_derived = name == "learning_rate" and len({group.get("initial_lr") for group in groups}) > 1
        is_derived = is_derived and not only_libraries_define(trainer, "create_optimizer")
        if is_known and not is_derived and getattr(args, name) not in values:
            yield name, f"the optimizer has {max(values):g}", fix


def _scores_left_out(trainer: Trainer) -> Iterator[Problem]:
    args = trainer.args
    if trainer.compute_metrics and args.prediction_loss_only and predicts_as_usual(trainer):
        yield Problem(
            "compute_metrics is never called, because prediction_loss_only is True.", "Set it to False."
        )
    sizes = [len(rows) for rows in eval_sets(trainer).values() if isinstance(rows, Sized)]
    for size in sizes if args.dataloader_drop_last else ():
        if (left_out := size % (args.eval_batch_size * args.world_size)) > 0.1 * size:
            yield Problem(
                f"dataloader_drop_last=True also leaves {left_out:,} of {size:,} eval rows unscored.",
                "Choose a per_device_eval_batch_size that divides the eval set.",
            )


def generation_limit(trainer: Trainer) -> int | None:
    """Return how many tokens an evaluation generates at most, or None if it scores no generated text."""
    args: Any = trainer.args
    is_scored = isinstance(trainer, Seq2SeqTrainer) and trainer.compute_metrics and eval_sets(trainer)
    config = getattr(inner_model(trainer), "generation_config", None)
    if not (is_scored and config and getattr(args, "predict_with_generate", False)):
        return None
    if not only_libraries_define(trainer, "evaluate") or not only_libraries_define(
        trainer, "prediction_step"
    ):
        return None
    return (
        config.max_new_tokens or args.generation_max_length or config.max_length or _DEFAULT_GENERATED_TOKENS
    )
