"""Whether the model gets better at all, and whether it gets worse."""

import math
from bisect import bisect_left
from statistics import median

from hf_trainkit._health.check import DoesNotApply, Problem, Skip, When
from hf_trainkit._health.rules.course import Course, Fit, earliest, latest, noise, rule
from hf_trainkit._health.rules.rate import LOWER_RATE, cause, rate_cause
from hf_trainkit._history.meaning import RunKind
from hf_trainkit._history.series import Series

_NEARLY = 0.97  # A loss that is this share of its baseline, or more, is no better.
_BROKEN = ("non-finite", "constant-predictions", "sorted-data")
_STUCK = ("zero-learning-rate", "weights-not-updating", "weights-reset", "targets-lost", "warmup-too-long")


@rule(
    "not-learning",
    When.MILESTONE,
    symptom_of=(*_BROKEN, *_STUCK, "getting-worse"),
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


@rule(
    "getting-worse",
    When.MILESTONE,
    symptom_of=(*_BROKEN, "overfitting", "eval-mismatch", "weights-reset"),
    may_pass=True,
    live_knows_better=True,
)
def getting_worse(course: Course) -> Problem | None:
    loss = course.training_loss()
    course.require_progress(20, share=0.25, plenty=500)
    if len(loss.steps) < 3:
        raise Skip("there are too few training logs")
    for held in course.eval_losses():
        if found := _both_rise(loss, held) or _worse_than_untrained(course, held):
            return found
    if any(
        held.values[-1] < _NEARLY * held.values[0] for held in course.eval_losses()[:1] if held.steps[0] == 0
    ):
        return None
    return _ends_above_its_start(course, loss)


def _both_rise(loss: Series, held: Series) -> Problem | None:
    best = held.values.index(lowest := min(held.values))
    since = held.values[best + 1 :]
    raised = next((index for index, value in enumerate(since) if value > 1.2 * lowest + 0.02), len(since))
    if len(since) - raised < 2 or min(since[raised:]) < 1.15 * lowest:
        return None
    step = held.steps[best + 1 + raised]
    cut, width = bisect_left(loss.steps, step), max(len(loss.steps) // 12, 1)
    before, after = loss.values[:cut], loss.values[cut:]
    if not before or len(after) < 2:
        return None
    low = min(median(before[start : start + width]) for start in range(0, len(before), width))
    margin = 3 * noise(loss.values) / math.sqrt(width)
    if median(after) < 1.2 * low + margin or median(after[-width:]) < 1.1 * low:
        return None
    return Problem(
        f"{held.split}_loss rose from {lowest:.3g} at step {held.steps[best]:,} to {since[-1]:.3g} and "
        f"stayed up. The training loss rose too, from {low:.3g} to about {median(after):.3g}, so this is not "
        "overfitting.",
        f"The learning rate is probably too high. {LOWER_RATE} If the data changes there, shuffle it.",
        step,
    )


def _worse_than_untrained(course: Course, held: Series) -> Problem | None:
    if held.steps[0] or len(held.steps) < 2 or min(held.values[1:][-2:]) < 1.15 * held.values[0] + 0.02:
        return None
    if len(held.steps) < 3 and course.step < (course.max_steps or 0):
        return None
    score = course.meaning.score(held.split)
    if score and course.gain(score, score.values[0], score.values[-1]) > 0:
        return None
    return Problem(
        f"{held.split}_loss was {held.values[0]:.3g} before training, and is {held.values[-1]:.3g} at step "
        f"{held.steps[-1]:,}.",
        f"{LOWER_RATE} Check too that the training and eval rows are prepared in the same way.",
        held.steps[-1],
    )


def _ends_above_its_start(course: Course, logged: Series) -> Problem | None:
    # The first log may already hold the damage, which the loss of the very first batch cannot.
    loss = course.sampled_loss.finite() if course.sampled_loss else logged
    late = latest(loss.values, 0.25)
    if len(late) < 4 or loss.values[0] <= 0:
        return None
    if sorted(late)[len(late) // 10] < 1.2 * loss.values[0] + 3 * noise(late) + 0.02:
        return None
    return Problem(
        f"The training loss began at {loss.values[0]:.3g}, and has been near {median(late):.3g} since step "
        f"{loss.steps[-len(late)]:,}.",
        f"The learning rate is probably too high. {LOWER_RATE} If later rows are harder by design, ignore "
        "this code.",
        loss.steps[-len(late)],
    )
