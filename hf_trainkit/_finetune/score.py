"""How good a bot is, on dialogues that it was not trained on."""

import random
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple, TypeVar

import numpy as np
from datasets import Dataset
from tqdm import tqdm

from hf_trainkit._chats.redact import redact
from hf_trainkit._dialogue.generation import MAX_NEW_TOKENS, Prompt, Replier, Reply, Turn
from hf_trainkit._dialogue.likelihood import ReadPrompt, token_log_probs
from hf_trainkit._dialogue.relevance import Ranker, Rating
from hf_trainkit._errors import InputError
from hf_trainkit._finetune.habits import repeats_itself, which_are_copied
from hf_trainkit._finetune.perplexity import as_perplexity
from hf_trainkit._finetune.settings import default_max_length
from hf_trainkit._log import get_logger
from hf_trainkit._text import counted
from hf_trainkit._trainer.labels import IGNORED

logger = get_logger(__name__)

T = TypeVar("T")
CANDIDATES = 20
_FEWEST_TO_DRAW_FROM = 40
_EXAMPLES = 5
_BATCH = 10
# Older turns would not fit into a prompt, and finding that out takes time.
_CONTEXT_TURNS = 40


class Exchange(NamedTuple):
    dialogue: int
    context: list[Turn]  # Ends with a user's message.
    reply: str  # The person's.


@dataclass(frozen=True)
class ReplyPair:
    message: str
    person: str
    bot: str


@dataclass(frozen=True)
class ReplyScores:
    """Shares go from 0 to 1. None means that the dialogues give nothing to measure it on."""

    samples: int
    candidates: int
    hits_at_1: float | None
    stopped: float | None
    repeated: float | None
    copied: float | None
    examples: list[ReplyPair]


def perplexity_of(model: Any, rows: Dataset) -> float:
    """Return it per supervised token of encoded dialogues."""
    nats, tokens = 0.0, 0
    for row in _with_bar(rows, "Perplexity"):
        supervised = [position for position, label in enumerate(row["labels"]) if label != IGNORED]
        nats -= float(token_log_probs(model, row["input_ids"], supervised).sum())
        tokens += len(supervised)
    return as_perplexity(nats, tokens)


def score_replies(
    model: Any,
    tokenizer: Any,
    dialogues: Dataset,
    training: Dataset | None,
    *,
    samples: int,
    ranks: bool = True,
) -> ReplyScores:
    """Answer up to `samples` real messages as a chat would. The same input gives the same scores."""
    longest = model.generation_config.max_new_tokens or MAX_NEW_TOKENS
    replier = Replier(model, tokenizer, longest, default_max_length(tokenizer))
    exchanges = choose_exchanges(dialogues, max(samples, _FEWEST_TO_DRAW_FROM))
    asked = _prompts(replier, exchanges[:samples])
    replies = _replies(replier, [prompt for _, prompt in asked])
    texts = [reply.text for reply in replies]

    candidates = min(CANDIDATES, len({exchange.reply for exchange in exchanges}))
    hits = []
    if ranks and asked and candidates > 1:
        ranker, draws = Ranker(model, tokenizer, replier), random.Random(0)
        for exchange, prompt in _with_bar(asked, "Ranking"):
            others = _distractors(exchange, exchanges, draws)[: candidates - 1]
            hits.append(_is_first_best(ranker.rate(ReadPrompt(model, prompt.ids), [exchange.reply, *others])))
    said = (message["content"] for row in training or () for message in row["messages"])
    return ReplyScores(
        samples=len(asked),
        candidates=candidates,
        hits_at_1=_share(hits),
        stopped=_share([reply.stopped for reply in replies]),
        repeated=_share(list(map(repeats_itself, texts))),
        copied=_share(which_are_copied(texts, said)) if training else None,
        examples=[
            ReplyPair(*map(redact, (exchange.context[-1]["content"], exchange.reply, text)))
            for (exchange, _), text in zip(asked[:_EXAMPLES], texts, strict=False)
        ],
    )


def choose_exchanges(dialogues: Dataset, count: int) -> list[Exchange]:
    """Draw replies to a user's message, from as many different dialogues as there are."""
    draws = random.Random(0)

    def exchanges_in(index: int) -> list[Exchange]:
        messages = dialogues[index]["messages"]
        system = [message for message in messages[:1] if message["role"] == "system"]
        turns = [
            turn
            for turn in range(1, len(messages))
            if (messages[turn - 1]["role"], messages[turn]["role"]) == ("user", "assistant")
        ]
        return [
            Exchange(
                index,
                system + messages[max(turn - _CONTEXT_TURNS, len(system)) : turn],
                messages[turn]["content"].strip(),
            )
            for turn in draws.sample(turns, min(len(turns), count))
        ]

    order = draws.sample(range(len(dialogues)), len(dialogues))
    by_dialogue = islice(filter(None, map(exchanges_in, order)), count)
    return list(islice(filter(None, chain.from_iterable(zip_longest(*by_dialogue))), count))


def _prompts(replier: Replier, exchanges: list[Exchange]) -> list[tuple[Exchange, Prompt]]:
    asked, errors = [], []
    for exchange in exchanges:
        try:
            asked.append((exchange, replier.prompt(exchange.context)))
        except InputError as error:
            errors.append(error)
    if errors:
        logger.warning("%s could not be put to the bot: %s", counted(len(errors), "message"), errors[0])
    return asked


def _replies(replier: Replier, prompts: list[Prompt]) -> list[Reply]:
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index].ids))
    replies: dict[int, Reply] = {}
    for first in _with_bar(range(0, len(order), _BATCH), "Replying"):
        batch = order[first : first + _BATCH]
        said = replier.reply([prompts[index] for index in batch], seed=first)
        replies.update(zip(batch, said, strict=True))
    return [replies[index] for index in range(len(prompts))]


def _distractors(true: Exchange, exchanges: list[Exchange], draws: random.Random) -> list[str]:
    """Return the other replies in a random order, with those of the same dialogue last."""
    others = sorted(
        draws.sample(exchanges, len(exchanges)), key=lambda other: other.dialogue == true.dialogue
    )
    return list(dict.fromkeys(other.reply for other in others if other.reply != true.reply))


def _is_first_best(ratings: list[Rating]) -> bool:
    """Weigh relevance and likelihood equally, each by its spread. A tie is a miss.

    Likelihood alone favours stock phrases. Relevance alone favours a reply that the bot would never give,
    as long as it would be less likely still after a greeting.
    """
    table = np.array(ratings)
    true, *false = (table / np.maximum(table.std(axis=0), 1e-3)).sum(axis=1)
    return bool(true > max(false))


def _share(flags: list[bool]) -> float | None:
    return sum(flags) / len(flags) if flags else None


def _with_bar(items: Iterable[T], title: str) -> Iterable[T]:
    return tqdm(items, desc=title, leave=False, disable=None)
