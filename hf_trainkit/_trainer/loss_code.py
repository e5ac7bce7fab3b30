"""What will become of the loss, read from the code that computes it.

Reading needs no forward pass, so it works before training, on a sharded model and under torch.compile.
Code that cannot be read, or that hands the work on to something unknown, gets the benefit of the doubt.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Collection
from functools import lru_cache
from typing import Any, NamedTuple

from transformers import Trainer

from hf_trainkit._log import get_logger
from hf_trainkit._trainer.hooks import is_stock
from hf_trainkit._trainer.model import inner_model

logger = get_logger(__name__)

LOSS_FACTOR_FIX = (
    "Set trainer.model_accepts_loss_kwargs = False before train(), so that Trainer averages the loss. A "
    "compute_loss_func must instead add up its losses and divide by num_items_in_batch."
)
EVAL_LOSS_FIX = (
    'Name the keys of a batch that hold its labels, as in TrainingArguments(label_names=["labels"]). If the '
    "loss needs no labels, set trainer.can_return_loss = True."
)
_COUNTS_ITEMS = re.compile(
    r"num_items_in_batch|accumulation_steps|(loss\w*\(|labels|\*\*inputs).*\*\*\w+\)|\w\(\*\w+, \*\*\w+\)"
)
_SHIFTS = re.compile(r"shift|\bloss_function\(|labels.*\b1:")


class LossCode(NamedTuple):
    overrides: list[str]  # the bodies of a subclass's compute_loss, the outermost first
    is_trainers: bool  # whether Trainer's own compute_loss is reached
    final: str | None  # the body that turns logits and labels into the loss
    is_models: bool  # whether that is the model's forward


def loss_factor(trainer: Trainer, batch_keys: Collection[str] | None = None) -> int:
    """Return by how much the logged loss and the gradient exceed the mean loss: 1 if all is well.

    Where it expects the loss to be divided by `num_items_in_batch`, Trainer adds up the accumulated batches
    and multiplies by the processes. Many models and most custom losses return a plain mean all the same.
    """
    args = trainer.args
    is_declared = getattr(trainer, "loss_is_scaled_for_ga", None) is not None
    steps = (
        args.gradient_accumulation_steps if _adds_batches_up(trainer, batch_keys) and not is_declared else 1
    )
    multiplies = _counts_items(trainer, batch_keys) and args.average_tokens_across_devices
    devices = max(args.n_gpu, args.world_size) if multiplies else 1
    if steps * devices == 1 or not ends_in_trainers(trainer, "training_step"):
        return 1
    code = loss_code(trainer)
    if code.final is None or "accumulation_steps" in "".join(code.overrides):
        return 1
    is_handed_on = all(map(_COUNTS_ITEMS.search, code.overrides))
    if is_handed_on and (_COUNTS_ITEMS.search(code.final) or not re.search("(?i)loss|entropy", code.final)):
        return 1
    if is_handed_on and not code.is_trainers and code.overrides:
        return 1
    return steps * (devices if code.is_trainers and is_handed_on else 1)


def shares_of_a_step(trainer: Trainer, batch_keys: Collection[str]) -> int:
    """Return by how much to multiply one batch's loss to get about the mean loss."""
    is_share = _adds_batches_up(trainer, batch_keys) and loss_factor(trainer, batch_keys) == 1
    return trainer.args.gradient_accumulation_steps if is_share else 1


def _counts_items(trainer: Trainer, batch_keys: Collection[str] | None) -> bool:
    has_labels = "labels" in (trainer.label_names if batch_keys is None else batch_keys)
    return has_labels and (trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None)


def _adds_batches_up(trainer: Trainer, batch_keys: Collection[str] | None) -> bool:
    if (declared := getattr(trainer, "loss_is_scaled_for_ga", None)) is not None:
        return declared
    return _counts_items(trainer, batch_keys) or trainer.compute_loss_func is not None


