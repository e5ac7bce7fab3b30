"""Trying the routes on each block by itself, where a fault is not yet lost in the rounding of later ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hf_trainkit._fast.blocks import FlatArguments, FlatBlock, flat_linears
from hf_trainkit._fast.packing import Packing
from hf_trainkit._fast.parts import Call, Parts, Swaps, standing_in
from hf_trainkit._fast.route import Body
from hf_trainkit._fast.tokens import Tokens
from hf_trainkit._log import get_logger

# In a probe, skipped tokens are this loud, so that even weights near zero would let them be heard.
FILLER = 8.0
_OWN_ATTENTION = "its attention is not a plain call of PyTorch's scaled_dot_product_attention"

logger = get_logger(__name__)


def is_close(found: torch.Tensor, expected: torch.Tensor, is_precise: bool) -> bool:
    error = (found.float() - expected.float()).norm()
    return bool(error <= (2e-5 if is_precise else 3e-2) * expected.float().norm() + 1e-7)


class BlockTrial:
    """Stands in for the blocks during one padded pass, whose result it leaves as it is."""

    def __init__(
        self, parts: Parts, needed: Packing, real: Packing, tokens: Tokens, is_precise: bool
    ) -> None:
        self._parts, self._needed, self._real = parts, needed, real
        self._tokens, self._is_precise = tokens, is_precise
        self._objections: dict[Body, str] = {}
        self._gets_tokens: dict[nn.Module, bool] = {}
        self._is_watching = False

    def swaps(self) -> Swaps:
        blocks = {part: partial(self._try_block, part, part.forward) for part in self._parts.blocks}
        linears = {part: partial(self._watch_linear, part, part.forward) for part in self._parts.linears}
        return {part: {"forward": forward} for part, forward in (blocks | linears).items()}

    def linears(self) -> list[nn.Module]:
        return [linear for linear, gets_tokens in self._gets_tokens.items() if gets_tokens]

    def objections(self) -> dict[Body, str]:
        objections = dict(self._objections)
        if not self.linears():
            reason = "it has no list of blocks whose linear layers get the batch's tokens"
            objections = {Body.FLAT: reason} | objections | {Body.LINEAR: reason}
        if any("layerdrop" in name and value for name, value in vars(self._parts.config).items()):
            objections[Body.FLAT] = "it leaves out blocks at random"
        return objections

    def _watch_linear(self, linear: nn.Module, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_watching:
            gets_tokens = len(args) == 1 and not kwargs and args[0].shape[:-1] == self._real.shape
            self._gets_tokens[linear] = self._gets_tokens.get(linear, True) and gets_tokens
        return forward(*args, **kwargs)

    def _try_block(self, block: nn.Module, forward: Call, /, *args: Any, **kwargs: Any) -> Any:
        def run(forward: Call, change: Callable[[torch.Tensor], torch.Tensor] = torch.clone) -> Any:
            if args:
                return forward(change(args[0]), *args[1:], **kwargs)
            return forward(**kwargs | {"hidden_states": change(kwargs["hidden_states"])})

        self._is_watching = True
        output = run(forward)
        self._is_watching = False
        for body, attempt in ((Body.FLAT, self._try_flat), (Body.LINEAR, self._try_linears)):
            # An error must not leave the block, or FSDP would be left in the middle of it.
            try:
                with standing_in({block: {"forward": forward}}):
                    objection = self._objections.get(body) or attempt(block, run, output)
            except Exception as error:
                logger.debug("%s raises on the route %s: %r", type(block).__name__, body.name, error)
                objection = (
                    _OWN_ATTENTION if "RowMask" in str(error) else "its blocks need the batch's own shape"
                )
            if objection:
                self._objections[body] = objection
        return output

    def _try_flat(self, block: nn.Module, run: Call, expected: Any) -> str | None:
        if not isinstance(expected, torch.Tensor) and any(map(torch.is_tensor, expected[1:])):
            return _OWN_ATTENTION  # which is what returns its weights
        needed, forward = (
            self._tokens.needed,
            FlatBlock(block, FlatArguments(self._needed), True, True).forward,
        )
        with _CountsPositions(len(self._needed.places)) as watch:
            found = _hidden(run(forward))
        if watch.has_counted:
            return "its blocks count positions by themselves"
        # NaN spreads through any weights, however small they are as yet.
        poisoned = _hidden(
            run(forward, lambda hidden: hidden.index_fill(0, self._needed.places.new_ones(1), torch.nan))
        )
        if not poisoned[::2][needed[::2]].isfinite().all():
            return "its blocks mix tokens outside attention"
        return self._compare(found[needed], _hidden(expected)[needed])

    def _try_linears(self, block: nn.Module, run: Call, expected: Any) -> str | None:
        inside = [part for part in block.modules() if self._gets_tokens.get(part)]
        with standing_in(flat_linears(inside, self._real, {})):
            found = _hidden(run(block.forward))
        return self._compare(found[self._tokens.real], _hidden(expected)[self._tokens.real])

    def _compare(self, found: torch.Tensor, expected: torch.Tensor) -> str | None:
        return None if is_close(found, expected, self._is_precise) else "padding reaches its result"


class _CountsPositions(TorchFunctionMode):
    """Positions that a block counts along the flat run may matter only far into it, as Llama 4's do."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self._tokens, self.has_counted = tokens, False

    def __torch_function__(self, function: Call, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        self.has_counted |= function is torch.arange and len(result) == self._tokens
        return result


def _hidden(output: Any) -> torch.Tensor:
    return output if isinstance(output, torch.Tensor) else output[0]
