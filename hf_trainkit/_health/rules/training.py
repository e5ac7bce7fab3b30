"""What the training logs show. A live run has probes that see most of this sooner and more surely."""

import math
from collections.abc import Callable
from itertools import takewhile
from statistics import median

from hf_trainkit._health.finding import NON_FINITE, Finding
from hf_trainkit._history.history import History

NON_FINITE_FIX = (
    "Resume from the last good checkpoint with a lower learning_rate, or with bf16 in place of fp16. Look "
    "for NaN in the inputs, for log(0) or a division by 0 in the loss, and for labels that are all -100."
)
ZERO_RATE_FIX = (
    "Check that learning_rate is above 0, and that the scheduler was built for the run's whole number of "
    "steps and is stepped by Trainer alone."
)
LEAK_FIX = (
    "A causal model needs a causal mask (is_decoder=True for BERT) and a loss that shifts the labels by one. "
    "A masked model needs masked inputs. Neither the source nor decoder_input_ids may equal the labels."
)
# A loss scaler starts too high, and skips steps while it halves the scale.
_MOST_SKIPPED_STEPS = 30


def non_finite_training(history: History) -> Finding | None:
    loss, norm = history.get("loss"), history.get("grad_norm")
    # Broken weights stay broken, whereas the gradient is finite again after a step that fp16 skipped.
    broken = _trailing(norm.values, lambda value: not math.isfinite(value))
    since = norm.steps[-broken] if broken else math.inf
    for step, value, previous in zip(loss.steps, loss.values, [0.0, *loss.values], strict=False):
        if math.isfinite(value):
            continue
        if step >= since:
            evidence = (
                f"grad_norm is {norm.at(step)} from step {since:,} on, and the loss is not finite by step "
                f"{step:,}. Trainer logs such a loss as 0.0."
            )
            return Finding(NON_FINITE, int(since), evidence, NON_FINITE_FIX)
        # Without its filter, Trainer's running loss stays NaN for good after one NaN batch.
        if math.isfinite(previous) and math.isfinite(norm.at(step) or 0):
            return Finding(NON_FINITE, step, f"The training loss is {value}.", NON_FINITE_FIX)
    if broken > 2 and norm.steps[-1] - since > _MOST_SKIPPED_STEPS:
        evidence = f"grad_norm is {norm.values[-1]} in all {broken:,} logs from step {since:,} on."
        return Finding(NON_FINITE, int(since), evidence, NON_FINITE_FIX)
    zeros = _trailing(loss.values, lambda value: value == 0)
    if not norm.steps and 2 <= zeros < len(loss.values) and loss.values[-zeros - 1] > 0.1:
        evidence = (
            f"The loss went from {loss.values[-zeros - 1]:.4g} to exactly 0.0 and stayed there for "
            f"{zeros:,} logs, which is how Trainer logs NaN."
        )
        return Finding(NON_FINITE, loss.steps[-zeros], evidence, NON_FINITE_FIX)
    return None


def zero_learning_rate(history: History) -> Finding | None:
    rate, norm = history.get("learning_rate"), history.get("grad_norm")
    zeros = _trailing(rate.values, lambda value: value == 0)
    # The schedule waits at its start while fp16 skips steps.
    steps = [step for step in rate.steps[len(rate.steps) - zeros :] if math.isfinite(norm.at(step) or 0)]
    if len(steps) < 2 or steps[-1] - steps[0] < max(4, 0.02 * steps[-1]) or _learns_after(history, steps[0]):
        return None
    evidence = f"The learning rate is 0 in all {len(steps):,} logs from step {steps[0]:,} to {steps[-1]:,}."
    return Finding("zero-learning-rate", steps[0], evidence, ZERO_RATE_FIX)


def _learns_after(history: History, step: int) -> bool:
    """Trainer logs the first parameter group's rate only, and the others may be above 0."""
    for line in history.held_out():
        scores = [value for at, value in zip(line.steps, line.values, strict=True) if at >= step]
        if line.metric == "loss" and len(scores) > 1:
            return scores[-1] < 0.98 * scores[0]
    loss = history.get("loss")
    values = [value for at, value in zip(loss.steps, loss.values, strict=True) if at > step]
    half = len(values) // 2
    return half > 1 and median(values[half:]) < 0.8 * median(values[:half])


def zero_gradient(history: History) -> Finding | None:
    norm = history.get("grad_norm")
    if len(norm.steps) < 3 or norm.steps[-1] < 10 or any(norm.values):
        return None
    return Finding(
        "weights-not-updating",
        norm.steps[0],
        f"grad_norm is exactly 0 in all {len(norm.steps):,} logs up to step {norm.steps[-1]:,}.",
        "Check that some labels are not -100, and that the loss depends on the model's output.",
    )


def sudden_zero_loss(history: History) -> Finding | None:
    """For language models only: text that has not been seen before cannot be predicted this well."""
    loss, epoch = history.get("loss"), history.get("epoch")
    for index, step in enumerate(loss.steps):
        if step > 1000 or (epoch.at(step) or 0) > 1:
            break
        rest = loss.values[index : index + 5]
        if len(rest) > 1 and rest[0] > 0 and all(0 <= value < 0.05 for value in rest):
            evidence = (
                f"This language model's loss is {rest[0]:.2g} by step {step:,}, before it has seen any row "
                "twice. Natural text stays above 1 or so; only formulaic targets come this low."
            )
            return Finding("label-leak", step, evidence, LEAK_FIX)
    return None


def _trailing(values: list[float], holds: Callable[[float], bool]) -> int:
    return sum(1 for _ in takewhile(holds, reversed(values)))
