"""What reading raises."""

from hf_trainkit._text import printable


class ChatFormatError(ValueError):
    """Chat files cannot be read as they are. The message names the file, the place and the fix."""

    def __init__(self, message: str) -> None:
        # It quotes names from the files, and a traceback prints it to the terminal.
        super().__init__(printable(message))


class LimitError(ChatFormatError):
    """An archive or file is past a stated limit, which stops the read wherever the file lies."""
