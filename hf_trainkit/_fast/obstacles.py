"""What keeps a run or a batch on the padded path. Each reason completes "..., because"."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.modules.batchnorm import _BatchNorm
from transformers import PreTrainedModel, Trainer

from hf_trainkit._fast.parts import Parts
from hf_trainkit._fast.tokens import Task
from hf_trainkit._trainer.model import inner_model, model_of, unwrapped
from hf_trainkit._trainer.sharding import splits_forward_pass

_UNDERSTOOD = {
    *("input_ids", "attention_mask", "labels", "position_ids", "token_type_ids"),
    *("num_items_in_batch", "return_dict", "use_cache"),
}
# Their hooks read no hidden states.
_HARMLESS_HOOKS = ("accelerate.", "hf_trainkit.", "peft.", "torch.", "transformers.", "wandb.")
# Their modules take statistics over all of a batch, padding included.
_QUANTISERS = ("torch.ao.", "torchao.", "transformer_engine.")


def run_obstacle(trainer: Trainer, wrapped: nn.Module) -> str | None:
    model = inner_model(trainer)
    if not isinstance(model, PreTrainedModel):
        return f"{type(model).__name__} is not a transformers model"
    if model.config.is_encoder_decoder:
        return "it does not know encoder-decoder models"
    if isinstance(unwrapped(wrapped), nn.DataParallel):
        return "DataParallel is in use. Start one process for each GPU, with torchrun or accelerate launch"
    if splits_forward_pass(trainer):
        return "it does not work under DeepSpeed, XLA, or tensor, context or sequence parallelism"
    if len({weight.device for weight in model.parameters()}) > 1 and not trainer.is_fsdp_enabled:
        return "the model is spread over several devices"
    if wrapped._compiled_call_impl is not None:
        return "model.compile() hides the call of the model. Use torch_compile=True instead"
    for adapter in getattr(model_of(trainer), "peft_config", {}).values():
        if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
            return "the adapter depends on a token's place in the padded batch"
    for part in model.modules():
        if isinstance(part, _BatchNorm) or type(part).__module__.startswith(_QUANTISERS):
            return f"{type(part).__name__} takes statistics over the padding too"
        if vars(part).get("gradient_checkpointing") and "_gradient_checkpointing_func" not in vars(part):
            return "the model does its gradient checkpointing by itself"
    return None


def model_obstacle(parts: Parts, wrapped: nn.Module) -> str | None:
    """Ask before every pass: hooks and settings come and go."""
    if not parts.are_current():
        return "the model's blocks or head were replaced during training"
    if parts.config.output_hidden_states or parts.config.output_attentions:
        return "the model is set to return hidden states or attentions"
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return "a hook on every module would see other tensors"
    for part in (wrapped, *parts.modules):
        for hooks in (
            part._forward_pre_hooks,
            part._forward_hooks,
            part._backward_pre_hooks,
            part._backward_hooks,
        ):
            if hooks and not all(map(_is_harmless, hooks.values())):
                return f"a hook on {type(part).__name__} would see other tensors"
    return None


def batch_obstacle(inputs: Mapping[str, Any], task: Task) -> str | None:
    if unknown := sorted(name for name, value in inputs.items() if _is_unknown(name, value)):
        return f"batches hold {', '.join(unknown)}, which it does not know"
    ids = inputs.get("input_ids")
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or not ids.numel():
        return "batches have no input_ids of rows by tokens"
    mask, labels = inputs.get("attention_mask"), inputs.get("labels")
    if mask is not None and getattr(mask, "shape", None) != ids.shape:
        return "the attention mask is not one flag for each token"
    if task is not Task.ROWS and getattr(labels, "shape", None) != ids.shape:
        return "the model is not given one label for each token"
    return None


def _is_unknown(name: str, value: object) -> bool:
    is_off = value is None or (value is False and name.startswith("output_"))
    return (name not in _UNDERSTOOD and not is_off) or (name == "return_dict" and value is False)


def _is_harmless(hook: Any) -> bool:
    hook = getattr(hook, "hook", hook)  # torch's wrapper
    return f"{getattr(getattr(hook, 'func', hook), '__module__', '')}.".startswith(_HARMLESS_HOOKS)
