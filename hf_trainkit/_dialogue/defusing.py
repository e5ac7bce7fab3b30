"""Keeping the spelling of a special token, met inside a message, from being read as that token."""

import json
from typing import Any

from transformers import PreTrainedTokenizerBase

WORD_JOINER = "\u2060"  # Has no width, and allows no line break.

# Jinja for `defuse`. It expects the pairs from `replacements` in `dialogue.defuse`.
AS_TEXT_MACRO = """\
{%- macro as_text(text) -%}
    {%- set safe = namespace(text=text) -%}
    {%- for pair in dialogue.defuse -%}
        {%- set safe.text = safe.text | replace(pair[0], pair[1]) -%}
    {%- endfor -%}
    {{- safe.text -}}
{%- endmacro -%}
"""

_GUARD_TITLE = "{#- hf_trainkit guard, format 1: special tokens inside a message stay text. -#}\n"
_GUARD_LOOP = """\
{%- set guarded = namespace(messages=[]) -%}
{%- for message in messages -%}
    {%- set safe = dict(message, content=as_text(message.content)) if message.content is string
        else message -%}
    {%- set guarded.messages = guarded.messages + [safe] -%}
{%- endfor -%}
{%- set messages = guarded.messages %}
"""


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[int, str]:
    """Return every special token by id. `all_special_ids` holds only those that have a name or a list."""
    flagged = {id_: token.content for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
    return flagged | dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=True))


def replacements(tokens: list[str]) -> list[list[str]]:
    """Pair each token with a spelling that looks the same and does not contain it."""
    return [[token, _broken(token)] for token in sorted(set(tokens)) if len(token) > 1]


def defuse(text: str, pairs: list[list[str]]) -> str:
    for token, broken in pairs:
        text = text.replace(token, broken)
    return text


def runs_into(first: str, second: str) -> bool:
    """Return whether `first` can end part of the way into `second`, as "ab" does in "a" + "bc"."""
    return any(second.startswith(first[start:]) for start in range(1, len(first)))


def jinja_settings(settings: dict[str, Any]) -> str:
    literal = json.dumps(settings, ensure_ascii=False).replace(WORD_JOINER, "\\u2060")
    return f"{{%- set dialogue = {literal} -%}}\n"


def guard_own_template(tokenizer: PreTrainedTokenizerBase) -> None:
    """Make a model's own template safe for any text. Other text is encoded as before."""
    template = tokenizer.get_chat_template()
    if template.startswith(_GUARD_TITLE):
        return
    if hasattr(tokenizer, "sanitize_control_tokens") and tokenizer.is_fast:
        # Recent transformers can do it, with the template untouched, and saves the switch.
        tokenizer.sanitize_control_tokens = True
        return
    settings = jinja_settings({"defuse": replacements(list(special_tokens(tokenizer).values()))})
    guarded = _GUARD_TITLE + settings + AS_TEXT_MACRO + _GUARD_LOOP + template
    named = tokenizer.chat_template
    tokenizer.chat_template = named | {"default": guarded} if isinstance(named, dict) else guarded


def _broken(token: str) -> str:
    # One break in "|a|" would leave the second one in "|a|a|" whole.
    if runs_into(token, token):
        return WORD_JOINER.join(token) + WORD_JOINER
    return token[0] + WORD_JOINER + token[1:]
