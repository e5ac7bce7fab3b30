"""GPT-2's summed loss on the needed tokens alone, from the model's own layers."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from hf_trainkit._dialogue.fast import cpu_kernels
from hf_trainkit._dialogue.fast.tokens import NeededTokens


def summed_loss(model: Any, input_ids: torch.Tensor, tokens: NeededTokens) -> torch.Tensor:
    body = model.transformer
    hidden = _drop(body.drop, _embed(model, input_ids, tokens) + body.wpe(tokens.positions))
    for block in body.h:
        arguments = (block, hidden, tokens, block is body.h[-1])
        if block.training and block.gradient_checkpointing:
            hidden = checkpoint(_block, *arguments, use_reentrant=False)
        else:
            hidden = _block(*arguments)
    hidden = body.ln_f(hidden)
    if _has_own_head_kernel(model):
        return cpu_kernels.HeadLoss.apply(hidden, model.lm_head.weight, tokens.targets)
    return functional.cross_entropy(model.lm_head(hidden).float(), tokens.targets, reduction="sum")


def is_untouched(module: nn.Module, kind: type) -> bool:
    """Return whether working round this module skips no adapter and no hook of the user's."""
    hooks = (
        *module._forward_pre_hooks.values(),
        *module._forward_hooks.values(),
        *module._backward_pre_hooks.values(),
        *module._backward_hooks.values(),
    )
    # transformers leaves idle hooks behind once hidden states have been asked for.
    foreign = (hook for hook in hooks if "output_capturing" not in getattr(hook, "__module__", ""))
    return type(module) is kind and "forward" not in vars(module) and not any(foreign)


def _has_own_head_kernel(model: Any) -> bool:
    head = model.lm_head
    return is_untouched(head, nn.Linear) and head.bias is None and cpu_kernels.is_cpu_float32(head.weight)


def _embed(model: Any, input_ids: torch.Tensor, tokens: NeededTokens) -> torch.Tensor:
    table = model.transformer.wte
    if (
        _has_own_head_kernel(model)
        and is_untouched(table, nn.Embedding)
        and table.weight is model.lm_head.weight
    ):
        # A sparse gradient is added into the tied head's dense one, sparing a second table of zeros.
        ids = input_ids[tokens.rows, tokens.positions]
        return functional.embedding(ids, table.weight, table.padding_idx, sparse=True)
    return table(input_ids)[tokens.rows, tokens.positions]


def _block(block: Any, hidden: torch.Tensor, tokens: NeededTokens, is_last: bool) -> torch.Tensor:
    attention, mlp = block.attn, block.mlp
    mixed = _attend(attention, _linear(attention.c_attn, block.ln_1(hidden)), tokens)
    if is_last:  # no later layer reads the tokens that predict nothing
        hidden, mixed = hidden[tokens.predicting], mixed[tokens.predicting]
    hidden = hidden + _drop(attention.resid_dropout, _linear(attention.c_proj, mixed))
    wide = _linear(mlp.c_fc, block.ln_2(hidden))
    # The same function as gelu_new, in one kernel instead of eight.
    wide = (
        functional.gelu(wide, approximate="tanh")
        if is_untouched(mlp.act, NewGELUActivation)
        else mlp.act(wide)
    )
    return hidden + _drop(mlp.dropout, _linear(mlp.c_proj, wide))


def _linear(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    if is_untouched(layer, Conv1D) and cpu_kernels.is_cpu_float32(layer.weight):
        return cpu_kernels.Affine.apply(inputs, layer.weight, layer.bias)
    return layer(inputs)


def _drop(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    if is_untouched(layer, nn.Dropout) and layer.training and layer.p and cpu_kernels.is_cpu_float32(inputs):
        return cpu_kernels.dropout(inputs, layer.p)
    return layer(inputs)


def _attend(attention: Any, projected: torch.Tensor, tokens: NeededTokens) -> torch.Tensor:
    if attends_row_by_row(projected.device):
        rows = (row for row in projected.split(tokens.lengths) if len(row))
        return torch.cat([_causal_attention(attention, row[None])[0] for row in rows])
    padded = projected.new_zeros(len(tokens.lengths), max(tokens.lengths), projected.shape[-1])
    padded[tokens.rows, tokens.positions] = projected
    return _causal_attention(attention, padded)[tokens.rows, tokens.positions]


def attends_row_by_row(device: torch.device) -> bool:
    """A GPU prefers one launch to a loop. Right padding needs no mask, so its fused kernels apply."""
    return device.type == "cpu"


def _causal_attention(attention: Any, projected: torch.Tensor) -> torch.Tensor:
    """(rows, length, 3 * width) -> (rows, length, width)"""
    heads = projected.unflatten(-1, (3, attention.num_heads, attention.head_dim))
    query, key, value = (part.transpose(1, 2) for part in heads.unbind(2))
    scale = attention.head_dim**-0.5 if attention.scale_attn_weights else 1.0
    if attention.scale_attn_by_inverse_layer_idx:
        scale /= attention.layer_idx + 1
    dropout = attention.attn_dropout.p if attention.training else 0.0
    if dropout and cpu_kernels.is_cpu_float32(query):
        mixed = cpu_kernels.causal_attention_with_dropout(query, key, value, dropout, scale)
    else:
        mixed = functional.scaled_dot_product_attention(
            query, key, value, dropout_p=dropout, is_causal=True, scale=scale
        )
    return mixed.transpose(1, 2).flatten(2)
