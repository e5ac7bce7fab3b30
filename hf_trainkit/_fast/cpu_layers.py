"""Llama's normalisation and feed-forward for float32 on a CPU, which keep less for the backward pass."""

from typing import Any

import torch
from torch.nn import functional

from hf_trainkit._fast.cpu_kernels import multiply, twice_differentiable


def _stock_rms_norm(hidden: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    return weight * hidden * (hidden.square().mean(-1, keepdim=True) + epsilon).rsqrt()


def _stock_gated_product(gate: torch.Tensor, up: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
    product = functional.silu(gate) * up
    return product if weight is None else product @ weight.T


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        squares = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).square_()
        scale = squares.div_(hidden.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        ctx.epsilon = epsilon
        return (hidden * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, scale = ctx.saved_tensors
        if torch.is_grad_enabled():
            return twice_differentiable(ctx, _stock_rms_norm, (hidden, weight, ctx.epsilon), grad)
        product = grad * hidden
        for_weight = scale.flatten() @ product.flatten(0, -2) if ctx.needs_input_grad[1] else None
        along = (product @ weight)[..., None].mul_(scale.square()).div_(-hidden.shape[-1])
        return torch.mul(hidden, along, out=product).addcmul_(grad, weight).mul_(scale), for_weight, None


class GatedProduct(torch.autograd.Function):
    """`silu(gate) * up`, times `weight.T` if given, which keeps only two wide tensors."""

    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(gate, up, weight)
        product = functional.silu(gate).mul_(up)
        return product if weight is None else multiply(product, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        if torch.is_grad_enabled():
            return twice_differentiable(ctx, _stock_gated_product, (gate, up, weight), grad)
        # A new wide tensor costs more than a pass over an old one, so only the two results are made.
        grad, opened, for_weight = grad.contiguous(), functional.silu(gate), None
        if weight is None:
            for_up, wide = opened.mul_(grad), grad * up
        else:
            wide = opened * up if ctx.needs_input_grad[2] else None
            for_weight = None if wide is None else multiply(grad.T, wide)
            wide = multiply(grad, weight, out=wide)
            for_up, wide = opened.mul_(wide), wide.mul_(up)
        return torch.ops.aten.silu_backward.grad_input(wide, gate, grad_input=wide), for_up, for_weight
