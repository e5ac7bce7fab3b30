"""Remembering all that the user's code can change in some objects, at any depth, and putting it back.

dataset -> .transform -> closure -> random.Random     its state is saved
                      -> global `calls = 3`           its binding is saved
        -> .lines -> a generator                      cannot be rewound: CannotUndo
"""

import copy
import dis
import io
import mmap
import operator
import random
import sys
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from functools import lru_cache, partial
from heapq import heappop, heappush
from itertools import count
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import datasets
import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from hf_trainkit._data.kinds import PLAIN_TYPES, has_hidden_state, is_inert, is_users

_MANY = 64  # A container with more members probably holds rows, which are saved last.
# Past these limits, rows are trusted not to be edited in place: saving them all would double the dataset.
_MOST_OBJECTS = 30_000
_MOST_BYTES = 2**26
_SMALL_BYTES = 2**12
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_UNBOUND = object()


class CannotUndo(Exception):
    """Reading would use something up. The text says what."""


class Snapshot:
    """Args:
    only_users: Leave other libraries' objects alone, and refuse nothing.
    keeps_lists: Leave what is added to a list, which is how code keeps a record.
    """

    def __init__(
        self, *, only_users: bool = False, keeps_lists: bool = False, most_bytes: int = _MOST_BYTES
    ) -> None:
        self._only_users, self._keeps_lists = only_users, keeps_lists
        self._undo: list[Callable[[], object]] = []
        self._seen: dict[int, object] = {}  # holds each object, so that no id is used twice
        self._bytes_left, self._largest = most_bytes, most_bytes // 4

    def add(self, subjects: Iterable[object]) -> None:
        # A crowd is how many objects there are like this one. The least crowded are saved first.
        order, objects_left = count(), _MOST_OBJECTS
        groups = [(1, next(order), list(subjects))]
        while groups and objects_left > 0:
            crowd, _, group = heappop(groups)
            pending = deque(group)
            while pending and objects_left > 0 and (crowd == 1 or self._bytes_left > 0):
                objects_left -= type(value := pending.popleft()) not in PLAIN_TYPES
                members = self._visit(value)
                if len(members) > _MANY and isinstance(value, list | tuple | dict):
                    heappush(groups, (crowd * len(members), next(order), members))
                else:  # A row's cells come right after it, so that it is saved whole.
                    (pending.extend if crowd == 1 else pending.extendleft)(members)

    def add_attributes(self, owner: object, names: Callable[[], Set[str]]) -> None:
        """Save only the attributes that `names` gives. Those that it gives later on are removed."""
        before = set(names())
        self._undo.append(lambda: _rebind(vars(owner), dict.fromkeys(names() - before, _UNBOUND), None))
        self.add(self._save_names(vars(owner), before))

    def add_tensor(self, tensor: torch.Tensor) -> None:
        self._undo.append(partial(_refill_tensor, tensor, tensor.detach().clone()))

    def restore(self) -> None:
        for undo in reversed(self._undo):
            undo()

    def _visit(self, value: Any) -> list[Any]:
        """Save one object, and return those that it leads to."""
        if type(value) in PLAIN_TYPES or id(value) in self._seen:
            return []
        self._seen[id(value)] = value
        if self._save_state(value):
            return []
        members = self._code_members(value)
        if members is None:
            members = [] if is_inert(value) else self._data_members(value)
        return [] if PLAIN_TYPES.issuperset(map(type, members)) else members

    def _save_state(self, value: Any) -> bool:
        """Save an object that has its own way to be rewound, if this is one."""
        save = self._undo.append
        if isinstance(value, random.Random):
            if not isinstance(value, random.SystemRandom):
                save(partial(value.setstate, value.getstate()))
        elif isinstance(value, torch.Generator):
            save(partial(value.set_state, value.get_state()))
        elif isinstance(value, np.random.RandomState):
            save(partial(value.set_state, value.get_state(legacy=False)))
        elif isinstance(value, np.random.Generator):
            bits: Any = value.bit_generator  # Its pickled state also counts the generators that it spawned.
            save(partial(bits.__setstate__, copy.deepcopy(bits.__getstate__())))
        elif isinstance(value, torch.Tensor):
            if value.layout == torch.strided and not value.requires_grad and self._has_room(value.nbytes):
                self.add_tensor(value)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and not isinstance(value, np.memmap) and self._has_room(value.nbytes):
                save(partial(np.copyto, value, value.copy()))
        elif isinstance(value, array | bytearray):
            if self._has_room(sys.getsizeof(value)):
                save(partial(_refill_array, value, value[:]))
        elif isinstance(value, PreTrainedTokenizerBase):
            # A fast tokenizer remembers its last call's truncation and padding, and saves them.
            if backend := getattr(value, "backend_tokenizer", None):
                save(partial(_reset_tokenizer, backend, backend.truncation, backend.padding))
        elif isinstance(value, io.IOBase | mmap.mmap):
            self._save_position(value)
        else:
            return False
        return True

    def _has_room(self, size: int) -> bool:
        fits = size <= min(self._bytes_left, self._largest) or size <= _SMALL_BYTES
        self._bytes_left -= size * fits
        return fits

    def _save_position(self, file: Any) -> None:
        is_log = str(getattr(file, "mode", "")).startswith(("w", "a"))
        if self._only_users or file.closed or is_log or not getattr(file, "readable", lambda: True)():
            return
        try:
            self._undo.append(partial(file.seek, file.tell()))
        except OSError:
            raise CannotUndo("it holds an open file that cannot be rewound") from None

    def _code_members(self, value: Any) -> list[Any] | None:
        """Return what a function or a class can reach, or None for any other object."""
        if isinstance(value, FunctionType):
            members = [value.__closure__, value.__defaults__, value.__kwdefaults__]
            if is_users(value):
                return [*members, vars(value), *self._globals_of(value)]
            return members + _generators_beside(value)
        if isinstance(value, CellType):
            try:
                contents = value.cell_contents
            except ValueError:  # not assigned yet
                return []
            self._undo.append(partial(setattr, value, "cell_contents", contents))
            return [contents]
        if isinstance(value, type):
            names = [name for name in vars(value) if name not in ("__init__", "__dict__", "__annotations__")]
            return (
                [*value.__bases__, *self._save_names(vars(value), names, value)]
                if is_users(value)
                else _generators_beside(value)
            )
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, MethodType | staticmethod | classmethod):
            return [value.__func__, getattr(value, "__self__", None)]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, BuiltinFunctionType | MethodWrapperType):  # as `rng.random` is
            return [value.__self__]
        if isinstance(value, type(_global_names)):
            if is_users(value) and value.__wrapped__.__code__.co_argcount and not self._only_users:
                raise CannotUndo(f"it calls {value.__name__}, whose cache would keep what was read")
            return []
        return None

    def _globals_of(self, function: FunctionType) -> list[Any]:
        names, attributes = _global_names(function.__code__)
        members = self._save_names(function.__globals__, names)
        modules = [module for module in members if isinstance(module, ModuleType) and is_users(module)]
        return members + [
            member
            for module in modules
            for member in self._save_names(vars(module), attributes & vars(module).keys())
        ]

    def _save_names(
        self, namespace: Mapping[str, Any], names: Iterable[str], cls: type | None = None
    ) -> list[Any]:
        bound = {name: namespace.get(name, _UNBOUND) for name in names}
        self._undo.append(partial(_rebind, namespace, bound, cls))
        return list(bound.values())

    def _data_members(self, value: Any) -> list[Any]:
        if isinstance(value, datasets.Dataset):  # Its table never changes.
            return [value.format["format_kwargs"].get("transform")]
        members: list[Any] = []
        if isinstance(value, dict):
            members += dict.values(value)
            self._undo.append(partial(_refill_dict, value, list(value.items())))
        elif isinstance(value, list | set | deque):
            members += value
            if not (self._keeps_lists and isinstance(value, list)):
                self._undo.append(partial(_refill, value, tuple(members)))
        elif isinstance(value, tuple | frozenset):
            members += value
        elif self._only_users and not is_users(type(value)):
            return []
        elif has_hidden_state(value):
            if self._only_users:
                return []
            kind = "an iterator" if isinstance(value, Iterator) else "an object"
            raise CannotUndo(f"it holds {kind} ({type(value).__name__}) that cannot be rewound")
        self._bytes_left -= sys.getsizeof(members)
        if type(value).__module__ == "builtins":
            return members
        slots = [
            slot for cls in type(value).__mro__ for slot in vars(cls).values() if _is_filled_slot(slot, value)
        ]
        for slot in slots:
            self._undo.append(partial(slot.__set__, value, slot.__get__(value)))
        return [
            members,
            type(value),
            getattr(value, "__dict__", None),
            *(slot.__get__(value) for slot in slots),
        ]


@lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Return the globals that some code names, and all its names, which include attributes."""
    names = {step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")}
    inner = [_global_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return frozenset(names).union(*(own for own, _ in inner)), frozenset(code.co_names).union(
        *(all_ for _, all_ in inner)
    )


def _generators_beside(code: FunctionType | type) -> list[Any]:
    """Of a library's globals only its random generators are saved."""
    module = sys.modules.get(code.__module__)
    return [value for value in getattr(module, "__dict__", {}).values() if type(value) in _GENERATORS]


def _is_filled_slot(slot: Any, value: object) -> bool:
    is_slot = isinstance(slot, MemberDescriptorType) and "__slots__" in vars(slot.__objclass__)
    return is_slot and hasattr(value, slot.__name__)


def _rebind(namespace: Any, bound: dict[str, Any], cls: type | None) -> None:
    for name, value in bound.items():
        if namespace.get(name, _UNBOUND) is value:
            continue
        if cls is not None:
            setattr(cls, name, value)
        elif value is _UNBOUND:
            del namespace[name]
        else:
            namespace[name] = value


def _is_same(now: Any, then: Any) -> bool:
    return len(now) == len(then) and all(map(operator.is_, now, then))


def _refill(container: Any, contents: tuple[Any, ...]) -> None:
    if not _is_same(container, contents):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(contents)


def _refill_array(container: Any, contents: Any) -> None:
    if container != contents:
        container[:] = contents


def _refill_dict(container: dict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    if not (
        _is_same(container, [key for key, _ in items])
        and _is_same(container.values(), [value for _, value in items])
    ):
        container.clear()
        for key, value in items:  # A Counter's `update` would count the pairs.
            container[key] = value


def _refill_tensor(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    if tensor.shape != saved.shape:
        tensor.data = saved
    elif not (tensor.is_meta or tensor.equal(saved.to(tensor))):
        tensor.data.copy_(saved)


def _reset_tokenizer(backend: Any, truncation: dict[str, Any] | None, padding: dict[str, Any] | None) -> None:
    if backend.truncation != truncation:
        backend.enable_truncation(**truncation) if truncation else backend.no_truncation()
    if backend.padding != padding:
        backend.enable_padding(**padding) if padding else backend.no_padding()
