"""What the guard raises."""

from hf_trainkit._errors import InputError


class SequenceLengthError(InputError):
    """The data does not fit the model: a row is too long, or an id or a label is out of range."""

    # Tracebacks then show the name to import.
    __module__ = "hf_trainkit"
