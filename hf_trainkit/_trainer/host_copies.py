"""Reading a batch on the CPU after it has moved to a device, without waiting for that device."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from accelerate.data_loader import DataLoaderShard
from accelerate.utils import send_to_device
from torch.utils.weak import WeakIdKeyDictionary
from transformers import Trainer

from hf_trainkit._trainer.swapping import swapped

# For each moved tensor, its version at that time and its original.
_ORIGINALS = WeakIdKeyDictionary()


def keeping_host_copies(trainer: Trainer, batches: Iterator[Any]) -> Iterator[Any]:
    """Yield the same batches on the same device, but make the move here, where the originals can be kept."""
    while True:
        # Before an epoch's first batch this is no loader, or one that somebody left half read.
        loader = trainer.accelerator.gradient_state.active_dataloader
        device = loader.device if isinstance(loader, DataLoaderShard) else None
        try:
            if device is None or device.type == "cpu" or device != trainer.accelerator.device:
                yield next(batches)
                continue
            with swapped(loader, device=None):
                batch = next(batches)
        except StopIteration:
            return
        originals = dict(batch) if isinstance(batch, Mapping) else {}  # A BatchEncoding moves in place.
        moved = send_to_device(batch, device, non_blocking=loader._non_blocking)
        for name, original in originals.items():
            if isinstance(original, torch.Tensor) and original.is_cpu:
                _ORIGINALS[moved[name]] = moved[name]._version, original
        yield moved


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Only a tensor that was edited or made on the device has to be fetched."""
    version, original = _ORIGINALS.get(tensor, (None, None))
    return original if original is not None and version == tensor._version else tensor.cpu()
