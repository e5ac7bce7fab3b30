"""Doing side work without moving what training goes on from: the random state, the mode and the buffers."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import nn

from hf_trainkit._trainer.swapping import swapped

# A larger buffer of integers holds quantised weights, which no pass changes and which would double the model.
_MOST_INTEGERS = 2**16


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


@contextmanager
def model_aside(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Put the model in eval mode, on copies of its buffers, and keep the random state."""
    copies: dict[int, torch.Tensor] = {}

    def copy(buffer: torch.Tensor | None) -> torch.Tensor | None:
        if buffer is None or not (buffer.is_floating_point() or buffer.numel() <= _MOST_INTEGERS):
            return buffer
        if id(buffer) not in copies:
            copies[id(buffer)] = buffer.detach().clone()
        return copies[id(buffer)]

    with preserved_random_state(device), ExitStack() as stack:
        for module in model.modules():
            # Numbers go with buffers: a dynamic rotary embedding notes the length that its buffer is for.
            stand_ins: dict[str, object] = {
                name: value for name, value in vars(module).items() if type(value) in (int, float)
            }
            # Not eval() and train(): they may merge adapters, and would forget which modules the user froze.
            stand_ins["training"] = False
            if module._buffers and not isinstance(module, torch.jit.ScriptModule):
                stand_ins["_buffers"] = {name: copy(buffer) for name, buffer in module._buffers.items()}
            if getattr(module, "max_norm", None):  # An embedding would rescale the rows that it reads.
                stand_ins["max_norm"] = None
            stack.enter_context(swapped(module, **stand_ins))
        yield
