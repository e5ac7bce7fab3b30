"""Sending in the background, since a client may retry for many minutes while its server is down."""

import threading
from collections.abc import Callable, Hashable
from time import monotonic, sleep

from hf_trainkit._log import get_logger, note_swallowed

logger = get_logger(__name__)

PATIENCE = 30.0  # seconds for which a server may hold the script up
RETRY_PAUSE = 30.0


class Outbox:
    """Runs jobs in order, in a thread that lives only while it has any. One that fails is tried again."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error
        self._jobs: dict[Hashable, Callable[[], object]] = {}
        self._failed: dict[Hashable, Callable[[], object]] = {}
        self._retry_at = 0.0
        self._changed = threading.Condition()
        self._is_working = self._is_stuck = False

    def post(self, key: Hashable, job: Callable[[], object]) -> None:
        """The job replaces one with the same key that is not yet done, so an outage piles nothing up."""
        with self._changed:
            (self._failed if key in self._failed else self._jobs)[key] = job
            self._start(retry=monotonic() >= self._retry_at)

    def wait(self) -> None:
        """Try every job, for a limited time. Once that has run out, wait no more until all were tried."""
        with self._changed:
            self._start(retry=True)
            if not (self._is_stuck or self._changed.wait_for(lambda: not self._is_working, PATIENCE)):
                self._is_stuck = True
                self._on_error(TimeoutError(f"no answer within {PATIENCE:g} s"))

    def _start(self, retry: bool) -> None:
        if retry:
            self._jobs, self._failed = self._failed | self._jobs, {}
        if self._jobs and not self._is_working:
            threading.Thread(target=self._work, name="hf_trainkit outbox", daemon=True).start()
            self._is_working = True

    def _run(self, job: Callable[[], object]) -> None:
        """A store of plain files can be caught while another thread is writing one, which is no outage."""
        try:
            job()
        except Exception as error:
            if self._retry_at:  # It has failed in earnest before.
                raise
            logger.debug("A write to a tracker is tried again.", exc_info=error)
            sleep(0.2)
            job()

    def _work(self) -> None:
        while True:
            with self._changed:
                if not self._jobs:
                    self._is_working = self._is_stuck = False
                    self._changed.notify_all()
                    return
                job = self._jobs.pop(key := next(iter(self._jobs)))
            try:
                self._run(job)
            except Exception as error:
                note_swallowed(error)
                self._on_error(error)
                with self._changed:
                    self._failed[key] = self._jobs.pop(key, job)
                    self._retry_at = monotonic() + RETRY_PAUSE
