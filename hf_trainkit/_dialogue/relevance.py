"""How much a reply belongs to its conversation.

    relevance = log p(reply | the conversation) - log p(reply | a bare greeting)

Likelihood alone would favour "I don't know", which is likely after anything.
"""

from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_trainkit._dialogue.generation import Prompt, Replier, Reply, Turn
from hf_trainkit._dialogue.likelihood import ReadPrompt
from hf_trainkit._dialogue.own_template import turn_encoder_of

_GREETING = {"role": "user", "content": "Hi"}


class Ranker:
    """Compares replies with those of a blank conversation, which has only `system` and a greeting."""

    def __init__(
        self, model: Any, tokenizer: PreTrainedTokenizerBase, replier: Replier, system: Sequence[Turn] = ()
    ) -> None:
        self._model, self._replier, self._turn_encoder = model, replier, turn_encoder_of(tokenizer)
        self._blank = ReadPrompt(model, replier.prompt([*system, _GREETING]).ids)
        self._in_blank: dict[str, float] = {}

    def relevance(self, prompt: ReadPrompt, texts: Sequence[str]) -> list[float]:
        ids = dict(zip(texts, self._ids(texts), strict=True))
        new = [text for text in ids if text not in self._in_blank]
        self._in_blank.update(zip(new, self._blank.log_likelihoods([ids[text] for text in new]), strict=True))
        in_context = prompt.log_likelihoods([ids[text] for text in texts])
        return [value - self._in_blank[text] for value, text in zip(in_context, texts, strict=True)]

    def best_of(self, count: int, prompt: Prompt, *, seed: int | None, **options: Any) -> Reply:
        """Sample `count` replies in one batch, and return the most relevant."""
        read = ReadPrompt(self._model, prompt.ids)
        # `generate` takes no cache from a caller if the model's config names a kind of its own.
        if (
            not self._model.generation_config.cache_implementation
            and (cache := read.cache(count)) is not None
        ):
            options["past_key_values"] = cache
        replies = list(dict.fromkeys(self._replier.reply([prompt] * count, seed=seed, **options)))
        # Nothing gains as much from a conversation as an echo of it, or a loop that runs to the limit.
        said = {message["content"].strip().casefold() for message in prompt.messages}
        sound = [reply for reply in replies if reply.stopped and reply.text.casefold() not in said] or replies
        scores = self.relevance(read, [reply.text for reply in sound])
        return sound[scores.index(max(scores))]

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each reply's tokens as training has them, with the one that ends the turn."""
        encoder = self._turn_encoder
        rows = encoder.encode([[_GREETING, {"role": "assistant", "content": text}] for text in texts])
        return [ids[slice(*spans[-1])][: self._replier.max_new_tokens] for ids, spans in rows]
