"""Doing side work without moving the random numbers that training will draw next."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch


@contextmanager
def preserved_random_state(device: torch.device, *holders: object) -> Iterator[None]:
    """Restore the global generators on exit, and any that are attributes of `holders`.

    A seeded masking collator or an augmenting dataset draws from a generator of its own.
    """
    # Only this process's device: asking the others for their state would open a context on each.
    devices = [] if device.type in ("cpu", "meta", "xla") else [device]
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        for holder in holders:
            for rewind in _rewinders(holder):
                restore.callback(rewind)
        restore.enter_context(torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"))
        yield


def _rewinders(holder: object) -> Iterator[Callable[[], object]]:
    for name, value in getattr(holder, "__dict__", {}).items():
        if isinstance(value, torch.Generator | np.random.RandomState):
            yield partial(value.set_state, value.get_state())  # type: ignore[arg-type]
        elif isinstance(value, np.random.Generator):
            yield partial(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            yield partial(value.setstate, value.getstate())
        elif name == "__wrapped__":
            yield from _rewinders(value)
