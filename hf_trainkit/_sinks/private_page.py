"""The page that quotes the user's data, in a folder that `push_to_hub` leaves out. It needs no torch.

    _private/index.html            all sections, in the order of their names
    _private/sections/NAME.html    what one feature last wrote

A feature replaces its own section, and knows nothing of the others.
"""

import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jinja2

from hf_trainkit._files import replacing
from hf_trainkit._text import printable

# Trainer's push_to_hub leaves out a name that starts with an underscore, but only at the top of output_dir.
PAGE_FOLDER = "_private"
PAGE_FILE = "index.html"


class Shaded(NamedTuple):
    """A piece of a cell's text, on a background as strong as `weight`, from 0 to 1."""

    text: str
    weight: float = 0.0
    tooltip: str = ""


Cell = str | int | float | None | Sequence[Shaded]


class Table(NamedTuple):
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    is_folded: bool = False


def private_folder(output_dir: str | Path, run_folder: str | Path | None = None) -> Path:
    """Return where a run keeps text from its data. A search's trial has a `run_folder` in `output_dir`."""
    return Path(output_dir, PAGE_FOLDER, Path(run_folder or output_dir).relative_to(output_dir))


def write_section(folder: Path, name: str, title: str, parts: Sequence[str | Table]) -> Path:
    """Replace the section `name` with these paragraphs and tables, and return the page. All text is escaped.

    Call it on the main rank alone, with a `private_folder`. It raises OSError if it cannot write.
    """
    written = time.strftime("%Y-%m-%d %H:%M")
    _write(folder / "sections" / f"{name}.html", "section.html", title=title, parts=parts, written=written)
    files = sorted((folder / "sections").glob("[!.]*.html"))  # A dot marks a write that was cut short.
    _write(folder / PAGE_FILE, "private.html", sections=[file.read_text(encoding="utf-8") for file in files])
    return folder / PAGE_FILE


def _write(file: Path, template: str, **values: object) -> None:
    with replacing(file) as scratch:
        scratch.write_text(_templates().get_template(template).render(values), encoding="utf-8")


@cache
def _templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("hf_trainkit._sinks"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
