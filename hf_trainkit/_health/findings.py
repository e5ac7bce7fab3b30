"""Keeping a run's findings, agreeing on them across ranks, and telling each once."""

import threading
from dataclasses import replace
from pathlib import Path

from hf_trainkit._errors import InputError
from hf_trainkit._health.finding import NON_FINITE, Finding
from hf_trainkit._health.probes.base import LiveRun
from hf_trainkit._health.record import OWNER, RECORD_FILE, as_record, recorded_findings, write_record
from hf_trainkit._health.stall import WAITING
from hf_trainkit._log import get_logger
from hf_trainkit._text import counted
from hf_trainkit._trainer.ranks import from_every_rank, on_any_rank
from hf_trainkit._trainer.run import run_folder
from hf_trainkit._trainer.stored import stored_state

logger = get_logger(__name__)


class RunFindings:
    def __init__(self, run: LiveRun, ignore: frozenset[str], stop_on: frozenset[str]) -> None:
        self._run, self._ignore, self._stop_on = run, ignore, stop_on
        self.file = Path(run_folder(run.trainer)) / RECORD_FILE
        self._stored = stored_state(run.state, OWNER)
        self._pending: list[tuple[Finding, bool]] = []
        self._lock = threading.RLock()  # the watchdog reports from its own thread
        self.findings = self._restored()
        self.stopped_by: Finding | None = None
        self.save(only_to_replace=not self.findings)

    def _restored(self) -> list[Finding]:
        try:
            earlier = recorded_findings(self._stored, "The checkpoint") if self._stored else []
        except InputError as error:
            logger.warning("Earlier findings are left out. %s", error)
            return []
        # A checkpoint's weights are sound, and if the fault comes back it must stop this run too.
        return [finding for finding in earlier if finding.code not in {NON_FINITE, *self._ignore}]

    def is_open(self, code: str) -> bool:
        return code not in self._ignore and all(finding.code != code for finding in self.findings)

    def note(self, finding: Finding | None, *, may_stop: bool = True) -> None:
        """Hold a finding of this rank until the next `settle`."""
        if finding is None or finding.code in self._ignore:
            return
        stops = may_stop and finding.code in self._stop_on
        if self.is_open(finding.code) or (stops and finding.code == NON_FINITE and not self.stopped_by):
            with self._lock:
                self._pending.append((finding, stops))

    def tell_now(self, finding: Finding) -> None:
        """For a stall or a crash, after which there may never be another `settle`."""
        with self._lock:
            if self.is_open(finding.code):
                self.note(finding)
                self.findings.append(finding)
                logger.warning("%s", finding)
                self.save()

    def tell_pending(self) -> None:
        for finding, _ in list(self._pending):
            self.tell_now(finding)

    def revise(self, finding: Finding | None) -> None:
        """Bring the evidence of a known finding up to date, as when a spike has recovered."""
        for index, known in enumerate(self.findings):
            if finding and (known.code, known.step) == (finding.code, finding.step):
                self.findings[index] = finding

    def settle(self) -> list[Finding]:
        """Share what the ranks have noted, and return the news. Every rank must call this together."""
        if not on_any_rank(bool(self._pending), self._run.args):
            return []
        with self._lock:
            pending, self._pending = self._pending, []
        noted = from_every_rank(pending)
        stopping = {finding.code for findings in noted for finding, stops in findings if stops}
        news: dict[str, Finding] = {}
        # Of each code, one that stops the run comes first, and a rank that only waited comes last.
        entries = [
            (rank, finding, stops) for rank, findings in enumerate(noted) for finding, stops in findings
        ]
        for rank, finding, _ in sorted(
            entries, key=lambda entry: (not entry[2], WAITING in entry[1].evidence)
        ):
            if rank and finding.code != "stall":
                finding = replace(finding, evidence=f"On rank {rank}: {finding.evidence}")
            news.setdefault(finding.code, finding)
        for finding in news.values():
            self._accept(finding, finding.code in stopping)
        self.save()
        return list(news.values())

    def _accept(self, finding: Finding, stops: bool) -> None:
        with self._lock:
            self.findings[:] = [*(known for known in self.findings if known.code != finding.code), finding]
        if stops and self.stopped_by is None:
            self.stopped_by = finding
        if self._run.state.is_world_process_zero and finding.code != "stall":  # its own rank has told it
            logger.warning("%s", finding)

    def save(self, *, only_to_replace: bool = False) -> None:
        with self._lock:
            record = as_record(self.findings, self.stopped_by)
            self._stored.update(record)
            if not self._run.args.should_save or (only_to_replace and not self.file.exists()):
                return
            try:
                write_record(self.file.parent, record)
            except OSError as error:
                logger.warning("Could not write %s: %s", self.file, error)

    def sum_up(self, weights_broken: bool) -> str:
        if not self.findings:
            return "Health: no findings."
        listed = ", ".join(f"{finding.code} (step {finding.step:,})" for finding in self.findings)
        lines = [f"Health: {counted(len(self.findings), 'finding')}: {listed}."]
        lines += [finding.evidence for finding in self.findings if finding.code == "loss-spike"]
        if self.stopped_by:
            steps = f"{self._run.state.global_step:,} of {self._run.state.max_steps:,}"
            lines.append(f"{self.stopped_by.code} stopped the run at step {steps}.")
        if self.stopped_by and not weights_broken:
            lines.append(
                f"The weights are sound, and were saved as checkpoint-{self._run.state.global_step}."
            )
        if weights_broken:
            reloaded = self._run.args.load_best_model_at_end and self._run.state.best_model_checkpoint
            model = (
                "the best one is loaded" if reloaded else "the model in memory is broken, so do not save it"
            )
            lines.append(f"No checkpoint was made of the broken weights; {model}.")
        return "\n  ".join(lines)
