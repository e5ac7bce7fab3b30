"""Time `read_chats` against the least that any reader must do, and measure the memory that it adds.

    python benchmarks/read_chats.py [messenger] [whatsapp] [others] [--text messages.jsonl]

A Messenger download is set against `json.load` of one file at a time, and a WhatsApp export against
matching each line with one regular expression. Neither baseline keeps anything. "others" gives the memory
of the remaining kinds of file. Each is measured in a new process. Times are CPU seconds, the best of three.
"""

import argparse
import csv
import json
import multiprocessing
import random
import re
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

OWNER = "Zoë Owner"
MESSAGES_PER_FILE = 10_000
MESSAGES_PER_THREAD = 25_000
REPEATS = 3
WHATSAPP_LINE = re.compile(r"(\d+/\d+/\d+), (\d+:\d+) - ([^:]+): (.*)")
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


def conversation(megabytes, text_path):
    """Yield messages as (time, speaker, text) for a WhatsApp file of about this size."""
    rng, texts, now, size = random.Random(0), sentences(text_path), datetime(2000, 1, 13), 0
    while size < megabytes * 1e6:
        now += timedelta(seconds=rng.randint(1, 120) if rng.random() < 0.998 else 50_000)
        text = rng.choice(texts) + rng.choices(["", " voilà 😀", "\nand more"], [75, 20, 5])[0]
        text = "<Media omitted>" if rng.random() < 0.06 else text
        size += len(text.encode()) + 30
        yield now, rng.choice([OWNER, "Friend"]), text


def write_whatsapp(folder, megabytes, text_path):
    with (folder / "chat.txt").open("w", encoding="utf-8") as file:
        for now, speaker, text in conversation(megabytes, text_path):
            file.write(f"{now:%d/%m/%Y, %H:%M} - {speaker}: {text}\n")


def write_table(folder, megabytes, text_path):
    with (folder / "chat.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerow(["time", "speaker", "text"])
        csv.writer(file).writerows(conversation(megabytes, text_path))


def write_transcript(folder, megabytes, text_path):
    with (folder / "chat.txt").open("w", encoding="utf-8") as file:
        file.writelines(f"{speaker}: {text}\n" for _, speaker, text in conversation(megabytes, text_path))


def write_json_lines(folder, megabytes, text_path):
    turns = ({"role": speaker, "content": text} for _, speaker, text in conversation(megabytes, text_path))
    with (folder / "chat.jsonl").open("w", encoding="utf-8") as file:
        for dialogue in zip(*[turns] * 10, strict=False):
            file.write(json.dumps({"messages": dialogue}, ensure_ascii=False) + "\n")


def match_lines(folder):
    with (folder / "chat.txt").open(encoding="utf-8") as file:
        for line in file:
            WHATSAPP_LINE.match(line)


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


def measure(folder, baseline):
    import logging

    import datasets  # noqa: F401  (so that importing it is not timed)

    from hf_trainkit import read_chats

    logging.getLogger("hf_trainkit").setLevel(logging.WARNING)
    read = partial(read_chats, assistant=OWNER)
    before = peak_megabytes()
    once = cpu_seconds(read, folder)
    memory = peak_megabytes() - before
    if baseline is None:
        return float("nan"), once, memory
    times = [(cpu_seconds(baseline, folder), cpu_seconds(read, folder)) for _ in range(REPEATS)]
    return *map(min, zip(*times, strict=True)), memory


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", default=["messenger", "whatsapp", "others"])
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 300_000], help="messages")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[20, 60, 200], help="of WhatsApp")
    parser.add_argument("--text", help="a messages file to take sentences from (default: random words)")
    arguments = parser.parse_args()
    cases = {
        "messenger": [(write_download, size, load_json) for size in arguments.sizes],
        "whatsapp": [(write_whatsapp, size, match_lines) for size in arguments.megabytes],
        "others": [(write, 30, None) for write in (write_json_lines, write_table, write_transcript)],
    }
    print("file           size  baseline  read_chats  ratio  added memory  times the size")
    for write, size, baseline in (case for kind in arguments.kinds for case in cases[kind]):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            in_new_process(write, folder, size, arguments.text)
            megabytes = sum(path.stat().st_size for path in folder.rglob("*.*")) / 1e6
            least, seconds, memory = in_new_process(measure, folder, baseline)
        print(
            f"{write.__name__.removeprefix('write_'):<11}{megabytes:5.0f} MB  {least:6.2f} s  "
            f"{seconds:8.2f} s  {seconds / least:5.1f}  {memory:9.0f} MB  {memory / megabytes:14.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
