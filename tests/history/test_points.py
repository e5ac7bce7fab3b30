import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_trainkit._history.history import History
from hf_trainkit._history.points import as_number, place_keys
from hf_trainkit._history.series import Series

CLOSING = {"train_runtime": 1.0, "train_samples_per_second": 2.0, "total_flos": 3.0, "train_loss": 4.0}


def evaluation(prefix, **metrics):
    timed = metrics | {"runtime": 1.0, "samples_per_second": 2.0}
    return {f"{prefix}_{name}": value for name, value in timed.items()}


def places(entry):
    return {key: (split, f"{group}/{metric}") for key, (split, group, metric) in place_keys(entry).items()}


@pytest.mark.parametrize(
    ("entry", "key", "place"),
    [
        ({"loss": 1, "grad_norm": 1}, "loss", ("train", "combined/loss")),
        ({"loss": 1, "grad_norm": 1}, "grad_norm", ("train", "optimizer/grad_norm")),
        ({"loss": 1, "train_runtime": 1}, "train_runtime", ("train", "speed/runtime")),
        (evaluation("eval", f1=1), "eval_f1", ("eval", "combined/f1")),
        (evaluation("eval"), "eval_samples_per_second", ("eval", "speed/samples_per_second")),
        (evaluation("eval_wiki", long_loss=1), "eval_wiki_long_loss", ("eval_wiki", "combined/long_loss")),
        (evaluation("eval_wiki_long", loss=1), "eval_wiki_long_loss", ("eval_wiki_long", "combined/loss")),
        (evaluation("eval", decode_runtime=1, f1=1), "eval_f1", ("eval", "combined/f1")),
        (evaluation("eval_a") | {"eval_entropy": 1}, "eval_entropy", ("eval_a", "combined/entropy")),
        (evaluation("predict", loss=1), "predict_loss", ("predict", "combined/loss")),
        (evaluation("train", loss=1), "train_loss", ("train_set", "combined/loss")),
        (CLOSING, "train_loss", ("train", "summary/train_loss")),
        ({"train_sample_f1": 1}, "train_sample_f1", ("train_sample", "combined/f1")),
        ({"train_accuracy": 1}, "train_accuracy", ("train", "combined/accuracy")),
        ({"eval/bleu": 1}, "eval/bleu", ("eval", "combined/bleu")),
        ({"rewards/chosen": 1}, "rewards/chosen", ("train", "combined/rewards/chosen")),
        ({"loader_runtime": 1, "mine": 1}, "mine", ("train", "combined/mine")),
    ],
)
def test_a_key_finds_its_split_and_tag(entry, key, place):
    assert places(entry)[key] == place


def test_the_step_and_an_evaluations_epoch_are_not_points():
    assert places(evaluation("eval") | {"step": 1, "epoch": 1}).keys() == evaluation("eval").keys()


@pytest.mark.parametrize("value", [2, 2.0, np.int8(2), np.array([[2.0]]), torch.tensor([2.0]).bfloat16()])
def test_one_number_in_any_wrapping_is_a_float(value):
    assert (as_number(value), type(as_number(value))) == (2, float)


@pytest.mark.parametrize("value", [None, "2", [2], {}, 2j, 10**400, np.ones(2), torch.ones(2), torch.ones(0)])
def test_anything_else_is_not_a_number(value):
    assert as_number(value) is None


def test_nan_is_a_number():
    assert math.isnan(as_number(np.float16("nan")))


def losses(history, restored_step=None):
    points = History(restored_step=restored_step).replay(entry | {"step": step} for step, entry in history)
    return [(point.split, point.group, point.step) for point in points if point.metric == "loss"]


def test_the_same_score_twice_is_one_point():
    assert losses([(0, evaluation("eval", loss=1.0))] * 2) == [("eval", "combined", 0)]


def test_a_score_after_training_extends_a_curve_that_lacks_the_last_step():
    history = [(4, evaluation("eval", loss=2.0)), (6, CLOSING), (6, evaluation("eval", loss=1.0))]
    assert losses(history) == [("eval", "combined", 4), ("eval", "combined", 6)]


def test_scores_of_restored_weights_go_to_their_step_or_to_the_summary():
    late = [(8, evaluation("eval", loss=1.0)), (8, evaluation("test", loss=1.0))]
    history = [(8, evaluation("eval", loss=2.0)), (8, CLOSING), *late]
    expected = [("eval", "combined", 8), ("eval", "summary", 4), ("test", "combined", 4)]
    assert losses(history, restored_step=4) == expected


def test_a_nan_that_trainer_logs_as_zero_is_nan_in_the_points_and_in_the_series():
    history = History()
    hidden, real = (
        history.add({"loss": 0.0, "grad_norm": math.nan}, 1),
        history.add({"loss": 0.0, "grad_norm": 0}, 2),
    )
    assert math.isnan(hidden[0].value)
    assert math.isnan(history.get("loss").values[0])
    assert real[0].value == history.get("loss").values[1] == 0


@given(st.lists(st.floats(-9, 9), min_size=1, max_size=300), st.integers(4, 40))
def test_thinning_keeps_both_ends_and_both_extremes(values, most):
    thin = Series("train", "combined", "loss", list(range(len(values))), values).thinned(most)
    assert len(thin.steps) <= most
    assert thin.values == [values[step] for step in thin.steps]
    assert (thin.steps[0], thin.steps[-1]) == (0, len(values) - 1)
    assert (min(thin.values), max(thin.values)) == (min(values), max(values))
