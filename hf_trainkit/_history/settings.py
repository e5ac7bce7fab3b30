"""A run's settings, cut down to what is safe to send to anyone: no secret, no folder and no free text."""

import io
import json
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hf_trainkit._log import get_logger

logger = get_logger(__name__)

OWNER = "settings"  # the key of the record in a checkpoint
Settings = dict[str, str]

_SECRET = re.compile(
    r"(^|[._-])(token|key|apikey|auth\w*|pin|pwd?|pass|bearer|cookie)($|\.)|secret|passw|credential", re.I
)
_PRIVATE = re.compile(
    r"(^|\.)_|(dir|path|file|folder|checkpoint|url|uri|run_name|project|template|prompt|prefix|text|id2label"
    r"|label2id|_specific_params)($|\.)|(^|\.)(push_to_)?hub_|trackio|distributed_state",
    re.I,
)
# Of text, only a choice such as "cosine" or "adamw_torch" is kept. Anything else may be private.
_CHOICE = re.compile(
    r"(^|[._])(d?type|strategy|optim|mode|act|activation|function|backend|level|implementation|modules"
    r"|architectures|bias|report_to|version|side|aggregation|precision|fsdp|scale_rewards|tokens_seen)$"
)
_WORD = re.compile(r"[A-Za-z][A-Za-z_.-]{0,39}\d{0,3}([_-][a-z\d]{1,8}){0,3}|\d+(\.\d+)*")
_NAME = re.compile(r"[\w.-]{1,80}(/[\w.-]{1,80})?")
_NAMES = {"model", "metric_for_best_model"}
_TOKEN = re.compile(r"\b(hf_[A-Za-z0-9]{20,}|sk-[\w-]{16,})")
_FOLDERS = re.compile(r"(?<![\w.:/)\]])(?:~|[A-Za-z]:)?[/\\](?:[^\s/\\\"'`,;:]+[/\\])+")
_LARGEST_FILE = 2**22


def without_folders(text: str) -> str:
    """Keep only the last part of each absolute path."""
    return _TOKEN.sub("<hidden>", _FOLDERS.sub("…/", text))


def shareable(values: Mapping[str, Any]) -> Settings:
    return dict(_flat(values, ""))


def live_settings(trainer: Any) -> Settings:
    model = trainer.model
    config, adapters = getattr(model, "config", None), getattr(model, "peft_config", None)
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    source = str(getattr(config, "_name_or_path", None) or "")
    is_local = Path(source).is_absolute() or Path(source).exists()
    values = trainer.args.to_dict() | {
        "model": (Path(source).name if is_local else source) or type(inner).__name__,
        "processes": trainer.args.world_size,
        "config": _as_dict(config),
        "adapter": _as_dict(next(iter(adapters.values()), None) if isinstance(adapters, dict) else None),
    }
    return shareable(values)


def saved_settings(folders: list[Path]) -> Settings:
    """Read what any Trainer saves beside a model, from the first folder that has each file."""
    values: dict[str, Any] = {}
    for name, group in (
        ("training_args.bin", ""),
        ("config.json", "config"),
        ("adapter_config.json", "adapter"),
    ):
        if file := next((folder / name for folder in folders if (folder / name).is_file()), None):
            try:
                if file.stat().st_size > _LARGEST_FILE:
                    raise ValueError("it is too large to hold settings")
                values |= {group: dict(json.loads(file.read_bytes()))} if group else _arguments(file)
            except Exception as error:  # A damaged pickle can raise anything.
                logger.warning("%s cannot be read (%s), so its settings are left out.", file, error)
    kinds = values.get("config", {}).get("architectures")
    return shareable(({"model": kinds[0]} if isinstance(kinds, list) and kinds else {}) | values)


def _as_dict(config: Any) -> dict[str, Any]:
    return config.to_dict() if hasattr(config, "to_dict") else {}


def _flat(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        name = f"{prefix}{key}"
        if _SECRET.search(name) or _PRIVATE.search(name) or not re.fullmatch(r"[\w.-]{1,80}", name):
            continue
        if isinstance(value, Mapping):
            yield from _flat(value, f"{name}.")
        elif (text := _spelled(value, _allowed_text(name))) is not None:
            yield name, text


def _allowed_text(name: str) -> re.Pattern[str] | None:
    return _NAME if name in _NAMES else _WORD if _CHOICE.search(name) else None


def _spelled(value: Any, allowed: re.Pattern[str] | None) -> str | None:
    value = getattr(value, "value", value)  # an Enum's
    if isinstance(value, list | tuple | set) and len(value) <= 12:
        items = [
            _spelled(item, allowed) for item in (sorted(value, key=str) if isinstance(value, set) else value)
        ]
        return None if None in items else ", ".join(map(str, items)) or "None"
    if isinstance(value, str):
        return value if allowed and allowed.fullmatch(value) and not _TOKEN.search(value) else None
    return str(value) if isinstance(value, int | float | None) else None


class _Inert:
    """Stands in for every class and function that a pickle names, so that none is imported or run."""

    def __init__(self, *arguments: Any) -> None:
        self.value = arguments[0] if len(arguments) == 1 else self  # An Enum is pickled by its value.


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return type("Inert", (_Inert,), {})


def _arguments(file: Path) -> dict[str, Any]:
    with zipfile.ZipFile(file) as archive:
        name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
        with archive.open(name) as member:
            return vars(_InertUnpickler(io.BytesIO(member.read(_LARGEST_FILE))).load())
