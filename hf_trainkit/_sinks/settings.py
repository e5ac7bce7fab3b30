"""A run's arguments and model config, fit to be shared."""

import json
import re
from typing import Any

from transformers import TrainingArguments

_HIDDEN = "<hidden>"
_SECRET_KEY = re.compile(r"(token|(api|access|private)[_-]?key|authorization)$|secret|passw|credential", re.I)
_SECRET_TEXT = re.compile(r"\bhf_[A-Za-z0-9]{20,}|(?<=://)[^/\s@]+(?=@)")


def public_settings(args: TrainingArguments, model: Any) -> dict[str, Any]:
    """Return `args` and, if the model has one, `model_config`, as JSON values with secrets hidden."""
    settings = {"args": args.to_dict()}
    config = getattr(model, "config", None)
    if config is not None and hasattr(config, "to_dict"):
        settings["model_config"] = config.to_dict()
    return _without_secrets(json.loads(json.dumps(settings, default=str, skipkeys=True)))


def _without_secrets(value: Any, is_secret: bool = False) -> Any:
    if isinstance(value, dict):
        return {
            key: _without_secrets(item, is_secret or bool(_SECRET_KEY.search(key)))
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_without_secrets(item, is_secret) for item in value]
    if isinstance(value, str):
        return _HIDDEN if is_secret else _SECRET_TEXT.sub(_HIDDEN, value)
    return value
