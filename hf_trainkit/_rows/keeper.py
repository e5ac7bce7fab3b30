"""What the main rank does with every rank's rows: it saves them, and shows the worst."""

import re
import shutil
import uuid
from collections import Counter
from pathlib import Path
from time import perf_counter

from transformers import Trainer
from transformers.trainer_utils import has_length

from hf_trainkit._errors import InputError
from hf_trainkit._history.confusion import Confusion, stored_confusions
from hf_trainkit._history.points import TRAIN
from hf_trainkit._log import get_logger
from hf_trainkit._rows.accounts import RowKind
from hf_trainkit._rows.excerpts import Excerpt, Key, decoded, keep_worst
from hf_trainkit._rows.ledger import OWNER, About, Ledger, joined, ledgers_in
from hf_trainkit._rows.ranking import ranked
from hf_trainkit._rows.row_losses import Share
from hf_trainkit._rows.suspects import CAUTION, MOST_SHOWN, suspects_table, text_key
from hf_trainkit._sinks.folders import folder_name
from hf_trainkit._sinks.private_page import PAGE_FILE, Table, write_section
from hf_trainkit._sinks.trackers import Trackers
from hf_trainkit._trainer.loaders import tokenizer_of
from hf_trainkit._trainer.model import config_value, inner_model
from hf_trainkit._trainer.stored import stored_state

logger = get_logger(__name__)

_LARGEST_SHARE = 0.003  # of the run's time that saving and ranking may take between checkpoints
_QUICK, _SHORTEST_PAUSE = 0.5, 30.0  # seconds
_MOST_NAMED = 5


class RowKeeper:
    """Any method may raise, as when the disk is full."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._page = folder, folder.parent / PAGE_FILE
        self._training: _Split | None = None
        self._tables: dict[str, Table] = {}
        self._next_showing = self._last_cost = 0.0

    def begin_training(self, trainer: Trainer) -> None:
        """A fresh run replaces an earlier one's record, and a resumed one goes on from its checkpoint."""
        stored, step = stored_state(trainer.state, OWNER), trainer.state.global_step
        size = len(trainer.train_dataset) if has_length(trainer.train_dataset) else None
        if stored.setdefault("size", size) != size:  # as when the user has dropped the suspects
            logger.info("The training set has changed its size, so its rows have other numbers now.")
            stored.update(size=size, id=uuid.uuid4().hex[:12])
        self._training = split = _Split(self, TRAIN, stored.setdefault("id", uuid.uuid4().hex[:12]))
        try:
            earlier = split.ledger.about() if step and split.ledger.folder.is_dir() else None
            is_continued = earlier is not None and earlier.run == split.about.run
            split.ledger.begin(step if is_continued else 0)
        except InputError as error:
            logger.warning("RowLossCallback begins its record afresh. %s", error)
            earlier, is_continued = None, False
            split.ledger.begin(0)
        if earlier and is_continued:
            split.about.texts, split.about.classes = earlier.texts, earlier.classes
        elif step:
            logger.info("RowLossCallback has no record up to step %s here, and begins after it.", f"{step:,}")
        # What this Trainer has evaluated before its first step is of this run too.
        own = {folder_name(name) for name in (TRAIN, *self._tables)}
        for other in () if is_continued else ledgers_in(self.folder):
            if other.folder.name not in own:
                shutil.rmtree(other.folder)
        self._tables.pop(TRAIN, None)
        split.ledger.write_about(split.about)
        self._next_showing = perf_counter() + _SHORTEST_PAUSE

    def add_training(self, trainer: Trainer, shares: list[Share]) -> None:
        if split := self._training:
            split.add(shares)
            if split.about.obstacle or perf_counter() >= self._next_showing:
                self._show_training(trainer, split)

    def save_training(self, trainer: Trainer) -> None:
        """A checkpoint gets every row. Ranking takes longer the more there are, so that is rationed."""
        if split := self._training:
            split.ledger.save()
            if self._last_cost < _QUICK:
                self._show_training(trainer, split)

    def end_training(self, trainer: Trainer, shares: list[Share]) -> None:
        split, self._training = self._training, None
        if split is None:
            return
        split.add(shares)
        self._show_training(trainer, split)

    def name_suspects(self, trainer: Trainer) -> None:
        if rows := ", ".join(map(str, stored_state(trainer.state, OWNER).get("suspects", ()))):
            logger.info("The most suspect training rows are %s. Read them in %s", rows, self._page)

    def add_evaluation(self, trainer: Trainer, name: str, shares: list[Share]) -> None:
        stored = stored_state(trainer.state, OWNER)
        if not any(share.visits or share.obstacle for share in shares):  # as with no labels
            return
        split = _Split(self, name, stored.get("id", ""))
        split.ledger.begin(0)
        split.add(shares)
        table = split.table(trainer)
        answers = sum((share.confusion for share in shares), Counter[tuple[int, int]]())
        if answers and not split.about.obstacle:
            unit, step = "tokens" if split.kind is RowKind.TAGS else "rows", trainer.state.global_step
            matrix = Confusion.of(name, step, unit, answers, split.about.classes)
            matrices = {each.split: each for each in (*stored_confusions(stored), matrix)}
            stored["confusion"] = [each._asdict() for each in matrices.values()]
            Trackers(trainer).write_table(f"confusion/{name}", matrix.columns, matrix.lines)
        self._write_page(trainer, name, table)

    def _show_training(self, trainer: Trainer, split: "_Split") -> None:
        began = perf_counter()
        self._next_showing = began + _SHORTEST_PAUSE  # in case this fails
        self._write_page(trainer, TRAIN, split.table(trainer))
        lines = self._tables[TRAIN].rows if TRAIN in self._tables else ()
        stored_state(trainer.state, OWNER)["suspects"] = [line[0] for line in lines[:_MOST_NAMED]]
        self._last_cost = perf_counter() - began
        self._next_showing = began + max(self._last_cost / _LARGEST_SHARE, _SHORTEST_PAUSE)

    def _write_page(self, trainer: Trainer, name: str, table: Table | None) -> None:
        self._tables.pop(name, None)
        if table:
            self._tables[name] = table
        elif not self._page.exists():  # Otherwise it would go on showing earlier rows.
            return
        # An earlier process may have trained or evaluated in this folder.
        for ledger in ledgers_in(self.folder):
            if ledger.folder.name not in map(folder_name, self._tables):
                about = ledger.about()
                if len(frame := ranked(ledger, is_training=about.split == TRAIN, most=MOST_SHOWN)):
                    self._tables[about.split] = suspects_table(frame, about)
        tables = [self._tables[each] for each in sorted(self._tables, key=lambda each: (each != TRAIN, each))]
        matrices = stored_confusions(stored_state(trainer.state, OWNER))
        parts: list[str | Table] = [f"{CAUTION} Shaded tokens cost most; point at one for its loss."]
        parts += [*(Table(each.title, each.columns, each.lines) for each in matrices), *tables]
        write_section(self.folder.parent, "rows", "Suspect rows", parts)


