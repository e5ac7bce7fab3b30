"""Evidence about where a model's weights came from: which are new, and which tokenizer they know."""

import os
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from hf_trainkit._health.setup.evidence import Vocabularies
from hf_trainkit._log import get_logger, note_swallowed
from hf_trainkit._trainer.aside import preserved_random_state

logger = get_logger(__name__)

_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "tokenizer.model", "spiece.model")
_COMPARED_TOKENS = 200


def frozen_head_layers(model: Any) -> list[str]:
    """Return the layers of the head if they are new and none of them is trained."""
    body = getattr(model, "base_model", model)
    head = {
        name: list(layer.parameters())
        for name, layer in model.named_children()
        if layer is not body and next(layer.parameters(), None) is not None
    }
    weights = [weight for layer in head.values() for weight in layer]
    if body is model or any(weight.requires_grad for weight in weights):
        return []
    if any(map(_was_loaded, model.parameters())):
        return [] if all(map(_was_loaded, weights)) else list(head)
    return [] if type(model).__name__ in (model.config.architectures or ()) else list(head)


def _was_loaded(weight: torch.Tensor) -> bool:
    """`from_pretrained` marks the weights that it found in the checkpoint. A copy loses the marks."""
    return getattr(weight, "_is_hf_initialized", False)


def vocabularies(model: Any, tokenizer: PreTrainedTokenizerBase | None) -> Vocabularies | None:
    config: Any = getattr(model, "config", None)
    text_config = config.get_text_config() if hasattr(config, "get_text_config") else config
    rows = getattr(text_config, "vocab_size", None)
    if tokenizer is None or not rows:
        return None
    source = getattr(config, "name_or_path", "")
    found = Vocabularies(type(tokenizer).__name__, len(tokenizer), rows, is_pretrained=bool(source))
    if source and source == tokenizer.name_or_path:
        return found._replace(shared=1.0)
    own = _own_tokenizer(source) if source else None
    if own is None:
        return found
    numbers = list(range(0, own.vocab_size, max(own.vocab_size // _COMPARED_TOKENS, 1)))
    here: Any = tokenizer.convert_tokens_to_ids([token or "" for token in own.convert_ids_to_tokens(numbers)])
    same = sum(one == other for one, other in zip(numbers, here, strict=True))
    return found._replace(shared=same / len(numbers), own_size=len(own))


def _own_tokenizer(source: str) -> Any:
    """Return the tokenizer that lies beside the weights on this disk. Nothing is downloaded."""
    try:
        if os.path.isdir(source):
            is_here = any(os.path.isfile(os.path.join(source, name)) for name in _TOKENIZER_FILES)
        else:
            is_here = any(isinstance(try_to_load_from_cache(source, name), str) for name in _TOKENIZER_FILES)
        with preserved_random_state(torch.device("cpu")):
            options = {"local_files_only": True, "trust_remote_code": False}
            return AutoTokenizer.from_pretrained(source, **options) if is_here else None
    except Exception as error:
        note_swallowed(error)
        logger.info("The model's own tokenizer does not load (%r), so only the sizes are compared.", error)
        return None
