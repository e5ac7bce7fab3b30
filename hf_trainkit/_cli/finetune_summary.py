"""What `hf-trainkit finetune` says when training has ended."""

import shlex
import sys
from pathlib import Path

from hf_trainkit._cli.chat_options import showable
from hf_trainkit._finetune.outcome import Diverged, Interrupted, Outcome, SavedBot


def announce(outcome: Outcome, folder: Path) -> None:
    match outcome:
        case SavedBot():
            print(showable(_about_bot(outcome, folder)), flush=True)
        case Interrupted(step, steps, checkpoint):
            saved = f"Saved {checkpoint}. Run the same command to resume."
            print(showable(f"\nStopped at step {step:,} of {steps:,}. {saved}"), flush=True)
        case Diverged(step):
            text = (
                f"\nNo bot was saved: by step {step:,} the weights or the loss were not finite. "
                "Try a lower --learning_rate, with --overwrite_output_dir to start anew.\n"
                f"For the evidence: hf-trainkit doctor {shlex.quote(str(folder))}"
            )
            print(showable(text), file=sys.stderr, flush=True)


def _about_bot(bot: SavedBot, folder: Path) -> str:
    kept = f" (the best checkpoint: step {bot.best_step:,} of {bot.steps:,})" if bot.best_step else ""
    lines = [
        f"\nSaved the bot in {folder}{kept}.",
        f"Perplexity on the {bot.scored_on} dialogues: "
        f"{bot.perplexity_before:,.1f} before, {bot.perplexity_after:,.1f} after.",
        *([f"\n{bot.replies}"] if bot.replies else []),
        f"\nTalk to it:      hf-trainkit chat {shlex.quote(str(folder))}",
        f"See the curves:  tensorboard --logdir {shlex.quote(bot.log_dir)}",
        *([f"                 or open {bot.picture}"] if bot.picture else []),
    ]
    return "\n".join(lines)