class _Split:
    def __init__(self, keeper: RowKeeper, name: str, run_id: str) -> None:
        self.ledger, self.about = Ledger(keeper.folder / folder_name(name)), About(name, run_id)
        self.kind: RowKind | None = None
        self._excerpts: dict[Key, Excerpt] = {}
        self._decoded: dict[Key, Excerpt] = {}  # those whose text is in `about`

    def add(self, shares: list[Share]) -> None:
        self.ledger.add(joined([share.visits for share in shares]))
        for share in shares:
            keep_worst(self._excerpts, share.excerpts)
            self.kind, self.about.obstacle = share.kind or self.kind, self.about.obstacle or share.obstacle

    def table(self, trainer: Trainer) -> Table | None:
        """Save the rows, and the text of the worst."""
        self.ledger.save()
        about, frame = self.about, ranked(self.ledger, is_training=self.about.split == TRAIN, most=MOST_SHOWN)
        if self.kind in (RowKind.CLASSES, RowKind.TAGS, RowKind.VALUES):
            names = config_value(inner_model(trainer), "id2label") or {}
            about.classes = {
                str(k): str(v) for k, v in names.items() if not re.fullmatch(r"LABEL_\d+", str(v))
            }
        keys = list(zip(frame["row"].tolist(), frame.get("mark", frame["row"] * 0).tolist(), strict=True))
        earlier, done, tokenizer = about.texts, self._decoded, tokenizer_of(trainer)
        about.texts, self._decoded = {}, {key: self._excerpts[key] for key in keys if key in self._excerpts}
        for key in keys:
            if (excerpt := self._decoded.get(key)) and excerpt is not done.get(key):
                about.texts[text_key(*key)] = decoded(excerpt, tokenizer, about.classes)
            elif text_key(*key) in earlier:
                about.texts[text_key(*key)] = earlier[text_key(*key)]
        self.ledger.write_about(about)
        return suspects_table(frame, about) if len(frame) else None
