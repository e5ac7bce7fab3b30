"""What reading raises."""


class ChatFormatError(ValueError):
    """Chat files cannot be read as they are. The message names the file, the place and the fix."""


class LimitError(ChatFormatError):
    """An archive or file is past a stated limit, which stops the read wherever the file lies."""
