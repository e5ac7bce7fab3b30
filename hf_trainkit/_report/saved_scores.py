"""The scores that `trainer.save_metrics` leaves in a folder, which a saved history often lacks."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from hf_trainkit._history.history import flattened
from hf_trainkit._history.points import as_number, is_closing_summary
from hf_trainkit._history.run import Run
from hf_trainkit._log import get_logger

logger = get_logger(__name__)

_FILES = ("all_results.json", "eval_results.json")


def with_saved_scores(run: Run) -> Run:
    """Add them as evaluations after the last step, unless they are from an earlier run in that folder."""
    saved: dict[str, Any] = {}
    for file in (run.output_dir / name for name in _FILES):
        try:
            if file.is_file() and not _is_older(file.stat().st_mtime, run):
                saved |= dict(json.loads(file.read_bytes(), object_hook=_unquoted))
        except (OSError, ValueError, TypeError, RecursionError) as error:
            logger.warning("%s cannot be read (%s), so its scores are left out.", file, error)
    closing: dict[str, Any] = next(filter(is_closing_summary, reversed(run.history)), {})
    if not saved or run.status.has_died or _contradicts(saved, closing, run):
        return run
    # What follows a closing summary is known to be of the best step's weights, if those were loaded.
    end = [] if closing else [{"total_flos": None, "train_runtime": saved.get("train_runtime")}]
    entries = [entry | {"step": run.last_step} for entry in (*end, *_evaluations(saved))]
    texts = [key for entry in entries for key, value in flattened(entry).items() if isinstance(value, str)]
    if texts:
        logger.warning(
            "These saved scores in %s are text and not numbers, so they are left out: %s.",
            run.output_dir,
            ", ".join(map(repr, texts)),
        )
    return replace(run, history=[*run.history, *entries])


def _unquoted(scores: dict[str, Any]) -> dict[str, Any]:
    """Scripts save a score as "0.83" when they round it by formatting, or dump it with `default=str`."""
    for key, value in scores.items():
        if isinstance(value, str):
            with suppress(ValueError):
                scores[key] = float(value)
    return scores


def _is_older(written: float, run: Run) -> bool:
    return run.recorded is not None and written < run.recorded.began


def _contradicts(saved: dict[str, Any], closing: dict[str, Any], run: Run) -> bool:
    if closing and "train_runtime" in saved:
        return saved["train_runtime"] != closing["train_runtime"]
    if not run.status.ended_well:
        return True
    epoch = as_number(saved.get("epoch"))
    logged = [as_number(entry.get("epoch")) or 0 for entry in run.history]
    return epoch is not None and epoch < max(logged, default=0) - 0.01


def _evaluations(saved: dict[str, Any]) -> list[dict[str, Any]]:
    """A file may hold several sets' scores. A key with no prefix, like perplexity, is the first set's."""
    prefixes = [key.removesuffix("runtime") for key in saved if key.endswith("_runtime")]
    entries: dict[str, dict[str, Any]] = {prefix: {} for prefix in prefixes if prefix != "train_"}
    entries = entries or {"eval_": {"eval_runtime": None}}
    for key, value in saved.items():
        is_no_score = key in ("epoch", "total_flos", "num_input_tokens_seen") or key.endswith("_samples")
        if not (is_no_score or key.startswith("train_")):
            prefix = max(filter(key.startswith, entries), key=len, default=next(iter(entries)))
            entries[prefix][key] = value
    return list(entries.values())
