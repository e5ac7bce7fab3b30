"""A language model's head and loss, on the supervised tokens alone."""

from typing import Any

import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from hf_trainkit._fast import cpu_kernels
from hf_trainkit._fast.packing import bucket, to_device
from hf_trainkit._fast.tokens import Task, Tokens
from hf_trainkit._trainer.labels import IGNORED

_LOGITS_PER_CHUNK = 2**26
# Tensor cores need every side of a product to be a multiple of a small power of two.
_ALIGNMENT = 64
_SAMPLED_TOKENS = 16


class SupervisedHead:
    """The head's `forward`, which gives logits for the supervised tokens as one row.

    The model gets `labels` to match, so its own scaling of the logits and its own loss still apply.
    """

    def __init__(self, head: nn.Module, tokens: Tokens, task: Task, device: torch.device, few_shapes: bool):
        self._head, self._forward = head, head.forward
        self.count, shift = len(tokens.targets), int(task is Task.NEXT_TOKEN)
        spare = (bucket(self.count + shift) if few_shapes else self.count + shift) - self.count
        places = tokens.predicting.flatten().nonzero()[:, 0]
        self._places = to_device(torch.cat([places, places[torch.arange(spare) % self.count]]), device)
        self._targets = to_device(functional.pad(tokens.targets, (0, spare), value=IGNORED), device)
        self.labels = self._targets.roll(shift)[None]

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._forward(self._select(hidden)[None])

    def _select(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden.flatten(0, 1).index_select(0, self._places)


class FusedHead(SupervisedHead):
    """For a plain linear head whose logits go straight to the stock loss, so that they need never be whole.

    It returns the logits of a few tokens only, in which the health check looks for constant predictions.
    """

    is_probe = False

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden, weight = self._select(hidden), self._head.get_parameter("weight")
        if cpu_kernels.apply_to(hidden):
            self._total = cpu_kernels.HeadLoss.apply(
                hidden[: self.count], weight, self._targets[: self.count]
            )
        else:
            kind = hidden.device.type
            dtype = torch.get_autocast_dtype(kind) if _is_autocast(kind) else weight.dtype
            self._total = ChunkedLoss.apply(hidden.to(dtype), weight, self._targets, torch.is_grad_enabled())
        with torch.no_grad():
            self._sample = self._forward(hidden[None, :_SAMPLED_TOKENS])
        if self.is_probe:  # Any other use of the logits then shows in the loss.
            self._sample = torch.full_like(self._sample, torch.nan)
        return self._sample

    def loss(self, logits: torch.Tensor, *_: Any, num_items_in_batch: Any = None, **__: Any) -> torch.Tensor:
        if self.is_probe and (logits is not self._sample or logits._version):
            raise TypeError("it changes the logits before the loss")
        return self._total / (self.count if num_items_in_batch is None else num_items_in_batch)


def _is_autocast(kind: str) -> bool:
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)


class ChunkedLoss(torch.autograd.Function):
    """The summed cross-entropy of `hidden @ weight.T` and its gradients, a chunk of tokens at a time."""

    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, with_gradients: bool
    ) -> torch.Tensor:
        words = len(weight)
        # Only this working copy is padded: more rows in the model itself would change its softmax.
        aligned = functional.pad(weight.to(hidden.dtype), (0, 0, 0, -words % _ALIGNMENT))
        size = max(_LOGITS_PER_CHUNK // len(aligned) // _ALIGNMENT, 1) * _ALIGNMENT
        total, for_hidden, for_weight = hidden.new_zeros((), dtype=torch.float32), [], None
        for chunk, wanted in zip(hidden.split(size), targets.split(size), strict=True):
            logits = chunk @ aligned.T
            logits[:, words:] = -torch.inf
            log_shares = logits.log_softmax(1, dtype=torch.float32)
            total += functional.nll_loss(log_shares, wanted, ignore_index=IGNORED, reduction="sum")
            if not with_gradients:
                continue
            counts = (wanted != IGNORED)[:, None]
            errors = log_shares.exp_().scatter_add_(1, wanted.clamp(min=0)[:, None], -counts.float())
            errors = logits.copy_(errors)
            for_hidden.append(errors @ aligned * counts)
            if ctx.needs_input_grad[1]:
                part = errors.T @ (chunk * counts)
                for_weight = part.float() if for_weight is None else for_weight.add_(part)
        if with_gradients:
            ctx.save_for_backward(torch.cat(for_hidden), None if for_weight is None else for_weight[:words])
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        for_hidden, for_weight = ctx.saved_tensors
        return for_hidden.float() * grad, None if for_weight is None else for_weight * grad, None, None
