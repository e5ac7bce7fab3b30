"""The three ways in which a run ends."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hf_trainkit._finetune.leaks import Leaks
    from hf_trainkit._finetune.score import ReplyScores

# Perplexities this close together are called the same.
_MARGIN = 1.01


@dataclass(frozen=True)
class SavedBot:
    steps: int
    best_step: int | None  # None if the bot has the last step's weights, whatever they scored.
    perplexity_before: float
    perplexity_after: float
    scored_on: str  # "validation" or "training"
    replies: str
    log_dir: str
    picture: Path | None
    spare: dict[str, int]  # The size of each folder that the bot does not need.
    scores: "ReplyScores | None" = None  # Only on the main rank, and only if scoring worked.
    leaks: "Leaks | None" = None


@dataclass(frozen=True)
class Interrupted:
    step: int
    steps: int
    checkpoint: Path


@dataclass(frozen=True)
class Diverged:
    step: int


Outcome = SavedBot | Interrupted | Diverged


def is_worse(perplexity_before: float, perplexity_after: float) -> bool:
    return perplexity_after > _MARGIN * perplexity_before


def is_better(perplexity_before: float, perplexity_after: float) -> bool:
    return _MARGIN * perplexity_after < perplexity_before
