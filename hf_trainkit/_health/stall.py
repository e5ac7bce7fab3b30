"""A thread that notices when training stops making progress, and says where it is waiting."""

import re
import sys
import threading
import traceback
from collections import defaultdict, deque
from collections.abc import Callable
from statistics import median
from time import monotonic
from types import FrameType

from hf_trainkit._health.finding import Finding
from hf_trainkit._health.probes.base import LiveRun

STEP = "a training step"
FETCH = "the fetch of a batch"
FIRST_BATCH = "the first batch"
NEW_EPOCH = "the first batch of an epoch"
PAUSE = "an evaluation, a checkpoint or a callback"

_PLUMBING = re.compile(r"[/\\](site|dist)-packages[/\\]|[/\\]lib[/\\]python|^<", re.IGNORECASE)
_COMPILER = re.compile(r"_inductor|_dynamo[/\\]convert_frame|triton[/\\](compiler|runtime[/\\]autotuner)")
_OTHER_RANKS = re.compile(r"torch[/\\](distributed|autograd)[/\\]|parallel[/\\]distributed")


class Watchdog:
    """Training calls `beat` as it goes. Pauses have no steady length, so they get five times the patience."""

    def __init__(self, run: LiveRun, seconds: float, report: Callable[[Finding], None]) -> None:
        self._run, self._seconds, self._report = run, seconds, report
        self._gaps: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=50))
        self._latest = (FIRST_BATCH, monotonic())
        self._training_thread = threading.get_ident()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="hf_trainkit watchdog", daemon=True)
        self._thread.start()

    def beat(self, coming: str) -> None:
        (phase, since), now = self._latest, monotonic()
        self._gaps[phase].append(now - since)
        self._latest = (coming, now)

    def close(self) -> None:
        self._closed.set()
        self._thread.join(timeout=5)

    def _watch(self) -> None:
        tick = min(self._seconds / 4, 5.0)
        seen, waited = self._latest, 0.0
        while not self._closed.wait(tick):
            # Counting ticks, not reading the clock, leaves out the time that the process was suspended.
            seen, waited = self._latest, waited + tick if self._latest is seen else 0.0
            if waited >= self._seconds and not self._look(seen[0], waited):
                return

    def _look(self, phase: str, waited: float) -> bool:
        """Report a stall if this is one, and return whether to go on watching."""
        frames = [frame for frame, _ in traceback.walk_stack(top)] if (top := self._top_frame()) else []
        if not any(map(self._is_our_training, frames)):
            return False  # train() raised, for which there is no event
        files = [frame.f_code.co_filename for frame in frames]
        steps = list(self._gaps[STEP])
        usual = median(steps) if steps else 0.0
        in_callback = any(frame.f_code.co_name == "call_event" for frame in frames)
        patience = 1 if phase in (STEP, FETCH) and steps and not in_callback else 5
        patience = 30 if any(map(_COMPILER.search, files)) else patience
        limit = max(patience * self._seconds, 10 * usual, 3 * max(list(self._gaps[phase]), default=0))
        if waited < limit or any(file.endswith(("bdb.py", "pydevd.py")) for file in files):
            return True
        # When one rank stalls they all do. The main one speaks, and any other that is not just waiting.
        if not self._run.state.is_world_process_zero and any(map(_OTHER_RANKS.search, files[:4])):
            return True
        self._report(self._finding(phase, waited, usual, frames[0]))
        return False

    def _top_frame(self) -> FrameType | None:
        return sys._current_frames().get(self._training_thread)

    def _is_our_training(self, frame: FrameType) -> bool:
        return frame.f_code.co_name == "train" and frame.f_locals.get("self", self) is self._run.trainer

    def _finding(self, phase: str, waited: float, usual: float, top: FrameType) -> Finding:
        stack = traceback.extract_stack(top)
        # The innermost frames, and before them the last line of the user's own code.
        own = [entry for entry in stack if not _PLUMBING.search(entry.filename)][-1:]
        shown = [*(entry for entry in own if entry not in stack[-4:]), *stack[-4:]]
        where = "".join(traceback.format_list(shown)).rstrip()
        pace = f" A step usually takes {usual:.2g} s." if usual else ""
        who = f"Rank {self._run.args.process_index}" if self._run.args.world_size > 1 else "The process"
        return Finding(
            "stall",
            self._run.step,
            f"No progress for {round(waited, 1):,g} s in {phase}.{pace} {who} is at:\n{where}",
            "In the data loader, try dataloader_num_workers=0 and check the storage. In a backward pass or "
            "a collective, another rank is stuck or took another path. If it is only slow, raise "
            "stall_seconds.",
        )
