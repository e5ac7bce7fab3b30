"""How fast the length guard scans Arrow rows, in how much memory, and what it adds to a batch.

    python benchmarks/length_scan.py [--rows 1000000]

The rows are random, 16 to 240 tokens long, with one of 549 in every 10,000. They are written to a temporary
file in batches of 1,000, as `Dataset.map` writes them, and read memory-mapped from the page cache.
"""

import argparse
import tempfile
import time
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from datasets import Dataset
from transformers import BertConfig, BertForSequenceClassification

from hf_trainkit._length.collator import BatchNotes, GuardedCollator
from hf_trainkit._length.faults import FaultKind
from hf_trainkit._length.rules import read_rules
from hf_trainkit._length.scan import scan_dataset
from hf_trainkit._length.special_tokens import SpecialTokens
from hf_trainkit._length.truncate import Truncator

WRITER_BATCH = 1000


def write_rows(path, count):
    rng = np.random.default_rng(0)
    schema = pa.schema({"input_ids": pa.list_(pa.int32()), "label": pa.int64()})
    with pa.ipc.new_stream(str(path), schema) as writer:
        for start in range(0, count, WRITER_BATCH):
            lengths = rng.integers(16, 241, min(WRITER_BATCH, count - start))
            if start % 10_000 == 0:
                lengths[0] = 549
            offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
            ids = pa.ListArray.from_arrays(offsets, rng.integers(0, 30522, offsets[-1], dtype=np.int32))
            writer.write_batch(
                pa.record_batch([ids, pa.array(rng.integers(0, 2, len(lengths)))], schema=schema)
            )
    return Dataset.from_file(str(path))


def best_seconds(work, repeats=5):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def loop_seconds(dataset, sample):
    """The loop reads lengths only, so it is a cautious base for the whole scan too."""
    part = dataset.select(range(min(sample, len(dataset))))
    return best_seconds(lambda: [len(row["input_ids"]) for row in part], 2) * len(dataset) / len(part)


def peak_megabytes(work):
    """What Python, NumPy and Arrow allocate. The mapped file's pages are the system's cache."""
    default = pa.default_memory_pool()
    pool = pa.proxy_memory_pool(default)
    pa.set_memory_pool(pool)
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1] + pool.max_memory()
    tracemalloc.stop()
    pa.set_memory_pool(default)
    return peak / 1e6


def report_scan(label, dataset, rules, sample):
    [long_rows] = scan_dataset(dataset, rules).offenders
    assert long_rows.kind is FaultKind.LONG_INPUTS
    assert len(long_rows.rows) == -(-len(dataset) // 10_000)
    assert len(dataset[int(long_rows.rows[-1])]["input_ids"]) == 549
    loop = loop_seconds(dataset, sample)
    lengths = best_seconds(lambda: scan_dataset(dataset, replace(rules, vocabulary=None), ["input_ids"]))
    whole = best_seconds(lambda: scan_dataset(dataset, rules))
    print(
        f"{label}: Python loop {loop:.0f} s (from {sample:,} rows), lengths {lengths:.3f} s "
        f"({loop / lengths:,.0f}x), whole scan {whole:.3f} s ({loop / whole:,.0f}x)"
    )


def report_batch_cost(model, rules):
    ids = torch.randint(0, 30522, (32, 64))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": torch.zeros(32, dtype=int)}
    rows = [{"input_ids": row, "label": 0} for row in ids.tolist()]
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step_seconds = best_seconds(step)
    for mode, truncator in (("raise", None), ("truncate", Truncator(rules, SpecialTokens()))):
        notes = BatchNotes(0)
        collate = GuardedCollator(lambda _: batch, rules, truncator, "train", notes)
        cost = best_seconds(lambda c=collate, notes=notes: (c(rows), notes.faults()), 200)
        print(
            f"per batch, {mode}: {cost * 1e6:.0f} µs, {cost / step_seconds:.2%} of a BERT-Tiny step (32 x 64)"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--loop_rows", type=int, default=20_000, help="rows that the Python loop is timed on")
    args = parser.parse_args()
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 512}
    model = BertForSequenceClassification(BertConfig(**sizes))
    rules = read_rules(model, None, None, False)
    with tempfile.TemporaryDirectory() as folder:
        large = write_rows(Path(folder, "large.arrow"), args.rows)
        small = write_rows(Path(folder, "small.arrow"), args.rows // 10)
        for label, arrange in (("in order", lambda data: data), ("shuffled", lambda data: data.shuffle(0))):
            pair = arrange(small), arrange(large)
            report_scan(label, pair[1], rules, args.loop_rows)
            peaks = [peak_megabytes(lambda data=data: scan_dataset(data, rules)) for data in pair]
            print(
                f"{label}: peak {peaks[0]:.2f} MB at {len(small):,} rows, {peaks[1]:.2f} MB at {len(large):,}"
            )
    report_batch_cost(model, rules)


if __name__ == "__main__":
    main()
