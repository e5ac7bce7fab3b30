"""Scoring a dataset with Trainer's own loop, unseen by early stopping and the other callbacks."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

from transformers import Trainer

from hf_trainkit._trainer.calling import running_argument
from hf_trainkit._trainer.randomness import preserved_random_state
from hf_trainkit._trainer.swapping import swapped


def evaluate_aside(
    trainer: Trainer, dataset: Any, prefix: str, compute_metrics: Callable[..., Any] | None
) -> dict[str, float]:
    """Return the loss and metrics. Call it on every rank, from `on_evaluate`."""
    handler = trainer.callback_handler
    with (
        preserved_random_state(trainer.args.device, trainer.data_collator, trainer.train_dataset),
        swapped(handler, on_prediction_step=lambda args, state, control: control, eval_dataloader=None),
        swapped(trainer, compute_metrics=compute_metrics),
    ):
        metrics = trainer.evaluation_loop(
            # The eval loader is cached under one key when workers persist; the test loader never is.
            trainer.get_test_dataloader(dataset),
            description="Evaluation",
            prediction_loss_only=True if compute_metrics is None else None,
            ignore_keys=running_argument(trainer, "evaluate", "ignore_keys"),
            metric_key_prefix=prefix,
        ).metrics
    metrics.pop(f"{prefix}_model_preparation_time", None)
    return metrics | {f"{prefix}_{name}": value for name, value in _take_trl_metrics(trainer).items()}


def _take_trl_metrics(trainer: Trainer) -> dict[str, float]:
    """TRL collects metrics in compute_loss, and would log this dataset's as the eval set's."""
    collected = getattr(trainer, "_metrics", None)
    pending = collected.get("eval", {}) if isinstance(collected, dict) else {}
    means = {name: fmean(values) for name, values in pending.items() if values}
    pending.clear()
    return means
