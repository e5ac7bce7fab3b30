import pytest

from hf_trainkit._history.meaning import RunKind, higher_is_better
from hf_trainkit._history.run import load_run
from tests.support.histories import eval_logs, falling, training_logs, write_run
from tests.support.trainers import classifier_trainer

LOSS = [0.3, 0.2, 0.25, 0.4]


@pytest.mark.parametrize(
    ("names", "direction"),
    [
        ("accuracy overall_f1 PER_f1 rougeLsum reward rewards/margins cosine_ndcg@10 mean_iou", True),
        ("loss wer eval_cer wer_ortho perplexity rmse error_rate", False),
        ("gen_len reward_std PER_number neg_mse samples_per_second kl", None),
    ],
)
def test_a_metrics_name_says_which_way_is_better(names, direction):
    assert {name: higher_is_better(name) for name in names.split()} == dict.fromkeys(names.split(), direction)


@pytest.mark.parametrize(
    ("scores", "state", "metric", "step"),
    [
        ({}, {}, "loss", 100),
        (
            {"LOC_f1": [1, 0, 0, 0], "overall_accuracy": [1, 0, 0, 0], "overall_f1": [0, 0, 0, 1]},
            {},
            "overall_f1",
            200,
        ),
        ({"wer": [40, 30, 20, 25]}, {}, "wer", 150),
        ({"wer": [40, 30, 20, 25]}, {"best_metric": 0.2, "best_global_step": 100}, "loss", 100),
        ({"wer": [40, 30, 20, 25]}, {"best_metric": 40, "best_global_step": 50}, "wer", 150),
        ({"exact_match": [0, 0, 0, 0.02], "rougeL": [0.1, 0.2, 0.3, 0.2]}, {}, "rougeL", 150),
        ({"exact_match": [0, 0, 0, 0.5], "rougeL": [0.1, 0.2, 0.3, 0.2]}, {}, "exact_match", 200),
        ({"reward": [0, 1, 2, 3]}, {}, "reward", 200),
    ],
)
def test_the_main_metric_and_the_best_step(tmp_path, scores, state, metric, step):
    meaning = load_run(write_run(tmp_path, eval_logs(loss=LOSS, **scores), **state)).meaning
    assert (meaning.main_metric.metric, meaning.best_step) == (metric, step)


def test_a_policy_that_was_never_evaluated_has_no_best_step(tmp_path):
    meaning = load_run(write_run(tmp_path, training_logs(falling(), reward=falling()))).meaning
    assert (meaning.kind, meaning.main_metric.metric, meaning.best_step) == (
        RunKind.REINFORCEMENT,
        "reward",
        None,
    )


def test_a_trainer_is_a_run_with_nothing_on_disk(tmp_path):
    (trainer := classifier_trainer(tmp_path / "bert", metric_for_best_model="accuracy")).train()
    run = load_run(trainer)
    assert (run.name, run.last_step, run.history) == ("bert", 8, trainer.state.log_history)
    assert (run.facts.classes, run.meaning.main_metric.metric) == (2, "accuracy")
