"""Scoring a dataset with Trainer's own loop, unseen by early stopping and the other callbacks."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from statistics import fmean
from typing import Any

from transformers import Trainer

from hf_trainkit._trainer.stack import running_call
from hf_trainkit._trainer.swapping import swapped

# Workers would have to be started for each evaluation, or be kept for good.
_NO_WORKERS = {
    "dataloader_num_workers": 0,
    "dataloader_persistent_workers": False,
    "dataloader_prefetch_factor": None,
    "dataloader_multiprocessing_context": None,
}


@contextmanager
def side_loader(trainer: Trainer, dataset: Any) -> Iterator[Any]:
    """Yield a loader that gives every rank equally many batches, and of which nothing stays behind."""
    accelerator = trainer.accelerator
    even = replace(accelerator.dataloader_config, dispatch_batches=False, even_batches=True)
    with swapped(trainer.args, **_NO_WORKERS), swapped(accelerator, dataloader_config=even, _dataloaders=[]):
        loader: Any = trainer.get_test_dataloader(dataset)
    try:
        yield loader
    finally:
        while loader in accelerator.gradient_state.dataloader_references:  # after an error in mid-pass
            loader.end()


def evaluate_aside(
    trainer: Trainer, loader: Any, prefix: str, compute_metrics: Callable[..., Any] | None
) -> dict[str, float]:
    """Return the loss and metrics. Call it on every rank, from inside `evaluate()`."""
    stand_ins = {
        "compute_metrics": compute_metrics,
        "gather_function": trainer.accelerator.gather_for_metrics,
        "evaluator": None,  # sentence-transformers would run it on its own dev set
    }
    with (
        swapped(
            trainer.callback_handler, on_prediction_step=lambda *events: events[-1], eval_dataloader=None
        ),
        swapped(trainer, **{name: value for name, value in stand_ins.items() if name in vars(trainer)}),
        _own_trl_metrics(trainer) as collected,
    ):
        output = trainer.evaluation_loop(
            loader,
            description="Evaluation",
            prediction_loss_only=True if compute_metrics is None else None,
            ignore_keys=running_call(trainer, "evaluate").get("ignore_keys"),
            metric_key_prefix=prefix,
        )
    metrics = dict(output.metrics or {})
    metrics.pop(f"{prefix}_model_preparation_time", None)
    return metrics | {f"{prefix}_{name}": fmean(values) for name, values in collected.items() if values}


def log_aside(trainer: Trainer, metrics: dict[str, float]) -> None:
    """Log without taking up the metrics, or the request to log, that are waiting for Trainer's own log."""
    with _own_trl_metrics(trainer), swapped(trainer.control, should_log=False):
        trainer.log(metrics)


def own_attributes(trainer: Trainer) -> set[str]:
    """Return the names of what a subclass or the user keeps on the Trainer, such as a step counter."""
    return vars(trainer).keys() - _names_in_trainers_code() - set(dir(Trainer))


@cache
def _names_in_trainers_code() -> set[str]:
    methods = (inspect.unwrap(member) for member in vars(Trainer).values() if inspect.isfunction(member))
    return {name for method in methods for name in method.__code__.co_names}


@contextmanager
def _own_trl_metrics(trainer: Trainer) -> Iterator[dict[str, list[float]]]:
    """TRL collects metrics in compute_loss, and adds them to whatever is logged next."""
    fresh: dict[str, dict[str, list[float]]] = {"train": defaultdict(list), "eval": defaultdict(list)}
    present = getattr(trainer, "_metrics", None)
    is_trl = isinstance(present, dict) and present.keys() == fresh.keys()
    with swapped(trainer, **{"_metrics": fresh} if is_trl else {}):
        yield fresh["eval"]
