"""Trying out a user's dataset or collator without changing what it will give the Trainer."""

import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils.data import Dataset

from hf_trainkit._trainer.randomness import preserved_random_state


@contextmanager
def untouched(subject: object, device: torch.device) -> Iterator[None]:
    """Put back the global random state, and the subject's own generators, counters, caches and handles.

    A file that a dataset opens on first use must not stay open here: its loader workers would share it.
    """
    parts = list(_parts(subject))
    with preserved_random_state(device, *parts), ExitStack() as restore:
        for part in parts:
            for value in (vars(part), *vars(part).values()):
                if type(value) in (list, dict, set):
                    restore.callback(_refill, value, value.copy())
        yield


def holds_iterator(dataset: object) -> bool:
    """What was drawn from one cannot be put back."""
    return any(isinstance(value, Iterator) for part in _parts(dataset) for value in vars(part).values())


def _parts(subject: object, seen: set[int] | None = None) -> Iterator[Any]:
    """Yield the subject, and the datasets, transforms and collators that it is made of."""
    seen = set() if seen is None else seen
    if id(subject) in seen or not isinstance(getattr(subject, "__dict__", None), dict):
        return
    seen.add(id(subject))
    yield subject
    for name, value in list(vars(subject).items()):
        for member in value if name == "datasets" and isinstance(value, list) else [value]:
            is_step = callable(member) and not isinstance(member, torch.nn.Module | type)
            if isinstance(member, Dataset) or (is_step and not hasattr(member, "model_max_length")):
                yield from _parts(member, seen)


def _refill(container: Any, contents: Any) -> None:
    now, then = (part.values() if isinstance(part, dict) else part for part in (container, contents))
    if len(container) == len(contents) and all(map(operator.is_, now, then)):
        return
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)
