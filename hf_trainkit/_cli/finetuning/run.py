"""From parsed flags to a saved bot."""

import argparse
import math
from typing import Any

import torch
from datasets import Dataset
from transformers import ProgressCallback, Trainer, TrainerCallback, TrainingArguments, set_seed

from hf_trainkit._cli.finetuning import data, summary
from hf_trainkit._cli.finetuning.folder import OWNER, OutputFolder, run_settings
from hf_trainkit._cli.finetuning.interrupt import SaveOnInterrupt
from hf_trainkit._cli.finetuning.model import load, make_standalone, save_weights, with_lora
from hf_trainkit._cli.finetuning.options import check, fit_to_data, training_arguments
from hf_trainkit._cli.finetuning.perplexity import perplexity
from hf_trainkit._cli.finetuning.processes import ReportedByMain, everywhere, on_main
from hf_trainkit._cli.finetuning.progress import ProgressBar, RunNotes, no_false_alarm, transformers_bars
from hf_trainkit._cli.main import BAD_INPUT, INTERRUPTED
from hf_trainkit._curves.tensorboard import CombinedTensorBoardCallback
from hf_trainkit._curves.train_metrics import TrainMetricsCallback
from hf_trainkit._curves.wandb import CombinedWandbCallback
from hf_trainkit._dialogue.chatbot import import_peft
from hf_trainkit._dialogue.collator import DialogueCollator
from hf_trainkit._dialogue.sample_replies import SampleRepliesCallback
from hf_trainkit._health.callback import TrainingHealthCallback
from hf_trainkit._length.callback import SequenceLengthGuardCallback
from hf_trainkit._trainer.ranks import is_distributed, is_main_process
from hf_trainkit._trainer.sharding import keep_tied_tokens_in_one_shard
from hf_trainkit._trainer.stored import stored_state

DIVERGED = 1
_DEFAULT_MAX_LENGTH = 512
_SAMPLED_ROWS = 128


def finetune(options: argparse.Namespace) -> int:
    args = training_arguments(options)
    try:
        code = _Run(options, args).train()
    except ReportedByMain:
        return BAD_INPUT
    if is_distributed():
        torch.distributed.destroy_process_group()  # or NCCL's warning would follow the summary
    return code


class _Run:
    """Every rank goes through the same steps in the same order."""

    def __init__(self, options: argparse.Namespace, args: TrainingArguments) -> None:
        self._options, self._args = options, args
        self._folder = OutputFolder(options)
        on_main(self._check)
        dialogues: Any = everywhere(lambda: data.read_and_split(options) if is_main_process() else None)
        with transformers_bars(shown=is_main_process() and not args.disable_tqdm):  # For a download.
            model, tokenizer = everywhere(self._load)
        max_length = options.max_length or min(tokenizer.model_max_length, _DEFAULT_MAX_LENGTH)
        rows = on_main(lambda: data.encode(dialogues, tokenizer, max_length, options.train_on))
        fit_to_data(args, options, len(rows.train), validates=rows.validation is not None)
        self._settings = run_settings(options, args, max_length, rows.digest)

        self._scored_rows: Dataset = rows.validation or rows.train.take(min(len(rows.train), _SAMPLED_ROWS))
        self._interrupt = SaveOnInterrupt()
        self._health = TrainingHealthCallback()
        self._replies = SampleRepliesCallback(options.prompts, to_wandb=options.replies_to_wandb)
        self._trainer = Trainer(
            model=model,
            args=args,
            train_dataset=rows.train,
            eval_dataset=rows.validation,
            processing_class=tokenizer,
            data_collator=DialogueCollator(tokenizer, model),
            callbacks=self._callbacks(),
        )
        if options.lora:
            keep_tied_tokens_in_one_shard(self._trainer)
        if self._trainer.pop_callback(ProgressCallback):
            # First, so that its evaluation bar is gone before the others print.
            self._trainer.callback_handler.callbacks.insert(1, ProgressBar())

    def train(self) -> int:
        checkpoint = on_main(lambda: self._folder.begin(self._settings))
        if checkpoint:
            self._args.eval_on_start = False
            on_main(lambda: print(f"Resuming from {checkpoint}", flush=True))
        with self._interrupt.listening(), transformers_bars(shown=False), no_false_alarm(self._trainer.model):
            self._trainer.train(resume_from_checkpoint=checkpoint)
            return self._finish()

    def _check(self) -> None:
        check(self._options)
        if self._options.replies_to_wandb and "wandb" not in self._args.report_to:
            raise ValueError("--replies_to_wandb needs --report_to wandb.")
        if self._options.lora:
            import_peft()
        self._folder.check()

    def _load(self) -> tuple[Any, Any]:
        set_seed(self._args.seed)
        model, tokenizer = load(self._options.model)
        if self._options.lora:
            model = with_lora(model, tokenizer, self._options.lora_rank)
        return model, tokenizer

    def _callbacks(self) -> list[TrainerCallback]:
        return [
            RunNotes(self._settings, self._scored_rows),
            self._interrupt,
            CombinedTensorBoardCallback(),
            *([CombinedWandbCallback()] if "wandb" in self._args.report_to else []),
            TrainMetricsCallback(min(len(self._scored_rows), _SAMPLED_ROWS)),
            SequenceLengthGuardCallback(),
            self._replies,
            self._health,
        ]

    def _finish(self) -> int:
        trainer, folder = self._trainer, self._folder
        summary.finish_wandb(trainer)
        if self._interrupt.stopped and not self._health.stopped_by:
            on_main(lambda: summary.announce_interruption(trainer, folder.path))
            return INTERRUPTED
        after = math.nan if self._health.stopped_by else perplexity(trainer, self._scored_rows)
        if not math.isfinite(after):
            on_main(lambda: summary.save_history(trainer, folder.path))
            on_main(lambda: summary.announce_failure(trainer, folder.path))
            return DIVERGED

        replies = self._replies._transcript(self._replies._sample(trainer))
        save_weights(trainer, folder.staging)
        on_main(lambda: self._hand_over(after, replies))
        return 0

    def _hand_over(self, perplexity_after: float, replies: str) -> None:
        trainer, folder = self._trainer, self._folder
        make_standalone(folder.staging, self._options)
        folder.put_bot_in_place()
        notes = stored_state(trainer.state, OWNER)
        notes.update(finished=True, perplexity_after=perplexity_after)
        summary.save_history(trainer, folder.path)
        scored_on = "validation" if trainer.eval_dataset else "training"
        perplexities = (notes["perplexity_before"], perplexity_after)
        summary.announce_bot(trainer, folder.path, perplexities, scored_on, replies)
