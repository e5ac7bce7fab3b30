"""Counting a batch's real tokens where they are, without waiting for the device."""

from collections.abc import Mapping
from typing import Any

import torch


class TokenCounter:
    """`pad_id` tells the padding in batches that have no attention mask."""

    def __init__(self, pad_id: int | None) -> None:
        self._pad_id = pad_id
        self._real: torch.Tensor | int = 0
        self._all = 0
        self.widths: set[int] = set()

    def add(self, batch: Any) -> None:
        # Pairs and preferences come as chosen_input_ids, sentence_0_input_ids and the like.
        for key, ids in batch.items() if isinstance(batch, Mapping) else ():
            if not (str(key).endswith("input_ids") and isinstance(ids, torch.Tensor) and ids.ndim > 1):
                continue
            mask = batch.get(key.removesuffix("input_ids") + "attention_mask")
            if isinstance(mask, torch.Tensor) and mask.shape == ids.shape:
                self._real = self._real + mask.count_nonzero()
            elif key == "decoder_input_ids" or self._pad_id is None:
                # A decoder's padding shows in the labels, since its start token may be the pad token.
                labels = batch.get("labels") if key == "decoder_input_ids" else None
                self._real = self._real + (ids.numel() if labels is None else (labels >= 0).count_nonzero())
            else:
                self._real = self._real + (ids != self._pad_id).count_nonzero()
            self._all += ids.numel()
            self.widths.add(ids.shape[-1])

    def read(self) -> tuple[int, int]:
        """Return the real tokens and all tokens, and start afresh. This waits for the device."""
        counts = int(self._real), self._all
        self._real, self._all = 0, 0
        return counts
