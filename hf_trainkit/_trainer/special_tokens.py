"""Listing special tokens, which versions 4 and 5 of transformers name and save differently."""

from transformers import PreTrainedTokenizerBase


def add_special_tokens(tokenizer: PreTrainedTokenizerBase, tokens: list[str]) -> None:
    """Put tokens that are already in the vocabulary into `all_special_tokens`."""
    name = "additional_special_tokens"
    if not hasattr(tokenizer, name):
        name = "extra_special_tokens"
    missing = [token for token in tokens if token not in tokenizer.all_special_tokens]
    setattr(tokenizer, name, [*getattr(tokenizer, name), *missing])
