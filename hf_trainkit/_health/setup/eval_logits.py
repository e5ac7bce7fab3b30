"""How large the logits of an evaluation will be, and how much memory there is for them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import Trainer

from hf_trainkit._data.rows import is_stream, reading, row_blocks
from hf_trainkit._data.snapshot import CannotUndo
from hf_trainkit._health.setup.evidence import EvalLogits, Task
from hf_trainkit._log import get_logger
from hf_trainkit._trainer.loaders import eval_sets
from hf_trainkit._trainer.loss_code import ends_in_trainers
from hf_trainkit._trainer.model import inner_model

logger = get_logger(__name__)

_SAMPLED_ROWS, _SECONDS = 64, 0.5
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def eval_logits(trainer: Trainer, task: Task, batch: Mapping[str, Any] | None) -> EvalLogits | None:
    """Return the largest eval set's, or None if Trainer does not keep a logit for each token."""
    args = trainer.args
    is_reduced = trainer.preprocess_logits_for_metrics or args.batch_eval_metrics or args.prediction_loss_only
    if task not in (Task.CAUSAL, Task.SEQ2SEQ, Task.MASKED) or trainer.compute_metrics is None or is_reduced:
        return None
    if getattr(args, "predict_with_generate", False) or not ends_in_trainers(trainer, "prediction_step"):
        return None
    column = "labels" if task is Task.SEQ2SEQ else "input_ids"
    width = getattr((batch or {}).get(column), "shape", [0])[-1]
    shapes = [
        (len(rows), _longest(rows, column, args.device) or width)
        for rows in eval_sets(trainer).values()
        if not is_stream(rows)
    ]
    config: Any = inner_model(trainer).config
    count, positions = max(shapes, key=lambda shape: shape[0] * shape[1], default=(0, 0))
    copies = 2 if args.eval_do_concat_batches else 1
    return EvalLogits(count, positions, config.get_text_config().vocab_size, copies, *_memory(trainer))


def _longest(rows: Any, column: str, device: torch.device) -> int:
    """Trainer pads every batch's logits to the longest row. A sample gives a lower bound of that."""
    indices = range(0, len(rows), max(len(rows) // _SAMPLED_ROWS, 1))
    try:
        with reading(rows, device):
            sample = (row for block in row_blocks(rows, indices, _SECONDS) for row in block)
            return max((len(row.get(column, ())) for row in sample if isinstance(row, Mapping)), default=0)
    except CannotUndo as error:
        logger.info("The eval rows are taken to be as long as a training batch, because %s.", error)
        return 0


def _memory(trainer: Trainer) -> tuple[int, str]:
    args = trainer.args
    if args.device.type == "cuda" and args.eval_accumulation_steps is None:
        return torch.cuda.get_device_properties(args.device).total_memory, "The GPU"
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.is_file() else ""
    total = psutil.virtual_memory().total
    return min(total, int(limit)) if limit.isdigit() else total, "This machine"
