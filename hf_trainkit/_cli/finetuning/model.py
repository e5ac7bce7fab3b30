"""Loading the model to start from, and saving the bot."""

import argparse
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.pytorch_utils import Conv1D

from hf_trainkit._dialogue.chatbot import import_peft
from hf_trainkit._dialogue.setup import dialogue_token_ids, setup_dialogue


def load(name: str) -> tuple[Any, Any]:
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        # Half-precision weights would round small updates away; mixed precision gives the speed.
        # On a GPU, transformers 5.27 would fetch kernels from the Hub at the first step, and fail offline.
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False)
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(
            f"Cannot load --model {name}: {reason}\nGive a causal language model's Hub name or folder."
        ) from error
    setup_dialogue(model, tokenizer)
    return model, tokenizer


def with_lora(model: Any, tokenizer: Any, rank: int) -> Any:
    peft = import_peft()
    new_rows: Any = dialogue_token_ids(tokenizer) or None
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    # peft follows a tie by itself. An untied head has new rows of its own, which decide when to stop.
    if new_rows and head.weight is not embeddings.weight:
        new_rows = {name: new_rows for name, module in model.named_modules() if module in (embeddings, head)}
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules="all-linear",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        trainable_token_indices=new_rows,
    )
    # peft says so whenever it saves a model with new tokens.
    warnings.filterwarnings("ignore", message="Setting `save_embedding_layers` to `True`")
    # It saves a tied head's rows beside the embeddings', and is surprised by the copy when it loads them.
    warnings.filterwarnings(
        "ignore", message=r"Found unexpected adapter keys: \[[^,]*trainable_tokens_delta'\]"
    )
    return peft.get_peft_model(model, config)


def save_weights(trainer: Trainer, folder: Path) -> None:
    """Call it on every rank: sharded weights are gathered."""
    if trainer.is_fsdp_enabled:
        # With a sharded state dict, save_model writes nothing.
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    trainer.model.config.use_cache = True  # Trainer turned it off.
    trainer.save_model(str(folder))


def make_standalone(folder: Path, options: argparse.Namespace) -> None:
    """Turn what Trainer saved into a model that plain transformers loads."""
    if not any(folder.glob("*model*.safetensors")) and not any(folder.glob("*model*.bin")):
        raise ValueError(
            "Trainer saved no whole weights. With DeepSpeed ZeRO-3, set "
            "stage3_gather_16bit_weights_on_model_save to true, and run the same command again."
        )
    if not options.lora:
        return
    # Into a fresh copy, since the trained one may be sharded. ZeRO-3 would shard the copy too.
    unset_hf_deepspeed_config()
    base, tokenizer = load(options.model)
    merged = import_peft().PeftModel.from_pretrained(base, folder, torch_device="cpu").merge_and_unload()
    merged.config.use_cache = True
    shutil.rmtree(folder)
    merged.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
