"""Run under torchrun by test_two_ranks.py: writes what each case did on this rank to OUT/rank<N>.json."""

import json
import os
import sys
from pathlib import Path

import torch.distributed as dist

from hf_trainkit import SequenceLengthError, length_limit
from tests.support.length import ByIndex, Stream, arrow_rows, guarded_trainer, losses, rows

OUT, RANK = Path(sys.argv[1]), int(os.environ["RANK"])


def trainer(data, guard="raise", **args):
    return guarded_trainer(OUT, data, guard, args={"max_steps": 4} | args)


def unscannable(long):
    return arrow_rows(32, long).with_transform(dict)


def truncated_and_precut():
    return [
        losses(trainer(unscannable({21: length}), guard)) for guard, length in (("truncate", 40), (None, 32))
    ]


def limit_through_ddp():
    run = trainer(arrow_rows(32, {5: 50}), "truncate")
    run.train()
    return [type(run.model_wrapped).__name__, length_limit(run.model_wrapped).tokens]


CASES = {
    "scan": lambda: trainer(arrow_rows(32, {3: 40} if RANK else None)).train(),
    "worker": lambda: trainer(ByIndex(rows(32, {3: 40} if RANK else None))).train(),
    "batch": lambda: trainer(unscannable({21: 40})).train(),
    "accumulation": lambda: trainer(unscannable({21: 40}), gradient_accumulation_steps=2).train(),
    "workers": lambda: trainer(unscannable({21: 40}), dataloader_num_workers=1).train(),
    "dispatched": lambda: trainer(Stream(rows(32, {21: 40}))).train(),
    "evaluate": lambda: trainer(None).evaluate(unscannable({8: 40})),
    "predict": lambda: trainer(None).predict(Stream(rows(32, {30: 40}))),
    "clean": lambda: len(trainer(None).predict(arrow_rows(21)).predictions),
    "truncated": truncated_and_precut,
    "ddp": limit_through_ddp,
}

outcomes = {}
for name, case in CASES.items():
    try:
        outcomes[name] = case()
    except SequenceLengthError as error:
        outcomes[name] = f"SequenceLengthError: {error}"
outcomes["world_size"] = dist.get_world_size()
(OUT / f"rank{RANK}.json").write_text(json.dumps(outcomes))
dist.barrier()
dist.destroy_process_group()
