"""The checks of the set-up, made on the batches that training loads anyway."""

from collections.abc import Iterator

from hf_trainkit._data.rows import is_stream
from hf_trainkit._health.catalog import SETUP_CHECKS
from hf_trainkit._health.finding import Finding
from hf_trainkit._health.live.run import LiveRun
from hf_trainkit._health.setup.evidence import Setup
from hf_trainkit._health.setup.gather import needs_measuring, setup_of, with_loss
from hf_trainkit._health.setup.order import SORTED_DATA
from hf_trainkit._health.setup.rows import SeenRows
from hf_trainkit._trainer.events import Batch
from hf_trainkit._trainer.loaders import keeps_order
from hf_trainkit._trainer.loss_form import known_form, measured_form

_STEPS, _MEASURED_BATCHES = 16, 4


class FirstBatches:
    def __init__(self, run: LiveRun) -> None:
        self._run, trainer = run, run.trainer
        in_order = is_stream(trainer.train_dataset) or keeps_order(trainer.callback_handler.train_dataloader)
        self._seen = SeenRows(is_shuffled=not in_order)
        self._setup: Setup | None = None
        self._batches = 0
        self._judged: tuple[int, int] | None = None  # how many rows and classes there were
        self.is_open = True

    def wants_batch(self) -> bool:
        wants_rows = self._run.age <= _STEPS and self._seen.wants_rows()
        # In a set that keeps its order, the first class may last for many steps.
        return self.is_open and (wants_rows or self._seen.wants_classes())

    def see_batch(self, batch: Batch) -> None:
        run, self._batches = self._run, self._batches + 1
        self._seen.add(batch.inputs)
        if self._batches == 1:
            run.loss_form = known_form(run.trainer, batch.inputs)
        if self._batches <= _MEASURED_BATCHES and needs_measuring(run.trainer, run.loss_form):
            run.loss_form = run.loss_form.completed_by(measured_form(run.trainer, batch))

    def judge(self) -> Iterator[Finding | None]:
        """Apply the checks that have something new to go by."""
        run, seen, before = self._run, self._seen, self._judged
        if not self.is_open:
            return
        self._setup = with_loss(self._setup or setup_of(run.trainer, seen), run.trainer, run.loss_form)
        self._judged = len(seen.rows), len(seen.classes)
        for check in SETUP_CHECKS if self._judged != before else ():
            is_new = not before or before[0] < len(seen.rows) or check.code == SORTED_DATA
            if is_new and not run.ignores(check.code):
                yield run.tally.apply(check, self._setup, run.step)
        self.is_open = self.wants_batch()
        if not self.is_open:
            seen.rows.clear()
