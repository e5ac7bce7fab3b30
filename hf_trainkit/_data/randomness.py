"""Doing side work without moving the random numbers that training will draw next."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch


@contextmanager
def preserved_random_state(device: torch.device) -> Iterator[None]:
    """Restore the global generators on exit."""
    # Only this process's device: asking the others for their state would open a context on each.
    devices = [] if device.type in ("cpu", "meta", "xla") else [device]
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        restore.enter_context(torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"))
        yield
