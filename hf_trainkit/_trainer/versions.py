"""Where the supported versions of transformers differ."""

import os
import re

from transformers import TrainingArguments


def chosen_logging_dir(args: TrainingArguments) -> str | None:
    """Return the TensorBoard folder that the user gave transformers, if any."""
    chosen = getattr(args, "logging_dir", None) or os.environ.get("TENSORBOARD_LOGGING_DIR")
    # Version 4 fills in a dated default, which differs between a run and its resume.
    dated = re.escape(os.path.join(str(args.output_dir), "runs", "")) + r"\w+_\d\d-\d\d-\d\d_[^/\\]*"
    return os.path.expanduser(chosen) if chosen and not re.fullmatch(dated, chosen) else None
