"""Every check and every code. Importing a module of checks is what registers them."""

from collections.abc import Collection

from hf_trainkit._health.check import RULES, SETUP_CHECKS
from hf_trainkit._health.rules import held_out, learning, rewards, scores, spike, training
from hf_trainkit._health.setup import model, order, settings, tokens

__all__ = ["CODES", "GUARD_CODES", "RULES", "SETUP_CHECKS", "is_symptom"]

_MODULES = (tokens, model, settings, order, training, rewards, learning, scores, held_out, spike)
GUARD_CODES = ("too-long", "bad-class-label")
# Probes of the live model and the watchdog find these.
_OTHER_CODES = ("weights-reset", "softmax-twice", "eval-in-train", "stall", *GUARD_CODES)

CODES = tuple(
    sorted({*(check.code for check in SETUP_CHECKS), *(each.code for each in RULES), *_OTHER_CODES})
)


def is_symptom(code: str, found: Collection[str]) -> bool:
    causes = [check.symptom_of for check in SETUP_CHECKS if check.code == code]
    causes += [check.symptom_of for check in RULES if check.code == code]
    return any(cause in found for some in causes for cause in some)
