import json

import pytest

from hf_trainkit import GenerationMetricsCallback
from tests.support.answers import Recorder, answering_trainer, model_that_sometimes_stops, pairs
from tests.support.processes import run_on_two_ranks


@pytest.mark.slow
def test_ranks_share_the_rows_agree_and_give_the_answers_of_one_process(tmp_path):
    code, output = run_on_two_ranks("-m", "tests.support.answers_ranks", tmp_path, timeout=150)
    assert code == 0, output
    callback = GenerationMetricsCallback(alone := Recorder(), num_examples=4, max_new_tokens=5)
    answering_trainer(tmp_path, [callback], model_that_sometimes_stops("gpt2"), pairs(11)).evaluate()
    for rank in (0, 1):
        results = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert results["ddp"] == {"right": True, "unchanged": True, "rows here": 6 - rank}
        assert list(map(tuple, results["sample"])) == alone.calls[0]
        assert results["without padding"]
        assert results["stops at"] == 3
        assert results["failure"] == [2, False]
        assert len(results["sharded"]) >= 3
        for name, result in results["sharded"].items():
            rows = 6 - rank if "t5" in name else 6
            assert result == {"right": True, "unchanged": True, "rows here": rows}, name
    assert output.count("GenerationMetricsCallback has no eval_ scores") == 1
