"""What a run shows and notes while it trains."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import ProgressCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.utils.logging import disable_progress_bar, enable_progress_bar, is_progress_bar_enabled

from hf_trainkit._finetune.manifest import OWNER
from hf_trainkit._trainer.checkpoint_files import choose_best_among
from hf_trainkit._trainer.ranks import is_main_process
from hf_trainkit._trainer.stored import stored_state


@contextmanager
def transformers_bars(*, shown: bool) -> Iterator[None]:
    """Its bars for loading and saving would break into the training bar at every checkpoint."""
    hide = is_progress_bar_enabled() and not shown
    if hide:
        disable_progress_bar()
    try:
        yield
    finally:
        if hide:
            enable_progress_bar()


@contextmanager
def no_false_alarm(model: Any) -> Iterator[None]:
    """A tied head is saved as the embeddings, yet Trainer calls it missing from every checkpoint."""
    tied = getattr(model.config, "tie_word_embeddings", False)

    def is_news(record: logging.LogRecord) -> bool:
        text = str(record.msg)
        if text.startswith("Could not locate the best model"):
            return is_main_process()  # It sends the weights to the others.
        return not (tied and "missing keys in the checkpoint model loaded: ['lm_head.weight']" in text)

    logger = logging.getLogger("transformers.trainer")
    logger.addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)


class ProgressBar(ProgressCallback):
    """Trainer's bar, with the loss beside it in place of a dict for every log."""

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *rest: Any, **kwargs: Any) -> None:
        super().on_train_begin(args, state, *rest, **kwargs)
        self.current_step = state.global_step
        if (bar := self.training_bar) is not None:
            # Steps done before a resume must not count as done in no time.
            bar.n = bar.last_print_n = bar.initial = state.global_step
            bar.unit = "step"
            bar.set_description("Training")

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: Any = None,
        **_: Any,
    ) -> None:
        if (bar := self.training_bar) is not None:
            if "loss" in logs:
                bar.set_postfix_str(f"loss {logs['loss']:.2f}")
            if "eval_loss" in logs:
                bar.write(f"Step {state.global_step}: validation loss {logs['eval_loss']:.3f}")


class RunNotes(TrainerCallback):
    """Keeps the run's identity and its first perplexity in every checkpoint, and mends a resumed state."""

    def __init__(self, identity: dict[str, Any], perplexity: Callable[[], float]) -> None:
        self._identity, self._perplexity = identity, perplexity
        self.whole_checkpoints: dict[int, Path] = {}

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *rest: Any, **kwargs: Any) -> None:
        if notes := stored_state(state, OWNER):
            choose_best_among(self.whole_checkpoints, state, args)
        else:
            notes.update(settings=self._identity, perplexity_before=self._perplexity())

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # transformers 4 would not score the last step, which then could never be the best.
        if state.global_step >= state.max_steps and args.eval_strategy == "steps":
            control.should_evaluate = True
