"""Finding the tokens of a padded batch that the loss depends on."""

from typing import NamedTuple

import torch

from hf_trainkit._trainer.labels import IGNORED


class NeededTokens(NamedTuple):
    """A batch as one flat run of tokens.

    tokens    <|user|> Hi <EOL> <|assistant|> Hello <EOL> pad
    needed       x     x    x         x         x
    predicts                        Hello     <EOL>
    """

    rows: torch.Tensor  # each needed token's row in the batch
    positions: torch.Tensor  # and its position in that row
    lengths: list[int]  # how many each row has
    predicting: torch.Tensor  # which needed tokens have a label to predict
    targets: torch.Tensor  # and those labels


def needed_tokens(labels: torch.Tensor) -> NeededTokens:
    following = labels[:, 1:]
    # Attention looks only backwards, so nothing after a row's last prediction matters.
    is_needed = (following != IGNORED).flip(1).cumsum(1).flip(1) > 0
    rows, positions = is_needed.nonzero(as_tuple=True)
    targets = following[rows, positions]
    (predicting,) = (targets != IGNORED).nonzero(as_tuple=True)
    return NeededTokens(rows, positions, is_needed.sum(1).tolist(), predicting, targets[predicting])
