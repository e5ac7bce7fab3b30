"""Telling a learning rate that is too low from one that is too high, and both from a fault in the data."""

from hf_trainkit._health.rules.course import Course

LOWER_RATE = "Lower learning_rate, to a tenth for a start, and add warm-up."
_RAISE_RATE = "Raise the learning rate: try 10 to 30 times the present learning_rate."
_CHECK_LABELS = (
    "Check that the labels belong to their inputs, and were not shuffled or sorted apart from them: "
    "show_batch(trainer) shows both. If they do, the task may be too hard for this model."
)
# Adam moves a weight by about the rate, and pretrained matrices are near 0.04 in size.
_SMALL_UPDATE, _SMALL_DRIFT = 1e-4, 0.01
_LARGE_UPDATE, _LARGE_FOR_NEW_WEIGHTS = 0.02, 0.2


def rate_cause(course: Course) -> tuple[str, str] | None:
    """Return a sentence of evidence and the fix, if the rate is to blame."""
    if course.updates:
        largest, drift, is_pretrained = course.updates
        sizes = f"a step moves the weights by up to {_percent(largest)}, and all steps by {_percent(drift)}"
        if largest < _SMALL_UPDATE and drift < _SMALL_DRIFT:
            return f"The updates are tiny: {sizes}.", _RAISE_RATE
        if largest > (_LARGE_UPDATE if is_pretrained else _LARGE_FOR_NEW_WEIGHTS):
            return f"The updates are huge: {sizes}.", LOWER_RATE
    elif peak := course.peak_rate():
        rate = peak[1] / (5 if course.meaning.facts.has_adapter else 1)
        if rate <= 5e-6:
            return f"The learning rate never passed {peak[1]:.2g}, which is low.", _RAISE_RATE
        if rate >= 8e-4:
            return f"The learning rate reached {peak[1]:.2g}, which is high for fine-tuning.", LOWER_RATE
    return None


def cause(course: Course) -> tuple[str, str]:
    """Return why a model does not learn, as a sentence of evidence and the fix."""
    if found := rate_cause(course):
        return found
    if course.updates:
        size = _percent(course.updates.largest)
        also = " A higher learning_rate or more steps may help too." * (course.updates.drift < _SMALL_DRIFT)
        evidence = f"The updates have a usual size (up to {size} a step), so suspect the data."
        return evidence, _CHECK_LABELS + also
    return "The logs do not show why.", f"{_CHECK_LABELS} TrainingHealthCallback also measures the updates."


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"
