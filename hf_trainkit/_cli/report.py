"""`hf-trainkit report`: write one page about one run or several."""

import argparse
from pathlib import Path

from hf_trainkit._text import printable


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hf-trainkit report",
        description="Write one self-contained page about a run, or one that ranks and compares several.",
    )
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="an output folder, a checkpoint or a trainer_state.json"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("report.html"),
        metavar="FILE",
        help="an .html file (default: %(default)s)",
    )
    return parser


def main(argv: list[str]) -> int:
    options = build_parser().parse_args(argv)
    from hf_trainkit._report.page import write_report

    print(printable(f"Wrote {write_report(options.runs, options.output)}"))
    return 0
