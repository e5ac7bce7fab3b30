"""The first seconds of a command that needs torch, which go by in imports."""

import io
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def load_libraries(argv: Sequence[str] = ()) -> None:
    """Say at once that the command has begun. It goes to stderr, as a program may be reading stdout."""
    if is_first_process() and not {"-h", "--help"}.intersection(argv):
        print(f"{'Loading':<11}torch and transformers", file=sys.stderr, flush=True)
    with redirect_stdout(io.StringIO()):  # This module prints a notice if WANDB_MODE is offline.
        import_module("transformers.integrations.integration_utils")
