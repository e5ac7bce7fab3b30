"""The checks of the set-up, made on the batches that training loads anyway."""

from collections.abc import Iterator

from hf_trainkit._data.batches import is_shuffled
from hf_trainkit._health.catalog import SETUP_CHECKS
from hf_trainkit._health.finding import Finding
from hf_trainkit._health.probes.base import LiveRun
from hf_trainkit._health.setup.evidence import Setup
from hf_trainkit._health.setup.gather import add_batch, gather, wants_classes, wants_rows
from hf_trainkit._health.setup.order import SORTED_DATA
from hf_trainkit._trainer.events import Batch

_STEPS = 16


class FirstBatches:
    def __init__(self, run: LiveRun) -> None:
        self._run = run
        self._setup: Setup | None = None
        self._judged: tuple[int, int] | None = None  # how many rows and classes there were
        self.is_open = True

    def wants_batch(self) -> bool:
        setup = self._setup
        if setup is None or not self.is_open:
            return self.is_open
        # In a set that keeps its order, the first class may last for many steps.
        if wants_classes(setup) and not setup.is_shuffled:
            return True
        return self._run.age <= _STEPS and wants_rows(setup)

    def see_batch(self, batch: Batch) -> None:
        trainer = self._run.trainer
        self._setup = self._setup or gather(trainer, batch.inputs, is_shuffled=is_shuffled(trainer))
        add_batch(self._setup, batch.inputs)

    def judge(self) -> Iterator[Finding | None]:
        """Apply the checks that have something new to go by."""
        run, before = self._run, self._judged
        if not self.is_open:
            return
        setup = self._setup = self._setup or gather(run.trainer, None, is_shuffled=is_shuffled(run.trainer))
        self._judged = len(setup.rows), len(setup.classes)
        for check in SETUP_CHECKS if self._judged != before else ():
            if run.is_open(check.code) and (
                not before or before[0] < len(setup.rows) or check.code == SORTED_DATA
            ):
                yield run.tally.apply(check, setup, run.step)
        self.is_open = self.wants_batch()
        if not self.is_open:
            self._setup = None
