"""Reading the autograd graph of a loss."""

import re
from typing import Any


def operation(node: Any) -> str:
    return re.sub(r"Backward\d*$", "", type(node).__name__)


def sources(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions if source is not None]
