"""The door through which other callbacks put text into TensorBoard and W&B."""

import os
import sys
from collections.abc import Sequence
from functools import cache

from transformers import TrainerCallback, TrainerState, TrainingArguments
from transformers.integrations import TensorBoardCallback

from hf_trainkit._curves.event_files import DirectWriter
from hf_trainkit._curves.event_run import as_literal
from hf_trainkit._curves.tensorboard import CombinedTensorBoardCallback
from hf_trainkit._curves.wandb import STEP_KEY
from hf_trainkit._log import get_logger
from hf_trainkit._trainer.calling import fellow_callback
from hf_trainkit._trainer.versions import chosen_logging_dir

logger = get_logger(__name__)


def write_text(
    source: TrainerCallback, args: TrainingArguments, state: TrainerState, tag: str, text: str
) -> None:
    """Show `text` literally in TensorBoard at the current step. Safe on every rank, and never raises.

    It joins the run's curves if a callback draws them, and else goes to `<output_dir>/runs/notes`.
    """
    if not state.is_world_process_zero:
        return
    if combined := fellow_callback(source, CombinedTensorBoardCallback):
        combined._write_text(args, state, tag, text)
        return
    try:
        stock = getattr(fellow_callback(source, TensorBoardCallback), "tb_writer", None)
        root = chosen_logging_dir(args) or os.path.join(args.output_dir, "runs")
        writer = stock or DirectWriter(os.path.join(root, "notes"))
        writer.add_text(tag, as_literal(text), state.global_step)
        (writer.flush if stock else writer.close)()
    except Exception as error:
        _warn_once(f"Cannot write text to TensorBoard ({type(error).__name__}). The run goes on.")


def write_wandb_table(
    state: TrainerState, key: str, columns: Sequence[str], rows: Sequence[Sequence[object]]
) -> None:
    """Log a table to the active W&B run. Safe on every rank, and never raises."""
    if not state.is_world_process_zero:
        return
    wandb = sys.modules.get("wandb")
    if wandb is None or wandb.run is None:
        _warn_once('There is no W&B run for the text. Add CombinedWandbCallback() or report_to="wandb".')
        return
    try:
        table = wandb.Table(columns=list(columns), data=[list(row) for row in rows])
        wandb.run.log({key: table, STEP_KEY: state.global_step})
    except Exception as error:
        _warn_once(f"Cannot write text to W&B ({type(error).__name__}). The run goes on.")


@cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
