"""The three ways in which a run ends."""

from dataclasses import dataclass
from pathlib import Path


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


@dataclass(frozen=True)
class Interrupted:
    step: int
    steps: int
    checkpoint: Path


@dataclass(frozen=True)
class Diverged:
    step: int


Outcome = SavedBot | Interrupted | Diverged
