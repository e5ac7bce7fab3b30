"""Reading curves back: from event files, from a real TensorBoard, and from an offline W&B run."""

import contextlib
import json
import logging
import struct
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from transformers import TrainerCallback

from tests.support.processes import free_port, started

LOSS = "combined/loss"
_BLOCK = 32 * 1024


class At(TrainerCallback):
    """Calls `action` at the end of one step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            self.action()


class Crash(Exception):
    pass


def crash():
    raise Crash


def warnings_in(caplog):
    ours = (record for record in caplog.records if record.name.startswith("hf_trainkit"))
    return [record.getMessage() for record in ours if record.levelno >= logging.WARNING]


def logged(history, key):
    """Return one key of a log_history as event files hold it, in single precision."""
    return [(entry["step"], pytest.approx(entry[key], rel=1e-6)) for entry in history if key in entry]


def steps(curve):
    return [step for step, _ in curve]


def runs_under(root):
    return sorted({file.parent.relative_to(root).as_posix() for file in Path(root).rglob("*tfevents*")})


def written(folder):
    """Return every value in a folder's event files by tag, also those that TensorBoard would drop."""
    series = {}
    for file in sorted(Path(folder).glob("*tfevents*")):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                text = value.tensor.string_val
                content = text[0].decode() if text else value.simple_value
                series.setdefault(value.tag.removesuffix("/text_summary"), []).append((event.step, content))
    return series


@contextlib.contextmanager
def tensorboard(root, load_fast):
    """Serve `root`, and yield a function that returns a run's scalars once they equal what is expected."""
    port = free_port()
    options = ["--logdir", root, "--host", "127.0.0.1", "--port", port, "--load_fast", load_fast]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(route, **query):
        address = f"http://127.0.0.1:{port}/data/plugin/scalars/{route}?{urllib.parse.urlencode(query)}"
        with opener.open(address, timeout=30) as response:
            return json.load(response)

    def served(run, tag, expected):
        deadline, curve = time.monotonic() + 60, None
        while curve != expected and time.monotonic() < deadline:
            assert server.poll() is None, server.stdout.read()
            with contextlib.suppress(urllib.error.URLError, ConnectionError):
                if tag in get("tags").get(run, ()):
                    curve = [(step, value) for _, step, value in get("scalars", run=run, tag=tag)]
            time.sleep(0.02 if curve == expected else 0.2)
        return curve

    with started("-m", "tensorboard.main", *options) as server:
        yield served


def wandb_runs(root):
    """Return each offline session under `root`, oldest first."""
    return [WandbRun(file) for file in sorted(Path(root).glob("wandb/offline-run-*/run-*.wandb"))]


class WandbRun:
    def __init__(self, file):
        self.id = file.stem.removeprefix("run-")
        self.folder = file.parent
        self.records = list(_records(file.read_bytes()))
        self.rows = [_items(record.history.item) for record in self.records if record.HasField("history")]
        self.summary = _items(item for record in self.records for item in record.summary.update)
        self.config = _items(item for record in self.records for item in record.run.config.update)

    def values(self, key):
        return [(row["train/global_step"], row[key]) for row in self.rows if key in row]

    def panels(self, metric):
        """Return each drawing of a metric's panel, as curves by split."""
        drawings = []
        for _, path in self.values(f"Custom Chart Tables/combined/{metric}_table.path"):
            curves = {}
            for step, split, value in json.loads((self.folder / "files" / path).read_text())["data"]:
                curves.setdefault(split, []).append((step, value))
            drawings.append(curves)
        return drawings


def _items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _records(data):
    """The file is a LevelDB log: blocks of chunks, each behind a checksum, a length and a kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    position, parts = 7, b""
    while position + 7 <= len(data):
        if (left := _BLOCK - position % _BLOCK) < 7:
            position += left
            continue
        length, kind = struct.unpack_from("<4xHB", data, position)
        parts += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4) and position <= len(data):  # a whole record, or its last part
            yield Record.FromString(parts)
            parts = b""
