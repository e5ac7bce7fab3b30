"""Llama's normalisation and feed-forward for float32 on a CPU, which keep less for the backward pass.

Most recent models copy these two layers word for word, so they are known by their code and not by name.
"""

import inspect
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from hf_trainkit._fast.cpu_kernels import apply_to, multiply, twice_differentiable
from hf_trainkit._fast.parts import is_plain

_SILU = type(ACT2FN["silu"])


def is_rms_norm(module: nn.Module) -> bool:
    return _has_code_of(module, LlamaRMSNorm)


def is_gated_mlp(module: Any) -> bool:
    if not _has_code_of(module, LlamaMLP):
        return False
    return (
        is_plain(module.act_fn, _SILU)
        and is_plain(module.down_proj, nn.Linear)
        and module.down_proj.bias is None
    )


def rms_norm(layer: Any, hidden: torch.Tensor) -> torch.Tensor:
    if not (apply_to(hidden) and apply_to(layer.weight)):
        return type(layer).forward(layer, hidden)
    return _RmsNorm.apply(hidden, layer.weight, layer.variance_epsilon)


def gated_mlp(layer: Any, hidden: torch.Tensor) -> torch.Tensor:
    if not apply_to(hidden):
        return type(layer).forward(layer, hidden)
    gate, up = layer.gate_proj(hidden).flatten(0, -2), layer.up_proj(hidden).flatten(0, -2)
    return _GatedProduct.apply(gate, up, layer.down_proj.weight).unflatten(0, hidden.shape[:-1])


def _has_code_of(module: nn.Module, original: type[nn.Module]) -> bool:
    return "forward" not in vars(module) and _words(type(module).forward) == _words(
        inspect.unwrap(original.forward)
    )


def _words(function: Any) -> tuple[object, ...] | None:
    code = getattr(function, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts)


def _stock_rms_norm(hidden: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    return weight * hidden * (hidden.square().mean(-1, keepdim=True) + epsilon).rsqrt()


def _stock_gated_product(gate: torch.Tensor, up: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (functional.silu(gate) * up) @ weight.T


class _RmsNorm(torch.autograd.Function):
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


class _GatedProduct(torch.autograd.Function):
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
