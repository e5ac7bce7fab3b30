"""`hf-trainkit backfill`: write combined TensorBoard curves for a run that has already been trained."""

import argparse
import shlex

from hf_trainkit._history.run import load_run
from hf_trainkit._text import printable


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hf-trainkit backfill",
        description="Write the curves that CombinedTensorBoardCallback would have, from a run's history. "
        "Running it again adds only what is missing.",
    )
    parser.add_argument("run", metavar="RUN", help="an output folder, a checkpoint or a trainer_state.json")
    parser.add_argument(
        "--log_dir",
        metavar="DIR",
        help="the TensorBoard folder in which the run gets its own (default: runs, in the output folder)",
    )
    return parser


def main(argv: list[str]) -> int:
    options = build_parser().parse_args(argv)
    run = load_run(options.run)
    from hf_trainkit._curves.backfill import backfill

    done = backfill(run, options.log_dir)
    curves = f"the curves of {', '.join(done.splits)} up to step {run.last_step:,}"
    outcome = (
        f"Wrote {curves} to {done.folder}" if done.has_written else f"{done.folder} already has {curves}"
    )
    print(printable(f"{outcome}\nSee them with: tensorboard --logdir {shlex.quote(done.root)}"))
    return 0
