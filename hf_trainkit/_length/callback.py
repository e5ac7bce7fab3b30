"""The sequence-length guard."""

from numbers import Integral
from typing import Any, Literal

from torch import nn
from transformers import Trainer

from hf_trainkit._data.looks import Look, Looker, take
from hf_trainkit._errors import InputError
from hf_trainkit._length.collator import GuardedCollator
from hf_trainkit._length.errors import SequenceLengthError
from hf_trainkit._length.limit import length_limit
from hf_trainkit._length.reporter import Reporter
from hf_trainkit._length.review import Review, Reviewer
from hf_trainkit._length.rules import read_rules
from hf_trainkit._length.special_tokens import read_special_tokens
from hf_trainkit._length.truncate import Truncator
from hf_trainkit._trainer import loaders
from hf_trainkit._trainer.hooks import Hooks
from hf_trainkit._trainer.methods import has_own_loss
from hf_trainkit._trainer.model import model_of
from hf_trainkit._trainer.notices import notices_of
from hf_trainkit._trainer.own_inputs import own_inputs
from hf_trainkit._trainer.subscriber import has_callback

_ATTACH = "Call guard.attach(trainer) before train(), evaluate() or predict()."


class SequenceLengthGuardCallback(Looker):
    """Stops a run with over-long rows before its first step, or cuts them so that it works.

        Trainer(..., callbacks=[SequenceLengthGuardCallback()])

    It also names token ids beyond the embedding table, class labels beyond `num_labels`, rows with
    nothing to learn from, and an end token that is masked as padding.

    Args:
        on_overflow: "raise" for a `SequenceLengthError` (a warning where the model would not crash), or
            "truncate" to cut rows as the tokenizer would have.
        max_length: Used as a hard limit in place of the model's own.
    """

    _loader_errors = (SequenceLengthError,)
    _gives_notices = True

    def __init__(
        self, on_overflow: Literal["raise", "truncate"] = "raise", *, max_length: int | None = None
    ) -> None:
        if on_overflow not in ("raise", "truncate"):
            raise InputError(f'on_overflow must be "raise" or "truncate". Received: {on_overflow!r}')
        is_count = isinstance(max_length, Integral) and not isinstance(max_length, bool) and max_length > 0
        if max_length is not None and not is_count:
            raise InputError(f"max_length must be a positive integer. Received: {max_length!r}")
        self.on_overflow = on_overflow
        self.max_length = None if max_length is None else int(max_length)
        self._reporter = Reporter()
        self._evaluating: str | None = None

    def attach(self, trainer: Trainer) -> None:
        """Guard `trainer`, and join its callbacks. For one that is already built, or out of reach."""
        if not has_callback(trainer, self):
            trainer.add_callback(self)
        Hooks.of(trainer).attach()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer, loader = self._find_trainer(), kwargs.get("train_dataloader")
        if trainer is not None:
            self._reporter.hand_over_to(notices_of(trainer))
            self._warn_of_unsafe_max_length(model_of(trainer))
            self._reporter.announce(self._take_first_looks(trainer))
            return
        self._reporter.warn(
            "SequenceLengthGuardCallback cannot reach its Trainer, so it guards the training data only: "
            f"the eval sets, evaluate() and predict() are unguarded. {_ATTACH}"
        )
        self._warn_of_unsafe_max_length(kwargs["model"])
        reviewer = self._guard(loader, "train", kwargs["model"], kwargs.get("processing_class"), None)
        self._reporter.announce(take([reviewer.look(loaders.dataset_of(loader), "train")]))

    def _looks(self, trainer: Trainer) -> list[Look[Review]]:
        loader, model = trainer.callback_handler.train_dataloader, model_of(trainer)
        reviewer = self._guard(loader, "train", model, trainer.processing_class, trainer)
        datasets = {"train": loaders.dataset_of(loader), **loaders.eval_sets(trainer)}
        return [reviewer.look(data, split) for split, data in datasets.items()]

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._reporter.poll("train")

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._evaluating:
            self._reporter.poll(self._evaluating)
            return
        self._reporter.warn(
            f"This evaluation is unguarded: it began before the length guard was attached. {_ATTACH}"
        )
        self._find_trainer()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._reporter.close("train")

    def _on_loader(self, trainer: Trainer, loader: Any, split: str) -> None:
        self._guard(loader, split, model_of(trainer), trainer.processing_class, trainer)

    def _on_evaluation_begin(self, trainer: Trainer, loader: Any, prefix: str) -> None:
        split = self._evaluating = _apart_from_training(prefix)
        reviewer = self._guard(loader, split, model_of(trainer), trainer.processing_class, trainer)
        # During training, the eval sets were reviewed before the first step.
        if not trainer.is_in_train:
            self._warn_of_unsafe_max_length(model_of(trainer))
            self._reporter.announce([reviewer.review_stored(loaders.dataset_of(loader), split)])

    def _on_evaluation_end(self, trainer: Trainer, prefix: str, rows: int) -> None:
        self._reporter.close(_apart_from_training(prefix))

    def _guard(
        self, loader: Any, split: str, model: nn.Module, processor: Any, trainer: Trainer | None
    ) -> Reviewer:
        """Put the checks into `loader`. Each time anew: the model may have been replaced or resized."""
        inner = loaders.torch_loader(loader)
        collator: Any = (
            loaders.users_collator(inner) if inner is not None else getattr(trainer, "data_collator", None)
        )
        if isinstance(collator, GuardedCollator):
            collator = collator.__wrapped__
        tokenizer = loaders.tokenizer_among(processor, collator)
        own = own_inputs(trainer) if trainer else None
        rules = read_rules(model, tokenizer, self.max_length, bool(trainer and has_own_loss(trainer)), own)
        truncator = None
        if inner is None:
            self._reporter.warn(
                f"The {split} loader is no torch DataLoader, so its batches are neither checked nor cut."
            )
        else:
            if self.on_overflow == "truncate":
                truncator = Truncator(rules, read_special_tokens(tokenizer))
            notes = self._reporter.notes_for(split, inner.num_workers, rules)
            loaders.replace_users_collator(inner, GuardedCollator(collator, rules, truncator, split, notes))
        return Reviewer(rules, truncator, collator, loaders.used_columns(trainer) if trainer else None, own)

    def _warn_of_unsafe_max_length(self, model: nn.Module) -> None:
        if self.max_length is None:
            return
        own = length_limit(model)
        if own.hard and own.tokens is not None and own.tokens < self.max_length:
            self._reporter.warn(
                f"max_length={self.max_length} lets through rows that will probably crash the model, "
                f"which accepts {own.tokens:,} tokens: {own.reason}."
            )


def _apart_from_training(prefix: str) -> str:
    """Return a name for an evaluation, which under the prefix "train" would share the training loader's."""
    return "train_eval" if prefix == "train" else prefix
