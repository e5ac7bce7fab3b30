"""Writing and reading TensorBoard's event files, on a disk or wherever TensorBoard's gfile reaches."""

import errno
import io
import os
import time
from collections.abc import Iterator
from typing import Any

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat import tf
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import SummaryWriter

_PREFIX = "events.out.tfevents."
OWN_MARK = ".hf_trainkit-"
_REMOTE_FILE_BYTES = 2**16
WRITE_ERRORS = (OSError, tf.errors.OpError)


class AppendingWriter(SummaryWriter):
    """A SummaryWriter that writes on `flush()`, in the calling thread, to a file named for its run.

    The stock one writes in a thread that dies with a traceback when the disk fills, and that keeps
    its Trainer from being pickled.
    """

    def __init__(self, folder: str, run_id: str | None = None) -> None:
        self._file = _EventFile(folder, f"{OWN_MARK}{run_id}" if run_id else f".{os.getpid()}")
        super().__init__(folder)

    def _get_file_writer(self) -> Any:
        return self._file

    def flush(self) -> None:
        self._file.flush()

    close = flush


class _EventFile:
    """What a SummaryWriter needs of its FileWriter."""

    _pending: io.BytesIO
    _written: bytes  # of a local file, only the last records

    def __init__(self, folder: str, suffix: str) -> None:
        tf.io.gfile.makedirs(folder)
        self._folder, self._suffix = folder, suffix
        self._start()
        self.flush()

    def add_summary(self, summary: Summary, step: int, walltime: float | None = None) -> None:
        self.add_event(Event(summary=summary, step=step), walltime=walltime)

    def add_event(self, event: Event, walltime: float | None = None) -> None:
        event.wall_time = walltime or time.time()
        RecordWriter(self._pending).write(event.SerializeToString())

    def flush(self) -> None:
        if not (records := self._pending.getvalue()):
            return
        self._pending = io.BytesIO()
        # Writing on would succeed, without the earlier points or to a file that nobody can open.
        if self._written and not tf.io.gfile.exists(self._path):
            raise FileNotFoundError(errno.ENOENT, "Its event file was removed")
        if not is_remote(self._path):
            with open(self._path, "ab") as file:
                file.write(records)
            self._written = records
            return
        # Object stores cannot append, so the file is written whole each time, and is kept small.
        self._written += records
        with tf.io.gfile.GFile(self._path, "wb") as file:
            file.write(self._written)
        if len(self._written) > _REMOTE_FILE_BYTES:
            self._start()

    def _start(self) -> None:
        # TensorBoard reads files in name order, which must hold within a second and across clocks.
        stamps = (name.removeprefix(_PREFIX).partition(".")[0] for name in event_file_names(self._folder))
        stamp = max([int(time.time()), *(int(stamp) + 1 for stamp in stamps if stamp.isdigit())])
        self._path = os.path.join(self._folder, f"{_PREFIX}{stamp:010d}{self._suffix}")
        self._written, self._pending = b"", io.BytesIO()
        self.add_event(Event(file_version="brain.Event:2"))


def is_remote(path: str) -> bool:
    return "://" in path


def names_in(folder: str) -> list[str]:
    if not tf.io.gfile.isdir(folder):
        return []
    return sorted(name.rstrip("/") for name in tf.io.gfile.listdir(folder))


def event_file_names(folder: str) -> list[str]:
    return [name for name in names_in(folder) if "tfevents" in name]


def read_events(folder: str) -> Iterator[Event]:
    """Yield a folder's events in TensorBoard's order. A file that was cut off ends where it was cut."""
    for name in event_file_names(folder):
        yield from LegacyEventFileLoader(os.path.join(folder, name)).Load()
