"""Training metrics that can stand beside the validation metrics."""

from collections.abc import Callable
from typing import Any

from transformers import Trainer

from hf_trainkit._data.rows import fixed_sample, is_stream
from hf_trainkit._data.snapshot import CannotUndo
from hf_trainkit._data.untouched import untouched, untouched_metrics, untouched_model
from hf_trainkit._errors import InputError
from hf_trainkit._history.points import TRAIN_SAMPLE
from hf_trainkit._trainer.aside import preserved_random_state
from hf_trainkit._trainer.hooks import Hooks
from hf_trainkit._trainer.ranks import attempt_together, from_every_rank, is_distributed, is_main_process
from hf_trainkit._trainer.run import is_evaluating, is_new_evaluation, post_processes_predictions
from hf_trainkit._trainer.side_evaluation import evaluate_aside, log_aside, side_loader
from hf_trainkit._trainer.subscriber import Subscriber
from hf_trainkit._trainer.warn_once import WarnOnce


class TrainMetricsCallback(Subscriber):
    """Before each evaluation, score a fixed sample of the training set and log `train_sample_<metric>`.

    The sample is scored in eval mode with the Trainer's own `compute_metrics`. Training's weights,
    early stopping and the best checkpoint stay as they would have been.
    """

    def __init__(self, num_examples: int = 512) -> None:
        if isinstance(num_examples, bool) or not isinstance(num_examples, int) or num_examples < 1:
            raise InputError(f"num_examples must be a whole number of at least 1, but is {num_examples!r}.")
        self.num_examples = num_examples
        self._warn = WarnOnce(__name__)
        self._is_hooked = False

    def on_train_begin(self, *events: Any, **kwargs: Any) -> None:
        if trainer := self._find_trainer():
            Hooks.of(trainer).notes.pop(self, None)
            # Once training reads a stream, its threads may draw while the sample is taken.
            if is_stream(trainer.train_dataset) and trainer.args.eval_strategy != "no":
                self._fixed_sample(trainer)

    def on_prediction_step(self, *events: Any, **kwargs: Any) -> None:
        # The hooks miss an evaluation if the callback was only just added, or a subclass keeps its loader.
        if self._is_hooked:
            return
        if trainer := self._find_trainer():
            if is_evaluating(trainer):
                self._before_evaluation(trainer)
        else:
            self._warn("TrainMetricsCallback cannot reach its Trainer. Pass it in Trainer(callbacks=...).")

    def on_evaluate(self, *events: Any, **kwargs: Any) -> None:
        self._is_hooked = False

    def _before_evaluation(self, trainer: Trainer) -> None:
        """The sample goes first, so that whatever `compute_metrics` or a log leaves is about the eval set."""
        self._is_hooked = True
        notes = Hooks.of(trainer).notes.setdefault(self, {})
        if trainer.train_dataset is None or not is_new_evaluation(trainer, notes):
            return
        if (sample := self._fixed_sample(trainer)) is None:
            return
        metrics = attempt_together(lambda: self._score(trainer, sample), trainer.args)
        if isinstance(metrics, Exception):
            self._step_aside(metrics)
        elif metrics:
            with preserved_random_state(trainer.args.device):
                log_aside(trainer, metrics)

    def _fixed_sample(self, trainer: Trainer) -> Any:
        notes = Hooks.of(trainer).notes.setdefault(self, {})
        if notes.get("dataset") is not trainer.train_dataset:
            notes.update(dataset=trainer.train_dataset, sample=self._agreed_sample(trainer))
        return notes.get("sample")

    def _agreed_sample(self, trainer: Trainer) -> Any:
        """Return rows that every rank can load in equally many batches, or None after a warning."""
        dataset, args = trainer.train_dataset, trainer.args
        # Each rank may see another part of a stream, so the main one reads for all.
        is_shared = is_stream(dataset) and is_distributed()
        reads = is_main_process() or not is_shared
        sample = attempt_together(
            lambda: fixed_sample(dataset, self.num_examples, args.device) if reads else None, args
        )
        if is_shared and not isinstance(sample, Exception):
            sample = attempt_together(lambda: from_every_rank(sample)[0], args)
        if isinstance(sample, Exception):
            return self._step_aside(sample)
        if is_distributed():
            # Once the model runs, a rank that fails or runs out would leave the others waiting.
            count = attempt_together(lambda: _count_batches(trainer, sample), args)
            if isinstance(count, Exception):
                return self._step_aside(count)
            if len(set(from_every_rank(count))) > 1:
                return self._step_aside(ValueError("the ranks have different numbers of rows"))
        return sample

    def _score(self, trainer: Trainer, sample: Any) -> dict[str, float]:
        score = trainer.compute_metrics and self._tolerant(trainer.compute_metrics)
        if post_processes_predictions(trainer):
            score = None
            self._warn(
                "TrainMetricsCallback logs only the loss, so the scores get no training curve. The "
                "Trainer's post_process_function needs the raw examples to make answers, and training "
                "rows lack them. To score some, prepare them as you do the eval set and pass them to "
                'trainer.evaluate(..., metric_key_prefix="train").'
            )
        with (
            untouched(sample, trainer.data_collator, device=trainer.args.device),
            untouched_model(trainer),
            untouched_metrics(trainer.compute_metrics, trainer.args.device),
            side_loader(trainer, sample) as loader,
        ):
            return evaluate_aside(trainer, loader, TRAIN_SAMPLE, score)

    def _tolerant(self, compute_metrics: Callable[..., Any]) -> Callable[..., Any]:
        def score(*args: Any, **kwargs: Any) -> Any:
            try:
                return compute_metrics(*args, **kwargs)
            except Exception as error:
                self._warn(
                    "TrainMetricsCallback logs only the loss, because compute_metrics failed on training "
                    f"rows ({error!r}). It must work from the predictions and labels that it is given.",
                    about="metrics",
                )
                return {}

        return score

    def _step_aside(self, error: Exception) -> None:
        if isinstance(error, CannotUndo):
            self._warn(
                "TrainMetricsCallback logs nothing, because a look at the training data could change the "
                f"run: {error}. To get training scores, add some training rows to a dict eval_dataset."
            )
        else:
            self._warn(
                f"TrainMetricsCallback could not score its sample ({error!r}). The run goes on.",
                about="sample",
            )


def _count_batches(trainer: Trainer, sample: Any) -> int:
    with (
        untouched(sample, trainer.data_collator, device=trainer.args.device),
        side_loader(trainer, sample) as loader,
    ):
        return sum(1 for _ in loader)
