"""A language model that can see the token it is asked for."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from hf_trainkit._health.finding import Finding
from hf_trainkit._health.probes.base import LiveRun, Probe
from hf_trainkit._health.probes.replay import Replay
from hf_trainkit._health.rules.training import LEAK_FIX, sudden_zero_loss
from hf_trainkit._history.meaning import Meaning, RunKind
from hf_trainkit._history.points import as_number
from hf_trainkit._trainer.events import Batch

# The model is tested once as the loss passes each of these.
_LOW_LOSSES = (1.0, 0.3, 0.05)
_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "labels", "decoder_input_ids")
_ROWS, _TOKENS = 4, 128
_FEWEST_TARGETS = 8
_MOSTLY = 0.9

Tokens = dict[str, torch.Tensor]


class LabelLeak(Probe):
    """An easy task also has a low loss, so a low loss only prompts a test of where the answers come from."""

    code = "label-leak"

    def __init__(self, run: LiveRun) -> None:
        super().__init__(run)
        self._bars = list(_LOW_LOSSES)
        self._logged_loss = float("inf")
        self._floor = _lowest_loss(run)
        self._replay = Replay(run, self.code)
        self._doubtful: tuple[Tokens, float] | None = None

    def wants_batch(self) -> bool:
        return bool(self._bars) and (self.run.probing or self._logged_loss < self._bars[0])

    def see_training_log(self, logs: Mapping[str, Any]) -> Finding | None:
        self._logged_loss = (as_number(logs["loss"]) or math.inf) - self._floor
        if self.run.step > 1000 or self._logged_loss >= _LOW_LOSSES[-1] or not self._generates():
            return None
        if (
            Meaning(self.run.history).kind in (RunKind.REINFORCEMENT, RunKind.PREFERENCE)
            or self._replay.is_possible()
        ):
            return None
        problem = sudden_zero_loss(self.run.history, self._floor)
        return self.found(problem.evidence, problem.fix) if problem else None

    def see_batch(self, batch: Batch) -> None:
        tokens = self._excerpt(batch.inputs)
        if tokens is None:
            self._bars = []
            return
        loss = min(self._logged_loss, self._whole_loss(batch) - self._floor)
        if loss < self._bars[0]:
            self._bars = [bar for bar in self._bars if bar <= loss]
            self._doubtful = (tokens, loss) if self._replay.is_possible() else None

    def after_update(self) -> Finding | None:
        if self._doubtful is None:
            return None
        (tokens, loss), self._doubtful = self._doubtful, None
        route = self._route(tokens)
        return (
            self.found(f"The loss is already {loss + self._floor:.2g}, and {route}", LEAK_FIX)
            if route
            else None
        )

    def _whole_loss(self, batch: Batch) -> float:
        # Under accumulation a batch's loss may be its share of the step's.
        return batch.loss.detach().float().mean().item() * self.run.args.gradient_accumulation_steps

    def _generates(self) -> bool:
        return getattr(self.run.model, "can_generate", bool)()

    def _has_encoder(self) -> bool:
        return getattr(getattr(self.run.model, "config", None), "is_encoder_decoder", False)

    def _excerpt(self, inputs: dict[str, Any]) -> Tokens | None:
        """Return a few rows' worth of tokens, or None if this is no text-only language model."""
        tokens = {name: inputs[name] for name in _PER_TOKEN if isinstance(inputs.get(name), torch.Tensor)}
        if not {"input_ids", "labels"} <= tokens.keys() or any(part.ndim != 2 for part in tokens.values()):
            return None
        if (
            any(name.endswith(("_values", "_features")) for name in inputs)
            or tokens["labels"].is_floating_point()
        ):
            return None
        if not self._has_encoder() and tokens["labels"].shape != tokens["input_ids"].shape:
            return None
        first_target = 0 if self._has_encoder() else int((tokens["labels"][0] >= 0).int().argmax())
        start = max(first_target - _TOKENS // 4, 0)
        rows = _ROWS if tokens["labels"].shape[1] <= _TOKENS // 2 else 1
        return {name: part[:rows, start : start + _TOKENS].contiguous() for name, part in tokens.items()}

    def _route(self, tokens: Tokens) -> str | None:
        ids, labels = tokens["input_ids"], tokens["labels"]
        shown = tokens.get("decoder_input_ids") if self._has_encoder() else ids
        if self._has_encoder() and _share_equal(ids, labels) >= _MOSTLY:
            return f"{_share_equal(ids, labels):.0%} of the labels are the source's own tokens, in place."
        if shown is None or max(_share_equal(shown, _shifted(labels, by)) for by in (-1, 0, 1)) < _MOSTLY:
            return None
        predicted = self._predict(tokens)
        if predicted is None:
            return None
        # Models differ in whether they shift the labels, so go by what this one has learnt to predict.
        targets = max((labels, _shifted(labels, 1)), key=lambda option: _share_equal(predicted, option))
        if (right := _share_equal(predicted, targets)) < 0.7:
            return None
        if (copied := _share_equal(shown, targets)) >= _MOSTLY:
            return (
                f"at {copied:.0%} of the positions the target is the very token that the model is given "
                f"there. It copies {right:.0%} of them."
            )
        return None if self._has_encoder() else self._look_ahead(tokens, predicted, targets)

    def _look_ahead(self, tokens: Tokens, predicted: torch.Tensor, targets: torch.Tensor) -> str | None:
        """Swap the token after a position. A causal model's prediction there cannot follow it."""
        ids = tokens["input_ids"]
        if _share_equal(_shifted(ids, 1), targets) < _MOSTLY:
            return None
        places = (
            ((predicted == targets) & (_shifted(ids, 1) == targets)).any(dim=0).nonzero().flatten().tolist()
        )
        pool = targets[targets >= 0].unique()
        followed = tried = 0
        for place in places[:: max(len(places) // 4, 1)][:4]:
            other = pool[(torch.searchsorted(pool, ids[:, place + 1].contiguous()) + 1) % len(pool)]
            swapped = {name: part.clone() for name, part in tokens.items()}
            swapped["input_ids"][:, place + 1] = other
            again = self._predict(swapped)
            counts = (predicted[:, place] == targets[:, place]) & (other != targets[:, place])
            tried += int(counts.sum())
            followed += 0 if again is None else int((counts & (again[:, place] == other)).sum())
            if not followed:
                return None
        if followed < max(2, tried / 2):
            return None
        return (
            f"the model reads ahead: its prediction followed {followed} of {tried} swaps of the next token."
        )

    def _predict(self, tokens: Tokens) -> torch.Tensor | None:
        logits = self._replay(tokens)
        return (
            logits.argmax(dim=-1)
            if logits is not None and logits.shape[:-1] == tokens["labels"].shape
            else None
        )


def _lowest_loss(run: LiveRun) -> float:
    """Return the loss of a model that knows every answer, which label smoothing raises above 0."""
    smoothing = run.args.label_smoothing_factor
    size = getattr(getattr(run.model, "config", None), "vocab_size", None)
    if not smoothing or not isinstance(size, int):
        return 0.0
    other = smoothing / size
    right = 1 - smoothing + other
    return -right * math.log(right) - (size - 1) * other * math.log(other)


def _shifted(tokens: torch.Tensor, by: int) -> torch.Tensor:
    """Return, at each position, the token `by` places further on."""
    return torch.nn.functional.pad(tokens, (-by, by), value=-100)


def _share_equal(tokens: torch.Tensor, targets: torch.Tensor) -> float:
    """Leave out repeats: in a run of padding, the token before, at and after a position are all alike."""
    if tokens.shape != targets.shape:
        return 0.0
    counts = (targets >= 0) & (tokens >= 0) & (targets != _shifted(targets, -1))
    return float((tokens == targets)[counts].float().mean()) if counts.sum() >= _FEWEST_TARGETS else 0.0
