"""Hearing what the bot says while it trains."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from transformers import Trainer, TrainerState, TrainingArguments

from hf_trainkit._curves.text import write_text, write_wandb_table
from hf_trainkit._dialogue.generation import Message, Prompt, Replier, Reply
from hf_trainkit._log import get_logger
from hf_trainkit._text import printable
from hf_trainkit._trainer.after_evaluation import AfterEvaluationCallback
from hf_trainkit._trainer.generating import needs_every_rank, ready_to_generate
from hf_trainkit._trainer.ranks import is_main_process

logger = get_logger(__name__)

TAG = "sample_replies"
DEFAULT_PROMPTS = (
    "Hi! How are you?",
    "What are you doing this weekend?",
    "I had a long day at work.",
    "Can you recommend a good movie?",
)
_BATCH = 8


class SampleRepliesCallback(AfterEvaluationCallback):
    """At each evaluation, show replies to fixed prompts and how many of them stopped by themselves.

    They go to the console and to TensorBoard. The same seed is used each time, so a reply changes only
    because the model did, and training's random state is untouched.

    Args:
        prompts: Each a user's message, or a conversation as a list of role/content turns.
        max_new_tokens: A reply that reaches this length did not stop by itself.
        to_wandb: Also log the replies as a W&B table. Without it they stay out of all that W&B uploads,
            which includes the console while a run is active.
    """

    def __init__(
        self,
        prompts: str | Iterable[str | Sequence[Mapping[str, str]]] | None = None,
        *,
        max_new_tokens: int = 64,
        to_wandb: bool = False,
    ) -> None:
        given = DEFAULT_PROMPTS if prompts is None else [prompts] if isinstance(prompts, str) else prompts
        self.prompts = [_as_conversation(prompt, index) for index, prompt in enumerate(given)]
        if not self.prompts:
            raise ValueError("prompts is empty. Give at least one, or None for the default ones.")
        if max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be at least 1, but is {max_new_tokens!r}.")
        self.max_new_tokens, self.to_wandb = max_new_tokens, to_wandb
        self._has_warned = False

    def _after_evaluation(self, trainer: Trainer) -> None:
        if (replies := self._sample(trainer)) and trainer.is_world_process_zero():
            self._show(replies, trainer.args, trainer.state)

    def _sample(self, trainer: Trainer) -> list[Reply]:
        """Call it on every rank. The main one gets the replies, or none after a warning."""
        together = needs_every_rank(trainer)
        if not (together or trainer.is_world_process_zero()):
            return []
        try:
            replier = Replier(trainer.model, _tokenizer_of(trainer), self.max_new_tokens)
            prompts = [replier.prompt(messages) for messages in self.prompts]
        except Exception as error:  # The same on every rank, and before any collective.
            self._warn(str(error))
            return []
        try:
            return _generate(trainer, replier, prompts)
        except Exception as error:
            if together:
                raise  # The other ranks are waiting for this one inside a forward pass.
            self._warn(f"Generating failed ({error!r}).")
            return []

    def _show(self, replies: list[Reply], args: TrainingArguments, state: TrainerState) -> None:
        stopped = sum(reply.stopped for reply in replies)
        share = f"{stopped} of {len(replies)} stopped by themselves ({stopped / len(replies):.0%})"
        summary = f"Sample replies at step {state.global_step}: {share}."
        whole = f"{summary}\n{self._transcript(replies)}"
        withheld = f"{summary} Their text is left out here, because W&B would upload it (see to_wandb)."
        wandb = sys.modules.get("wandb")
        uploads_console = not self.to_wandb and getattr(wandb, "run", None) is not None
        # As after wandb.init(sync_tensorboard=True).
        uploads_events = uploads_console and bool(getattr(wandb, "patched", {}).get("tensorboard"))
        logger.info("%s", withheld if uploads_console else whole)
        write_text(self, args, state, TAG, withheld if uploads_events else whole)
        if self.to_wandb:
            rows = [
                (state.global_step, messages[-1]["content"], *reply)
                for messages, reply in zip(self.prompts, replies, strict=True)
            ]
            write_wandb_table(state, TAG, ("step", "prompt", "reply", "stopped"), rows)

    def _transcript(self, replies: list[Reply]) -> str:
        lines = []
        for messages, reply in zip(self.prompts, replies, strict=False):  # There may be none.
            ending = "" if reply.stopped else " [did not stop]"
            lines += [f"  you> {messages[-1]['content']}", f"  bot> {reply.text}{ending}"]
        return "\n".join(printable(line).replace("\n", "\n       ") for line in lines)

    def _warn(self, reason: str) -> None:
        if not self._has_warned and is_main_process():
            logger.warning("SampleRepliesCallback shows no replies, and the run goes on. %s", reason)
        self._has_warned = True


def _generate(trainer: Trainer, replier: Replier, prompts: list[Prompt]) -> list[Reply]:
    with ready_to_generate(trainer) as options:
        batches = (prompts[first : first + _BATCH] for first in range(0, len(prompts), _BATCH))
        return [reply for batch in batches for reply in replier.reply(batch, seed=0, **options)]


def _tokenizer_of(trainer: Trainer) -> Any:
    processor = trainer.processing_class
    if processor is None:
        return getattr(trainer.data_collator, "tokenizer", None)
    return getattr(processor, "tokenizer", processor)


def _as_conversation(prompt: Any, index: int) -> list[Message]:
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not (isinstance(turns, Sequence) and turns and all(map(_is_turn, turns))):
        raise ValueError(
            f"Prompt {index} must be a string or a list of role/content turns, but is {prompt!r}. "
            "One conversation is written [[turn, turn]]."
        )
    return [dict(turn) for turn in turns]


def _is_turn(turn: Any) -> bool:
    return isinstance(turn, Mapping) and all(isinstance(turn.get(key), str) for key in ("role", "content"))
