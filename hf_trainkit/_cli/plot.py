"""`hf-trainkit plot`: draw the train and eval curves of one run or several."""

import argparse
from pathlib import Path

from hf_trainkit._errors import FileError
from hf_trainkit._text import printable


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hf-trainkit plot",
        description="Draw a panel per metric, with train and eval overlaid and the best step marked.",
    )
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="an output folder, a checkpoint or a trainer_state.json"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("curves.png"),
        metavar="FILE",
        help="a .png, .pdf or .svg file (default: %(default)s)",
    )
    parser.add_argument(
        "--metrics",
        nargs="+",
        metavar="NAME",
        help="the panels, such as: loss accuracy learning_rate (default: the 12 most important)",
    )
    parser.add_argument(
        "--smooth",
        type=float,
        default=0.0,
        metavar="WEIGHT",
        help="from 0 to below 1, as in TensorBoard; the raw line stays faintly visible (default: 0)",
    )
    parser.add_argument(
        "--tail",
        type=float,
        default=1.0,
        metavar="SHARE",
        help="the share of the steps to show, from the end: 0.5 leaves out the first half (default: 1)",
    )
    return parser


def main(argv: list[str]) -> int:
    options = build_parser().parse_args(argv)
    from hf_trainkit._report.plot import picture_format, plot_curves, save_figure

    picture_format(options.output)
    figure = plot_curves(options.runs, metrics=options.metrics, smooth=options.smooth, tail=options.tail)
    try:
        save_figure(figure, options.output)
    except OSError as error:
        raise FileError(f"Cannot write {options.output}: {error.strerror}. Give -o another path.") from error
    print(f"Wrote {printable(str(options.output))}")
    if figure.verdict:
        print(printable(figure.verdict))
    if figure.left_out:
        print(printable(f"{figure.left_out} Choose the panels with --metrics."))
    return 0
