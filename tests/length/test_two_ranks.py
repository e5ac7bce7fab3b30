import json
from pathlib import Path

import pytest

from tests.support.processes import run_on_two_ranks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("two_ranks")
    code, output = run_on_two_ranks(Path(__file__).with_name("two_ranks.py"), out, timeout=200)
    assert code == 0, output
    ranks = [json.loads((out / f"rank{rank}.json").read_text()) for rank in (0, 1)]
    assert [rank["world_size"] for rank in ranks] == [2, 2]
    return ranks, output


@pytest.mark.parametrize(
    "case", ["scan", "worker", "batch", "accumulation", "workers", "dispatched", "evaluate", "predict"]
)
def test_a_long_row_on_one_rank_ends_every_rank_with_the_real_cause(run, case):
    for rank in run[0]:
        assert rank[case].startswith("SequenceLengthError")
        assert "longest: 40 tokens" in rank[case]


def test_good_data_that_does_not_divide_evenly_passes(run):
    assert [rank["clean"] for rank in run[0]] == [21, 21]


def test_truncation_on_one_rank_equals_data_cut_beforehand(run):
    for rank in run[0]:
        truncated, precut = rank["truncated"]
        assert truncated == precut


def test_the_limit_is_read_through_ddp(run):
    assert run[0][1]["ddp"] == ["DistributedDataParallel", 32]


def test_messages_print_once(run):
    assert run[1].count("Truncated 1 training row in the batches") == 1
    assert run[1].count("Truncating 1 of 32 training rows") == 1
