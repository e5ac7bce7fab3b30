"""What a probe is, and what it may look at."""

import logging
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch
from transformers import Trainer

from hf_trainkit._health.check import Tally
from hf_trainkit._health.finding import IGNORED_CODE, Finding
from hf_trainkit._history.facts import live_facts
from hf_trainkit._history.history import History
from hf_trainkit._trainer.events import Batch
from hf_trainkit._trainer.sharding import is_sharded
from hf_trainkit._trainer.warn_once import WarnOnce


class LiveRun:
    """One call of `Trainer.train`. If `quiet`, a check that steps aside says so only in the tally."""

    def __init__(self, trainer: Trainer, tally: Tally, *, quiet: bool = False) -> None:
        # There is no event for an exception, so a strong reference would keep a failed run's memory.
        self._trainer = weakref.ref(trainer)
        self.args, self.state = trainer.args, trainer.state
        self.history = History(self.state.log_history)
        self.facts = live_facts(trainer)
        self.tally, self._quiet = tally, quiet
        self.sharded = is_sharded(trainer)
        self.scales_loss = bool(self.args.fp16 or getattr(trainer.accelerator, "scaler", None))
        self.warmup_steps = self.args.get_warmup_steps(self.state.max_steps)
        self.warn = WarnOnce(__name__)
        self.step = self.state.global_step  # the step under way, or the one just done
        self._first_step = self.step

    @property
    def trainer(self) -> Any:
        return self._trainer()

    @property
    def model(self) -> torch.nn.Module:
        return self.trainer.model

    @property
    def age(self) -> int:
        """Count the steps of this call, so that a resumed run gets its early probes again."""
        return self.step - self._first_step

    @property
    def probing(self) -> bool:
        """Say whether costly probes may run: on steps 1 to 4, 8, 16 ... 512, 1024, then every 1,024th."""
        return self.age <= 4 or self.age.bit_count() == 1 or self.age % 1024 == 0

    def is_open(self, code: str) -> bool:
        return self.tally.skipped.get(code) != IGNORED_CODE

    def step_aside(self, code: str, reason: str, *, by_design: bool = False) -> None:
        """Say that a check is not made. A known limit is information, and anything else is a warning."""
        self.tally.give_up(code, reason)
        if self._quiet:
            return
        level = logging.INFO if by_design else logging.WARNING
        self.warn(f"TrainingHealthCallback skips {code}: {reason}.", level=level, on_any_rank=not by_design)

    def trainable(self) -> dict[str, torch.nn.Parameter]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def rates(self) -> dict[int, Any]:
        """Return the learning rate of each parameter in the optimizer, by the parameter's id."""
        groups = self.trainer.optimizer.param_groups
        return {id(weight): group.get("lr") for group in groups for weight in group["params"]}

    def every_rate_is_zero(self) -> bool:
        rates = [group.get("lr") for group in self.trainer.optimizer.param_groups]
        # Reading a rate that is a tensor would wait for the device.
        return all(isinstance(rate, int | float) and rate == 0 for rate in rates)


class Probe:
    """Looks for one code. A method returns a finding, or None; after a finding the probe is dropped.

    A probe that raises is dropped too, with a warning. It must change nothing, never wait for another
    rank, and read values from the device only on a few steps.
    """

    code: ClassVar[str]

    def __init__(self, run: LiveRun) -> None:
        self.run = run

    def begin(self) -> Finding | None:
        return None

    def wants_batch(self) -> bool:
        return False

    def see_batch(self, batch: Batch) -> Finding | None:
        return None

    def before_update(self) -> Finding | None:
        return None

    def after_update(self) -> Finding | None:
        return None

    def see_training_log(self, logs: Mapping[str, Any]) -> Finding | None:
        return None

    def end(self) -> Finding | None:
        return None

    def found(self, evidence: str, fix: str) -> Finding:
        return Finding(self.code, self.run.step, evidence, fix)


def some_names(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
