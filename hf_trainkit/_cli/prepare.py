"""`hf-trainkit prepare`: turn chat exports into a `messages` file."""

import argparse
import json
import os
from pathlib import Path

from rich.console import Console
from rich.text import Text
from tqdm import tqdm

from hf_trainkit._chats.dialogues import Dialogues
from hf_trainkit._chats.speakers import ASSISTANT, USER
from hf_trainkit._cli.chat_options import add_chat_options, read_and_report, showable
from hf_trainkit._files import replacing
from hf_trainkit._text import counted

_SAMPLE_TURNS = 8
_SAMPLE_CHARACTERS = 300
_INDENT = 13
# JSON leaves these as they are, but some readers of JSON Lines end a line at them, and terminals obey them.
_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), 0x2028, 0x2029)}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hf-trainkit prepare",
        description="Turn chat exports into JSON Lines with one dialogue of role/content messages a line.",
    )
    add_chat_options(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="the file to write (default: only show what is read)",
    )
    return parser


def main(argv: list[str]) -> int:
    arguments = build_parser().parse_args(argv)
    output: Path | None = arguments.output
    if output is not None and output.exists() and not output.is_file():
        raise ValueError(f"{output} is not a regular file. Give -o a file name, such as chats.jsonl.")
    chats = read_and_report(arguments)
    if output is not None:
        output = Path(os.path.realpath(output)) if output.is_symlink() else output
        if output.exists() and any(
            os.path.exists(path) and output.samefile(path) for path in _with_parents(chats.paths)
        ):
            raise ValueError(
                f"{output} is one of the files that were read, and writing would replace it. "
                "Give -o a path outside the data."
            )
        _write(chats.dialogues, output)
    _show_sample(chats.dialogues)
    if output is None:
        print("\nNothing was written. Add -o FILE to save these dialogues.")
    else:
        print(showable(f"\nWrote {counted(len(chats.dialogues), 'dialogue')} to {output}"))
    return 0


def _with_parents(paths: list[str]) -> set[Path]:
    """A file inside a zip has the zip as one of its parents."""
    return {part for path in map(Path, paths) for part in (path, *path.parents)}


def _write(dialogues: Dialogues, output: Path) -> None:
    with replacing(output) as scratch, scratch.open("w", encoding="utf-8", newline="\n") as file:
        for index in tqdm(
            range(len(dialogues)), desc="Writing", unit=" dialogues", leave=False, disable=None
        ):
            line = json.dumps({"messages": dialogues[index]}, ensure_ascii=False)
            file.write(f"{line if line.isprintable() else line.translate(_ESCAPES)}\n")


def _show_sample(dialogues: Dialogues) -> None:
    def worth(index: int) -> tuple[bool, bool, int]:
        roles = dialogues.roles_of(index)[:_SAMPLE_TURNS]
        return ASSISTANT in roles, USER in roles, min(len(roles), 4)

    turns = dialogues[max(range(len(dialogues)), key=worth)]
    console = Console(highlight=False, soft_wrap=True)
    console.print(Text.assemble("\nA sample. The bot learns the ", ("assistant's", "green"), " words:"))
    for turn in turns[:_SAMPLE_TURNS]:
        text = turn["content"]
        if len(text) > _SAMPLE_CHARACTERS:
            text = f"{text[:_SAMPLE_CHARACTERS]}..."
        text = showable(text).replace("\n", "\n" + " " * _INDENT)
        label = f"  {turn['role']}".ljust(_INDENT)
        console.print(Text.assemble((label, "dim"), (text, "green" if turn["role"] == ASSISTANT else "")))
    if len(turns) > _SAMPLE_TURNS:
        console.print(f"  and {counted(len(turns) - _SAMPLE_TURNS, 'more turn')}")
