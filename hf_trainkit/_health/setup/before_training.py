"""Checking the set-up of a Trainer that is not training, without a trace."""

from transformers import Trainer

from hf_trainkit._data.batches import is_shuffled, side_batches
from hf_trainkit._data.snapshot import CannotUndo
from hf_trainkit._health.catalog import SETUP_CHECKS
from hf_trainkit._health.check import Tally
from hf_trainkit._health.finding import Finding
from hf_trainkit._health.probes.base import LiveRun
from hf_trainkit._health.probes.overlap import EvalInTrain
from hf_trainkit._health.setup.gather import add_batch, gather, wants_classes, wants_rows
from hf_trainkit._log import get_logger
from hf_trainkit._text import printable

logger = get_logger(__name__)

_MOST_ROWS = 1024


def examine_setup(trainer: Trainer, tally: Tally) -> list[Finding]:
    shuffled = is_shuffled(trainer)
    setup, why_no_rows = None, "there are no training rows"
    try:
        with side_batches(trainer, _MOST_ROWS) as batches:
            for batch in batches:
                setup = setup or gather(trainer, batch, is_shuffled=shuffled)
                add_batch(setup, batch)
                if not (wants_rows(setup) or (wants_classes(setup) and not shuffled)):
                    break
    except CannotUndo as error:
        why_no_rows = f"the rows are read only in training, because {error}"
    except Exception as error:  # A subclass may load its batches in a way of its own.
        why_no_rows = f"no batch could be made on the side ({error!r})"
        logger.warning("diagnose does not check the training rows: %s.", printable(why_no_rows))
    if setup is None:
        setup = gather(trainer, None, is_shuffled=shuffled)
        setup.why_no_rows = why_no_rows
    findings = [tally.apply(check, setup, 0) for check in SETUP_CHECKS]
    if trainer.train_dataset is not None:
        tally.ran(EvalInTrain.code)
        findings.append(EvalInTrain(LiveRun(trainer, tally, quiet=True)).begin())
    return list(filter(None, findings))
