"""Attention with dropout for float32 on a CPU, where torch's own is not fused."""

from collections.abc import Iterator
from typing import Any

import torch

from hf_trainkit._fast.cpu_kernels import dropout_mask, twice_differentiable

_QUERIES_PER_SLICE = 128


def under_a_mask(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    rate: float,
    scale: float,
) -> torch.Tensor:
    """The inputs and the result are (rows, heads, tokens, size)."""
    scores = (query * scale) @ key.mT
    if mask is None:
        return (scores.softmax(-1) * dropout_mask(scores.shape, rate)) @ value
    is_seen = mask > -torch.inf if mask.is_floating_point() else mask
    bias = mask if mask.is_floating_point() else torch.zeros(mask.shape).masked_fill_(~mask, -torch.inf)
    # As in torch, a token that sees nothing gets zeros.
    sees = is_seen.any(-1, keepdim=True)
    weights = scores.add_(bias.where(sees, 0)).softmax(-1)
    return ((weights * dropout_mask(weights.shape, rate)) @ value) * sees


class CausalRows(torch.autograd.Function):
    """Rows of the given lengths, one after another. The inputs and the result are (tokens, heads, size).

    Taking a slice of the queries at a time leaves out most of the masked half.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        lengths: list[int],
        rate: float,
        scale: float,
    ) -> torch.Tensor:
        ctx.slices, ctx.rate, ctx.scale = list(_slices(lengths)), rate, scale
        result, kept = value.new_empty(value.shape), []
        queries, keys, values, mixed = (part.transpose(0, 1) for part in (query, key, value, result))
        for own, seen in ctx.slices:
            weights = _weights(queries[:, own], keys[:, seen], scale)
            left = dropout_mask(weights.shape, rate).mul_(weights)
            mixed[:, own] = left @ values[:, seen]
            kept += [weights, left]
        ctx.save_for_backward(query, key, value, result, *kept)
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, result, *kept = ctx.saved_tensors
        steps = list(zip(ctx.slices, kept[::2], kept[1::2], strict=True))

        def stock(*parts: torch.Tensor) -> torch.Tensor:
            queries, keys, values = (part.transpose(0, 1) for part in parts)
            mixed = [
                _weights(queries[:, own], keys[:, seen], ctx.scale).where(left > 0, 0) @ values[:, seen]
                for (own, seen), _, left in steps
            ]
            return torch.cat(mixed, 1).transpose(0, 1) / (1 - ctx.rate)

        if torch.is_grad_enabled():
            return twice_differentiable(ctx, stock, (query, key, value), grad)
        found = query.new_empty(query.shape), key.new_zeros(key.shape), value.new_zeros(value.shape)
        queries, keys, values, grads, means, for_queries, for_keys, for_values = (
            part.transpose(0, 1) for part in (query, key, value, grad, (grad * result).sum(2, True), *found)
        )
        for (own, seen), weights, left in steps:
            for_scores = (grads[:, own] @ values[:, seen].mT).mul_(left)
            for_scores.addcmul_(weights, means[:, own], value=-1)
            torch.mul(for_scores @ keys[:, seen], ctx.scale, out=for_queries[:, own])
            for_keys[:, seen].add_(for_scores.mT @ queries[:, own], alpha=ctx.scale)
            for_values[:, seen].add_(left.mT @ grads[:, own])
        return *found, None, None, None


def _slices(lengths: list[int]) -> Iterator[tuple[slice, slice]]:
    """Yield stretches of queries, each with the keys up to its end."""
    first = 0
    for length in lengths:
        count = -(-length // _QUERIES_PER_SLICE)
        for index in range(count):
            start, end = (first + edge * length // count for edge in (index, index + 1))
            yield slice(start, end), slice(first, end)
        first += length


def _weights(queries: torch.Tensor, keys: torch.Tensor, scale: float) -> torch.Tensor:
    own, seen = queries.shape[1], keys.shape[1]
    future = queries.new_full((own, seen), -torch.inf).triu_(seen - own + 1)
    return torch.baddbmm(future, queries, keys.mT, alpha=scale).softmax(-1)
