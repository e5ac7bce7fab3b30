"""Faster ways to compute what some stock modules do, and which modules those are."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers.activations import ACT2FN, NewGELUActivation
from transformers.pytorch_utils import Conv1D

from hf_trainkit._fast import cpu_kernels, cpu_layers, llama_attention
from hf_trainkit._fast.parts import Call, Parts, Swaps, computing_dtype, has_hooks, is_plain
from hf_trainkit._trainer.known import is_known

# The families whose layers compute what Llama's do. A test compares each.
LLAMAS = ("Llama", "Mistral", "Ministral", "Qwen2", "Qwen3", "SmolLM3", "Granite")
_NORMS = {f"{family}RMSNorm" for family in (*LLAMAS, "Phi3", "Mixtral", "Qwen3Moe")} | {"T5LayerNorm"}
_FEED_FORWARDS = {f"{family}MLP" for family in LLAMAS}
_ATTENTIONS = {f"{family}Attention" for family in LLAMAS}
_SILU = type(ACT2FN["silu"])


class Kernels:
    def __init__(self, parts: Parts, on_cpu: bool, is_sharded: bool) -> None:
        self._parts, self._on_cpu = parts, on_cpu
        kinds = {*map(type, parts.modules)}
        kernels = {kind: _kernel_for(kind, on_cpu, is_sharded) for kind in kinds}
        found = ((module, kernels[type(module)]) for module in parts.modules)
        self._swaps = [(module, {"forward": partial(kernel, module)}) for module, kernel in found if kernel]

    def swaps(self, calls_every_linear: bool, has_fused_head: bool) -> Swaps:
        """A kernel takes the place of one module's `forward`, so that module's hooks still run first."""
        swaps: Swaps = {
            module: swap
            for module, swap in self._swaps
            if "forward" not in vars(module)
            and not (calls_every_linear and swap["forward"].func is _gated_mlp)
        }
        table = self._parts.model.get_input_embeddings() if self._on_cpu and has_fused_head else None
        if table is not None and _is_tied(table, self._parts.head):
            # A sparse gradient is added into the head's dense one, sparing a second table of zeros.
            swaps[table] = {"sparse": True}
        return swaps


def _kernel_for(kind: type, on_cpu: bool, is_sharded: bool) -> Call | None:
    if kind is NewGELUActivation:
        return _gelu
    if kind is nn.Dropout and on_cpu:
        return cpu_kernels.dropout_layer
    if is_sharded or not is_known(kind):
        return None
    if (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear"):
        return _lora
    if kind.__name__ in _ATTENTIONS:
        return llama_attention.attention_layer
    if kind.__name__ in _NORMS:
        return _rms_norm
    if kind.__name__ in _FEED_FORWARDS and on_cpu:
        return _gated_mlp
    if kind in (nn.Linear, Conv1D) and on_cpu and cpu_kernels.prefers_onednn():
        return cpu_kernels.linear_layer
    return None


def _is_tied(table: Any, head: Any) -> bool:
    is_usual = is_plain(table, nn.Embedding) and not (table.max_norm or table.scale_grad_by_freq)
    return is_usual and table.weight is head.weight


def _gelu(layer: nn.Module, hidden: torch.Tensor) -> torch.Tensor:
    """The same function, in one kernel instead of eight."""
    return functional.gelu(hidden, approximate="tanh")


def _rms_norm(layer: Any, hidden: torch.Tensor) -> torch.Tensor:
    weight = layer.weight
    if cpu_kernels.apply_to(hidden) and cpu_kernels.apply_to(weight):
        return cpu_layers.RmsNorm.apply(hidden, weight, layer.variance_epsilon)
    if hidden.is_cuda and hidden.dtype == weight.dtype:
        return functional.rms_norm(hidden, weight.shape, weight, layer.variance_epsilon).to(hidden.dtype)
    return type(layer).forward(layer, hidden)


def _gated_mlp(layer: Any, hidden: torch.Tensor) -> torch.Tensor:
    """This does the work of its children only where they have no hook, such as pruning's."""
    if not (is_plain(layer.act_fn, _SILU) and cpu_kernels.apply_to(hidden)):
        return type(layer).forward(layer, hidden)
    gate, up = layer.gate_proj(hidden).flatten(0, -2), layer.up_proj(hidden).flatten(0, -2)
    down = layer.down_proj
    if _is_linear(down) and down.bias is None:
        return cpu_layers.GatedProduct.apply(gate, up, down.weight).unflatten(0, hidden.shape[:-1])
    return down(cpu_layers.GatedProduct.apply(gate, up, None).unflatten(0, hidden.shape[:-1]))


def _lora(layer: Any, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """One product adds the adapter's part, where PEFT makes up to five more passes over wide tensors."""
    names = layer.active_adapters
    is_usual = len(names) == 1 and not (args or kwargs or layer.lora_variant or layer.merged_adapters)
    if is_usual and not layer.disable_adapters and (name := names[0]) in layer.lora_B:
        base, up = layer.base_layer, layer.lora_B[name]
        dtype = computing_dtype(hidden)
        if _is_linear(base) and _is_linear(up) and up.bias is None and computing_dtype(up.weight) == dtype:
            rows = hidden.flatten(0, -2)
            narrow = layer.lora_A[name](layer.lora_dropout[name](rows))
            result = base(rows).addmm_(narrow, up.weight.to(dtype).T, alpha=layer.scaling[name])
            return result.view(*hidden.shape[:-1], -1)
    return type(layer).forward(layer, hidden, *args, **kwargs)


def _is_linear(layer: nn.Module) -> bool:
    """Our own kernel may be standing in for its `forward`."""
    is_ours = getattr(vars(layer).get("forward"), "func", None) is cpu_kernels.linear_layer
    return type(layer) is nn.Linear and not has_hooks(layer) and (is_ours or "forward" not in vars(layer))
