"""Keeping a run's findings, agreeing on them across ranks, and telling each once."""

import threading
from dataclasses import replace
from logging import INFO
from pathlib import Path

from hf_trainkit._errors import InputError
from hf_trainkit._health.catalog import CODES, is_symptom
from hf_trainkit._health.diagnose import examine
from hf_trainkit._health.finding import IGNORED_CODE, NON_FINITE, NOTE_CODES, Examination, Finding, verdict
from hf_trainkit._health.live.run import LiveRun
from hf_trainkit._health.record import OWNER, RECORD_FILE, as_record, recorded, write_record
from hf_trainkit._health.stall import WAITING
from hf_trainkit._history.run import load_run
from hf_trainkit._history.settings import without_folders
from hf_trainkit._log import get_logger, note_swallowed
from hf_trainkit._sinks.trackers import Trackers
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
        self._told: set[str] = set()  # the codes of which the length guard has warned
        self._sent = {(finding.code, finding.step) for finding in self.findings}
        run.tally.skip(CODES, "the run is too short to judge")
        run.tally.skip(ignore, IGNORED_CODE, applies=False)
        for finding in self.findings:
            run.tally.ran(finding.code)
        self.save(only_to_replace=not self.findings)
        if run.state.global_step:  # A tracker may still show what was found after the checkpoint.
            self.send()

    def _restored(self) -> list[Finding]:
        try:
            earlier = recorded(self._stored, "The checkpoint").findings if self._stored else []
        except InputError as error:
            note_swallowed(error)
            logger.warning("Earlier findings are left out. %s", error)
            return []
        # A checkpoint's weights are sound, and if the fault comes back it must stop this run too.
        return [finding for finding in earlier if finding.code not in {NON_FINITE, *self._ignore}]

    def is_open(self, code: str) -> bool:
        return code not in self._ignore and all(finding.code != code for finding in self.findings)

    def find(self, code: str) -> Finding | None:
        return next((finding for finding in self.findings if finding.code == code), None)

    def note(self, finding: Finding | None, *, may_stop: bool = True) -> None:
        """Hold a finding of this rank until the next `settle`."""
        if finding is None or finding.code in self._ignore:
            return
        if is_symptom(finding.code, [each.code for each in (*self.findings, *dict(self._pending))]):
            return
        stops = may_stop and finding.code in self._stop_on
        if self.is_open(finding.code) or (stops and finding.code == NON_FINITE and not self.stopped_by):
            with self._lock:
                self._pending.append((finding, stops))

    def note_told(self, finding: Finding) -> None:
        """Hold a finding of which another callback has warned, so that it is not printed twice."""
        if self.is_open(finding.code):
            self._told.add(finding.code)
            self.note(finding)

    def tell_now(self, finding: Finding) -> None:
        """For a stall or a crash, after which there may never be another `settle`."""
        with self._lock:
            if self.is_open(finding.code):
                self.note(finding)
                self.findings.append(finding)
                logger.warning("%s", finding)
                self.save()
        self.send()

    def tell_pending(self) -> None:
        for finding, _ in list(self._pending):
            self.tell_now(finding)

    def revise(self, finding: Finding) -> None:
        """Bring the evidence of a known finding up to date, as when a spike has recovered."""
        for index, known in enumerate(self.findings):
            if known.code == finding.code:
                self.findings[index] = finding

    def withdraw(self, codes: list[str]) -> None:
        """Drop what the run has disproved, as the main rank sees it. Every rank must call this."""
        for code in from_every_rank(codes)[0]:
            if (finding := self.find(code)) and not (self.stopped_by and self.stopped_by.code == code):
                self.findings.remove(finding)
                self._run.warn(f"The run recovered from {code}, so that finding is withdrawn.", level=INFO)

    def settle(self) -> list[Finding]:
        """Share what the ranks have noted, and return the news. Every rank must call this together."""
        if not on_any_rank(bool(self._pending), self._run.args):
            return []
        with self._lock:
            pending, self._pending = self._pending, []
        noted = from_every_rank(pending)
        stopping = {finding.code for findings in noted for finding, stops in findings if stops}
        news: dict[str, Finding] = {}
        entries = [
            (rank, finding, stops) for rank, findings in enumerate(noted) for finding, stops in findings
        ]
        # Of each code, one that stops the run comes first, and a rank that only waited comes last.
        entries.sort(key=lambda entry: (not entry[2], WAITING in entry[1].evidence))
        for rank, finding, _ in entries:
            if rank and finding.code != "stall":
                finding = replace(finding, evidence=f"On rank {rank}: {finding.evidence}")
            news.setdefault(finding.code, finding)
        for finding in news.values():
            self._accept(finding, finding.code in stopping)
        self.save()
        self.send()
        return list(news.values())

    def _accept(self, finding: Finding, stops: bool) -> None:
        with self._lock:
            self.findings[:] = [*(known for known in self.findings if known.code != finding.code), finding]
        self._run.tally.ran(finding.code)
        if stops and self.stopped_by is None:
            self.stopped_by = finding
        is_told = finding.code in ("stall", *self._told)  # The rank that stalled has printed that already.
        if self._run.state.is_world_process_zero and not is_told:
            logger.warning("%s", finding)

    def save(self, *, only_to_replace: bool = False) -> None:
        with self._lock:
            record = as_record(self.findings, self.stopped_by, self._run.tally)
            self._stored.update(record)
            if not self._run.args.should_save or (only_to_replace and not self.file.exists()):
                return
            try:
                write_record(self.file.parent, record)
            except OSError as error:
                note_swallowed(error)
                logger.warning("Could not write %s: %s", self.file, error)

    def send(self, summary: str = "") -> None:
        """Bring the trackers up to date. Each finding is news to them once."""
        with self._lock:
            texts = {finding.code: str(finding) for finding in self.findings}
            new = [each.code for each in self.findings if (each.code, each.step) not in self._sent]
            self._sent |= {(finding.code, finding.step) for finding in self.findings}
        trackers = Trackers(self._run.trainer)
        # A note raises no alert, and does not mark the run as one with findings.
        faults = {code: text for code, text in texts.items() if code not in NOTE_CODES}
        trackers.write_findings(faults, [code for code in new if code in faults])
        for code in NOTE_CODES.intersection(new):
            trackers.write_text(f"health/{code}", without_folders(texts[code]))
        if summary and texts:
            trackers.write_text("health/findings", without_folders("\n\n".join([summary, *texts.values()])))

    def _coverage(self) -> str:
        """Count as the page and `doctor` do, which also judge the whole history."""
        try:
            return examine(load_run(self._run.trainer)).coverage()
        except Exception as error:
            note_swallowed(error)
            return Examination([], tuple(self._run.tally.checked), self._run.tally.skipped).coverage()

    def sum_up(self, weights_broken: bool) -> str:
        coverage = self._coverage()
        if not self.findings:
            return f"Health: no findings. {coverage}"
        listed = ", ".join(f"{finding.code} (step {finding.step:,})" for finding in self.findings)
        lines = [f"Health: {verdict(self.findings)}: {listed}.", coverage]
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
