"""One run in TensorBoard: a folder, with a writer for each split."""

import os
import textwrap
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping

from tensorboard.compat import tf
from tensorboard.compat.proto.event_pb2 import Event
from torch.utils.tensorboard import SummaryWriter, summary

from hf_trainkit._curves.catch_up import catch_up_events
from hf_trainkit._curves.event_files import OWN_MARK, DirectWriter, event_file_names, names_in, read_events
from hf_trainkit._curves.folders import folder_name, free_folder, runs_in
from hf_trainkit._history.points import TRAIN, Point


class EventRun:
    """Takes the free folder `root/name`, or a numbered one, when it first has something to write.

    `borrowed` writers are the caller's: they are used for their splits and never closed.
    """

    def __init__(self, root: str, name: str, borrowed: Mapping[str, SummaryWriter] | None = None) -> None:
        self.root = root
        self.id = uuid.uuid4().hex[:12]
        self.name = name
        self.has_folder = False
        self._borrowed = dict(borrowed or {})
        self._own: dict[str, SummaryWriter] = {}

    @property
    def folder(self) -> str:
        return os.path.join(self.root, self.name)

    def continue_in(self, name: str, run_id: str) -> None:
        """Take over an earlier folder, if it still holds that run."""
        if run_id in runs_in(os.path.join(self.root, name)):
            self.name, self.id, self.has_folder = name, run_id, True

    def write(self, points: Iterable[Point]) -> None:
        for point in points:
            if isinstance(point.value, str):
                self.writer(point.split).add_text(_text_tag(point), point.value, point.step)
            else:
                self.writer(point.split).add_scalar(point.tag, point.value, point.step)
        self.flush()

    def write_text(self, tag: str, text: str, step: int) -> None:
        self.writer(TRAIN).add_text(tag, as_literal(text), step)
        self.flush()

    def catch_up(self, history: Iterable[Point], step: int) -> None:
        """Make the folder show `history`, and nothing after `step`."""
        wanted: dict[str, list[Event]] = defaultdict(list)
        for point in history:
            wanted[self._key(point.split)].append(_as_event(point))
        for key in [*wanted, *(self._splits_with_files() - wanted.keys())]:
            writer = self._open(key)
            for event in catch_up_events(read_events(writer.get_logdir()), wanted[key], step):
                writer._get_file_writer().add_event(event, walltime=event.wall_time or None)
        self.flush()

    def writer(self, split: str) -> SummaryWriter:
        return self._open(self._key(split))

    def flush(self) -> None:
        for writer in (*self._own.values(), *self._borrowed.values()):
            writer.flush()

    def close(self) -> None:
        """Close the own writers. A later write starts new files, as it must after a failed one."""
        writers, self._own = self._own, {}
        for writer in writers.values():
            writer.close()

    def _key(self, split: str) -> str:
        return split if split in self._borrowed else folder_name(split)

    def _splits_with_files(self) -> set[str]:
        own = names_in(self.folder) if self.has_folder else []
        mark = f"{OWN_MARK}{self.id}"
        return self._borrowed.keys() | {
            split
            for split in own
            if any(name.endswith(mark) for name in event_file_names(os.path.join(self.folder, split)))
        }

    def _open(self, key: str) -> SummaryWriter:
        if key in self._borrowed:
            return self._borrowed[key]
        if not self.has_folder:
            self._own[key] = self._claim_folder(key)
        elif key not in self._own:
            self._own[key] = DirectWriter(os.path.join(self.folder, key), self.id)
        return self._own[key]

    def _claim_folder(self, key: str) -> SummaryWriter:
        while True:
            name = free_folder(self.root, self.name, self._borrowed)
            split_folder = os.path.join(self.root, name, key)
            writer = DirectWriter(split_folder, self.id)
            if runs_in(os.path.join(self.root, name), self._borrowed) <= {self.id}:
                self.name, self.has_folder = name, True
                return writer
            # A run that started in the same instant chose this folder too.
            writer.close()
            for file in event_file_names(split_folder):
                if file.endswith(self.id):
                    _remove(os.path.join(split_folder, file))
            time.sleep(int(self.id, 16) % 200 / 1000)


def as_literal(text: str) -> str:
    """Indent text, so that TensorBoard's Markdown shows `<EOL>` and `*` as they are."""
    return textwrap.indent(text, "    ")


def _remove(path: str) -> None:
    getattr(tf.io.gfile, "remove", os.remove)(path)  # gfile has it only with TensorFlow installed


def _text_tag(point: Point) -> str:
    return f"text/{point.metric}"


def _as_event(point: Point) -> Event:
    if isinstance(point.value, str):
        return Event(step=point.step, summary=summary.text(_text_tag(point), point.value))
    return Event(step=point.step, summary=summary.scalar(point.tag, point.value))
