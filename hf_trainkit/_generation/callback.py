"""Scores for what a model generates, beside its eval loss."""

import logging
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Integral
from statistics import fmean
from typing import Any, Protocol

from transformers import Trainer

from hf_trainkit._errors import InputError
from hf_trainkit._generation.answers import Answer, Answerer, tokenizer_for_answers
from hf_trainkit._generation.sample import EvalSample
from hf_trainkit._generation.section import shown, write_answers
from hf_trainkit._history.history import flattened
from hf_trainkit._history.points import TRAIN_SAMPLE, as_number
from hf_trainkit._log import get_logger, note_swallowed
from hf_trainkit._sinks.trackers import PrivateTrackers
from hf_trainkit._trainer.aside import preserved_random_state
from hf_trainkit._trainer.generating import generate_aside
from hf_trainkit._trainer.hooks import Hooks
from hf_trainkit._trainer.ranks import gather_between_cpus
from hf_trainkit._trainer.run import best_metric_key
from hf_trainkit._trainer.subscriber import Subscriber
from hf_trainkit._trainer.warn_once import WarnOnce

logger = get_logger(__name__)

_NAME = "GenerationMetricsCallback"
_EXACT_MATCH, _STOP_RATE = "exact_match", "stop_rate"


class MetricModule(Protocol):
    def compute(self, *, predictions: Any, references: Any) -> Any: ...


@dataclass
class _Evaluation:
    prefix: str
    sample: EvalSample | None = None
    obstacle: str = ""  # why there are no answers


@dataclass
class _Notes:
    is_predicting: bool = False
    evaluation: _Evaluation | None = None
    shown_sets: set[str] = field(default_factory=set)


