"""The charts' values, packed for the page's script. They hold numbers only, and none of the user's text."""

import base64
import json
import zlib
from itertools import pairwise

from hf_trainkit._history.series import Series
from hf_trainkit._report.chart import MOST_POINTS, Chart
from hf_trainkit._report.numbers import rounded

_MOST_VALUES = 310_000  # which take about 1.5 MB
_DIGITS = 7  # as many as a 32-bit float has


def packed(charts: list[Chart]) -> tuple[str, list[str]]:
    """Also return the titles of the charts that had to be thinned. The first charts are the last to be."""
    data, thinned, left = [], [], _MOST_VALUES
    for done, chart in enumerate(charts):
        lines = [[stroke.line.series, *stroke.line.band] for stroke in chart.strokes]
        every = [series for line in lines for series in line]
        allowed, most = left // min(len(charts) - done, 2), max(len(series.steps) for series in every)
        while most > MOST_POINTS and sum(min(len(series.steps), most) for series in every) > allowed:
            most = most * 9 // 10
        left -= sum(min(len(series.steps), most) for series in every)
        thinned += [chart.title] * any(len(series.steps) > most for series in every)
        data.append([[_texts(series.thinned(most)) for series in line] for line in lines])
    return base64.b64encode(zlib.compress(json.dumps(data).encode())).decode(), thinned


def _texts(series: Series) -> list[str]:
    gaps = (str(step - before) for before, step in pairwise([0, *series.steps]))
    values = (f"{each:.0f}" if 1e7 <= abs(each) < 1e15 else rounded(each, _DIGITS) for each in series.values)
    return [" ".join(gaps), " ".join(values)]
