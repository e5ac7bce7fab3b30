"""Keeping a live run's status in its Trainer's state, from where it reaches the files and the trackers."""

import json
import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import EarlyStoppingCallback, Trainer

from hf_trainkit._errors import InputError
from hf_trainkit._history.run import RUN_FILE, checkpoint_steps, load_run
from hf_trainkit._history.status import OWNER, Resume, Stage, Status, this_machine
from hf_trainkit._log import get_logger, note_swallowed
from hf_trainkit._sinks.run_file import keep_run
from hf_trainkit._sinks.trackers import Trackers
from hf_trainkit._trainer.events import callbacks_of
from hf_trainkit._trainer.failure import Failure, has_lost_a_rank, will_be_retried
from hf_trainkit._trainer.hooks import Hooks
from hf_trainkit._trainer.run import run_folder
from hf_trainkit._trainer.stored import STATE_KEY, stored_state
from hf_trainkit._trainer.subscriber import Subscriber

logger = get_logger(__name__)

SIGTERM = "SIGTERM"
# Another rank leaves its ending here, since the main one sees only a closed connection or the launcher's
# SIGTERM. `push_to_hub` leaves out names that start with an underscore.
_OTHER_RANK_FILE = "_trainkit_ending.json"
_PREEMPTED = "was saved on SIGTERM"


class StatusKeeper(Subscriber):
    """A callback that follows the run's status. The last keeper of a Trainer does the work for all.

    A subclass that overrides `on_train_begin`, `on_train_end` or `_on_train_error` must call `super()`.
    """

    def _on_status(self, trainer: Trainer, status: Status) -> None:
        """Training has begun or ended, well or badly. This comes on the main process alone.

        After SIGTERM it comes in another thread, and the process ends within seconds.
        """

    def on_train_begin(self, *events: Any, **kwargs: Any) -> None:
        if (trainer := self._find_trainer()) and self._leads(trainer):
            _announce(trainer, _begin(trainer))

    def _before_checkpoint(self, trainer: Trainer) -> None:
        if not (self._leads(trainer) and trainer.is_in_train):
            return
        # Trainer's own checkpoint on SIGTERM is the one that is made without being asked for.
        if getattr(trainer.args, "enable_jit_checkpoint", False) and not trainer.control.should_save:
            Hooks.of(trainer).notes[_PREEMPTED] = True
        kept = set(status_of(trainer).checkpoints).intersection(checkpoint_steps(_folder(trainer)))
        update_status(trainer, checkpoints=sorted({*kept, trainer.state.global_step}))

    def on_train_end(self, *events: Any, **kwargs: Any) -> None:
        if (trainer := self._find_trainer()) and self._leads(trainer):
            _announce(trainer, update_status(trainer, **_orderly_ending(trainer)))

    def _on_train_error(self, trainer: Trainer, error: BaseException) -> None:
        if _keepers(trainer)[-1] is not self:
            return
        try:
            if not will_be_retried(trainer, error):
                _end_badly(trainer, _ending_by(trainer, error), is_secondhand=has_lost_a_rank(error))
        except Exception as own:  # It must not take the place of the user's error.
            note_swallowed(own)
            logger.warning("The run's failure could not be recorded (%r).", own)

    def _leads(self, trainer: Trainer) -> bool:
        return trainer.state.is_world_process_zero and _keepers(trainer)[-1] is self


def note_sigterm(trainer: Trainer) -> None:
    """The process is about to end. A run that has ended keeps its status, which may not be written yet."""
    status = status_of(trainer)
    if trainer.state.is_world_process_zero and status.stage is not Stage.RUNNING:
        _announce(trainer, status)
    else:
        _end_badly(trainer, {"stage": Stage.INTERRUPTED, "cause": SIGTERM}, is_secondhand=False)
    Trackers(trainer).before_kill()


def _keepers(trainer: Trainer) -> list[StatusKeeper]:
    return [callback for callback in callbacks_of(trainer) if isinstance(callback, StatusKeeper)]


def _announce(trainer: Trainer, status: Status) -> None:
    keep_run(trainer)
    for keeper in _keepers(trainer):
        keeper._on_status(trainer, status)
    send_status(trainer, status)  # last, since the files must not wait for a server


def send_status(trainer: Trainer, status: Status) -> None:
    Trackers(trainer).write_status(str(status.stage), " ".join([str(status), *status.details()]))


def status_of(trainer: Trainer) -> Status:
    return Status.from_record(_stored(trainer, OWNER)) or Status()


def update_status(trainer: Trainer, **changes: Any) -> Status:
    """Bring the step and the time up to date, and change these fields."""
    state = trainer.state
    status = replace(status_of(trainer), step=state.global_step, max_steps=state.max_steps, time=time.time())
    status = replace(status, **changes)
    stored_state(state, OWNER).update(status.as_record())
    return status


