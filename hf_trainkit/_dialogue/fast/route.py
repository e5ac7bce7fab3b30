"""Sending a marked batch down the fast path, and every other call to GPT-2's own forward."""

import functools
import os
from types import MethodType
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from transformers import GPT2LMHeadModel
from transformers.modeling_outputs import CausalLMOutputWithCrossAttentions
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP, GPT2Attention, GPT2Block, GPT2Model

from hf_trainkit._dialogue.fast.gpt2 import is_untouched, summed_loss
from hf_trainkit._dialogue.fast.tokens import needed_tokens
from hf_trainkit._trainer.losses import caller_may_read_logits

LOSS_ONLY = "loss_only"
_UNDERSTOOD = {"input_ids", "attention_mask", "labels", "num_items_in_batch", "return_dict", "use_cache"}


def install_fast_path(wrapped: torch.nn.Module) -> bool:
    """Teach the GPT-2 in `wrapped` the mark. Return False, changing nothing, where that cannot work."""
    # These wrappers pass the output through. A module of the user's own might read its logits.
    model: Any = extract_model_from_parallel(wrapped, keep_torch_compile=False)
    if hasattr(model, "get_base_model"):
        model = model.get_base_model()
    # DataParallel's replicas would all share one forward, bound to the first device's weights.
    if type(model) is not GPT2LMHeadModel or (
        torch.cuda.device_count() > 1 and "LOCAL_RANK" not in os.environ
    ):
        return False
    if "forward" not in vars(model):
        model.forward = MethodType(_forward, model)
    return getattr(model.forward, "knows_loss_only", False)


@functools.wraps(GPT2LMHeadModel.forward)  # Trainer reads the signature to choose the dataset's columns
def _forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    is_marked = kwargs.pop(LOSS_ONLY, None) is not None
    is_eager = is_marked and not args and not torch.compiler.is_compiling()
    if is_eager and _is_plain_call(self, kwargs) and not caller_may_read_logits():
        # Both paths give the same loss and talk to no other rank, so each rank may take its own.
        tokens, step_targets = needed_tokens(kwargs["labels"]), kwargs.get("num_items_in_batch")
        if count := len(tokens.targets):
            total = summed_loss(self, kwargs["input_ids"], tokens)
            return CausalLMOutputWithCrossAttentions(
                loss=total / (count if step_targets is None else step_targets)
            )
    return GPT2LMHeadModel.forward(self, *args, **kwargs)


_forward.knows_loss_only = True  # type: ignore[attr-defined]


def _is_plain_call(model: Any, kwargs: dict[str, Any]) -> bool:
    given = {name for name, value in kwargs.items() if value is not None}
    config, body = model.config, model.transformer
    return (
        {"input_ids", "labels"} <= given <= _UNDERSTOOD
        and kwargs.get("return_dict", True) is not False
        and not (config.output_hidden_states or config.output_attentions or hasattr(model, "_loss_function"))
        # FSDP and DeepSpeed gather a block's weights in hooks, so they fail this as well.
        and is_untouched(body, GPT2Model)
        and all(
            is_untouched(block, GPT2Block)
            and is_untouched(block.attn, GPT2Attention)
            and is_untouched(block.mlp, GPT2MLP)
            for block in body.h
        )
    )
