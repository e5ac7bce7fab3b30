"""The evidence that the checks of a set-up judge. `gather.py` takes it from a Trainer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import takewhile
from typing import NamedTuple

from hf_trainkit._health.check import DoesNotApply, HealthCheck, Problem, Skip
from hf_trainkit._trainer.labels import IGNORED


class Task(Enum):
    CAUSAL = auto()
    SEQ2SEQ = auto()
    MASKED = auto()
    TOKENS = auto()  # a class for each token
    SPANS = auto()  # extractive question answering
    ROWS = auto()  # a class or a number for each row
    OTHER = auto()


class Row(NamedTuple):
    """One example as the model gets it. A part that its batch lacks is None, or empty for the ids."""

    ids: list[int]
    mask: list[int] | None = None
    labels: list[int] | None = None
    span: tuple[int, int] | None = None
    target: object = None  # the label of the row as a whole

    def supervised(self) -> list[int]:
        return [label for label in self.labels or () if label != IGNORED]


@dataclass(frozen=True)
class SpecialIds:
    """The special ids, by the tokenizer and the model's config together."""

    pad: int | None = None
    starts: frozenset[int] = frozenset()
    ends: frozenset[int] = frozenset()
    special: frozenset[int] = frozenset()
    added_start: int | None = None  # what a seq2seq model puts before the labels, and must not find in them
    names: dict[int, str] = field(default_factory=dict)

    def name(self, token: int) -> str:
        return f"{self.names[token]} (id {token})" if token in self.names else f"id {token}"


class Vocabularies(NamedTuple):
    tokenizer: str
    size: int
    embeddings: int
    is_pretrained: bool
    shared: float | None = None  # of the model's own tokens, the share with the same id in the tokenizer
    own_size: int | None = None


class EvalLogits(NamedTuple):
    rows: int
    positions: int
    vocabulary: int
    copies: int
    memory: int  # bytes
    place: str


@dataclass
class Setup:
    model: str
    source: str  # where its weights came from
    task: Task
    tokens: SpecialIds
    needs_mask: bool
    vocabularies: Vocabularies | None
    frozen_head: list[str] | None  # None if the model has no head for a task
    is_shuffled: bool
    max_steps: int | None
    planned_rows: int | None  # that this process will train on
    warmup_steps: int | None  # None if the schedule is not Trainer's own
    best_metric: tuple[str, bool] | None  # its name, and greater_is_better
    has_eval_set: bool
    shifts_labels: bool | None = None
    has_usual_loss: bool = False  # Labels of -100, and only those, carry no loss.
    knows_loss_scale: bool = False
    scaled_loss: Problem | None = None
    no_eval_loss: Problem | None = None
    eval_logits: EvalLogits | None = None
    rows: list[Row] = field(default_factory=list)
    classes: list[int] = field(default_factory=list)  # the labels of a classifier's rows, in training order
    why_no_rows: str = ""

    def rows_for(self, *tasks: Task, fewest: int = 1) -> list[Row]:
        """Return the rows, or skip the check if it is not for this model or has too little to go by."""
        if tasks and self.task not in tasks:
            raise DoesNotApply("it is for another kind of model")
        if len(self.rows) < fewest:
            raise Skip("too few rows were seen" if self.rows else self.why_no_rows)
        return self.rows


SetupJudge = Callable[[Setup], Problem | None]
SETUP_CHECKS: list[HealthCheck[Setup]] = []


def setup_check(code: str, *, symptom_of: tuple[str, ...] = ()) -> Callable[[SetupJudge], SetupJudge]:
    def register(judge: SetupJudge) -> SetupJudge:
        SETUP_CHECKS.append(HealthCheck(code, judge, symptom_of=symptom_of))
        return judge

    return register


def leading(values: Iterable[int], token: int | None) -> int:
    return sum(1 for _ in takewhile(lambda value: value == token, values))


def real_part(row: Row, pad: int | None) -> slice:
    """Return where a row's own tokens lie between its padding."""
    marks, blank = (row.ids, pad) if row.mask is None else (row.mask, 0)
    return slice(leading(marks, blank), len(marks) - leading(reversed(marks), blank))
