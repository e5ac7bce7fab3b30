"""How many tokens a model accepts, read from its structure."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import nn

from hf_trainkit._errors import InputError
from hf_trainkit._length.structure import (
    PositionTable,
    core_model,
    encoder_and_decoder,
    has_head,
    position_tables,
    text_modules,
)
from hf_trainkit._text import counted

_SETTINGS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "max_sequence_length",
    "max_target_positions",
    "seq_length",
    "context_length",
)
_OWN_SETTINGS = {
    "encoder": ("max_encoder_position_embeddings", "max_position_embeddings", "max_source_positions"),
    "decoder": ("max_decoder_position_embeddings", "max_target_positions"),
}


class LengthLimit(NamedTuple):
    """`tokens` is None where nothing limits the length. Past a `hard` limit the model crashes."""

    tokens: int | None
    hard: bool
    reason: str


@dataclass(frozen=True)
class _Stack:
    """An encoder, a decoder, or a model that is only one of them (`role` is then empty)."""

    role: str
    config: Any
    table: PositionTable | None


def length_limit(model: nn.Module, side: Literal["inputs", "labels"] = "inputs") -> LengthLimit:
    """Return the most tokens that one row may have, whether more would crash, and why.

    The sides differ only for an encoder-decoder. Wrappers are looked through, and no forward pass is run.

        >>> length_limit(AutoModel.from_pretrained("FacebookAI/roberta-base")).tokens
        512
    """
    if side not in ("inputs", "labels"):
        raise InputError(f'side must be "inputs" or "labels". Received: side={side!r}')
    if not isinstance(model, nn.Module):
        raise TypeError(f"length_limit needs a model (a torch.nn.Module). Received: {type(model).__name__}")
    limits = [_less_virtual_tokens(_limit_of(stack), model, stack.role) for stack in _stacks(model, side)]
    return min(limits, key=lambda limit: (not limit.hard, limit.tokens or math.inf))


def first_position(model: nn.Module) -> int:
    """Return the position id of a row's first token: 0, or 2 for RoBERTa."""
    table = _stacks(model, "inputs")[0].table
    return _rows_up_to_padding(table) if table else 0


def _stacks(model: nn.Module, side: str) -> list[_Stack]:
    core = core_model(model)
    config = getattr(core, "config", None)
    if not (pair := encoder_and_decoder(core)):
        return [_read_stack(core, config, "")]
    encoder, decoder = pair
    # These heads feed the inputs to the decoder as well.
    if has_head(core, "ForSequenceClassification", "ForQuestionAnswering"):
        return [_read_stack(encoder, config, "encoder"), _read_stack(decoder, config, "decoder")]
    if side == "inputs":
        return [_read_stack(encoder, config, "encoder")]
    return [_read_stack(decoder, config, "decoder")]


def _read_stack(root: nn.Module, config: Any, role: str) -> _Stack:
    modules = list(text_modules(root, config))
    tables = [table for module, nearest in modules for table in position_tables(module, nearest)]
    if tables:
        # Of several, the one that the config describes.
        table = min(tables, key=lambda t: abs(t.rows - (_declared(t.config, role).tokens or t.rows)))
        return _Stack(role, table.config, table)
    configs = {id(nearest): nearest for _, nearest in modules}.values()
    return _Stack(role, next((c for c in configs if _declared(c, role).tokens), None), None)


def _limit_of(stack: _Stack) -> LengthLimit:
    limit = declared = _declared(stack.config, stack.role)
    if table := stack.table:
        reserved = table.offset or _rows_up_to_padding(table)
        reason = f"the {stack.role + ' ' if stack.role else ''}table {table.name} has {table.rows:,} rows"
        if reserved:
            reason += f", {reserved} of them reserved"
        limit = LengthLimit(table.rows - reserved, True, reason)
        if declared.tokens and declared.tokens < table.rows - reserved:
            limit = declared._replace(hard=True)
    exception = _EXCEPTIONS.get(getattr(stack.config, "model_type", ""))
    return exception(limit, stack) if exception and limit.tokens else limit


