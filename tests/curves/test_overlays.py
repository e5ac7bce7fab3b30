import math
from itertools import pairwise

from hf_trainkit._curves.overlays import MAX_PANELS, POINTS_PER_CURVE, ROWS_PER_PANEL, Overlays
from hf_trainkit._history.points import CURVE, Point


def panels(points):
    overlays = Overlays()
    overlays.add(Point(split, CURVE, metric, step, value) for split, metric, step, value in points)
    return dict(overlays.take_changed())


def test_a_long_curve_is_thinned_evenly_and_a_short_one_kept_whole():
    train = [("train", "loss", step, 1 / step) for step in range(1, 50_002)]
    curves = panels([*train, ("eval", "loss", 7, 0.5), ("eval", "loss", 50_000, 0.25)])["loss"]
    kept = [step for step, _ in curves["train"]]
    assert POINTS_PER_CURVE / 2 <= len(kept) <= POINTS_PER_CURVE
    assert (kept[0], kept[-1]) == (1, 50_001)
    assert len({later - earlier for earlier, later in pairwise(kept[:-1])}) == 1
    assert curves["eval"] == [(7, 0.5), (50_000, 0.25)]


def test_many_splits_share_one_panels_rows():
    curves = panels((f"eval_{split}", "loss", step, 1.0) for split in range(40) for step in range(300))[
        "loss"
    ]
    assert len(curves) == 40
    assert sum(map(len, curves.values())) <= ROWS_PER_PANEL


def test_panels_are_limited_and_hold_only_finite_numbers():
    many = [("eval", f"f1_{number}", 1, 0.5) for number in range(100)]
    drawn = panels([("train", "loss", 1, 2.0), ("train", "loss", 2, math.nan), *many])
    assert len(drawn) == MAX_PANELS
    assert drawn["loss"] == {"train": [(1, 2.0)]}
