"""What the health checks report."""

import textwrap
from dataclasses import dataclass

from hf_trainkit._text import printable

NON_FINITE = "non-finite"
CODES = (
    NON_FINITE,
    "zero-learning-rate",
    "weights-not-updating",
    "weights-reset",
    "softmax-twice",
    "constant-predictions",
    "label-leak",
    "eval-in-train",
    "overfitting",
    "eval-oscillation",
    "loss-spike",
    "stall",
)


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a run.

    Attributes:
        code: The kind of fault, such as "non-finite". Codes never change; the wording may.
        step: The training step at which it showed.
        evidence: What was measured.
        fix: What to do about it.
    """

    code: str
    step: int
    evidence: str
    fix: str

    def __str__(self) -> str:
        body = textwrap.indent(f"{self.evidence}\nFix: {self.fix}", "  ")
        return printable(f"{self.code} at step {self.step:,}\n{body}")
