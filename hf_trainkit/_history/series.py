"""One metric of one split, over the steps."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field, replace
from itertools import compress, pairwise

from hf_trainkit._history.points import TRAIN, TRAIN_SAMPLE, TRAIN_SET


@dataclass
class Series:
    """Steps rise strictly. Values may be NaN or infinite."""

    split: str
    group: str
    metric: str
    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)

    @property
    def held_out(self) -> bool:
        return is_held_out(self.split)

    def at(self, step: int) -> float | None:
        """Return the latest value up to `step`."""
        index = bisect_right(self.steps, step)
        return self.values[index - 1] if index else None

    def last(self, count: int) -> "Series":
        return replace(self, steps=self.steps[-count:], values=self.values[-count:])

    def finite(self) -> "Series":
        kept = list(map(math.isfinite, self.values))
        return replace(self, steps=list(compress(self.steps, kept)), values=list(compress(self.values, kept)))

    def thinned(self, most: int) -> "Series":
        """Keep both ends, and the lowest and the highest point of each stretch, so that no spike is lost."""
        count, stretches = len(self.steps), max(most // 2 - 1, 1)
        if count <= most:
            return self
        kept = {0, count - 1}
        for start, stop in pairwise(count * number // stretches for number in range(stretches + 1)):
            stretch = self.values[start:stop]
            finite = list(filter(math.isfinite, stretch)) or stretch[:1]
            kept |= {start + stretch.index(min(finite)), start + stretch.index(max(finite))}
        order = sorted(kept)
        return replace(self, steps=[self.steps[i] for i in order], values=[self.values[i] for i in order])


def is_held_out(split: str) -> bool:
    # eval_dataset={"train": ...} is how people score their training rows.
    return split not in (TRAIN, TRAIN_SAMPLE, TRAIN_SET) and "train" not in split.lower().split("_")
