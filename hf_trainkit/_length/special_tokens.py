"""Which tokens of a sequence its tokenizer would keep.

[CLS] first text [SEP] second text [SEP]
opening          middle            closing
"""

from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import torch

from hf_trainkit._log import note_swallowed
from hf_trainkit._trainer.aside import preserved_random_state


@dataclass(frozen=True)
class Frame:
    opening: int = 0
    middle: tuple[int, ...] = ()
    closing: int = 0
    second_has_own_type: bool = False


@dataclass(frozen=True)
class SpecialTokens:
    """The defaults stand for no tokenizer: the end is cut off."""

    single: Frame = Frame()
    pair: Frame | None = None
    special_ids: frozenset[int] = frozenset()
    pad_id: int | None = None
    cuts_left: bool = False
    odd_token_to_first: bool = False

    def keep(self, ids: np.ndarray, limit: int, types: np.ndarray | None, may_be_pair: bool) -> np.ndarray:
        """Return the indices of the `limit` tokens that stay, or of more if special tokens leave no room."""
        everything = np.arange(len(ids))
        pair = self.pair if may_be_pair else None
        if pair and (cut := self._keep_of_pair(ids, limit, types, pair)) is not None:
            return cut
        start, stop = self.text_span(ids)
        room = limit - start - (len(ids) - stop)
        return np.concatenate(
            [everything[:start], self._shorten(everything[start:stop], room), everything[stop:]]
        )

    def text_span(self, ids: np.ndarray, frame: Frame | None = None) -> tuple[int, int]:
        """Return where the opening special tokens end, and where the closing ones start."""
        frame = frame or self.single
        start = self._special_run(ids[: frame.opening])
        # At least one, for the end token that users add where the tokenizer adds none.
        return start, len(ids) - self._special_run(ids[start:][::-1][: max(frame.closing, 1)])

    def _special_run(self, ids: np.ndarray) -> int:
        return next((i for i, token in enumerate(ids.tolist()) if token not in self.special_ids), len(ids))

    def _keep_of_pair(
        self, ids: np.ndarray, limit: int, types: np.ndarray | None, pair: Frame
    ) -> np.ndarray | None:
        start, stop = self.text_span(ids, pair)
        width = len(pair.middle)
        if stop - start < width:
            return None
        matches = np.ones(stop - start - width + 1, bool)
        for shift, token in enumerate(pair.middle):
            matches &= ids[start + shift :][: len(matches)] == token
        places = start + np.flatnonzero(matches)
        if types is not None and pair.second_has_own_type:
            # The text may spell a separator out, but the types change only at the real one.
            changes = start + 1 + np.flatnonzero(np.diff(types[start:]))[:1]
            if not len(changes):
                return None
            places = places[(places <= changes[0]) & (changes[0] <= places + width)][-1:]
        if len(places) != 1:
            return None
        everything, middle = np.arange(len(ids)), int(places[0])
        first, second = everything[start:middle], everything[middle + width : stop]
        special = len(ids) - len(first) - len(second)
        first_room, second_room = self._share(len(first), len(second), limit - special)
        return np.concatenate(
            [
                everything[:start],
                self._shorten(first, first_room),
                everything[middle : middle + width],
                self._shorten(second, second_room),
                everything[stop:],
            ]
        )

    def _share(self, first: int, second: int, room: int) -> tuple[int, int]:
        """The longer text loses tokens until they are level, and then both do."""
        if 2 * min(first, second) <= room:
            return (first, room - first) if first <= second else (room - second, second)
        half = room // 2
        return (room - half, half) if self.odd_token_to_first or first > second else (half, room - half)

    def _shorten(self, indices: np.ndarray, room: int) -> np.ndarray:
        room = min(max(room, 0), len(indices))
        return indices[len(indices) - room :] if self.cuts_left else indices[:room]


def read_special_tokens(tokenizer: Any) -> SpecialTokens:
    """Learn where they stand from how the tokenizer encodes two short texts."""
    if tokenizer is None:
        return SpecialTokens()
    with preserved_random_state(torch.device("cpu")):
        single, added = _frame(tokenizer, "a")
        pair, added_to_pair = _frame(tokenizer, "a", "a")
    special_ids = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id, tokenizer.mask_token_id}
    # GPT-2's end token is its unknown token as well.
    special_ids |= added | added_to_pair | {tokenizer.eos_token_id}
    return SpecialTokens(
        single=single or Frame(opening=1),
        pair=pair if pair and (pair.middle or pair.second_has_own_type) else None,
        special_ids=frozenset(special_ids - {None}),
        pad_id=None if tokenizer.pad_token_id == tokenizer.eos_token_id else tokenizer.pad_token_id,
        cuts_left=tokenizer.truncation_side == "left",
        odd_token_to_first=not tokenizer.is_fast,
    )


def _encoded(tokenizer: Any, texts: tuple[str, ...]) -> tuple[list[int], ...]:
    """Return the ids, which of them the tokenizer added, and their types."""
    if not tokenizer.is_fast:
        encoded = tokenizer(*texts, return_special_tokens_mask=True, return_token_type_ids=True)
        return encoded["input_ids"], encoded["special_tokens_mask"], encoded["token_type_ids"]
    # Calling the tokenizer would reset its backend's padding and truncation, which are saved with it.
    encoded = tokenizer.backend_tokenizer.encode(*texts)
    parts = encoded.ids, encoded.special_tokens_mask, encoded.type_ids
    return tuple(list(compress(part, encoded.attention_mask)) for part in parts)


def _frame(tokenizer: Any, *texts: str) -> tuple[Frame | None, set[int]]:
    try:
        ids, added, types = _encoded(tokenizer, texts)
        text = [index for index, is_added in enumerate(added) if not is_added]
        start, stop = text[0], text[-1] + 1
    except Exception as error:  # Tokenizers for tables and pages take more than text.
        note_swallowed(error)
        return None, set()
    middle = tuple(ids[index] for index in range(start, stop) if added[index])
    frame = Frame(start, middle, len(ids) - stop, types[start] != types[stop - 1])
    return frame, {token for token, is_added in zip(ids, added, strict=True) if is_added}
