"""Mistakes in how the model and the tokenizer were put together."""

from hf_trainkit._health.check import DoesNotApply, Problem, Skip
from hf_trainkit._health.setup.evidence import Setup, setup_check


@setup_check("tokenizer-mismatch")
def tokenizer_mismatch(setup: Setup) -> Problem | None:
    if (found := setup.vocabularies) is None:
        raise Skip("the Trainer has no tokenizer, or the model no table of tokens")
    sizes = (
        f"{found.tokenizer} has {found.size:,} tokens, and {setup.model} has {found.embeddings:,} embeddings"
    )
    highest = max((max(row.ids, default=0) for row in setup.rows), default=0)
    # A table that was resized to the tokenizer's own size shows that the swap was meant.
    is_swapped = (
        found.size == found.embeddings and abs(found.size - (found.own_size or 0)) > 0.01 * found.size
    )
    if found.shared is not None and found.shared < 0.9 and not is_swapped:
        evidence = f"{sizes}. Only {found.shared:.0%} of the model's own tokens have the same id in it."
    elif found.size > 1.05 * found.embeddings + 64 and highest >= found.embeddings:
        evidence = f"{sizes}. The rows hold ids up to {highest:,}."
    # Tables are often padded, and a few added tokens may go unused.
    elif found.is_pretrained and found.shared is None and abs(found.size / found.embeddings - 1) > 0.1:
        if abs(found.size - found.embeddings) <= 2048:
            return None
        evidence = f"{sizes}."
    else:
        return None
    source = f'"{setup.source}"' if setup.source else "the model's name"
    return Problem(
        f"The tokenizer is not the model's. {evidence}",
        f"Load it with AutoTokenizer.from_pretrained({source}), and tokenize the rows again.",
    )


@setup_check("frozen-head")
def frozen_head(setup: Setup) -> Problem | None:
    if setup.frozen_head is None:
        raise DoesNotApply("it is for another kind of model")
    if not setup.frozen_head:
        return None
    return Problem(
        f"The head of {setup.model} is newly initialised but frozen: {', '.join(setup.frozen_head)}. It "
        "stays random, and an adapter is saved without it, so the reloaded model predicts noise.",
        'With PEFT, give the config a task_type such as "SEQ_CLS", or name the head in modules_to_save. '
        "Otherwise set requires_grad=True on it.",
    )
