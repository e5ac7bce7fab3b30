"""Running the user's dataset, collator or model on the side, without changing what training will get."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers import Trainer

from hf_trainkit._data.kinds import is_users
from hf_trainkit._data.snapshot import Snapshot
from hf_trainkit._trainer.aside import preserved_random_state
from hf_trainkit._trainer.model import model_of
from hf_trainkit._trainer.sharding import is_sharded
from hf_trainkit._trainer.side_evaluation import own_attributes

_MOST_BUFFER_BYTES = 2**29
_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_MODULE_INSIDES = frozenset(vars(torch.nn.Module()))


@contextmanager
def untouched(*subjects: object, device: torch.device) -> Iterator[None]:
    """Put back the global random state, and every generator, counter, cache and file in the subjects.

    Raises CannotUndo on entry if one of them holds something that cannot be put back. A file that a dataset
    opens on first use is forgotten too: its loader workers would otherwise share it.
    """
    snapshot = Snapshot()
    snapshot.add(subjects)
    with _restored(snapshot, device):
        yield


@contextmanager
def untouched_model(trainer: Trainer) -> Iterator[None]:
    """Put back what forward passes leave behind in buffers, and in the user's modules, hooks and Trainer."""
    snapshot = Snapshot(only_users=True, most_bytes=_MOST_BUFFER_BYTES)
    snapshot.add_attributes(trainer, partial(own_attributes, trainer))
    # Outside training, the first pass also moves and shards the model, which must last.
    for module in model_of(trainer).modules() if trainer.is_in_train or not is_sharded(trainer) else ():
        snapshot.add([module._buffers, *users_hooks(module), type(module)])
        if getattr(module, "max_norm", None) and isinstance(module.weight, torch.Tensor):
            snapshot.add_tensor(module.weight)  # An embedding rescales the rows that it reads.
        # A dynamic rotary embedding notes the length that its buffer was made for.
        if is_users(type(module)) or (
            module._buffers and type(module).__module__.startswith("transformers.")
        ):
            snapshot.add_attributes(module, partial(_own_names, module))
    with _restored(snapshot, trainer.args.device):
        yield


@contextmanager
def untouched_metrics(compute_metrics: object, device: torch.device) -> Iterator[None]:
    """Put back what it remembers, such as its best score so far, but not the lists that it adds to."""
    snapshot = Snapshot(only_users=True, keeps_lists=True)
    snapshot.add([compute_metrics])
    with _restored(snapshot, device):
        yield


def _own_names(module: torch.nn.Module) -> set[str]:
    # Accelerate adds these as it prepares a model, which may happen in the first look.
    return vars(module).keys() - _MODULE_INSIDES - {"forward", "_original_forward", "_is_accelerate_prepared"}


def users_hooks(module: torch.nn.Module) -> list[Callable[..., object]]:
    """Return the code of the user's that runs around this module's forward pass."""
    hooks = [
        *module._forward_pre_hooks.values(),
        *module._forward_hooks.values(),
        vars(module).get("forward"),
    ]
    return [hook for hook in hooks if hook is not None and is_users(getattr(hook, "func", hook))]


@contextmanager
def _restored(snapshot: Snapshot, device: torch.device) -> Iterator[None]:
    with _signals_held(), preserved_random_state(device):
        try:
            yield
        finally:
            snapshot.restore()


@contextmanager
def _signals_held() -> Iterator[None]:
    """Run the user's handlers afterwards, or a flag that one sets, such as "save now", is put back too."""
    names = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.getsignal(number) for name in names if (number := getattr(signal, name, None))}
    own: dict[int, Any] = {
        number: handler
        for number, handler in handlers.items()
        if callable(handler) and handler is not signal.default_int_handler
    }
    held: list[int] = []
    for number in own:
        signal.signal(number, lambda received, _: held.append(received))
    try:
        yield
    finally:
        for number, handler in own.items():
            signal.signal(number, handler)
        for number in held:
            signal.raise_signal(number)
