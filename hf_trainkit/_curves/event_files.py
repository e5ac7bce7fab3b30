"""Writing and reading TensorBoard's event files, on a disk or wherever TensorBoard's gfile reaches."""

import errno
import io
import os
import time
from collections.abc import Iterator

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat import tf
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import FileWriter, SummaryWriter

_PREFIX = "events.out.tfevents."
OWN_MARK = ".hf_trainkit-"
WRITE_ERRORS = (OSError, tf.errors.OpError)


class DirectWriter(SummaryWriter):
    """A SummaryWriter that writes on `flush()`, in the calling thread, to a file named for its run.

    The stock one writes in a thread that dies with a traceback when the disk fills, and that keeps
    its Trainer from being pickled.
    """

    def __init__(self, folder: str, run_id: str | None = None) -> None:
        super().__init__(folder, filename_suffix=f"{OWN_MARK}{run_id}" if run_id else f".{os.getpid()}")

    def _get_file_writer(self) -> FileWriter:
        if self.file_writer is None:
            writer = FileWriter.__new__(FileWriter)
            writer.event_writer = _EventFile(self.log_dir, self.filename_suffix)
            self.file_writer, self.all_writers = writer, {self.log_dir: writer}  # type: ignore[assignment]
        return self.file_writer  # type: ignore[return-value]


class _EventFile:
    def __init__(self, folder: str, suffix: str) -> None:
        tf.io.gfile.makedirs(folder)
        # TensorBoard reads files in name order, which must hold within a second and across clocks.
        stamps = (name.removeprefix(_PREFIX).partition(".")[0] for name in event_file_names(folder))
        stamp = max([int(time.time()), *(int(stamp) + 1 for stamp in stamps if stamp.isdigit())])
        self._folder = folder
        self._path = os.path.join(folder, f"{_PREFIX}{stamp:010d}{suffix}")
        self._file = tf.io.gfile.GFile(self._path, "wb")
        self._is_started = False
        self._pending = io.BytesIO()
        self.add_event(Event(wall_time=time.time(), file_version="brain.Event:2"))
        self.flush()

    def get_logdir(self) -> str:
        return self._folder

    def add_event(self, event: Event) -> None:
        RecordWriter(self._pending).write(event.SerializeToString())

    def flush(self) -> None:
        if records := self._pending.getvalue():
            self._pending = io.BytesIO()
            # Writing on would succeed, without the earlier points or to a file that nobody can open.
            if self._is_started and not tf.io.gfile.exists(self._path):
                raise FileNotFoundError(errno.ENOENT, "Its event file was removed")
            self._file.write(records)
            self._file.flush()
            self._is_started = True

    def close(self) -> None:
        self._file.close()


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
