"""The parts of a model that the routes stand in for, found by its structure."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from hf_trainkit._trainer.model import unwrapped
from hf_trainkit._trainer.swapping import swapped

Call = Callable[..., Any]
# For each module, the attributes that stand in for its own during one forward pass.
Swaps = dict[nn.Module, dict[str, Any]]

_CHECKPOINTERS = ("_gradient_checkpointing_func", "checkpoint_fn")


class Parts:
    def __init__(self, model: Any) -> None:
        """`model` is a transformers model, without wrappers."""
        self.model = model
        self.modules: list[nn.Module] = list(model.modules())
        self.config = model.config.get_text_config()
        self.head: nn.Module | None = model.get_output_embeddings()
        lists = [part for part in self.modules if isinstance(part, nn.ModuleList) and len(part)]
        # The stack of blocks is the list with the most in it.
        self._stack = max(lists, key=lambda part: len(list(part.modules())), default=nn.ModuleList())
        self._entries = list(self._stack)
        self.blocks = [unwrapped(block) for block in self._stack]
        self.linears = [linear for block in self.blocks for linear in _linears(block)]
        self.weights_per_block = sum(map(_size, self.linears)) // max(len(self.blocks), 1)
        self.takes_use_cache = "use_cache" in inspect.signature(type(model).forward).parameters
        self.hidden_size: int = getattr(self.config, "hidden_size", 0)

    def are_current(self) -> bool:
        return list(self._stack) == self._entries and self.model.get_output_embeddings() is self.head

    def tied_table(self) -> nn.Embedding | None:
        """Return the input embeddings, if they are a plain table that shares the head's weight."""
        table = self.model.get_input_embeddings()
        is_tied = is_plain(table, nn.Embedding) and table.weight is getattr(self.head, "weight", None)
        return table if is_tied and not (table.max_norm or table.scale_grad_by_freq) else None


def is_plain(module: nn.Module | None, kind: type) -> bool:
    """Return whether the module is nothing but this class, so that a kernel may do its work."""
    return type(module) is kind and "forward" not in vars(module)


def _size(linear: Any) -> int:
    return linear.nf * linear.nx if isinstance(linear, Conv1D) else linear.in_features * linear.out_features


def _linears(module: nn.Module) -> Iterator[nn.Module]:
    """An adapter counts as one layer with the layer that it wraps."""
    is_adapter = "base_layer" in module._modules and hasattr(module, "in_features")
    if isinstance(module, nn.Linear | Conv1D) or is_adapter:
        yield module
    else:
        for child in module.children():
            yield from _linears(child)


@contextmanager
def standing_in(swaps: Swaps) -> Iterator[None]:
    with ExitStack() as stack:
        for module, attributes in swaps.items():
            stack.enter_context(swapped(module, **attributes))
        yield


def through_checkpoints(swaps: Swaps, parts: Parts) -> Swaps:
    """Add what brings the swaps back when checkpointing recomputes a block, in the backward pass."""
    result = dict(swaps)
    for module in parts.modules:
        for name in _CHECKPOINTERS:
            if checkpoint := vars(module).get(name):
                inside = {part: swaps[part] for part in module.modules() if part in swaps}
                result[module] = result.get(module, {}) | {name: partial(_checkpoint, checkpoint, inside)}
    return result


def _checkpoint(checkpoint: Call, swaps: Swaps, function: Call, /, *args: Any, **kwargs: Any) -> Any:
    def swapped_in(*args: Any, **kwargs: Any) -> Any:
        with standing_in(swaps):
            return function(*args, **kwargs)

    return checkpoint(swapped_in, *args, **kwargs)
