"""Time `read_chats` on a Messenger download against `json.load` of the same files.

    python benchmarks/read_chats.py [--sizes 100000 300000 1000000] [--text messages.jsonl]

Each size is measured in a new process, for its peak memory. Times are CPU seconds, the best of three.
The baseline loads one file at a time and keeps nothing, which is the fastest way to call `json.load`.
"""

import argparse
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

OWNER = "Zoë Owner"
MESSAGES_PER_FILE = 10_000
MESSAGES_PER_THREAD = 25_000
REPEATS = 3
WORDS = "yes no I you we the a to and later tonight call really think going there what was that so good"


def garbled(text):
    return text.encode().decode("latin-1")


def sentences(path):
    if path:
        with open(path, encoding="utf-8") as file:
            return [turn["content"] for line in file for turn in json.loads(line)["messages"]]
    rng = random.Random(0)
    return [" ".join(rng.choices(WORDS.split(), k=rng.randint(1, 20))) for _ in range(10_000)]


def record(rng, texts, sender, milliseconds):
    message = {"sender_name": garbled(sender), "timestamp_ms": milliseconds}
    if rng.random() < 0.06:
        message["photos"] = [{"uri": f"messages/inbox/photos/{milliseconds}.jpg"}]
    else:
        message["content"] = garbled(rng.choice(texts) + (" voilà 😀" if rng.random() < 0.2 else ""))
    if rng.random() < 0.05:
        message["reactions"] = [{"reaction": garbled("❤"), "actor": garbled(OWNER)}]
    return message | {"is_geoblocked_for_viewer": False}


def write_download(folder, size, text_path):
    rng, texts = random.Random(0), sentences(text_path)
    for thread, first in enumerate(range(0, size, MESSAGES_PER_THREAD)):
        people = [OWNER, f"Friend {thread}"]
        now, records = 1_700_000_000_000, []
        for _ in range(min(MESSAGES_PER_THREAD, size - first)):
            now -= rng.randint(1, 300_000) if rng.random() < 0.97 else 86_400_000
            records.append(record(rng, texts, rng.choice(people), now))
        inbox = folder / "messages" / "inbox" / f"friend_{thread}"
        inbox.mkdir(parents=True)
        for part, start in enumerate(range(0, len(records), MESSAGES_PER_FILE), 1):
            content = {
                "participants": [{"name": garbled(name)} for name in people],
                "messages": records[start : start + MESSAGES_PER_FILE],
                "title": people[1],
                "thread_path": f"inbox/friend_{thread}",
            }
            (inbox / f"message_{part}.json").write_text(json.dumps(content, indent=2))


def load_json(folder):
    for path in folder.rglob("*.json"):
        with path.open(encoding="utf-8") as file:
            json.load(file)


def cpu_seconds(function, folder):
    start = time.process_time()
    function(folder)
    return time.process_time() - start


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def measure(folder):
    import logging

    import datasets  # noqa: F401  (so that importing it is not timed)

    from hf_trainkit import read_chats

    logging.getLogger("hf_trainkit").setLevel(logging.WARNING)
    before = peak_megabytes()
    read_chats(folder)
    memory = peak_megabytes() - before
    times = [(cpu_seconds(load_json, folder), cpu_seconds(read_chats, folder)) for _ in range(REPEATS)]
    return *map(min, zip(*times, strict=True)), memory


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 300_000, 1_000_000])
    parser.add_argument("--text", help="a messages file to take sentences from (default: random words)")
    arguments = parser.parse_args()
    print(" messages  json.load  read_chats  ratio  µs/message  added memory  bytes/message")
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as folder:
            in_new_process(write_download, Path(folder), size, arguments.text)
            baseline, seconds, memory = in_new_process(measure, Path(folder))
        print(
            f"{size:9,}  {baseline:7.2f} s  {seconds:8.2f} s  {seconds / baseline:5.1f}  "
            f"{1e6 * seconds / size:10.2f}  {memory:9.0f} MB  {1e6 * memory / size:13.0f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
