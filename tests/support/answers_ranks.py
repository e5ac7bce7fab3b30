"""Run under torchrun: GenerationMetricsCallback under DDP, and then under FSDP. Writes OUT/rank<N>.json."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState
from peft import LoraConfig, get_peft_model
from transformers import DataCollatorWithFlattening, EarlyStoppingCallback, GenerationMixin

from hf_trainkit import GenerationMetricsCallback
from tests.support.answers import Recorder, answering_trainer, expected, model_that_sometimes_stops, pairs
from tests.support.fsdp_on_cpus import use_fsdp
from tests.support.trl_trainers import word_tokenizer

OUT, RANK = Path(sys.argv[1]), int(os.environ["RANK"])
# The last batch needs repeats, and the long row makes a batch in which one rank has nothing to answer.
ROWS = [*pairs(10), ([5] * 62, [6, 2])]
SETTINGS = {"per_device_eval_batch_size": 2, "max_steps": 2, "eval_steps": 1, "ddp_timeout": 60}


def new_model(kind, lora):
    model = model_that_sometimes_stops(kind)
    config = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, fan_in_fan_out=True)
    return get_peft_model(model, config) if lora else model


def outcome(kind, lora=False, **arguments):
    """The answers before training are checked, and the losses show that training went on as without them."""

    def train(*callbacks):
        settings = SETTINGS | {"eval_on_start": True} | arguments
        trainer = answering_trainer(OUT, list(callbacks), new_model(kind, lora), ROWS, **settings)
        trainer.train()
        return [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]

    model, seen = new_model(kind, lora), Recorder()
    wanted = expected(model, ROWS[:-1], 5) + expected(model, ROWS[-1:], 2 if kind == "gpt2" else 5)
    with mock.patch.object(
        GenerationMixin, "generate", autospec=True, side_effect=GenerationMixin.generate
    ) as spy:
        losses = train(GenerationMetricsCallback(seen, max_new_tokens=5))
    return {
        "right": sorted(seen.calls[0]) == sorted(wanted),
        "unchanged": losses == train(),
        "rows here": sum(len(call.kwargs["input_ids"]) for call in spy.call_args_list) // len(seen.calls),
    }


def sample():
    callback = GenerationMetricsCallback(seen := Recorder(), num_examples=4, max_new_tokens=5)
    answering_trainer(OUT, [callback], new_model("gpt2", False), pairs(11), **SETTINGS).evaluate()
    return seen.calls[0]


def without_padding():
    parts = {"data_collator": DataCollatorWithFlattening(), "processing_class": word_tokenizer()}
    model, callback = (
        new_model("gpt2", False),
        GenerationMetricsCallback(seen := Recorder(), max_new_tokens=5),
    )
    answering_trainer(OUT, [callback], model, pairs(5), parts=parts, **SETTINGS).evaluate()
    return sorted(seen.calls[0]) == expected(model, pairs(5), 5)


def stops_by_rank_0s_score():
    steps = iter(range(99))
    callback = GenerationMetricsCallback(lambda **_: {"mine": next(steps) * RANK}, max_new_tokens=1)
    settings = SETTINGS | {"max_steps": 9, "metric_for_best_model": "mine"}
    trainer = answering_trainer(
        OUT, [callback, EarlyStoppingCallback(2)], new_model("gpt2", False), ROWS, **settings
    )
    return trainer.train().global_step


def fails_on_rank_1():
    model = new_model("gpt2", False)
    if RANK == 1:
        model.generation_config.bad_words_ids = [[-1]]
    trainer = answering_trainer(OUT, [GenerationMetricsCallback], model, ROWS, **SETTINGS)
    return [trainer.train().global_step, "eval_exact_match" in trainer.evaluate()]


results = {
    "ddp": outcome("gpt2"),
    "sample": sample(),
    "without padding": without_padding(),
    "stops at": stops_by_rank_0s_score(),
    "failure": fails_on_rank_1(),
}
results["sharded"] = {}
for version in (1,) if transformers.__version__.startswith("4.") else (1, 2):
    # Accelerate cannot shard T5's tied embeddings with FSDP 2.
    for kind, lora in [("gpt2", False), ("gpt2", True)] + [("t5", False)] * (version == 1):
        AcceleratorState._reset_state()
        use_fsdp(version)
        results["sharded"][f"FSDP {version}, {kind}, {lora=}"] = outcome(kind, lora)
(OUT / f"rank{RANK}.json").write_text(json.dumps(results))
dist.barrier()
dist.destroy_process_group()