def _declared(config: Any, role: str) -> LengthLimit:
    for name in (*_OWN_SETTINGS.get(role, ()), *_SETTINGS):
        value = getattr(config, name, None)
        if isinstance(value, int) and value > 0:
            return LengthLimit(value, False, f"config.{name} is {value:,}")
    return LengthLimit(None, False, "the model has no position table for text and declares no length")


def _rows_up_to_padding(table: PositionTable) -> int:
    # LXMERT names a padding row, and counts from 0 all the same.
    if table.padding_idx is None or table.offset or getattr(table.config, "model_type", "") == "lxmert":
        return 0
    return table.padding_idx + 1


def _less_virtual_tokens(limit: LengthLimit, model: nn.Module, role: str) -> LengthLimit:
    # By class, since wrappers forward attributes and transformers' own adapters hold no prompt.
    peft_model: Any = next((m for m in model.modules() if hasattr(type(m), "active_peft_config")), None)
    if limit.tokens is None or peft_model is None:
        return limit
    config = peft_model.active_peft_config
    if not config.is_prompt_learning:
        return limit
    if config.peft_type in ("PREFIX_TUNING", "CARTRIDGE"):
        applies = role != "encoder"
    elif config.peft_type in ("PROMPT_TUNING", "P_TUNING"):
        applies = role != "decoder"
    else:
        applies = role != "decoder" or config.num_transformer_submodules == 2
    if not applies:
        return limit
    virtual = config.num_virtual_tokens
    reason = f"{limit.reason}, less {counted(virtual, 'virtual token')} of the PEFT prompt"
    return LengthLimit(max(limit.tokens - virtual, 0), limit.hard, reason)


# What follows is decided inside a forward method, where no structure shows it.


def _in_whole_blocks(limit: LengthLimit, block: int) -> LengthLimit:
    if limit.tokens is None or limit.tokens % block == 0:
        return limit
    reason = f"{limit.reason}, and inputs are padded to a multiple of {block}"
    return LengthLimit(limit.tokens // block * block, True, reason)


def _reuses_positions(limit: LengthLimit) -> LengthLimit:
    return LengthLimit(limit.tokens, False, f"{limit.reason}; later tokens silently share the last one")


def _big_bird(limit: LengthLimit, stack: _Stack) -> LengthLimit:
    config = stack.config
    # Up to this length it falls back to full attention, which pads nothing.
    dense_up_to = (5 + 2 * config.num_random_blocks) * config.block_size
    is_sparse = config.attention_type == "block_sparse" and limit.tokens > dense_up_to
    return _in_whole_blocks(limit, config.block_size) if is_sparse else limit


def _led(limit: LengthLimit, stack: _Stack) -> LengthLimit:
    window = stack.config.attention_window
    widest = window if isinstance(window, int) else max(window)
    return _in_whole_blocks(limit, widest) if stack.role == "encoder" else limit


def _mpt(limit: LengthLimit, stack: _Stack) -> LengthLimit:
    return LengthLimit(limit.tokens, True, f"{limit.reason}, and the ALiBi bias is built for no more")


def _prophetnet(limit: LengthLimit, stack: _Stack) -> LengthLimit:
    if stack.role == "encoder":
        return _reuses_positions(limit)
    return LengthLimit((limit.tokens or 1) - 1, True, f"{limit.reason}, and it looks one position ahead")


def _reformer(limit: LengthLimit, stack: _Stack) -> LengthLimit:
    config = stack.config
    if config.axial_pos_embds and (grid := math.prod(config.axial_pos_shape)) < (limit.tokens or 0):
        limit = LengthLimit(grid, True, f"config.axial_pos_shape holds {grid:,} positions")
    chunk = math.lcm(*(getattr(config, f"{kind}_attn_chunk_length") for kind in config.attn_layers))
    return _in_whole_blocks(limit._replace(hard=True), chunk)


def _tapas(limit: LengthLimit, stack: _Stack) -> LengthLimit:
    return _reuses_positions(limit) if stack.config.reset_position_index_per_cell else limit


_EXCEPTIONS: dict[str, Callable[[LengthLimit, _Stack], LengthLimit]] = {
    "big_bird": _big_bird,
    "led": _led,
    "mpt": _mpt,
    "prophetnet": _prophetnet,
    "reformer": _reformer,
    "tapas": _tapas,
}
