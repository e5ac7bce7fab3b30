"""Doing side work without moving the random numbers that training will draw next."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def preserved_random_state(device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # Only this process's device: asking the others for their state would open a context on each.
    devices = [] if device.type in ("cpu", "meta", "xla") else [device]
    try:
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
