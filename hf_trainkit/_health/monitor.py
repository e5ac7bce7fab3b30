"""Running the probes and the rules through one call of `Trainer.train`."""

from collections.abc import Callable, Mapping
from typing import Any

from hf_trainkit._health.finding import NON_FINITE, Finding
from hf_trainkit._health.ledger import Ledger
from hf_trainkit._health.probes.base import LiveRun, Probe
from hf_trainkit._health.probes.constant import ConstantPredictions
from hf_trainkit._health.probes.finite import FiniteLoss, FiniteWeights, is_doubtful
from hf_trainkit._health.probes.leak import LabelLeak
from hf_trainkit._health.probes.overlap import EvalInTrain
from hf_trainkit._health.probes.softmax import SoftmaxTwice
from hf_trainkit._health.probes.updates import WeightsNotUpdating, WeightsReset, ZeroRate
from hf_trainkit._health.rules import held_out, spike, training
from hf_trainkit._history.series import Curves
from hf_trainkit._log import get_logger
from hf_trainkit._trainer.watching import Batch, watch_next_batch

logger = get_logger(__name__)

PROBES = (
    FiniteWeights,
    FiniteLoss,
    ZeroRate,
    WeightsNotUpdating,
    WeightsReset,
    SoftmaxTwice,
    ConstantPredictions,
    LabelLeak,
    EvalInTrain,
)
Rule = Callable[[Curves], Finding | None]
EVAL_RULES: dict[str, Rule] = {
    "overfitting": held_out.overfitting,
    "eval-oscillation": held_out.eval_oscillation,
}


class Monitor:
    """Notes findings in the ledger. Nothing here talks to another rank, and nothing here raises."""

    def __init__(self, run: LiveRun, ledger: Ledger) -> None:
        self._run, self._ledger = run, ledger
        self._probes: list[Probe] = [probe(run) for probe in PROBES if ledger.is_open(probe.code)]
        self.weights_broken = False

    def begin(self) -> None:
        self.ask(lambda probe: probe.begin())
        # The checkpoint may have been made without the callback. What is past does not stop the run.
        for rule in (*EVAL_RULES.values(), spike.loss_spike):
            self._ledger.note(self._apply(rule), may_stop=False)

    def ask(self, question: Callable[[Probe], Finding | None]) -> None:
        for probe in list(self._probes):
            if finding := self._guarded(probe, question):
                self._ledger.note(finding)
                self._probes.remove(probe)

    def begin_step(self) -> None:
        if any(self._guarded(probe, lambda probe: probe.wants_batch()) for probe in list(self._probes)):
            watch_next_batch(self._run.trainer, self._see_batch)

    def _see_batch(self, batch: Batch) -> None:
        self.ask(lambda probe: probe.see_batch(batch) if probe.wants_batch() else None)

    def scan_weights(self) -> None:
        self.ask(self._scan)

    def _scan(self, probe: Probe) -> Finding | None:
        finding = probe.scan() if isinstance(probe, FiniteWeights) else None
        self.weights_broken |= finding is not None
        return finding

    def see_log(self, logs: Mapping[str, Any]) -> None:
        curves = self._run.curves
        curves.add(logs, self._run.state.global_step)
        if "loss" not in logs:
            return
        if is_doubtful(logs):
            self.scan_weights()
        self.ask(lambda probe: probe.see_training_log(logs))
        if self._ledger.is_open("loss-spike") and spike.could_be_spiking(curves.get("loss")):
            self._ledger.note(self._apply(spike.loss_spike))
        if self._ledger.is_open("weights-not-updating") and curves.get("grad_norm").values[-1:] == [0]:
            self._ledger.note(None if self._run.sharded else self._apply(training.zero_gradient))

    def see_evaluation(self) -> None:
        for code, rule in EVAL_RULES.items():
            if self._ledger.is_open(code):
                self._ledger.note(self._apply(rule))
        if self._ledger.is_open(NON_FINITE):
            # The weights were found sound just before, so the eval set is at fault and training can go on.
            self._ledger.note(self._apply(held_out.non_finite_eval_loss), may_stop=False)

    def end(self) -> None:
        if self._ledger.stopped_by is None:
            self.ask(lambda probe: probe.end())
        for rule in (held_out.overfitting, spike.loss_spike):
            self._ledger.revise(self._apply(rule))

    def _guarded(self, probe: Probe, question: Callable[[Probe], Any]) -> Any:
        try:
            return question(probe)
        except Exception:
            logger.debug("%s steps aside: it cannot work on this run.", type(probe).__name__, exc_info=True)
            self._probes.remove(probe)
            return None

    def _apply(self, rule: Rule) -> Finding | None:
        try:
            return rule(self._run.curves)
        except Exception:
            logger.debug("%s steps aside: it cannot work on these logs.", rule.__name__, exc_info=True)
            return None
