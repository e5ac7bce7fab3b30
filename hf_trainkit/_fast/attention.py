"""Attention over a flat run of tokens, which keeps the rows apart and obeys the model's own mask."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from hf_trainkit._fast import cpu_kernels
from hf_trainkit._fast.packing import Grid, Packing, spread


class RowMask:
    """Stands in for a block's attention mask, and takes over the `scaled_dot_product_attention` it reaches.

    So no setting of the model changes, and checkpointing finds it again among the block's arguments. The
    model's own mask still decides what a token sees, which keeps sliding windows and biases right. Any other
    use of this object raises, and so fails the probe.
    """

    ndim = 0  # transformers 4 asks before it would cut a mask to size

    def __init__(self, packing: Packing, mask: torch.Tensor | None) -> None:
        """Without a mask, attention is causal."""
        self.packing = packing
        self.masks = [None if mask is None else _for_grid(mask, packing, grid) for grid in packing.grids]

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> torch.Tensor:
        if function is not functional.scaled_dot_product_attention:
            raise TypeError(f"a RowMask was given to {function.__name__}")
        return _attend(*args, **kwargs or {})


def _for_grid(mask: torch.Tensor, packing: Packing, grid: Grid) -> torch.Tensor:
    """(rows or 1, heads or 1, length or 1, length) -> (the grid's rows, heads or 1, width, width)"""
    rows, length = packing.shape
    whole = mask.expand(rows, -1, length, length).movedim(1, -1)
    part = whole[grid.rows[:, None, None], grid.columns[:, :, None], grid.columns[:, None, :]].movedim(-1, 1)
    if grid.is_token is not None:
        hidden = torch.finfo(mask.dtype).min if mask.is_floating_point() else False
        part = part.masked_fill(~grid.is_token[:, None, None, :], hidden)
    return part.contiguous()


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: RowMask,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    """All three inputs and the result are (1, heads, tokens, size)."""
    packing = attn_mask.packing
    runs = [part.squeeze(0).transpose(0, 1) for part in (query, key, value)]
    sizes = [grid.columns.numel() for grid in packing.grids]
    if packing.slots is None:
        stretches = list(zip(*(run.split(sizes) for run in runs), strict=True))
    else:
        stretches = [tuple(spread(run, packing.slots, sizes[0]) for run in runs)]
    results = []
    for grid, mask, parts in zip(packing.grids, attn_mask.masks, stretches, strict=True):
        query, key, value = (part.unflatten(0, grid.columns.shape).transpose(1, 2) for part in parts)
        causal = is_causal or mask is None
        if dropout_p and query.shape == key.shape and not is_causal and cpu_kernels.apply_to(query):
            scale = options.get("scale") or query.shape[-1] ** -0.5
            mixed = cpu_kernels.attention_with_dropout(query, key, value, mask, dropout_p, scale)
        else:
            mixed = functional.scaled_dot_product_attention(
                query, key, value, mask, dropout_p, causal, **options
            )
        results.append(mixed.transpose(1, 2).flatten(0, 1))
    flat = torch.cat(results) if packing.slots is None else results[0].index_select(0, packing.slots)
    return flat.transpose(0, 1)[None]
