"""Last words before SIGTERM ends the process, which it still does, and by that signal.

This acts only where SIGTERM would have ended the process anyway: a handler of the user's or of Trainer's is
left alone, also if it is set later. Python runs a handler only when the main thread comes back to it, which
one that hangs in a collective never does. So a thread hears of the signal too, through the wakeup pipe.
"""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache

_PATIENCE_SECONDS, _STUCK_SECONDS = 5, 1
_QUIT = b"\0"  # no signal has this number
_forking = threading.local()
_watch: "_Watch | None" = None


def watch_sigterm(last_words: Callable[[], None]) -> None:
    """Until `unwatch_sigterm`, have `last_words` called in a thread of its own, with a few seconds to run."""
    global _watch
    unwatch_sigterm()
    # A container's first process ignores a signal that it has no handler for.
    can_watch = os.name == "posix" and os.getpid() != 1 and _is_main_thread()
    if not can_watch or signal.getsignal(signal.SIGTERM) not in (signal.SIG_DFL, _handle):
        return
    if (taken := signal.set_wakeup_fd(_pipe()[1], warn_on_full_buffer=False)) not in (-1, _pipe()[1]):
        signal.set_wakeup_fd(taken)  # An event loop needs it.
        return
    _watch = _Watch(last_words)
    signal.signal(signal.SIGTERM, _handle)


def unwatch_sigterm() -> None:
    if _watch and _is_main_thread():
        listener = _watch.listener
        _let_go()
        os.write(_pipe()[1], _QUIT)
        listener.join()


def yield_sigterm() -> None:
    """Stop watching if a handler has been set since. It may put ours back, but the signal was its own."""
    if _watch and signal.getsignal(signal.SIGTERM) is not _handle:
        unwatch_sigterm()


class _Watch:
    def __init__(self, last_words: Callable[[], None]) -> None:
        self._last_words, self._has_begun, self._is_done = last_words, threading.Lock(), threading.Event()
        self.listener = threading.Thread(target=self._listen, name="hf_trainkit SIGTERM", daemon=True)
        self.listener.start()

    def end_process(self) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self._is_done.is_set() and (left := deadline - time.monotonic()) > 0:
            # Other handlers run meanwhile. DataLoader's raises if the same SIGTERM has ended its workers.
            with suppress(BaseException):
                if self._has_begun.acquire(blocking=False):
                    threading.Thread(target=self._speak, daemon=True).start()
                self._is_done.wait(left)
        _die()

    def _speak(self) -> None:
        try:
            self._last_words()
        finally:
            self._is_done.set()

    def _listen(self) -> None:
        while (number := os.read(_pipe()[0], 1)) != _QUIT:
            if number[0] == signal.SIGTERM and _is_stuck() and signal.getsignal(signal.SIGTERM) is _handle:
                self.end_process()


def _is_stuck() -> bool:
    """A main thread that moves on has run whichever handler was set."""

    def position() -> object:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        return frame and (frame, frame.f_lasti)

    before = position()
    time.sleep(_STUCK_SECONDS)
    return position() == before


def _handle(*_: object) -> None:
    # A later handler may call the one that it replaced. It would not have called the default.
    if signal.getsignal(signal.SIGTERM) is _handle:
        (_watch.end_process if _watch else _die)()


def _die() -> None:
    ctypes.pythonapi.PyOS_setsig(signal.SIGTERM, None)  # `signal.signal` serves the main thread alone.
    os.kill(os.getpid(), signal.SIGTERM)


def _let_go() -> None:
    global _watch
    if (taken := signal.set_wakeup_fd(-1)) != _pipe()[1]:
        signal.set_wakeup_fd(taken)
    if signal.getsignal(signal.SIGTERM) is _handle:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _watch = None


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@cache
def _pipe() -> tuple[int, int]:
    """It is never closed, since other code may have kept its number to put it back."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    return reader, writer


def _before_fork() -> None:
    """A worker's SIGTERM must wait until the worker has let go, or it would be taken for the parent's."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]) if _watch else None


def _after_fork() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_child() -> None:
    if _watch:
        _let_go()
    _pipe.cache_clear()
    _after_fork()


if os.name == "posix":
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
