"""How runs' settings differ, and which runs differ only in their seed."""

from collections import defaultdict
from typing import NamedTuple

from hf_trainkit._history.settings import MODEL_PATH, WITHHELD
from hf_trainkit._report.runs import ShownRun

_SEEDS = ("seed", "data_seed")
_TELLING = (
    *("model", "learning_rate", "lr_scheduler_type", "warmup_steps", "warmup_ratio", "optim", "weight_decay"),
    *("max_grad_norm", "per_device_train_batch_size", "gradient_accumulation_steps", "processes"),
    *("num_train_epochs", "max_steps", "bf16", "fp16", "gradient_checkpointing", "label_smoothing_factor"),
    *("metric_for_best_model", "adapter.peft_type", "adapter.r", "beta", "seed"),
)
_UNSET = {"None", "False", "0", "0.0", "-1"}
_MOST_IN_NAME = 2


class Group(NamedTuple):
    name: str
    runs: list[ShownRun]


class ComparedSettings:
    """A setting that a run did not record is no difference: a saved config.json lacks its defaults."""

    def __init__(self, runs: list[ShownRun]) -> None:
        self._runs = runs
        names = {name for run in runs for name in run.settings}
        order = [name for name in _TELLING if name in names]
        order += sorted(names.difference(order), key=lambda name: ("." in name, name))
        self._values = {
            name: list(dict.fromkeys(run.settings[name] for run in runs if name in run.settings))
            for name in order
        }
        self.differing = [name for name, values in self._values.items() if len(values) > 1]
        if "model" in self.differing and MODEL_PATH in self.differing:
            models = {(run.settings.get("model"), run.settings.get(MODEL_PATH)) for run in runs}
            if len(models) == len(dict(models)):  # The names tell the models apart.
                self.differing.remove(MODEL_PATH)

    def text(self, run: ShownRun, name: str) -> str:
        value = run.settings.get(name, "not recorded")
        return f"{WITHHELD} {self._values[name].index(value) + 1}" if value.startswith(WITHHELD) else value

    def shared(self, *, telling: bool) -> list[tuple[str, str]]:
        same = {name: values[0] for name, values in self._values.items() if len(values) == 1}
        chosen = {name for name in _TELLING if same.get(name, "None") not in _UNSET}
        chosen -= {"num_train_epochs"} if "max_steps" in chosen else set()
        return [
            (name, value)
            for name, value in same.items()
            if (name in chosen) == telling and not value.startswith(WITHHELD)
        ]

    def groups(self) -> list[Group]:
        """Every run is in one group, which may hold only that run."""
        names = [name for name in self.differing if name not in _SEEDS]
        alike = defaultdict(list)
        for run in self._runs:
            alike[run.run.max_steps, "seed" in run.settings, *map(run.settings.get, names)].append(run)
        groups = []
        for runs in alike.values():
            # Two runs with one seed differ in something that was not recorded, such as their data.
            if len({tuple(map(run.settings.get, _SEEDS)) for run in runs}) < max(len(runs), 2):
                groups += [Group(run.name, [run]) for run in runs]
                continue
            label = ", ".join(f"{name}={self.text(runs[0], name)}" for name in names)
            is_clear = 0 < len(names) <= _MOST_IN_NAME and len({key[2:] for key in alike}) == len(alike)
            groups.append(Group(f"{label if is_clear else 'like ' + runs[0].name} ({len(runs)} seeds)", runs))
        return sorted(groups, key=lambda group: self._runs.index(group.runs[0]))
