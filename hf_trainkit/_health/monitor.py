"""Running the probes and the rules through one call of `Trainer.train`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from hf_trainkit._health.finding import NON_FINITE, Finding
from hf_trainkit._health.findings import RunFindings
from hf_trainkit._health.finite import FiniteLoss, FiniteWeights, is_doubtful
from hf_trainkit._health.probes.base import LiveRun, Probe
from hf_trainkit._health.probes.constant import ConstantPredictions
from hf_trainkit._health.probes.leak import LabelLeak
from hf_trainkit._health.probes.overlap import EvalInTrain
from hf_trainkit._health.probes.softmax import SoftmaxTwice
from hf_trainkit._health.probes.updates import WeightsNotUpdating, WeightsReset, ZeroRate
from hf_trainkit._health.rules import held_out, spike, training
from hf_trainkit._trainer.subscriber import Batch

T = TypeVar("T")

PROBES = (
    ZeroRate,
    WeightsNotUpdating,
    WeightsReset,
    SoftmaxTwice,
    ConstantPredictions,
    LabelLeak,
    EvalInTrain,
)
EVAL_RULES: dict[str, Callable[..., Finding | None]] = {
    "overfitting": held_out.overfitting,
    "eval-oscillation": held_out.eval_oscillation,
}


class Monitor:
    """Notes this rank's findings. Nothing here talks to another rank, and nothing here raises."""

    def __init__(self, run: LiveRun, findings: RunFindings) -> None:
        self._run, self._findings = run, findings
        self._probes: list[Probe] = [probe(run) for probe in PROBES if findings.is_open(probe.code)]
        self._protects = findings.is_open(NON_FINITE)
        self._weights, self._loss = FiniteWeights(run), FiniteLoss(run)
        self._probed_at: int | None = None
        self._evaluated: set[str] = set()  # the splits that have scores which no rule has seen
        self.weights_broken = False

    def begin(self) -> None:
        if self._protects:
            self._try(NON_FINITE, self._weights.begin)
        self.ask(lambda probe: probe.begin())
        # The checkpoint may have been made without the callback. What is past does not stop the run.
        for code, rule in (*EVAL_RULES.items(), ("loss-spike", spike.loss_spike)):
            self._findings.note(self._apply(code, rule), may_stop=False)

    def ask(self, question: Callable[[Probe], Finding | None]) -> None:
        for probe in list(self._probes):
            try:
                finding = question(probe)
            except Exception as error:
                self._run.step_aside(probe.code, f"it cannot work on this run ({error!r})")
                self._probes.remove(probe)
                continue
            if finding:
                self._note_unless_symptom(finding)
                self._probes.remove(probe)

    def wants_batch(self) -> bool:
        return self._watches_loss() or (
            self._is_first_batch() and any(self._try(probe.code, probe.wants_batch) for probe in self._probes)
        )

    def see_batch(self, batch: Batch) -> None:
        if self._watches_loss():
            self._findings.note(self._try(NON_FINITE, partial(self._loss.see_batch, batch)))
        if self._is_first_batch():
            self._probed_at = self._run.step
            self.ask(lambda probe: probe.see_batch(batch) if probe.wants_batch() else None)

    def scan_weights(self) -> None:
        if (
            self._protects
            and not self.weights_broken
            and (finding := self._try(NON_FINITE, self._weights.scan))
        ):
            self._findings.note(finding)
            self.weights_broken = True

    def see_log(self, logs: Mapping[str, Any]) -> None:
        history = self._run.history
        self._evaluated |= {point.split for point in history.add(logs, self._run.state.global_step)}
        if "loss" not in logs:
            return
        if is_doubtful(logs):
            self.scan_weights()
        self._findings.note(self._loss.see_training_log(logs), may_stop=False)
        self.ask(lambda probe: probe.see_training_log(logs))
        if self._findings.is_open("loss-spike") and spike.could_be_spiking(history.get("loss")):
            self._findings.note(self._apply("loss-spike", spike.loss_spike))
        is_flat = history.get("grad_norm").values[-1:] == [0] and not self._run.sharded
        if is_flat and self._findings.is_open("weights-not-updating"):
            self._note_unless_symptom(self._apply("weights-not-updating", training.zero_gradient))

    def see_evaluation(self) -> None:
        """Judge only the set that was just scored, since this comes once for each."""
        splits, self._evaluated = sorted(self._evaluated), set()
        # The weights were found sound just before, so a NaN is the eval set's fault and training can go on.
        for code, rule in (*EVAL_RULES.items(), (NON_FINITE, held_out.non_finite_eval_loss)):
            for split in splits if self._findings.is_open(code) else ():
                self._findings.note(self._apply(code, rule, split), may_stop=code != NON_FINITE)

    def end(self) -> None:
        if self._findings.stopped_by is None:
            self.ask(lambda probe: probe.end())
        for code, rule in (("overfitting", held_out.overfitting), ("loss-spike", spike.loss_spike)):
            self._findings.revise(self._apply(code, rule))

    def _note_unless_symptom(self, finding: Finding | None) -> None:
        """While the loss is NaN the weights stand still, and it is the NaN that will be reported."""
        if finding and not (finding.code == "weights-not-updating" and self._loss.is_broken):
            self._findings.note(finding)

    def _watches_loss(self) -> bool:
        return self._protects and self._loss.wants_batch()

    def _is_first_batch(self) -> bool:
        return self._probed_at != self._run.step

    def _apply(self, code: str, rule: Callable[..., Finding | None], *split: str) -> Finding | None:
        return self._try(code, partial(rule, self._run.history, *split))

    def _try(self, code: str, check: Callable[[], T]) -> T | None:
        try:
            return check()
        except Exception as error:
            self._run.warn(
                f"TrainingHealthCallback could not check for {code} at step {self._run.step:,} "
                f"({error!r}). It goes on trying.",
                about=code,
                on_any_rank=True,
            )
            return None
