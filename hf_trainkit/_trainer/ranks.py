"""Agreeing across processes. Every rank must make the same calls in the same order, or they hang."""

import atexit
import os
import time
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def is_main_process() -> bool:
    """Also right before the process group exists, from the launcher's environment."""
    return dist.get_rank() == 0 if is_distributed() else os.environ.get("RANK", "0") == "0"


def on_any_rank(flag: bool, device: torch.device) -> bool:
    """Return whether any rank passed True. On several devices this waits for the device."""
    if not is_distributed():
        return flag
    votes = torch.tensor(int(flag), device=device)
    dist.all_reduce(votes)
    return bool(votes)


def from_every_rank(value: T) -> list[T]:
    """Return each rank's picklable value, in rank order."""
    if not is_distributed():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def raise_on_every_rank(error: BaseException | None) -> None:
    """Raise the first rank's error everywhere, so that none dies of "connection closed" instead."""
    errors = from_every_rank(error)
    if first := error or next(filter(None, errors), None):
        raise first


@atexit.register
def _let_gloo_finish() -> None:
    """Hand Gloo's threads the GIL, which they need to free the last collective's tensors.

    One that is still waiting for it when Python shuts down aborts the process (pytorch/pytorch#190489),
    even after `destroy_process_group`. torch offers no way to wait for them.
    """
    if "RANK" in os.environ:
        time.sleep(0.1)
