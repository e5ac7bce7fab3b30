"""`hf-trainkit doctor`: say what is wrong with a run."""

import argparse
import json
from dataclasses import asdict

from hf_trainkit._health.diagnose import examine
from hf_trainkit._history.run import Run, as_path, has_history, load_run
from hf_trainkit._text import counted, printable

HAS_FINDINGS = 1


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hf-trainkit doctor",
        description="Say what is wrong with a run, from its history and the health callback's record.",
        epilog="The exit code is 0 without findings, 1 with findings, and 2 for bad input.",
    )
    parser.add_argument("run", metavar="RUN", help="an output folder, a checkpoint or a trainer_state.json")
    parser.add_argument(
        "--json", action="store_true", help="print a JSON list of objects with code, step, evidence and fix"
    )
    return parser


def main(argv: list[str]) -> int:
    options = build_parser().parse_args(argv)
    findings = examine(options.run).findings
    path = as_path(options.run)
    run = None if path.is_dir() and not has_history(path) else load_run(path)
    if options.json:
        print(json.dumps([asdict(finding) for finding in findings], indent=2))
    else:
        for finding in findings:
            print(finding, end="\n\n")
        verdict = counted(len(findings), "finding") if findings else "No findings"
        print(printable(f"{verdict} in {options.run}. {_scope(run, bool(findings))}"))
    return HAS_FINDINGS if findings else 0


def _scope(run: Run | None, found: bool) -> str:
    """Say how much there was to judge, since silence about an empty history means little."""
    if run is None:
        return "It saved no history, so only the callback's record was read."
    logs = sum("loss" in entry for entry in run.history)
    total = f" of {run.max_steps:,}" if run.max_steps else ""
    scope = f"Its history has {counted(logs, 'training log')}, up to step {run.last_step:,}{total}."
    return scope if logs > 2 or found else f"{scope} That is too few to judge: lower logging_steps."
