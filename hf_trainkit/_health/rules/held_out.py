"""What the eval curves show."""

import math
import re
from bisect import bisect_left, bisect_right
from itertools import pairwise
from statistics import median

from hf_trainkit._health.finding import NON_FINITE, Finding
from hf_trainkit._history.history import History
from hf_trainkit._history.series import Series

CONSTANT_FIX = (
    "Check that the inputs reach the model and still match their labels. If they do, the model has "
    "collapsed: lower learning_rate, add warm-up, or weight the rare classes."
)
_HIGHER_IS_BETTER = re.compile("acc|f1|pearson|spearman|matthews|auc|bleu|rouge|exact_match")
_SWING_WINDOW = 8
_NOISE_WINDOW = 20


def overfitting(history: History, split: str | None = None) -> Finding | None:
    losses = (line.finite() for line in history.held_out(split) if line.metric == "loss")
    return next(filter(None, (_overfitting(history, loss) for loss in losses if loss.steps)), None)


def _overfitting(history: History, loss: Series) -> Finding | None:
    best = loss.values.index(min(loss.values))
    best_step, last_step = loss.steps[best], loss.steps[-1]
    lowest, *since = loss.values[best:]
    first_loss = next(filter(math.isfinite, history.get("loss").values), None)
    if len(since) < 2 or first_loss is None or last_step - best_step < 0.2 * last_step:
        return None

    rise = median(since[-3:]) - lowest if len(since) > 2 else since[-1] - lowest
    share = rise / max(abs(lowest), 1e-12)
    dips = any(later < earlier for earlier, later in pairwise(since))
    noise = _noise(loss.values[max(best - _NOISE_WINDOW, 0) :]) if len(loss.values) > 5 else 0
    if (history.get("epoch").at(last_step) or math.inf) <= 1:
        # No row has been seen twice yet, so a small rise is more likely drift.
        needed = 0.25 if len(since) > 3 else math.inf
    elif len(since) == 2:
        needed = math.inf if dips else 0.25
    else:
        needed = 0.1 if dips or len(since) == 3 else 0.04
    half = len(since) // 2
    if (
        share < needed
        or rise < min(0.02 * abs(first_loss), 0.05)
        or min(since[-3:]) - lowest < rise / 3  # it swings rather than rises
        or rise < 6 * noise  # the lowest of many noisy scores is low by luck
        or median(since[half:]) <= median(since[:half])
        or (share < 0.3 and _scores_still_improve(history, loss.split, best_step))
    ):
        return None

    # Medians of the training logs around the best step, and of the latest ones.
    train = history.get("loss").finite()
    start, end = bisect_left(train.steps, best_step), bisect_right(train.steps, last_step)
    width = max((end - start) // 4, 1)
    if end - start < 2:
        return None
    then = median(train.values[max(start - width + 1, 0) : start + width])
    now = median(train.values[end - width : end])
    if now > then - 0.03 * abs(then):
        return None
    return Finding(
        "overfitting",
        loss.steps[best + 1],
        f"{loss.split}_loss rose from {lowest:.4g} at step {best_step:,} to {since[-1]:.4g} at step "
        f"{last_step:,}, while the training loss fell from {then:.4g} to {now:.4g}. "
        f"The best step is {best_step:,}.",
        f"Use the weights of step {best_step:,} (load_best_model_at_end=True keeps them), train for fewer "
        "epochs, or add data, dropout or weight_decay.",
    )


def _scores_still_improve(history: History, split: str, since_step: int) -> bool:
    """A classifier's loss often rises a little, as it grows confident, while its accuracy still gains."""
    for line in history.held_out(split):
        if _HIGHER_IS_BETTER.search(line.metric):
            cut = bisect_right(line.steps, since_step)
            if 0 < cut < len(line.steps) and median(line.values[cut:][-3:]) > max(line.values[:cut]):
                return True
    return False


def eval_oscillation(history: History, split: str | None = None) -> Finding | None:
    found = filter(None, (_oscillation(history, line.finite()) for line in history.held_out(split)))
    return min(found, key=lambda finding: finding.step, default=None)


def _oscillation(history: History, line: Series) -> Finding | None:
    moves = [later - earlier for earlier, later in pairwise(line.values)]
    if len(moves) < 7:
        return None
    # Up to the swings only: a later blow-up must not make them look small.
    size = max(map(abs, line.values[:3]))
    chance = _sampling_error(history, line)
    for start in range(3, len(moves) - 3):
        size = max(size, abs(line.values[start]))
        floor = max(0.1 * size, chance)
        if abs(moves[start]) <= floor:
            continue
        noise = _noise(line.values[max(start - _NOISE_WINDOW, 0) : start + 1])
        window = moves[start : start + _SWING_WINDOW]
        swings = [move for move in window if abs(move) > max(floor, 6 * noise)]
        if swings[:1] == window[:1] and sum(one * other < 0 for one, other in pairwise(swings)) >= 3:
            values = line.values[start : start + _SWING_WINDOW + 1]
            return Finding(
                "eval-oscillation",
                line.steps[start + 1],
                f"{line.split}_{line.metric} swung {len(swings)} times between {min(values):.4g} and "
                f"{max(values):.4g} within {len(window)} evaluations. Its noise until then was {noise:.2g}.",
                "Lower learning_rate or raise the batch size. Check too that the training rows are shuffled "
                "and that every evaluation scores the same rows.",
            )
    return None


def _noise(values: list[float]) -> float:
    """Return how far a value usually lies from midway between its neighbours: steady progress is no noise."""
    triples = zip(values, values[1:], values[2:], strict=False)
    return median(abs(value - (before + after) / 2) for before, value, after in triples)


def _sampling_error(history: History, line: Series) -> float:
    """Return how far a score between 0 and 1 moves when a few rows of a small eval set change sides."""
    if line.metric == "loss" or max(map(abs, line.values)) > 1:
        return 0.0
    seconds, rate = (history.get(name, line.split).values for name in ("runtime", "samples_per_second"))
    rows = seconds[0] * rate[0] if seconds and rate else 0
    return max(0.1, 1 / math.sqrt(rows)) if rows >= 1 else 0.1


def non_finite_eval_loss(history: History, split: str | None = None) -> Finding | None:
    for line in history.held_out(split):
        for step, value in zip(line.steps, line.values, strict=True) if line.metric == "loss" else ():
            if not math.isfinite(value):
                return Finding(
                    NON_FINITE,
                    step,
                    f"{line.split}_loss is {value}.",
                    "If training itself is sound, look in the eval set for NaN inputs and for batches whose "
                    "labels are all -100, and turn fp16_full_eval off.",
                )
    return None


def frozen_scores(history: History) -> Finding | None:
    """Predictions are not logged, but one answer for every row leaves its mark on the scores."""
    train = history.get("loss").finite().values
    third = max(len(train) // 3, 1)
    flat_loss = len(train) > 2 and median(train[-third:]) > 0.95 * median(train[:third])
    for line in history.held_out():
        recent = line.last(4)
        if len(recent.steps) < 4 or recent.steps[-1] < 200:
            continue
        same = len(set(recent.values)) == 1
        if (
            (line.metric == "accuracy" and same and flat_loss and recent.values[0] < 0.9)
            or (line.metric == "matthews_correlation" and same and recent.values[0] == 0)
            or (line.metric in ("pearson", "spearmanr") and all(map(math.isnan, recent.values)))
        ):
            evidence = (
                f"{line.split}_{line.metric} was exactly {recent.values[0]:.4g} in each of the last 4 "
                "evaluations, as when every row gets the same answer."
            )
            return Finding("constant-predictions", recent.steps[0], evidence, CONSTANT_FIX)
    return None
