"""The scalars that a model returns beside its loss, and their means over many batches."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

_TRAINERS_OWN = {"loss", "epoch", "step", "grad_norm", "learning_rate", "runtime", "total_flos"}
_DEEPEST = 3
_FOLD_EVERY = 64  # batches


def scalar_terms(outputs: Any, loss: torch.Tensor) -> dict[str, torch.Tensor]:
    """Name each term by its own key, or by its path (`loss_dict/ce`) where that key is taken."""
    found = {path: term for path, term in _walk(outputs, (), loss) if path != ("loss",)}
    uses = Counter(path[-1] for path in found)
    return {
        "/".join(path) if uses[path[-1]] > 1 or path[-1] in _TRAINERS_OWN else path[-1]: term
        for path, term in found.items()
    }


def _walk(
    value: Any, path: tuple[str, ...], loss: torch.Tensor
) -> Iterator[tuple[tuple[str, ...], torch.Tensor]]:
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping) and len(path) < _DEEPEST:
        for key, inner in value.items():
            yield from _walk(inner, (*path, str(key)), loss)
    elif path and isinstance(value, float):
        yield path, torch.tensor(value)
    elif path and isinstance(value, torch.Tensor) and value.is_floating_point():
        # DataParallel returns a value for each device. Only the name tells that from one score for each row.
        is_like_loss = value.ndim == 1 and len(value) == loss.numel() and "loss" in "".join(path).lower()
        if value.ndim == 0 or is_like_loss:
            yield path, value


class Sums(NamedTuple):
    weighted: float
    weight: float
    plain: float


class TermTotals:
    """Adds up terms on their own device. Only `read` waits for it."""

    def __init__(self, skips_non_finite: bool) -> None:
        self._skips_non_finite = skips_non_finite
        self._waiting: dict[tuple[str, float], list[torch.Tensor]] = {}
        self._sums: dict[str, torch.Tensor] = {}

    def add(self, name: str, term: torch.Tensor, weight: float) -> None:
        waiting = self._waiting.setdefault((name, weight), [])
        waiting.append(term)
        if len(waiting) >= _FOLD_EVERY:
            self._fold()

    def read(self) -> dict[str, Sums]:
        """Return the totals and start afresh."""
        self._fold()
        sums, self._sums = self._sums, {}
        return {name: Sums(*totals.tolist()) for name, totals in sums.items()}

    def _fold(self) -> None:
        for (name, weight), terms in self._waiting.items():
            device = terms[0].device
            values = torch.stack([term.to(device, non_blocking=term.is_cpu) for term in terms])
            kept = values.isfinite() if self._skips_non_finite else torch.ones_like(values, dtype=torch.bool)
            total = values.where(kept, 0).sum()
            sums = torch.stack([total * weight, kept.sum() * float(weight), total])
            self._sums[name] = sums + self._sums[name].to(device) if name in self._sums else sums
        self._waiting = {}
