"""CPU seconds that encode_dialogues takes, against TRL's dataset preparation and at ten times the data.

    python benchmarks/encode_dialogues.py DIALOGUES.jsonl

Both sides get the same dataset in memory, tokenizer and template, on one thread, and must give the same
ids and labels. The sides take turns, and the best round of each counts.
"""

import argparse
import logging
import os
import tempfile
import time

os.environ["TOKENIZERS_PARALLELISM"] = "false"

import datasets
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from hf_trainkit import encode_dialogues, setup_dialogue


class TimedSFTTrainer(SFTTrainer):
    """Times the preparation alone, without the rest of the constructor."""

    def _prepare_dataset(self, *args, **kwargs):
        self.seconds, dataset = timed(super()._prepare_dataset, *args, **kwargs)
        return dataset


def timed(function, *args, **kwargs):
    start = time.process_time()
    result = function(*args, **kwargs)
    return time.process_time() - start, result


def prepare_with_trl(dialogues, model, tokenizer):
    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(
            folder, assistant_only_loss=True, max_length=None, bf16=False, use_cpu=True, report_to="none"
        )
        trainer = TimedSFTTrainer(model, config, train_dataset=dialogues, processing_class=tokenizer)
    return trainer.seconds, trainer.train_dataset


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="JSON lines with a messages column")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    datasets.disable_progress_bars()
    logging.getLogger("hf_trainkit").setLevel(logging.ERROR)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    # Neither side runs the model, so one untrained layer will do.
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model, num_hidden_layers=1))
    setup_dialogue(model, tokenizer)
    dialogues = datasets.Dataset.from_json(options.data, keep_in_memory=True)
    tenfold = datasets.concatenate_datasets([dialogues] * 10)

    ours, theirs, large = [], [], []
    for _ in range(options.rounds):
        seconds, encoded = timed(encode_dialogues, dialogues, tokenizer)
        ours.append(seconds)
        seconds, prepared = prepare_with_trl(dialogues, model, tokenizer)
        theirs.append(seconds)
        large.append(timed(encode_dialogues, tenfold, tokenizer)[0])

    rows = encoded.to_list()
    whole = prepared.select_columns(encoded.column_names).to_list()
    fitting = [row for row in whole if len(row["input_ids"]) <= tokenizer.model_max_length]
    remaining = iter(rows)
    if not all(row in remaining for row in fitting):
        raise SystemExit("The two sides gave different ids or labels.")

    tokens = sum(len(row["input_ids"]) for row in rows)
    print(f"{len(dialogues):,} dialogues, {tokens:,} tokens; {len(fitting):,} rows compared and equal")
    print(f"TRL's preparation       {min(theirs):6.2f} s")
    print(f"encode_dialogues        {min(ours):6.2f} s   {min(theirs) / min(ours):.1f}x as fast")
    print(f"at ten times the data   {min(large):6.2f} s   {min(large) / min(ours):.1f}x the time")


if __name__ == "__main__":
    main()
