"""One forward pass of the user's model, with the work that the loss does not need left out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from hf_trainkit._fast import cpu_kernels
from hf_trainkit._fast.blocks import flat_blocks, flat_linears, last_feed_forward
from hf_trainkit._fast.head import FusedHead, SupervisedHead
from hf_trainkit._fast.packing import Packing, bucket, plan_packing
from hf_trainkit._fast.parts import Call, Parts, Swaps, is_plain, standing_in, through_checkpoints
from hf_trainkit._fast.tokens import Padding, Task, Tokens, find_tokens
from hf_trainkit._trainer.host_copies import on_host

# An estimate of the products that an accelerator gets through while packing launches one block's kernels.
_LEAST_SAVING_PER_BLOCK = 6e9
_LEAST_SKIPPED_SHARE = 0.05


class Body(Enum):
    FLAT = "runs the blocks on the real tokens alone"
    LINEAR = "runs the linear layers on the real tokens alone"
    WHOLE = "runs the blocks on the padded batch"


class Head(Enum):
    FUSED = "fused"
    SUPERVISED = "supervised"
    WHOLE = "whole"


class Pass(NamedTuple):
    """A forward pass that is ready to run, with the positions that its blocks and its head compute."""

    inputs: dict[str, Any]
    swaps: Swaps
    positions: int
    logits: int
    padding: Padding

    def run(self, forward: Call) -> Any:
        with standing_in(self.swaps):
            return forward(**self.inputs)


@dataclass
class Route:
    """What the probe found to be exact for one model."""

    parts: Parts
    task: Task
    device: torch.device
    is_compiled: bool = False
    is_sharded: bool = False
    bodies: dict[Padding, Body] = field(default_factory=dict)
    head: Head = Head.WHOLE
    linears: list[nn.Module] = field(default_factory=list)  # those that only ever get the batch's tokens
    keeps_outputs: bool = False  # whether all that the model returns is as on the padded path

    def tokens(self, inputs: Mapping[str, Any]) -> Tokens:
        ids, mask = inputs["input_ids"], inputs.get("attention_mask")
        return find_tokens(
            self.task,
            on_host(ids) if self.task is Task.ROWS else torch.empty(0, dtype=torch.long),
            torch.ones(ids.shape) if mask is None else on_host(mask),
            None if self.task is Task.ROWS else on_host(inputs["labels"]),
            getattr(self.parts.config, "pad_token_id", None),
        )

    def plan(self, inputs: Mapping[str, Any]) -> Pass:
        """A batch with nothing worth skipping goes to the model as it is."""
        tokens = self.tokens(inputs)
        body = self.bodies.get(tokens.padding, Body.WHOLE)
        if inputs.get("attention_mask") is None or not self._is_worth(body, tokens):
            body = Body.WHOLE
        if not tokens.predicting.any() or (body is Body.WHOLE and self.head is Head.WHOLE):
            return Pass(dict(inputs), {}, tokens.real.numel(), tokens.real.numel(), tokens.padding)
        return self.prepare(inputs, tokens, body, self.head)

    def prepare(
        self, given: Mapping[str, Any], tokens: Tokens, body: Body, head: Head, probe_filler: float = 0.0
    ) -> Pass:
        inputs, parts, few_shapes = dict(given), self.parts, self.wants_few_shapes
        swaps = self._kernels(head)
        positions = logits = tokens.real.numel()
        if body is not Body.WHOLE:
            packing = self.packing(tokens.needed if body is Body.FLAT else tokens.real, probe_filler)
            positions = len(packing.places)
            if body is Body.LINEAR:
                swaps |= flat_linears(self.linears, packing, swaps)
            else:
                inputs = self._for_flat_blocks(inputs, tokens)
                swaps |= flat_blocks(parts.blocks, packing)
                if self.task is Task.NEXT_TOKEN and not few_shapes:
                    swaps |= last_feed_forward(parts.blocks, packing, tokens.predicting)
        if head is not Head.WHOLE and parts.head is not None:
            kind = FusedHead if head is Head.FUSED else SupervisedHead
            stand_in = kind(parts.head, tokens, self.task, self.device, few_shapes)
            swaps[parts.head] = {"forward": stand_in.forward}
            if isinstance(stand_in, FusedHead):
                stand_in.is_probe = bool(probe_filler)
                swaps[parts.model] = {"_loss_function": stand_in.loss}
            inputs["labels"], logits = stand_in.labels, stand_in.count
        # A compiled graph recomputes what it has traced.
        swaps = swaps if self.is_compiled else through_checkpoints(swaps, parts)
        return Pass(inputs, swaps, positions, logits, tokens.padding)

    def packing(self, kept: torch.Tensor, probe_filler: float) -> Packing:
        # A bucket would hold all of a probe's few tokens, so that it skipped nothing.
        round_up = (lambda count: count + 1) if probe_filler else bucket
        packing = plan_packing(
            kept, self.parts.hidden_size, self.device, round_up if self.wants_few_shapes else None
        )
        return packing._replace(filler=probe_filler)

    @property
    def wants_few_shapes(self) -> bool:
        """An accelerator plans attention anew for each shape, and a compiler may compile anew."""
        return self.is_compiled or is_accelerator(self.device)

    def _for_flat_blocks(self, inputs: dict[str, Any], tokens: Tokens) -> dict[str, Any]:
        if self.task is Task.NEXT_TOKEN and tokens.padding is Padding.RIGHT:
            # No token sees the padding after it. Without any, the model leaves attention its fastest kernel.
            inputs = inputs | {"attention_mask": torch.ones_like(inputs["attention_mask"])}
        return self.without_cache(inputs)

    def without_cache(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return inputs | {"use_cache": False} if self.parts.takes_use_cache else inputs

    def _is_worth(self, body: Body, tokens: Tokens) -> bool:
        skipped = int((~(tokens.needed if body is Body.FLAT else tokens.real)).sum())
        if is_accelerator(self.device):
            return skipped * self.parts.weights_per_block >= _LEAST_SAVING_PER_BLOCK
        # Causal attention is faster on the flat route even where nothing is skipped.
        is_causal = body is Body.FLAT and self.task is Task.NEXT_TOKEN
        return is_causal or skipped >= _LEAST_SKIPPED_SHARE * tokens.real.numel()

    def _kernels(self, head: Head) -> Swaps:
        """Return faster ways to compute what some stock modules do. A compiler finds its own."""
        if self.is_compiled:
            return {}
        forwards: dict[nn.Module, Call] = {}
        on_cpu = not is_accelerator(self.device)
        multiplies = on_cpu and not self.is_sharded and cpu_kernels.prefers_onednn()
        for module in self.parts.modules:
            if is_plain(module, NewGELUActivation):  # the same function, in one kernel instead of eight
                forwards[module] = partial(functional.gelu, approximate="tanh")
            elif on_cpu and is_plain(module, nn.Dropout):
                forwards[module] = partial(cpu_kernels.dropout_layer, module)
            elif multiplies and (is_plain(module, nn.Linear) or is_plain(module, Conv1D)):
                forwards[module] = partial(cpu_kernels.linear_layer, module)
        if on_cpu and head is Head.FUSED and (table := self.parts.tied_table()):
            # A sparse gradient is added into the head's dense one, sparing a second table of zeros.
            forwards[table] = partial(
                functional.embedding, weight=table.weight, padding_idx=table.padding_idx, sparse=True
            )
        return {module: {"forward": forward} for module, forward in forwards.items()}


def is_accelerator(device: torch.device) -> bool:
    return device.type != "cpu"
