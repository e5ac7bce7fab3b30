"""Running the user's dataset, collator or model on the side, without changing what training will get."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from transformers import Trainer

from hf_trainkit._data.kinds import is_users
from hf_trainkit._data.randomness import preserved_random_state
from hf_trainkit._data.snapshot import Snapshot
from hf_trainkit._trainer.model import model_of
from hf_trainkit._trainer.sharding import is_sharded
from hf_trainkit._trainer.side_evaluation import own_attributes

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
    snapshot = Snapshot(only_users=True)
    snapshot.add_names(trainer, own_attributes(trainer))
    # Outside training, the first pass also moves and shards the model, which must last.
    for module in model_of(trainer).modules() if trainer.is_in_train or not is_sharded(trainer) else ():
        snapshot.add([module._buffers, *users_hooks(module)])
        if getattr(module, "max_norm", None) and isinstance(module.weight, torch.Tensor):
            snapshot.add_tensor(module.weight)  # An embedding rescales the rows that it reads.
        if is_users(type(module)):
            snapshot.add([type(module)])
            snapshot.add_names(module, vars(module).keys() - _MODULE_INSIDES - {"forward"})
    with _restored(snapshot, trainer.args.device):
        yield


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
    with preserved_random_state(device):
        try:
            yield
        finally:
            snapshot.restore()