class GenerationMetricsCallback(Subscriber):
    """At each evaluation, generate for a fixed sample of the eval set, and score the answers.

    It logs `eval_exact_match` and `eval_stop_rate`, both from 0 to 1. A causal model's reference is a row's
    last stretch of labels, and its prompt is all before that. The text goes to TensorBoard and to
    `<output_dir>/_private/index.html`, both in folders that `push_to_hub` leaves out.

    Args:
        metric: A module from `evaluate`, or a function of `predictions=` and `references=`, which are lists
            of strings. The numbers in its dict are logged too. Like `compute_metrics`, it runs on every rank.
        num_examples: The size of the sample, for all ranks together.
        max_new_tokens: The longest answer. By default it is half as long again as the longest reference.
    """

    def __init__(
        self,
        metric: MetricModule | Callable[..., Mapping[str, Any]] | None = None,
        *,
        num_examples: int = 64,
        max_new_tokens: int | None = None,
    ) -> None:
        if metric is not None and not callable(getattr(metric, "compute", metric)):
            raise InputError(
                'metric must be a module such as evaluate.load("rouge"), or a function of predictions= and '
                f"references= that returns a dict, but is {metric!r}."
            )
        self.metric, self.num_examples = metric, _count("num_examples", num_examples)
        self.max_new_tokens = None if max_new_tokens is None else _count("max_new_tokens", max_new_tokens)
        self._warn = WarnOnce(__name__)

    def on_train_begin(self, *events: Any, **kwargs: Any) -> None:
        self._find_trainer()

    def on_evaluate(self, *events: Any, **kwargs: Any) -> None:
        trainer = self._find_trainer()
        if trainer is None or self not in Hooks.of(trainer).notes:
            self._warn(f"{_NAME} has missed this evaluation. Pass it in Trainer(callbacks=...).")

    def _on_loader(self, trainer: Trainer, loader: Any, split: str) -> None:
        self._notes(trainer).is_predicting = split == "test"

    def _on_evaluation_begin(self, trainer: Trainer, loader: Any, prefix: str) -> None:
        notes = self._notes(trainer)
        notes.evaluation = None if notes.is_predicting or prefix == TRAIN_SAMPLE else _Evaluation(prefix)
        if evaluation := notes.evaluation:
            with _noting_obstacle(evaluation):
                special_ids = tokenizer_for_answers(trainer).all_special_ids
                evaluation.sample = EvalSample(trainer, self.num_examples, special_ids)

    def _on_prediction_batch(self, trainer: Trainer, batch: Any) -> None:
        if (evaluation := self._notes(trainer).evaluation) and evaluation.sample and not evaluation.obstacle:
            with _noting_obstacle(evaluation):
                evaluation.sample.add(trainer, batch)

    def _evaluation_logs(self, trainer: Trainer) -> dict[str, float]:
        notes = self._notes(trainer)
        evaluation, notes.evaluation = notes.evaluation, None
        if not evaluation:
            return {}
        prefix, answers = evaluation.prefix, self._answers(trainer, evaluation)
        if not answers:
            self._warn(f"{_NAME} has no {prefix}_ scores, because {evaluation.obstacle}", about=prefix)
            return self._stand_in(trainer, prefix)
        scores = {
            _EXACT_MATCH: fmean(answer.text == answer.reference for answer in answers),
            _STOP_RATE: fmean(answer.stopped for answer in answers),
        }
        with preserved_random_state(trainer.args.device):
            if self.metric is not None:
                scores = self._with_users_scores(scores, trainer, prefix, answers)
            if trainer.state.is_world_process_zero:
                self._show(trainer, prefix, answers)
        # All ranks must choose the same checkpoint, and stop at the same step.
        return gather_between_cpus(scores, trainer.args)[0]

    def _notes(self, trainer: Trainer) -> _Notes:
        return Hooks.of(trainer).notes.setdefault(self, _Notes())

    def _answers(self, trainer: Trainer, evaluation: _Evaluation) -> list[Answer]:
        """Every rank must get here. All get all the answers, or none and the same obstacle."""

        def may_go_on() -> bool:
            obstacles = gather_between_cpus(evaluation.obstacle, trainer.args)
            evaluation.obstacle = next(filter(None, obstacles), "")
            return not evaluation.obstacle

        if not may_go_on() or evaluation.sample is None:
            return []
        own: dict[int, Answer] = {}
        with _noting_obstacle(evaluation):
            examples, unusable = evaluation.sample.of_all_ranks(trainer)
            if unusable:
                self._warn(
                    f"{_NAME} leaves out {unusable:.1%} of the rows of {evaluation.prefix}, which lack a "
                    "prompt or a reference.",
                    about=f"unusable in {evaluation.prefix}",
                    level=logging.INFO,
                )
            answerer = Answerer(trainer, examples, self.max_new_tokens)
            if isinstance(share := generate_aside(trainer, answerer.own_share), Exception):
                evaluation.obstacle = _reason(share)
            else:
                own = share
        if not may_go_on():
            return []
        answers = ChainMap(*gather_between_cpus(own, trainer.args))
        return [answers[place] for place in sorted(answers)]

    def _with_users_scores(
        self, scores: dict[str, float], trainer: Trainer, prefix: str, answers: list[Answer]
    ) -> dict[str, float]:
        compute: Any = getattr(self.metric, "compute", self.metric)
        try:
            result = compute(
                predictions=[answer.text for answer in answers],
                references=[answer.reference for answer in answers],
            )
            if not isinstance(result, Mapping):
                raise TypeError(f"it returned {type(result).__name__}")
        except Exception as error:
            note_swallowed(error)
            self._warn(
                f"{_NAME}'s metric failed ({error!r}), and the run goes on without its scores. It is called "
                "with predictions= and references=, two lists of strings, and must return a dict of numbers.",
                about="metric",
            )
            return self._stand_in(trainer, prefix) | scores
        for name, value in flattened(dict(result)).items():
            if (number := as_number(value)) is not None:
                scores[str(name).removeprefix(f"{prefix}_")] = number
            else:
                self._warn(f"{_NAME} does not log {name}, which is not one number.", level=logging.INFO)
        return scores

    def _stand_in(self, trainer: Trainer, prefix: str) -> dict[str, float]:
        """Trainer would raise before it saves if `metric_for_best_model` were missing. NaN is never best."""
        before, _, name = best_metric_key(trainer).partition(f"{prefix}_")
        may_be_the_users = self.metric is not None and name and not name.endswith("loss")
        is_ours = not before and (name in (_EXACT_MATCH, _STOP_RATE) or may_be_the_users)
        return {name: math.nan} if is_ours else {}

    def _show(self, trainer: Trainer, prefix: str, answers: list[Answer]) -> None:
        rows = [(answer.prompt, answer.reference, shown(answer)) for answer in answers]
        PrivateTrackers(trainer).write_table(f"answers/{prefix}", ("prompt", "reference", "answer"), rows)
        shown_sets = self._notes(trainer).shown_sets
        own_steps = {log["step"] for log in trainer.state.log_history if f"{prefix}_{_STOP_RATE}" in log}
        if prefix in shown_sets:
            own_steps.add(0)  # train() clears the log of an evaluation that came before it.
        try:
            page = write_answers(trainer, prefix, answers, own_steps)
        except Exception as error:
            note_swallowed(error)
            self._warn(f"Cannot put the answers on the private page: {error}. The run goes on.", about="page")
            return
        if not shown_sets:
            logger.info("The model's answers, at each evaluation: %s", page)
        shown_sets.add(prefix)


def _count(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | Integral) or value < 1:
        raise InputError(f"{name} must be a whole number of at least 1, but is {value!r}.")
    return int(value)


@contextmanager
def _noting_obstacle(evaluation: _Evaluation) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(error, InputError):
            note_swallowed(error)
        evaluation.obstacle = _reason(error)


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, InputError) else f"it failed ({error!r}). The run goes on."