def _begin(trainer: Trainer) -> Status:
    state = trainer.state
    Hooks.of(trainer).notes[_PREEMPTED] = False
    _take_other_ranks_ending(trainer)
    now, saved = time.time(), status_of(trainer)
    status = Status(Stage.RUNNING, began=saved.began or now, machine=this_machine(), pid=os.getpid())
    if step := state.global_step:
        last = _last_attempt(_folder(trainer), saved)
        if last.stage is Stage.RUNNING:
            last = replace(last, stage=Stage.LOST)
        resume = Resume(step, now, "" if last.stage is Stage.UNKNOWN else last.phrase)
        earlier = [each for each in checkpoint_steps(_folder(trainer)) if each <= step]
        status = replace(status, resumes=[*last.resumes, resume], checkpoints=saved.checkpoints or earlier)
    stored_state(state, OWNER).update(status.as_record())
    return update_status(trainer)


def _last_attempt(folder: Path, saved: Status) -> Status:
    """The run's file knows what came after the checkpoint, unless it is another run's."""
    if saved.began and (folder / RUN_FILE).is_file():
        try:
            last = load_run(folder / RUN_FILE).recorded
            if last and last.began == saved.began:
                return last if last.time >= saved.time else saved
        except InputError as error:
            note_swallowed(error)
    return replace(saved, stage=Stage.UNKNOWN)


def _orderly_ending(trainer: Trainer) -> dict[str, Any]:
    state, callbacks = trainer.state, callbacks_of(trainer)
    if code := _stored(trainer, "health").get("stopped_by"):
        return {"stage": Stage.STOPPED, "cause": code}
    if state.global_step >= state.max_steps or not trainer.control.should_training_stop:
        return {"stage": Stage.FINISHED}
    if Hooks.of(trainer).notes.get(_PREEMPTED):
        return {"stage": Stage.INTERRUPTED, "cause": SIGTERM, "advice": "Trainer saved a checkpoint first."}
    for each in callbacks:
        if isinstance(each, EarlyStoppingCallback) and (
            each.early_stopping_patience_counter >= each.early_stopping_patience
        ):
            return {"stage": Stage.STOPPED, "cause": type(each).__name__}
    # Trainer does not record who asked it to stop, so all who may have are named.
    kinds = dict.fromkeys(map(type, callbacks))
    names = [kind.__name__ for kind in kinds if not kind.__module__.startswith(("transformers.", STATE_KEY))]
    return {"stage": Stage.STOPPED, "cause": " or ".join([*names, "the script"])}


def _ending_by(trainer: Trainer, error: BaseException) -> dict[str, Any]:
    name = type(error).__name__
    if name == "TrialPruned":
        return {"stage": Stage.STOPPED, "cause": "the search's pruner"}
    failure = Failure(trainer, error)
    if isinstance(error, Exception):
        return {"stage": Stage.FAILED, "cause": name, "place": failure.place, "advice": failure.advice}
    return {"stage": Stage.INTERRUPTED, "cause": name, "place": failure.place, "advice": ""}


def _end_badly(trainer: Trainer, ending: dict[str, Any], is_secondhand: bool) -> None:
    """No rank waits for another, since any may be gone."""
    if not trainer.state.is_world_process_zero:
        place = ", ".join(filter(None, [f"on rank {trainer.args.process_index}", ending.get("place")]))
        if not is_secondhand:
            # The file exists if another rank was first, and the folder may be on the main machine alone.
            with suppress(OSError), (_folder(trainer) / _OTHER_RANK_FILE).open("x", encoding="utf-8") as file:
                json.dump(ending | {"place": place}, file)
        return
    other = _take_other_ranks_ending(trainer)
    if other and (is_secondhand or (ending["cause"] == SIGTERM and other.stage is Stage.FAILED)):
        ending = {name: getattr(other, name) for name in ("stage", "cause", "place", "advice")}
    _announce(trainer, update_status(trainer, **ending))


def _take_other_ranks_ending(trainer: Trainer) -> Status | None:
    file = _folder(trainer) / _OTHER_RANK_FILE
    try:
        content = file.read_bytes()
        file.unlink()
        return Status.from_record(json.loads(content))
    except (OSError, ValueError):  # There is none, or it is still being written.
        return None


def _stored(trainer: Trainer, owner: str) -> dict[str, Any]:
    """Unlike `stored_state`, this adds nothing to the state."""
    by_owner: Any = trainer.state.stateful_callbacks
    return by_owner.get(STATE_KEY, {}).get(owner, {})


def _folder(trainer: Trainer) -> Path:
    return Path(run_folder(trainer))
