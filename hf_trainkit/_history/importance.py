"""Which of a run's metrics to show first, when there are too many to show them all."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from hf_trainkit._history.meaning import Meaning, RunKind, higher_is_better
from hf_trainkit._history.points import CURVE
from hf_trainkit._history.series import Series
from hf_trainkit._text import counted

_OF_KIND = {
    RunKind.PREFERENCE: ("rewards/accuracies", "rewards/margins"),
    RunKind.REINFORCEMENT: ("reward", "kl", "reward_std", "frac_reward_zero_std", "entropy"),
}
_OVERALL = re.compile(r"overall|macro|micro|weighted|average|avg|total", re.I)
_STATISTIC = re.compile(r"(^|[_/])(min|max|std|number|support|time|lr)($|[_/])|^(logits|clip_ratio)/")
_SCORE_LAST = re.compile(
    r"(?P<name>.+)[_/](?P<score>f1|f1-score|precision|recall|accuracy|acc|iou|number|support)"
)
_SCORE_FIRST = re.compile(r"(?P<score>iou|accuracy|acc|f1|precision|recall|dice|map|mar)[_/](?P<name>.+)")
_CLASS_SCORES = "f1 f1-score iou dice map mar accuracy acc precision recall number support"  # best first
_FAMILY = 4  # so many metrics with one ending, such as "f1", are taken to be one for each class


class Choice(NamedTuple):
    shown: list[str]
    further: list[str]  # in order of importance too
    constant: list[str]

    def left_out(self) -> str:
        """Return a sentence on the metrics that are not shown, or nothing."""
        parts = [
            f"{counted(len(names), noun)} ({', '.join(names[:3])}{', …' * (len(names) > 3)})"
            for names, noun in ((self.further, "further metric"), (self.constant, "constant"))
            if names
        ]
        return f"Left out: {' and '.join(parts)}." if parts else ""


def key_metrics(meaning: Meaning) -> list[str]:
    """Return the loss and the metric by which the run is judged, as far as they were logged."""
    judged = [
        line.metric for line in (meaning.main_metric, meaning.score()) if line and line.metric != "loss"
    ]
    logged = {line.metric for line in meaning.history}
    return [name for name in ("loss", *(judged or _OF_KIND.get(meaning.kind, ()))[:1]) if name in logged]


def leading_metrics(meaning: Meaning) -> list[str]:
    """Return the key metrics, less a loss that says nothing."""
    keys = key_metrics(meaning)
    return [name for name in keys if name != "loss" or meaning.kind is not RunKind.REINFORCEMENT] or keys


def choose_metrics(meanings: Sequence[Meaning], most: int) -> Choice:
    lines: dict[str, list[Series]] = defaultdict(list)
    for line in (line for meaning in meanings for line in meaning.history if line.group == CURVE):
        lines[line.metric].append(line)
    keys = [name for meaning in meanings for name in leading_metrics(meaning)]
    first = [*keys, *(name for meaning in meanings for name in _OF_KIND.get(meaning.kind, ())), "loss"]
    constant = [name for name in lines if name not in keys and _is_constant(lines[name], len(meanings))]
    per_class = _per_class(lines).difference(first)

    def rank(name: str) -> tuple[int, ...]:
        return (
            first.index(name) if name in first else len(first),
            name in per_class,
            bool(_STATISTIC.search(name)),
            not any(line.held_out for line in lines[name]),
            higher_is_better(name) is None,
        )

    ranked = sorted(lines.keys() - set(constant), key=lambda name: (rank(name), name))
    ranked = ranked or constant[:1]
    general = sum(name not in per_class for name in ranked)
    # A few classes out of many would only look as if they had been picked for a reason.
    count = min(general, most) if len(ranked) > most and general > 1 else most
    return Choice(ranked[:count], ranked[count:], [name for name in constant if name not in ranked[:1]])


def _is_constant(lines: list[Series], runs: int) -> bool:
    if all(len(line.steps) < 2 for line in lines):
        return False
    # A split's size differs from another's and is still of no interest. A difference between runs is.
    groups = [lines] if runs > 1 else [[line] for line in lines]
    return all(len({value for line in group for value in line.values}) == 1 for group in groups)


def class_scores(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Return the class and the score of each metric such as "PER_f1", the most telling score first."""
    matches = (_SCORE_LAST.fullmatch(name) or _SCORE_FIRST.fullmatch(name) for name in names)
    found = [match for match in matches if match and not _OVERALL.search(match[0])]
    sizes = Counter((match.re, match["score"]) for match in found)
    # Two classes are enough where each has the three scores that a classification report gives.
    in_report = Counter(match["name"] for match in found)
    reported = [name for name, scores in in_report.items() if scores >= 3]
    return {
        match[0]: (match["name"], match["score"])
        for match in sorted(found, key=lambda match: _CLASS_SCORES.split().index(match["score"]))
        if sizes[match.re, match["score"]] >= _FAMILY or (match["name"] in reported and len(reported) > 1)
    }


def _per_class(names: Collection[str]) -> set[str]:
    numbered = (re.fullmatch(r"(.+?)[_/@]?\d+", name) for name in names if not _OVERALL.search(name))
    families = {match[0]: match[1] for match in numbered if match}
    sizes = Counter(families.values())
    return {name for name, family in families.items() if sizes[family] >= _FAMILY}.union(class_scores(names))
