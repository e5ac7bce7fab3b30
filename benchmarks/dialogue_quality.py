"""Reply perplexity, and how many replies stop by themselves, after one short epoch.

python benchmarks/dialogue_quality.py TRAIN.jsonl VALID.jsonl
"""

import argparse
import math
import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

from hf_trainkit import DialogueCollator, encode_dialogues, read_chats, setup_dialogue


@torch.no_grad()
def reply_perplexity(model, collator, rows):
    model.eval()
    batches = [collator([row]) for row in rows]
    counts = [int((batch["labels"] != -100).sum()) for batch in batches]
    total = sum(model(**batch).loss.item() * count for batch, count in zip(batches, counts, strict=True))
    return math.exp(total / sum(counts))


def stops(model, tokenizer, messages):
    """Sample a reply to the first three turns, and return whether it ends in <EOL> within 64 tokens."""
    prompt = tokenizer.apply_chat_template(
        messages[:3], add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    sampling = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "max_new_tokens": 64, "use_cache": True}
    return model.generate(**prompt, **sampling)[0, -1].item() == tokenizer.convert_tokens_to_ids("<EOL>")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("valid")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    options = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(options.model)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    setup_dialogue(model, tokenizer)
    collator = DialogueCollator(tokenizer, model)
    valid = read_chats(options.valid).select(range(50))
    valid_rows = encode_dialogues(valid, tokenizer)
    before = reply_perplexity(model, collator, valid_rows)
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=4,
            learning_rate=1e-4,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
        )
        rows = encode_dialogues(read_chats(options.train).select(range(200)), tokenizer)
        Trainer(model, args, collator, rows).train()
    after = reply_perplexity(model, collator, valid_rows)
    set_seed(0)
    stopped = sum(stops(model, tokenizer, row["messages"]) for row in valid)
    print(f"reply perplexity {before:.1f} -> {after:.1f}; {stopped} of {len(valid)} replies stop")


if __name__ == "__main__":
    main()
