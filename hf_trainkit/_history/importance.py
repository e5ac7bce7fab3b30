"""Which of a run's metrics to show first, when there are too many to show them all."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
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


def choose_metrics(meanings: Sequence[Meaning], most: int) -> Choice:
    lines: dict[str, list[Series]] = defaultdict(list)
    for line in (line for meaning in meanings for line in meaning.history if line.group == CURVE):
        lines[line.metric].append(line)
    keys = [name for meaning in meanings for name in key_metrics(meaning)]
    first = ["loss", *keys, *(name for meaning in meanings for name in _OF_KIND.get(meaning.kind, ()))]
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


def _per_class(names: Iterable[str]) -> set[str]:
    def family(name: str) -> str:
        if _OVERALL.search(name):
            return ""
        if ending := re.fullmatch(
            r".+[_/](f1|f1-score|precision|recall|accuracy|acc|iou|number|support)", name
        ):
            return f"_{ending[1]}"
        if start := re.fullmatch(r"(iou|accuracy|acc|f1|precision|recall|dice|map|mar)[_/].+", name):
            return f"{start[1]}_"
        numbered = re.fullmatch(r"(.+?)[_/@]?\d+", name)
        return numbered[1] if numbered else ""

    families = {name: family(name) for name in names}
    sizes = Counter(families.values())
    return {name for name, kind in families.items() if kind and sizes[kind] >= _FAMILY}