def describe_loss_factor(trainer: Trainer, factor: int) -> str:
    steps = trainer.args.gradient_accumulation_steps
    causes = [f"gradient_accumulation_steps={steps}"] * (steps > 1 and factor % steps == 0)
    causes += ["the number of devices"] * (factor != steps)
    return (
        f"The logged loss and the gradient are {factor} times too large, because of {' and '.join(causes)}. "
        "Trainer expects the loss to be divided by num_items_in_batch, but it is a plain mean. The eval loss "
        "is right, so the two cannot be compared, and max_grad_norm clips too soon."
    )


def why_no_eval_loss(trainer: Trainer, batch_keys: Collection[str] | None = None) -> str | None:
    """Return a sentence on why evaluations will give no loss, or None if they should give one."""
    generates = getattr(trainer.args, "predict_with_generate", False)
    if generates or not ends_in_trainers(trainer, "prediction_step"):
        return None
    names = list(trainer.label_names or ())
    if not names and not trainer.can_return_loss and "return_loss" not in (batch_keys or ()):
        model = type(inner_model(trainer)).__name__
        return f"Evaluations give no loss, because Trainer finds no label argument in {model}.forward."
    if absent := [name for name in names if batch_keys is not None and name not in batch_keys]:
        return f"Evaluations give no loss, because Trainer expects the labels {absent}, which batches lack."
    return None


def shifts_labels(trainer: Trainer) -> bool | None:
    """Return whether the loss compares each position's logits with the next label, or None if unknown."""
    code = loss_code(trainer)
    return None if code.final is None else bool(_SHIFTS.search(code.final))


def loss_code(trainer: Trainer) -> LossCode:
    overrides, is_trainers = overrides_of(trainer, "compute_loss")
    if "" in overrides:
        return LossCode(overrides, False, None, False)
    if not is_trainers and not re.search(r"\.loss\b(?!\()|\['loss'\]", overrides[-1]):
        return LossCode(overrides, False, overrides[-1], False)
    if is_trainers and trainer.compute_loss_func is not None:
        return LossCode(overrides, True, _body(trainer.compute_loss_func), False)
    if is_trainers and trainer.label_smoother is not None:
        return LossCode(overrides, True, _smoothing(trainer), False)
    return LossCode(overrides, is_trainers, _body(inner_model(trainer).forward), True)


def ends_in_trainers(trainer: Trainer, method: str) -> bool:
    """Return whether the method is Trainer's own, or an override that calls it."""
    return overrides_of(trainer, method)[1]


def _smoothing(trainer: Trainer) -> str:
    """Trainer smooths the labels itself, and shifts them only for the classes that it knows by name."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    shifts = type(inner_model(trainer)).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    counts = "num_items_in_batch" in inspect.signature(type(trainer.label_smoother).__call__).parameters
    return "loss" + " shift" * shifts + " num_items_in_batch" * counts


def overrides_of(trainer: Trainer, method: str) -> tuple[list[str], bool]:
    """Return the bodies of what overrides a method, empty if unreadable, and if they reach Trainer's."""
    if is_stock(trainer, method):
        return [], True
    outermost = getattr(inspect.unwrap(getattr(trainer, method)), "__func__", None)
    if outermost is not None and inspect.unwrap(outermost) is not inspect.unwrap(
        getattr(type(trainer), method)
    ):
        return [""], False  # The user has replaced it on the instance.
    bodies = []
    for kind in type(trainer).__mro__[: type(trainer).__mro__.index(Trainer)]:
        if method in vars(kind):
            bodies.append(_body(vars(kind)[method]) or "")
            if not re.search(rf"(super\(.*\)|Trainer)\.{method}\(", bodies[-1]):
                return bodies, False
    return (bodies, True) if bodies else ([""], False)


def _body(function: Any) -> str | None:
    """Return a function's statements, without its signature, docstring and comments."""
    function = inspect.unwrap(function) if callable(function) else None
    code = getattr(inspect.unwrap(getattr(function, "__func__", function)), "__code__", None)
    return None if code is None else _statements(code)


@lru_cache(maxsize=32)
def _statements(code: Any) -> str | None:
    try:
        node = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError) as error:
        logger.debug("The source of %s cannot be read: %r", code.co_name, error)
        return None
    if not isinstance(node, ast.FunctionDef):
        return None
    return "\n".join(map(ast.unparse, node.body[1:] if ast.get_docstring(node) else node.body))
