"""The output folder: what may be resumed, and what may be replaced."""

import argparse
import json
import os
import shlex
import shutil
from pathlib import Path
from typing import Any

from transformers import TrainerState, TrainingArguments

from hf_trainkit._health.record import RECORD_FILE
from hf_trainkit._history.run import STATE_FILE, checkpoint_step
from hf_trainkit._trainer.stored import stored_state

OWNER = "finetune"
CURVES_FILE = "curves.png"

_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*", "adapter_model.*")
# Left behind by an older bot, these would be loaded together with the new one.
_COMPANIONS = (
    "adapter_config.json",
    "added_tokens.json",
    "chat_template.*",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
)
_OWN_SETTINGS = ("lora", "lora_rank", "train_on", "validation_share")
_TRAINING_SETTINGS = (
    "num_train_epochs",
    "max_steps",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "learning_rate",
    "lr_scheduler_type",
    "lr_scheduler_kwargs",
    "warmup_steps",
    "warmup_ratio",
    "optim",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "max_grad_norm",
    "label_smoothing_factor",
    "neftune_noise_alpha",
    "seed",
    "data_seed",
)
_WAYS_OUT = "choose another --output_dir, or add --overwrite_output_dir"


class FinishedBotError(FileExistsError):
    pass


def run_settings(
    options: argparse.Namespace, args: TrainingArguments, max_length: int, digest: str
) -> dict[str, Any]:
    """Return what must stay the same for a resumed run to be one run."""
    flags = {name: getattr(options, name) for name in _OWN_SETTINGS}
    flags |= {name: getattr(args, name, None) for name in _TRAINING_SETTINGS}
    model = os.path.realpath(options.model) if os.path.isdir(options.model) else options.model
    flags |= {"model": model, "max_length": max_length}
    settings = {f"--{name}": value for name, value in flags.items()}
    devices = args.world_size * max(args.n_gpu, 1)
    return json.loads(json.dumps({"data": digest, "the number of devices": devices} | settings))


class OutputFolder:
    def __init__(self, options: argparse.Namespace) -> None:
        self.path = Path(options.output_dir).expanduser()
        self._may_overwrite: bool = options.overwrite_output_dir
        self._asked_checkpoint: str | None = getattr(options, "resume_from_checkpoint", None)
        self._model = Path(options.model)

    def check(self) -> None:
        """Refuse what can be refused before the data is read."""
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"--output_dir {self.path} is a file. Name a folder.")
        unfinished = self._unfinished_checkpoint() and not _notes(self.path).get("finished")
        if self._has_bot() and not (unfinished or self._may_overwrite):
            raise FinishedBotError(
                f"{self.path} already holds a finished model. Talk to it with "
                f"`hf-trainkit chat {shlex.quote(str(self.path))}`. To train again, {_WAYS_OUT}."
            )

    def begin(self, settings: dict[str, Any]) -> str | None:
        """Return the checkpoint to resume from. Without one, clear away the last run, but not its bot."""
        checkpoint = self._unfinished_checkpoint()
        changes = _changes(_notes(checkpoint)["settings"], settings) if checkpoint else ""
        if checkpoint and changes:
            if self._asked_checkpoint or not self._may_overwrite:
                raise ValueError(
                    f"{checkpoint} belongs to a different run: {changes}. "
                    f"To resume it, repeat its command. To start anew, {_WAYS_OUT}."
                )
            checkpoint = None
        if checkpoint is None:
            self._remove_checkpoints()
            (self.path / RECORD_FILE).unlink(missing_ok=True)
        self.path.mkdir(parents=True, exist_ok=True)
        for name in (STATE_FILE, CURVES_FILE):
            (self.path / name).unlink(missing_ok=True)
        shutil.rmtree(self.staging, ignore_errors=True)
        return str(checkpoint) if checkpoint else None

    @property
    def staging(self) -> Path:
        """The new bot is written here, so that an older one is lost only to a whole new one."""
        return self.path / ".saving"

    def put_bot_in_place(self) -> None:
        new = {file.name for file in self.staging.iterdir()}
        patterns = (*_WEIGHTS, *_COMPANIONS) if self._has_bot() else ()
        for name in new:
            os.replace(self.staging / name, self.path / name)
        for pattern in patterns:
            for file in self.path.glob(pattern):
                if file.name not in new:
                    file.unlink()
        self.staging.rmdir()

    def _has_bot(self) -> bool:
        return any(any(self.path.glob(pattern)) for pattern in _WEIGHTS)

    def _checkpoints(self) -> list[Path]:
        steps = {
            path: step for path in self.path.glob("*") if (step := checkpoint_step(path.name)) is not None
        }
        return sorted(steps, key=steps.__getitem__, reverse=True)

    def _unfinished_checkpoint(self) -> Path | None:
        if self._asked_checkpoint and self._asked_checkpoint.lower() != "true":
            asked = Path(self._asked_checkpoint).expanduser()
            if not _notes(asked) or asked.resolve().parent != self.path.resolve():
                raise ValueError(
                    f"{asked} is not a checkpoint that this command saved in {self.path}. Leave out "
                    "--resume_from_checkpoint to resume the newest, or give it as --model to start from it."
                )
            return asked
        if _notes(self.path).get("finished"):
            return None
        # Trainer writes the state last, so a checkpoint without one was cut off.
        return next((path for path in self._checkpoints() if _notes(path)), None)

    def _remove_checkpoints(self) -> None:
        checkpoints = self._checkpoints()
        if not self._may_overwrite and any((path / STATE_FILE).exists() for path in checkpoints):
            raise FileExistsError(f"{self.path} holds the checkpoints of another run. Please {_WAYS_OUT}.")
        if self._model.resolve() in map(Path.resolve, checkpoints):
            raise ValueError(
                f"Starting anew would delete --model {self._model}. Choose another --output_dir."
            )
        for path in checkpoints:
            shutil.rmtree(path)


def _notes(folder: Path) -> dict[str, Any]:
    """Return what this command stored in a folder's trainer state, if it has a readable one."""
    try:
        return stored_state(TrainerState.load_from_json(str(folder / STATE_FILE)), OWNER)
    except (OSError, ValueError, TypeError):
        return {}


def _changes(old: dict[str, Any], new: dict[str, Any]) -> str:
    changed = [name for name in new if name in old and old[name] != new[name]]
    if "data" in changed:
        return "it was trained on other dialogues"
    if len(changed) > 1 and "--warmup_steps" in changed:
        changed.remove("--warmup_steps")  # Its default follows the others.
    return "; ".join(f"{name} was {old[name]} and is now {new[name]}" for name in changed)
