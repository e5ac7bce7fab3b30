"""Sorting the objects that a dataset, a collator or a hook may hold by what reading can do to them."""

import inspect
import sys
import sysconfig
from enum import Enum
from functools import cache
from pathlib import Path
from struct import Struct
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from transformers import PretrainedConfig, Trainer, TrainerControl, TrainerState, TrainingArguments

PLAIN_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes, range, slice, object, type(...)})

_INERT_TYPES = (
    *(int, float, str, bytes, Enum, ModuleType, np.generic, np.dtype, np.ufunc, type(np.any), Struct),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    *(PretrainedConfig, Trainer, TrainerControl, TrainerState, TrainingArguments),
)
# Constants, stored data, locks, and the means of logging and of fetching files.
_INERT_PACKAGES = frozenset(
    (
        *("_abc", "_thread", "abc", "dataclasses", "datetime", "decimal", "fractions", "logging", "operator"),
        *("pathlib", "re", "types", "typing", "uuid"),
        *("accelerate", "fsspec", "h5py", "huggingface_hub", "jinja2", "pandas", "PIL", "polars", "pyarrow"),
        *("regex", "sentencepiece", "tiktoken", "tokenizers", "tqdm", "wandb"),
    )
)
_INERT_BUILTINS = ("_descriptor", "mappingproxy", "_tuplegetter", "dict_keys", "dict_values", "dict_items")
# Another thread or process is at their other end.
_SHARED_PACKAGES = frozenset({"asyncio", "concurrent", "multiprocessing", "queue", "socket", "subprocess"})
_LIBRARY_FOLDERS = ("site-packages", "dist-packages")


def is_inert(value: object) -> bool:
    """Return whether nothing in `value` decides what the next read gives."""
    if isinstance(value, torch.nn.Module):
        return next(value.parameters(), None) is not None  # a model, and not a transform
    if isinstance(value, _INERT_TYPES) or type(value).__module__.startswith("scipy.sparse"):
        return True
    is_holder = isinstance(value, SimpleNamespace | torch.utils.data.Dataset)
    return not is_holder and (
        _package(type(value)) in _INERT_PACKAGES or type(value).__name__.endswith(_INERT_BUILTINS)
    )


def has_hidden_state(value: object) -> bool:
    """Return whether `value` keeps state outside its attributes, as a generator or a queue does."""
    classes = [cls for cls in type(value).__mro__ if cls not in (object, SimpleNamespace)]
    if any(
        _package(cls) in _SHARED_PACKAGES or inspect.isbuiltin(vars(cls).get("__new__")) for cls in classes
    ):
        return True
    return not (hasattr(value, "__dict__") or hasattr(value, "__slots__"))


def is_users(code: Any) -> bool:
    """Return whether a function, a class or a module comes from outside every installed library."""
    if isinstance(code, ModuleType):
        return _is_users_module(code.__name__)
    # A wrapper's `__module__` is that of the function which it wraps.
    return _is_users_module(
        getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", None)
    )


@cache
def _is_users_module(name: str | None) -> bool:
    package = (name or "builtins").partition(".")[0]
    if package == "hf_trainkit" or package in sys.stdlib_module_names:
        return False
    # A notebook has no file, and a package stands in for a part of it that has none.
    file = getattr(sys.modules.get(package), "__file__", None) or getattr(
        sys.modules.get(name or ""), "__file__", None
    )
    if package == "__main__" or file is None:
        return True
    path = Path(file)
    return not (path.is_relative_to(sysconfig.get_path("stdlib")) or set(path.parts) & set(_LIBRARY_FOLDERS))


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]
