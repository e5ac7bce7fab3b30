"""Finding the tokens of a padded batch that the loss depends on. All of it happens on the CPU."""

from enum import Enum, auto
from typing import NamedTuple

import torch
from torch.nn import functional

from hf_trainkit._trainer.labels import IGNORED


class Task(Enum):
    NEXT_TOKEN = auto()  # each token predicts the label after it
    TOKENS = auto()  # each token predicts its own label
    ROWS = auto()  # each row predicts one label


class Padding(Enum):
    """A model may ignore one kind of padding and not another, so each is probed."""

    RIGHT = "right padding"
    LEFT = "left padding"  # or a mask with holes
    READ = "padding that the loss reads"  # as when it predicts a left-padded row's first token


class Tokens(NamedTuple):
    """Three flags for each position of a batch, and the labels that the predicting ones have.

    tokens      <|user|> Hi <EOL> <|assistant|> Hello <EOL> pad
    real           x     x    x         x         x     x
    needed         x     x    x         x         x
    predicting                          x         x
    """

    real: torch.Tensor
    needed: torch.Tensor
    predicting: torch.Tensor
    targets: torch.Tensor
    padding: Padding


def find_tokens(
    task: Task, input_ids: torch.Tensor, mask: torch.Tensor, labels: torch.Tensor | None, pad_id: int | None
) -> Tokens:
    mask = mask.bool()
    if task is Task.ROWS or labels is None:
        predicting, targets = _pooled(input_ids, pad_id), input_ids.new_empty(0)
    else:
        if task is Task.NEXT_TOKEN:
            labels = functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
        predicting = labels != IGNORED
        targets = labels[predicting]
    needed = real = mask | predicting
    if task is Task.NEXT_TOKEN:
        # Attention looks only backwards, so nothing after a row's last prediction matters.
        needed = real & (predicting.flip(1).cumsum(1).flip(1) > 0)
    if not real.equal(mask):
        padding = Padding.READ
    else:
        padding = Padding.LEFT if (mask[:, 1:] > mask[:, :-1]).any() else Padding.RIGHT
    return Tokens(real, needed, predicting, targets, padding)


def _pooled(input_ids: torch.Tensor, pad_id: int | None) -> torch.Tensor:
    """An encoder classifies a row by its first token, and a decoder by the last that is not the pad id."""
    columns = torch.arange(input_ids.shape[1])
    last = (columns * (input_ids != (-1 if pad_id is None else pad_id))).amax(1, keepdim=True)
    return (columns == 0) | (columns == last)
