"""What the health checks report."""

import textwrap
from dataclasses import dataclass, field
from html import escape

from hf_trainkit._text import counted, printable

NON_FINITE = "non-finite"
IGNORED_CODE = "it is in the callback's ignore"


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

    def _repr_html_(self) -> str:
        code, evidence, fix = (escape(printable(text)) for text in (self.code, self.evidence, self.fix))
        style = "border-left: 4px solid #b42318; margin: 8px 0; padding: 2px 12px; white-space: pre-wrap"
        return (
            f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">'
            f"<b>{code}</b> at step {self.step:,}\n{evidence}\n<b>Fix:</b> {fix}</div>"
        )


class FindingList(list[Finding]):
    """A list that shows itself in a notebook, with a line on how much was checked."""

    coverage = ""

    def _repr_html_(self) -> str:
        verdict = counted(len(self), "finding") if self else "No findings"
        return f"<p><b>{verdict}.</b> {self.coverage}</p>" + "".join(each._repr_html_() for each in self)


@dataclass(frozen=True)
class Examination:
    """What was found, and what was looked for, so that silence means something.

    Attributes:
        findings: In the order of their steps.
        checked: The codes that were looked for, whether or not they were found.
        skipped: The reason for each code that was not, such as "there is no eval set".
    """

    findings: list[Finding] = field(default_factory=list)
    checked: tuple[str, ...] = ()
    skipped: dict[str, str] = field(default_factory=dict)

    def coverage(self) -> str:
        return f"{counted(len(self.checked), 'check')} ran, and {len(self.skipped):,} did not."

    def skipped_by_reason(self) -> dict[str, list[str]]:
        codes: dict[str, list[str]] = {}
        for code, reason in self.skipped.items():
            codes.setdefault(reason, []).append(code)
        return codes

    def skipped_lines(self) -> list[str]:
        by_reason = self.skipped_by_reason().items()
        return [f"Skipped because {reason}: {', '.join(sorted(codes))}." for reason, codes in by_reason]
