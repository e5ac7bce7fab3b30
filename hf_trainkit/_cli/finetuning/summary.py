"""What the command leaves behind and says when training has ended."""

import shlex
import sys
from pathlib import Path

from transformers import Trainer

from hf_trainkit._cli.chat_options import showable
from hf_trainkit._cli.finetuning.folder import CURVES_FILE
from hf_trainkit._files import replacing
from hf_trainkit._history.run import STATE_FILE
from hf_trainkit._log import get_logger
from hf_trainkit._report.plot import plot_curves, save_figure
from hf_trainkit._trainer.versions import chosen_logging_dir

logger = get_logger(__name__)


def save_history(trainer: Trainer, folder: Path) -> None:
    with replacing(folder / STATE_FILE) as scratch:
        trainer.state.save_to_json(str(scratch))
    try:
        save_figure(plot_curves(folder), folder / CURVES_FILE)
    except ValueError as error:  # A run that logged nothing still made a bot.
        logger.warning("There is no %s: %s", CURVES_FILE, error)


def finish_wandb(trainer: Trainer) -> None:
    """W&B uploads the console for as long as its run is active."""
    if "wandb" in trainer.args.report_to and (wandb := sys.modules.get("wandb")):
        wandb.finish()


def announce_bot(
    trainer: Trainer, folder: Path, perplexities: tuple[float, float], scored_on: str, replies: str
) -> None:
    state, name = trainer.state, shlex.quote(str(folder))
    kept = ""
    if trainer.args.load_best_model_at_end and state.best_model_checkpoint:
        kept = f" (the best checkpoint: step {state.best_global_step:,} of {state.global_step:,})"
    logs = chosen_logging_dir(trainer.args) or str(folder / "runs")
    picture = folder / CURVES_FILE
    lines = [
        f"\nSaved the bot in {folder}{kept}.",
        "Perplexity on the {} dialogues: {:,.1f} before, {:,.1f} after.".format(scored_on, *perplexities),
        *([f"\n{replies}"] if replies else []),
        f"\nTalk to it:      hf-trainkit chat {name}",
        f"See the curves:  tensorboard --logdir {shlex.quote(logs)}",
        *([f"                 or open {picture}"] if picture.exists() else []),
    ]
    print(showable("\n".join(lines)), flush=True)


def announce_interruption(trainer: Trainer, folder: Path) -> None:
    step, steps = trainer.state.global_step, trainer.state.max_steps
    checkpoint = folder / f"checkpoint-{step}"
    saved = f"Saved {checkpoint}. Run the same command to resume."
    print(showable(f"\nStopped at step {step:,} of {steps:,}. {saved}"), flush=True)


def announce_failure(trainer: Trainer, folder: Path) -> None:
    text = (
        f"\nNo bot was saved: by step {trainer.state.global_step:,} the weights or the loss were not finite. "
        "Try a lower --learning_rate, with --overwrite_output_dir to start anew.\n"
        f"For the evidence: hf-trainkit doctor {shlex.quote(str(folder))}"
    )
    print(showable(text), file=sys.stderr, flush=True)
