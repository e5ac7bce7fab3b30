"""Llama's normalisation and feed-forward for float32 on a CPU, which keep less for the backward pass."""

from typing import Any

import torch
from torch.nn import functional

from hf_trainkit._fast.cpu_kernels import multiply, twice_differentiable


def _stock_rms_norm(hidden: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    return weight * hidden * (hidden.square().mean(-1, keepdim=True) + epsilon).rsqrt()


def _stock_gated_product(gate: torch.Tensor, up: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (functional.silu(gate) * up) @ weight.T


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
        normalised = hidden * scale
        product = grad * normalised
        for_weight = product.sum_to_size(weight.shape) if ctx.needs_input_grad[1] else None
        along = (product * weight).mean(-1, keepdim=True)
        return normalised.mul_(-along).addcmul_(grad, weight).mul_(scale), for_weight, None


class GatedProduct(torch.autograd.Function):
    """`(silu(gate) * up) @ weight.T`, which keeps two wide tensors in place of four."""

    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(gate, up, weight)
        return multiply(functional.silu(gate).mul_(up), weight.T)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        if torch.is_grad_enabled():
            return twice_differentiable(ctx, _stock_gated_product, (gate, up, weight), grad)
        grad, opened = grad.contiguous(), functional.silu(gate)
        for_weight = multiply(grad.T, opened * up) if ctx.needs_input_grad[2] else None
        wide = multiply(grad, weight)
        for_up = opened.mul_(wide)
        return torch.ops.aten.silu_backward(wide.mul_(up), gate), for_up, for_weight
