"""Listing special tokens, which versions 4 and 5 of transformers name and save differently."""

from transformers import AddedToken, PreTrainedTokenizerBase


def list_as_special(tokenizer: PreTrainedTokenizerBase, tokens: list[str]) -> None:
    """Put tokens that are already in the vocabulary into `all_special_tokens`."""
    missing = [token for token in tokens if token not in tokenizer.all_special_tokens]
    if isinstance(getattr(tokenizer, "extra_special_tokens", None), dict):  # Version 4
        tokenizer.additional_special_tokens = [*tokenizer.additional_special_tokens, *missing]
        return
    # Version 5 saves unnamed ones as a list, on which version 4 fails to load the tokenizer.
    named: dict[str, str | AddedToken] = {
        f"special_{tokenizer.convert_tokens_to_ids(token)}_token": token for token in missing
    }
    tokenizer._set_model_specific_special_tokens(named)
