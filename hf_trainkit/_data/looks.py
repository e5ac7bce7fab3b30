"""Looks at the user's data before training needs it. All that run the user's code share one forked worker."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from transformers import Trainer

from hf_trainkit._data.forked import Failure, run_forked
from hf_trainkit._log import note_swallowed
from hf_trainkit._trainer.events import callbacks_of
from hf_trainkit._trainer.hooks import Hooks
from hf_trainkit._trainer.subscriber import Subscriber

T = TypeVar("T")


@dataclass(frozen=True)
class Look(Generic[T]):
    work: Callable[[], T]
    instead: Callable[[Failure], T]  # makes the result if the work was not done
    runs_users_code: bool


class Looker(Subscriber):
    """A callback that looks at the data before the first step."""

    def _looks(self, trainer: Trainer) -> Sequence[Look[Any]]:
        raise NotImplementedError

    def _take_first_looks(self, trainer: Trainer) -> list[Any]:
        """Call it once before the first step. The first callback to do so takes the looks of all."""
        notes = Hooks.of(trainer).notes
        state, seen = notes.get(Looker, (None, {}))
        # Each call of `train()` has a state of its own.
        if state is not trainer.state or id(self) not in seen:
            lookers = [each for each in callbacks_of(trainer) if isinstance(each, Looker)]
            wanted = {id(each): each._looks(trainer) for each in lookers}
            results = iter(take([look for looks in wanted.values() for look in looks]))
            seen = {key: [next(results) for _ in looks] for key, looks in wanted.items()}
            notes[Looker] = trainer.state, seen
        return seen.pop(id(self))


def take(looks: Sequence[Look[T]]) -> list[T]:
    forked = iter(run_forked([look.work for look in looks if look.runs_users_code]))
    results = [next(forked) if look.runs_users_code else attempt(look.work) for look in looks]
    return [
        look.instead(result) if isinstance(result, Failure) else result
        for look, result in zip(looks, results, strict=True)
    ]


def attempt(work: Callable[[], T]) -> T | Failure:
    try:
        return work()
    except Exception as error:  # If the data is broken, Trainer will say so.
        note_swallowed(error)
        return Failure(f"reading the rows failed ({error!r})", traceback.format_exc())
