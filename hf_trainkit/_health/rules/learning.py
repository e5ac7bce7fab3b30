"""Whether the model gets better at all."""

import math
from itertools import pairwise
from statistics import median

from hf_trainkit._health.check import DoesNotApply, Problem, Skip, When
from hf_trainkit._health.rules.course import BROKEN, MISFED, Course, Fit, earliest, latest, noise, rule
from hf_trainkit._health.rules.rate import cause, rate_cause
from hf_trainkit._history.meaning import RunKind
from hf_trainkit._history.series import Series

_NEARLY = 0.97  # A loss that is this share of its baseline, or more, is no better.
_STUCK = ("zero-learning-rate", "weights-not-updating", "weights-reset", "targets-lost", "warmup-too-long")


@rule(
    "not-learning",
    When.MILESTONE,
    symptom_of=(*BROKEN, *MISFED, *_STUCK, "getting-worse"),
    may_pass=True,
    live_knows_better=True,
)
def not_learning(course: Course) -> Problem | None:
    loss = course.training_loss()
    if course.meaning.kind is RunKind.PREFERENCE:
        raise DoesNotApply("the rewards show whether preference training learns")
    warm_at = (course.peak_rate() or (0, 0))[0]
    course.require_progress(150, share=0.6, plenty=2000 + 2 * warm_at)
    if course.fit is None and len(loss.steps) < 3:
        raise Skip("there are too few training logs")
    if _eval_improves(course):
        return None
    if course.fit:
        symptom = _no_better_than_the_prior(course, course.fit)
    else:
        symptom = _at_chance(course, loss) or _where_it_began(course, loss)
    if symptom is None:
        return None
    reason, fix = cause(course)
    return Problem(f"{symptom} {reason}", fix)


def _eval_improves(course: Course) -> bool:
    for loss in course.eval_losses():
        # A new head first learns how common each class is, which lowers the loss without reading any input.
        start = min(loss.values[0], course.fit.baseline) if course.fit else loss.values[0]
        if min(loss.values[1:], default=math.inf) < (0.95 if course.fit else _NEARLY) * start:
            return True
    score = course.meaning.score()
    if score is None or len(values := score.finite().values) < 2 or course.fit:
        return False
    return course.gain(score, values[0], median(values[-2:])) > 0.1


def _no_better_than_the_prior(course: Course, fit: Fit) -> str | None:
    # A slow learner's outputs follow the labels long before its loss falls, as do those under class weights.
    enough = 0.45 if rate_cause(course) else max(0.2, 5 / math.sqrt(fit.labels))
    if fit.loss < _NEARLY * fit.baseline or fit.separation > enough:
        return None
    return (
        f"On {fit.labels:,} recent training labels the loss is {fit.loss:.3g}. A model that ignores its "
        f"inputs gets {fit.baseline:.3g}."
    )


def _at_chance(course: Course, loss: Series) -> str | None:
    now, before = median(latest(loss.values, 0.25)), median(earliest(latest(loss.values, 0.5), 0.5))
    if course.meaning.kind is not RunKind.SUPERVISED or not 0.6 < now < 7 or now < 0.95 * before:
        return None
    scores = [line.values[-1] for line in course.history.held_out() if line.metric == "accuracy"]
    known = course.meaning.facts.classes
    classes = known or round(math.exp(now))
    if not known and not scores and now < 0.95 * loss.values[0]:
        return None  # It may have passed that value on its way down.
    if not known and (classes > (20 if scores else 3) or abs(now / math.log(classes) - 1) > 0.02):
        return None
    if not 0.985 < now / math.log(classes) < 1.15 or any(score > 1 / classes + 0.1 for score in scores):
        return None
    return (
        f"The training loss is still {now:.3g}, and guessing among {classes} classes gives "
        f"{math.log(classes):.3g}."
    )


def _where_it_began(course: Course, loss: Series) -> str | None:
    """A flat curve alone proves little, since much of the gain may have come before the first log."""
    early = earliest(loss.values, 0.1)
    first, now = max(loss.values[0], median(early)), median(latest(loss.values, 0.25))
    if now < 0.1 or now < 0.95 * first:
        return None
    # A language model that already knows its text gains a percent or so, which only an eval set can show.
    is_untrained = now > 0.8 * (course.guessing_loss or math.inf)
    if not is_untrained and any(_falls_steadily(course, line) for line in course.eval_losses()):
        return None
    if course.meaning.kind is RunKind.LANGUAGE_MODEL and not (
        is_untrained or course.eval_losses() or rate_cause(course)
    ):
        return None
    flat = f"The training loss went from {first:.3g} to {now:.3g} in {loss.steps[-1]:,} steps"
    if held := course.eval_losses():
        line = held[0]
        saw_the_start = line.steps[0] == 0 or loss.steps[0] <= max(50, 0.02 * course.step)
        is_flat = all(min(each.values) > 0.99 * each.values[0] for each in held)
        if saw_the_start and is_flat and len(line.steps) >= (2 if line.steps[0] == 0 else 3):
            return f"{flat}, and {line.split}_loss from {line.values[0]:.3g} to {line.values[-1]:.3g}."
        if not is_flat:
            return None
    hardly_moves = course.updates is not None and course.updates.largest < 2e-5
    most_gain = first - now + 2 * noise(loss.values) / math.sqrt(len(early))
    is_sure = len(loss.steps) >= 10 and loss.steps[0] <= 20 and most_gain < (1 - _NEARLY) * first
    return f"{flat}." if is_sure or hardly_moves else None


def _falls_steadily(course: Course, loss: Series) -> bool:
    gain, rises = 1 - loss.values[-1] / max(loss.values[0], 1e-9), [b > a for a, b in pairwise(loss.values)]
    return sum(rises) <= len(rises) / 4 and gain > (0.005 if rate_cause(course) else 0.001)
