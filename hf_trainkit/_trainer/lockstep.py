"""Making an error in one rank's data loader every rank's error.

Left alone, the other ranks wait in their next collective, and die of a timeout or a closed connection.
"""

from collections.abc import Iterable, Iterator
from datetime import timedelta
from functools import lru_cache
from itertools import islice
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from accelerate.data_loader import DataLoaderDispatcher
from accelerate.utils import broadcast_object_list
from transformers import TrainingArguments

from hf_trainkit._trainer.ranks import on_any_rank, raise_on_every_rank

_DONE, _LOADED, _FAILED = range(3)
_CONNECT_TIMEOUT = timedelta(seconds=60)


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
        highest = _highest_vote(_FAILED if error else state, self._args)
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


def _highest_vote(vote: int, args: TrainingArguments) -> int:
    group = _host_group(dist.group.WORLD, args.device)
    if group is None:
        votes = torch.tensor([vote], device=args.device)
        dist.all_reduce(votes, dist.ReduceOp.MAX)
        return int(votes)
    votes = torch.tensor([vote], device="cpu")
    options: Any = dist.AllreduceOptions()
    # Rank 0 may be busy with a checkpoint for far longer than connecting may take.
    options.reduceOp, options.timeout = dist.ReduceOp.MAX, timedelta(seconds=args.ddp_timeout)
    group.allreduce([votes], options).wait()
    return int(votes)


@lru_cache(maxsize=1)
def _host_group(world: object, device: torch.device) -> Any:
    """Return a group that talks between CPUs, so that a vote waits for no device; None if Gloo cannot."""
    if on_any_rank(not dist.is_gloo_available(), device):
        return None
    try:
        group = dist.new_group(backend="gloo", timeout=_CONNECT_TIMEOUT)
    except RuntimeError:
        group = None
    return None if on_any_rank(group is None, device) else group
