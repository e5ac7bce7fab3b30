"""Text for a tracker: where the private kind is kept, and what a table looks like as text."""

from collections.abc import Sequence

from hf_trainkit._sinks.sink import Rows

# Trainer's push_to_hub uploads all of the output folder but the names that start with an underscore.
PRIVATE_FOLDER = "_sample_replies"
_WIDEST_CELL = 40


def table_as_text(columns: Sequence[str], rows: Rows) -> str:
    """Return a grid, or if a cell is too long for one, a paragraph for each row."""
    cells = [[str(cell) for cell in row] for row in (columns, *rows)]
    if any(len(cell) > _WIDEST_CELL or "\n" in cell for row in cells[1:] for cell in row):
        return "\n\n".join(
            "\n".join(
                f"{name}: {cell}".replace("\n", "\n  ") for name, cell in zip(columns, row, strict=False)
            )
            for row in cells[1:]
        )
    widths = [max(map(len, column)) for column in zip(*cells, strict=False)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
