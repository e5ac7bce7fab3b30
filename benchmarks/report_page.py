"""The size of a long run's page, and how long it takes to write, to open and to zoom.

    python benchmarks/report_page.py [--logs 100000]

The run is made up, and logs a loss, a gradient norm and a learning rate at full precision. The page counts as
open once its script has unpacked the values and a frame is drawn. It needs the test extra and Chromium.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

from hf_trainkit import write_report

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.browser import chromium
from tests.support.histories import long_run

NEXT_FRAME = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=100_000)
    logs = parser.parse_args().logs
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        run = long_run(Path(folder), logs)
        began = time.perf_counter()
        file = write_report(run, run / "report.html")
        print(f"{file.stat().st_size / 1e6:.2f} MB, written in {time.perf_counter() - began:.1f} s")
        seconds = {"open": [], "zoom": []}
        for _ in range(5):
            page = browser.new_page()
            began = time.perf_counter()
            page.goto(file.as_uri())
            page.wait_for_selector("#tk-search")
            page.evaluate(NEXT_FRAME)
            seconds["open"].append((opened := time.perf_counter()) - began)
            page.dispatch_event("#tk-in", "click")
            page.evaluate(NEXT_FRAME)
            seconds["zoom"].append(time.perf_counter() - opened)
            page.close()
    for name, times in seconds.items():
        print(f"{name}: median {statistics.median(times):.2f} s, slowest {max(times):.2f} s")


if __name__ == "__main__":
    main()
