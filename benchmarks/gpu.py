"""Check and time PaddingFreeCallback on one GPU, in bf16, with no downloads.

    CUDA_VISIBLE_DEVICES=0 python benchmarks/gpu.py

It runs the GPU's tests of exactness, prints a table for each workload, and ends with a profile. The models
have their real sizes and random weights, and the rows are random tokens with lengths like the real data's.
Workloads that would start after seven minutes are left out. `--rehearse` runs tiny models on a CPU instead.
"""

import os

os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="NO")

import argparse
import gc
import math
import random
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import contest
import torch
import transformers
from datasets import Dataset
from tokenizers import Tokenizer, models
from torch.utils.benchmark import Timer

DEADLINE_SECONDS, BATCH = 400, 32
DISTILGPT2 = {"model_type": "gpt2", "num_hidden_layers": 6, "vocab_size": 50261}
SMOLLM2 = {
    "model_type": "llama",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
BERT_BASE = {"model_type": "bert"}
TINY = {"num_hidden_layers": 1, "hidden_size": 72, "vocab_size": 1000}
# The median length, the spread of its logarithm, and the longest.
DIALOGUES, SST2, MRPC = (250, 0.4, 512), (11, 0.65, 66), (52, 0.22, 103)
WORKLOADS = [
    ("distilgpt2 on dialogues", DISTILGPT2, DIALOGUES, contest.ON_DIALOGUES),
    ("SmolLM2-135M on dialogues", SMOLLM2, DIALOGUES, contest.ON_DIALOGUES),
    ("BERT-base on SST-2", BERT_BASE, SST2, contest.ON_SENTENCES),
    ("BERT-base on SST-2", BERT_BASE, SST2, contest.PADDED_TO_128),
    ("BERT-base on MRPC", BERT_BASE, MRPC, contest.ON_SENTENCES),
    ("BERT-base on MRPC", BERT_BASE, MRPC, contest.PADDED_TO_128),
]


def workload(settings, lengths, rehearse):
    rng, (median, spread, longest), rows = random.Random(0), lengths, []
    is_causal, batch = lengths is DIALOGUES, 4 if rehearse else BATCH
    for _ in range(batch * (2 if rehearse else 25)):
        length = min(max(round(rng.lognormvariate(math.log(median), spread)), 3), longest)
        ids = [rng.randrange(2, 1000) for _ in range(length)]
        replies = [token if place // 14 % 2 else -100 for place, token in enumerate(ids)]
        rows.append({"input_ids": ids, "labels": replies if is_causal else rng.randrange(2)})
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<end>": 1}, unk_token="<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>"
    )
    config = transformers.AutoConfig.for_model(**settings | (TINY if rehearse else {}), pad_token_id=0)
    kind = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForSequenceClassification
    with torch.device("cpu" if rehearse else "cuda"):
        model = kind.from_config(config)
    return contest.Workload(model, tokenizer, Dataset.from_list(rows), batch)


def matmul_peak(rehearse):
    side, where = (512, {}) if rehearse else (8192, {"dtype": torch.bfloat16, "device": "cuda"})
    timer = Timer("square @ square", globals={"square": torch.randn(side, side, **where)})
    return 2 * side**3 / timer.blocked_autorange().median


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rehearse", action="store_true")
    rehearse, began = parser.parse_args().rehearse, time.monotonic()
    if not rehearse and torch.cuda.device_count() != 1:
        sys.exit("This needs exactly one visible GPU: set CUDA_VISIBLE_DEVICES=0, or pass --rehearse.")
    transformers.logging.set_verbosity_error()
    root = Path(__file__).parents[1]
    tests = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-n0", "tests/fast/test_on_a_gpu.py"], cwd=root
    )
    peak = matmul_peak(rehearse)

    def contend(contender, build, passes=2):
        gc.collect()  # The last contender's model must not count as this one's memory.
        return contest.contend(contender, build(), cuda=not rehearse, passes=passes)

    for title, settings, lengths, contenders in WORKLOADS:
        if time.monotonic() - began > DEADLINE_SECONDS:
            print(f"\n{title}: left out, since the time is up.")
            continue
        build = partial(workload, settings, lengths, rehearse)
        results = {contender: contend(contender, build) for contender in contenders}
        contest.print_table(title, results, contest.needed_operations(build()), peak)

    short = workload(DISTILGPT2, DIALOGUES, rehearse)
    with torch.profiler.profile() as profile:
        contend(
            contest.OURS, lambda: short._replace(rows=short.rows.select(range(2 * short.batch))), passes=1
        )
    print(profile.key_averages().table("self_cpu_time_total" if rehearse else "self_device_time_total", 20))
    sys.exit(tests.returncode)


if __name__ == "__main__":
    main()
