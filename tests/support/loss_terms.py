"""Models that return the terms of their loss. Run under torchrun, this tries them on two ranks."""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from transformers import default_data_collator

import hf_trainkit as kit
from tests.support.trainers import classification_rows, classifier_trainer, tiny_classifier


class TwoTerms(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = tiny_classifier(initializer_range=0.5)

    def forward(self, input_ids, labels):
        logits = self.inner(input_ids).logits
        terms = {"ce": cross_entropy(logits, labels), "penalty": logits.square().mean()}
        loss = terms["ce"] + 0.5 * terms["penalty"]
        return {"loss": loss, "logits": logits, "loss_dict": {k: v.detach() for k, v in terms.items()}}


class CountsItems(TwoTerms):
    """Divides its loss by the whole step's targets, as language models do, beside a plain mean."""

    def forward(self, input_ids, labels, **kwargs):
        logits = self.inner(input_ids).logits
        loss = cross_entropy(logits, labels, reduction="sum") / kwargs.get("num_items_in_batch", len(labels))
        return {"loss": loss, "main_loss": loss, "copy": loss.detach().clone(), "three": torch.tensor(3.0)}


def history_with_terms(folder, model, callbacks=(), **arguments):
    """The last step of an epoch is short of batches, and the last eval batch of rows."""
    parts = {
        "model": model,
        "compute_metrics": None,
        "train_dataset": classification_rows(40),
        "eval_dataset": classification_rows(21, seed=1),
    } | arguments.pop("trainer", {})
    trainer = classifier_trainer(
        folder, [kit.LossTermsCallback, *callbacks], trainer=parts, gradient_accumulation_steps=3, **arguments
    )
    trainer.train()
    return trainer.state.log_history


def slow_on_rank_1(rows):
    time.sleep(0.2 * dist.get_rank())
    return default_data_collator(rows)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    histories = {kind.__name__: history_with_terms(out, kind()) for kind in (TwoTerms, CountsItems)}
    slow = {"trainer": {"data_collator": slow_on_rank_1}, "max_steps": 2, "eval_strategy": "no"}
    histories["slow"] = history_with_terms(out, TwoTerms(), [kit.ThroughputCallback], **slow)
    (out / f"rank{dist.get_rank()}.json").write_text(json.dumps(histories))
    dist.barrier()
    dist.destroy_process_group()
