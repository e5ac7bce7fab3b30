"""Finding the positions of a padded batch that the result depends on. All of it happens on the CPU."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from hf_trainkit._trainer.host_copies import on_host
from hf_trainkit._trainer.labels import IGNORED

# A row that shares less than this with another is faster by itself, under plain causal attention.
_FEWEST_SHARED, _LEAST_SHARED_SHARE = 4, 0.05


class Objective(Enum):
    NEXT_TOKEN = auto()  # each token predicts the label after it
    TOKEN_SCORES = auto()  # the same through TRL's head, which returns a score for each label
    TOKENS = auto()  # each token predicts its own label
    DECODER = auto()  # each token of a decoder does, which has read an encoder's tokens
    ROWS = auto()  # each row predicts one label

    @property
    def is_shifted(self) -> bool:
        return self in (Objective.NEXT_TOKEN, Objective.TOKEN_SCORES)

    @property
    def keeps_outputs(self) -> bool:
        """Return whether all that the model returns is as on the padded path, so that anyone may read it."""
        return self in (Objective.ROWS, Objective.TOKEN_SCORES)


class Padding(Enum):
    """A model may ignore one kind of padding and not another, so each is checked."""

    RIGHT = "right padding"
    LEFT = "left padding"  # or a mask with holes
    READ = "padding that the loss reads"  # as when it predicts a left-padded row's first token


class Positions(NamedTuple):
    """Three flags for each position of a batch, and the labels that the predicting ones have.

    tokens      <|user|> Hi <EOL> <|assistant|> Hello <EOL> pad
    real           x     x    x         x         x     x
    needed         x     x    x         x         x
    predicting                          x         x

    With an encoder, `real` is of its tokens, and the other two are of the decoder's.
    """

    real: torch.Tensor
    needed: torch.Tensor
    predicting: torch.Tensor
    targets: torch.Tensor
    padding: Padding


def find_positions(objective: Objective, inputs: Mapping[str, Any], pad_id: int | None) -> Positions:
    ids, given = inputs["input_ids"], inputs.get("attention_mask")
    mask = torch.ones(ids.shape, dtype=torch.bool) if given is None else on_host(given).bool()
    if objective is Objective.ROWS:
        predicting, targets = _pooled(on_host(ids), pad_id), torch.empty(0, dtype=torch.long)
    else:
        labels = on_host(inputs["labels"])
        labels = functional.pad(labels[:, 1:], (0, 1), value=IGNORED) if objective.is_shifted else labels
        predicting = labels != IGNORED
        targets = labels[predicting]
    # A decoder looks only backwards, so nothing after a row's last prediction matters.
    comes_first = predicting.flip(1).cumsum(1).flip(1) > 0
    if objective is Objective.DECODER:
        real, needed = mask, comes_first
    else:
        real = mask | predicting
        needed = real & comes_first if objective.is_shifted else real
    if not real.equal(mask):
        padding = Padding.READ
    else:
        padding = Padding.LEFT if (mask[:, 1:] > mask[:, :-1]).any() else Padding.RIGHT
    return Positions(real, needed, predicting, targets, padding)


def _pooled(input_ids: torch.Tensor, pad_id: int | None) -> torch.Tensor:
    """An encoder classifies a row by its first token, and a decoder by the last that is not the pad id."""
    columns = torch.arange(input_ids.shape[1])
    last = (columns * (input_ids != (-1 if pad_id is None else pad_id))).amax(1, keepdim=True)
    return (columns == 0) | (columns == last)


def find_owners(inputs: Mapping[str, Any], needed: torch.Tensor) -> torch.Tensor | None:
    """Return the row that computes each position for all rows that begin alike, or None if none do.

    row 0   Hi there <EOL> Hello  <EOL>        0 0 0 0 0
    row 1   Hi there <EOL> Hey    you   <EOL>  0 0 0 1 1 1
    """
    names = ("input_ids", "attention_mask", "position_ids", "token_type_ids")
    given = [on_host(inputs[name]).expand_as(needed) for name in names if inputs.get(name) is not None]
    cells = torch.stack([part.long() for part in (*given, needed)], -1)
    # In any lexical order, a row has its longest common beginning with a neighbour.
    order = torch.tensor(sorted(range(len(cells)), key=[row.tobytes() for row in cells.numpy()].__getitem__))
    cells, needed = cells[order], needed[order]
    is_shared = functional.pad((cells[1:] == cells[:-1]).all(-1).cummin(1).values, (0, 0, 1, 0))
    least = (_LEAST_SHARED_SHARE * needed.sum(1)).clamp(min=_FEWEST_SHARED)
    is_shared &= ((is_shared & needed).sum(1) >= least)[:, None]
    if not is_shared.any():
        return None
    first = torch.arange(len(cells))[:, None].where(~is_shared, 0).cummax(0).values
    return order[first][order.argsort()]
