"""The events that Trainer lacks: a data loader was built, and an evaluation is about to start.

A few methods of one Trainer instance are wrapped. Its class, model, datasets and collator stay as they are,
and the wrappers serve whichever watchers are among its callbacks at the time.
"""

import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader
from transformers import Trainer
from transformers.trainer_utils import RemoveColumnsCollator

from hf_trainkit._trainer.lockstep import Lockstep
from hf_trainkit._trainer.ranks import is_distributed

_LOADER_SPLITS = {
    "get_train_dataloader": "train",
    "get_eval_dataloader": "eval",
    "get_test_dataloader": "test",
}


class LoaderWatcher:
    """A callback that wants those events. Both evaluation events come on every rank."""

    # Raised by one rank's loader, these are raised on every rank.
    _loader_errors: tuple[type[Exception], ...] = ()

    def _on_loader(self, trainer: Trainer, loader: Any, split: str) -> None:
        """May come on one rank alone."""

    def _on_evaluation_begin(self, trainer: Trainer, loader: Any, split: str) -> None: ...

    def _on_evaluation_end(self, split: str) -> None: ...


def watch_loaders(trainer: Trainer) -> None:
    for name in (*_LOADER_SPLITS, "evaluation_loop", "get_batch_samples"):
        previous = vars(trainer).get(name)
        if not isinstance(previous, _WatchedMethod):
            setattr(trainer, name, _WatchedMethod(trainer, name, previous))


def torch_loader(loader: Any) -> DataLoader | None:
    """Return the DataLoader that does the work inside Accelerate's, XLA's or DeepSpeed's wrapper."""
    for name in ("base_dataloader", "dataloader", "dl"):
        if (inner := getattr(loader, name, None)) is not None:
            return torch_loader(inner)
    return loader if isinstance(loader, DataLoader) else None


def users_collator(loader: DataLoader) -> Any:
    collator = loader.collate_fn
    return collator.data_collator if isinstance(collator, RemoveColumnsCollator) else collator


def replace_users_collator(loader: DataLoader, replacement: Callable[..., Any]) -> None:
    """Like the user's collator, the replacement sees only the columns that Trainer keeps."""
    if isinstance(loader.collate_fn, RemoveColumnsCollator):
        outer = copy.copy(loader.collate_fn)
        outer.data_collator = replacement
        replacement = outer
    loader.collate_fn = replacement


def used_columns(trainer: Trainer) -> list[str] | None:
    """Return the columns that reach the collator, or None if all do."""
    if not trainer.args.remove_unused_columns:
        return None
    trainer._set_signature_columns_if_needed()
    return trainer._signature_columns


def has_own_loss(trainer: Trainer) -> bool:
    return trainer.compute_loss_func is not None or type(trainer).compute_loss is not Trainer.compute_loss


class _WatchedMethod:
    def __init__(self, trainer: Trainer, name: str, previous: Callable[..., Any] | None) -> None:
        # Weak, so that deleting the Trainer frees the model at once.
        self._trainer = weakref.ref(trainer)
        self._name = name
        self._previous = previous

    def __reduce__(self) -> tuple[Any, ...]:
        # Ray's hyperparameter search pickles the Trainer.
        return type(self), (self._trainer(), self._name, self._previous)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        trainer = self._trainer()
        return self._previous or getattr(type(trainer), self._name).__get__(trainer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trainer: Any = self._trainer()
        watchers = [c for c in trainer.callback_handler.callbacks if isinstance(c, LoaderWatcher)]
        if not watchers:
            return self.__wrapped__(*args, **kwargs)
        if self._name == "evaluation_loop":
            return self._evaluate(trainer, watchers, *args, **kwargs)
        if self._name == "get_batch_samples":
            return self._fetch(trainer, watchers, *args, **kwargs)
        loader = self.__wrapped__(*args, **kwargs)
        for watcher in watchers:
            watcher._on_loader(trainer, loader, _LOADER_SPLITS[self._name])
        return loader

    def _evaluate(
        self, trainer: Trainer, watchers: list[LoaderWatcher], dataloader: Any, *args: Any, **kwargs: Any
    ) -> Any:
        split = kwargs.get("metric_key_prefix", "eval")
        for watcher in watchers:
            watcher._on_evaluation_begin(trainer, dataloader, split)
        if is_distributed():
            dataloader = _FirstPassInLockstep(dataloader, _lockstep(trainer, watchers, dataloader))
        output = self.__wrapped__(dataloader, *args, **kwargs)
        for watcher in watchers:
            watcher._on_evaluation_end(split)
        return output

    def _fetch(
        self,
        trainer: Trainer,
        watchers: list[LoaderWatcher],
        epoch_iterator: Iterator[Any],
        num_batches: int,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        # A subclass's own method might take fewer batches than were drawn for it.
        if is_distributed() and type(trainer).get_batch_samples is Trainer.get_batch_samples:
            lockstep = _lockstep(trainer, watchers, trainer.callback_handler.train_dataloader)
            epoch_iterator = iter(lockstep.one_step(epoch_iterator, num_batches))
        return self.__wrapped__(epoch_iterator, num_batches, *args, **kwargs)


def _lockstep(trainer: Trainer, watchers: list[LoaderWatcher], loader: Any) -> Lockstep:
    return Lockstep(
        loader, trainer.args, tuple(kind for watcher in watchers for kind in watcher._loader_errors)
    )


class _FirstPassInLockstep:
    """Only Trainer's own pass: callbacks are handed this loader too, and may read it on one rank alone."""

    def __init__(self, loader: Any, lockstep: Lockstep) -> None:
        self._loader = loader
        self._lockstep: Lockstep | None = lockstep

    def __iter__(self) -> Iterator[Any]:
        lockstep, self._lockstep = self._lockstep, None
        return lockstep.whole_pass(self._loader) if lockstep else iter(self._loader)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name == "_loader":
            raise AttributeError(name)
        return getattr(self._loader, name)
