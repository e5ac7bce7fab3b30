"""Making an error in one rank's data loader every rank's error.

Left alone, the other ranks wait in their next collective, and die of a timeout or a closed connection.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NoReturn

import torch.distributed as dist
from accelerate.data_loader import DataLoaderDispatcher
from accelerate.utils import broadcast_object_list
from transformers import TrainingArguments

from hf_trainkit._trainer.ranks import highest_vote, raise_on_every_rank

_DONE, _LOADED, _FAILED = range(3)


class Lockstep:
    """Draws batches on every rank at once. Only the `shared` errors are passed on."""

    def __init__(self, loader: Any, args: TrainingArguments, shared: tuple[type[Exception], ...]) -> None:
        self._dispatched = isinstance(loader, DataLoaderDispatcher)
        self._args = args
        self._shared = shared

    def one_step(self, batches: Iterator[Any], count: int) -> list[Any]:
        """Return the batches of one optimizer step."""
        drawn, error = self._draw(batches, count)
        # A rank whose epoch ends early takes no step, and votes with its next epoch's first batch.
        if drawn or error:
            self._agree(_LOADED, error)
        return drawn

    def whole_pass(self, loader: Iterable[Any]) -> Iterator[Any]:
        batches = iter(loader)
        while True:
            drawn, error = self._draw(batches, 1)
            if self._agree(_LOADED if drawn else _DONE, error) == _DONE:
                return
            yield from drawn

    def _draw(self, batches: Iterator[Any], count: int) -> tuple[list[Any], Exception | None]:
        try:
            return list(islice(batches, count)), None
        except self._shared as error:
            if not self._dispatched:
                error.add_note(f"Found on rank {dist.get_rank()}.")
                return [], error
            # Rank 0 loads for all, and the others are waiting for its description of the batch.
            if dist.get_rank() == 0:
                broadcast_object_list([_RaisedOnArrival(error), True])
            raise

    def _agree(self, state: int, error: Exception | None) -> int:
        if self._dispatched:
            return state
        highest = highest_vote(_FAILED if error else state, self._args)
        if highest == _FAILED:
            raise_on_every_rank(error)
        return highest


class _RaisedOnArrival:
    def __init__(self, error: Exception) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _raise, (self._error,)


def _raise(error: Exception) -> NoReturn:
    raise error


class FirstPassInLockstep:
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
