"""Training metrics that can stand beside the validation metrics."""

import random
from collections.abc import Callable, Sized
from typing import Any

import datasets
import torch
from transformers import Trainer

from hf_trainkit._history.points import TRAIN_SAMPLE
from hf_trainkit._log import get_logger
from hf_trainkit._trainer.after_evaluation import AfterEvaluationCallback
from hf_trainkit._trainer.ranks import is_distributed, is_main_process
from hf_trainkit._trainer.side_evaluation import evaluate_aside

logger = get_logger(__name__)


class TrainMetricsCallback(AfterEvaluationCallback):
    """At each evaluation, score a fixed sample of the training set and log `train_sample_<metric>`.

    The sample is scored in eval mode with the Trainer's own `compute_metrics`. Training's weights,
    early stopping and the best checkpoint stay as they would have been.
    """

    def __init__(self, num_examples: int = 512) -> None:
        if isinstance(num_examples, bool) or not isinstance(num_examples, int) or num_examples < 1:
            raise ValueError(f"num_examples must be a whole number of at least 1, but is {num_examples!r}.")
        self.num_examples = num_examples
        self._warned: set[str] = set()
        self._sample: Any = None

    def _after_evaluation(self, trainer: Trainer) -> None:
        if trainer.train_dataset is None:
            return
        try:
            if self._sample is None:
                self._sample = _fixed_sample(trainer.train_dataset, self.num_examples)
            if self._sample is None:
                self._warn(
                    "It logs nothing, because reading this stream could use up training rows. "
                    "Use a dataset with a length, or a datasets.IterableDataset."
                )
                return
            score = trainer.compute_metrics and self._tolerant(trainer.compute_metrics)
            metrics = evaluate_aside(trainer, self._sample, TRAIN_SAMPLE, score)
        except Exception as error:
            if is_distributed():
                raise  # the other ranks are waiting for this one inside the loop
            self._warn(f"It could not score the training sample ({error!r}). Training goes on.")
            return
        if metrics:
            trainer.log(metrics)

    def _forget(self) -> None:
        super()._forget()
        self._sample = None

    def _tolerant(self, compute_metrics: Callable[..., Any]) -> Callable[..., Any]:
        def score(*args: Any, **kwargs: Any) -> Any:
            try:
                return compute_metrics(*args, **kwargs)
            except Exception as error:
                self._warn(
                    f"It logs only the loss, because compute_metrics failed on training rows ({error!r}). "
                    "It must work from the predictions and labels that it is given."
                )
                return {}

        return score

    def _warn(self, reason: str) -> None:
        kind = reason.partition("(")[0]
        if kind not in self._warned and is_main_process():
            logger.warning("TrainMetricsCallback: %s", reason)
        self._warned.add(kind)


def _fixed_sample(dataset: Any, size: int) -> Any:
    """Return the same rows on every rank and after a resume, or None where reading has side effects."""
    if isinstance(dataset, datasets.IterableDataset):
        return dataset.take(size)
    if isinstance(dataset, torch.utils.data.IterableDataset) or not isinstance(dataset, Sized):
        return None
    rows = sorted(random.Random(0).sample(range(len(dataset)), min(size, len(dataset))))
    if isinstance(dataset, datasets.Dataset):
        return dataset.select(rows, keep_in_memory=True)
    return torch.utils.data.Subset(dataset, rows)  # type: ignore[arg-type]
