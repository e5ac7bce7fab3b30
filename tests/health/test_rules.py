"""The rules, on made-up histories."""

import json
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_trainkit import diagnose
from hf_trainkit._health.catalog import CODES
from tests.support.health import codes
from tests.support.histories import closing_summary, eval_logs, falling, training_logs, write_run

NAN, INF = math.nan, math.inf
TRAIN = training_logs(falling())
RISING = [0.6, 0.5, 0.45, 0.5, 0.56, 0.61, 0.7, 0.74, 0.8, 0.85]
SWINGING = [0.8, 0.81, 0.815, 0.82, 0.82, 0.5, 0.82, 0.55, 0.83, 0.5]

CASES = {
    "NaN logged as 0.0": (["non-finite"], training_logs([3.4, 2.6, 0.0, 0.0], grad_norm=[1, NAN, NAN, NAN])),
    "NaN logged as 0.0, with no grad_norm": (["non-finite"], training_logs([3.4, 2.6, 0, 0], grad_norm=None)),
    "NaN in quotes": (["non-finite"], training_logs([3.4, "NaN"], grad_norm=[1, "NaN"])),
    "fp16 finding its scale": (
        [],
        training_logs([2.0] * 12, 1, grad_norm=[INF] * 10 + [1, 1], learning_rate=[0] * 11 + [1e-6]),
    ),
    "fp16 skipping the last step": ([], training_logs([1, 0.9, 0.8], grad_norm=[1, 1, NAN])),
    "a loss that reaches 0": ([], training_logs([0.7, 0.1, 0.001, 0, 0], grad_norm=[1, 0.1, 1e-3, 1e-6, 0])),
    "no gradient ever": (["weights-not-updating"], training_logs([0, 0, 0], grad_norm=[0, 0, 0])),
    "the end of the decay": ([], training_logs([1, 1, 1], learning_rate=[2e-5, 1e-5, 0])),
    "a first group at rate 0": ([], training_logs(falling(), learning_rate=[0] * 50)),
    "a rising eval loss": (["overfitting"], TRAIN, eval_logs(loss=RISING)),
    "three epochs, two of them worse": (["overfitting"], TRAIN, eval_logs(150, loss=[0.3, 0.4, 0.5])),
    "a rise on the training rows": ([], TRAIN, eval_logs(prefix="train_sample", loss=RISING)),
    "a rise of both losses": (["getting-worse"], training_logs(falling()[::-1]), eval_logs(loss=RISING)),
    "a rise that passed": ([], TRAIN, eval_logs(loss=[*RISING[:-1], 0.4])),
    "a rise while accuracy gains": (
        [],
        TRAIN,
        eval_logs(100, loss=[0.5, 0.4, 0.43, 0.46, 0.48], accuracy=[0.7, 0.8, 0.81, 0.82, 0.83]),
    ),
    "a rise next to 0": ([], TRAIN, eval_logs(100, loss=[0.1, 0.001, 0.002, 0.003, 0.004])),
    "swings": (["eval-oscillation"], TRAIN, eval_logs(f1=SWINGING)),
    "swings of 2 rows in 6": ([], TRAIN, eval_logs(rows=6, f1=SWINGING)),
    "one dip": ([], TRAIN, eval_logs(f1=[*SWINGING[:7], 0.82, 0.83, 0.83])),
    "one class for all": (
        ["constant-predictions"],
        training_logs([0.69] * 50),
        eval_logs(accuracy=[0.51] * 9),
    ),
    "a score that has peaked": ([], TRAIN, eval_logs(accuracy=[0.875] * 9)),
    "a noisier log of one step": (
        [],
        training_logs([1.0, 1.04] * 10, 100),
        [{"step": 2001, "loss": 1.6, "grad_norm": 1.0, "learning_rate": 1e-4}],
    ),
    "small batches": ([], training_logs([0.7] + [0.15, 0.3, 0.2, 0.3] * 15 + [1.7], 1)),
    "a loss that swings, and ends high": (
        ["eval-oscillation"],
        TRAIN,
        eval_logs(loss=[0.6, 0.5, 0.42, 0.36, 0.3, 4.0, 0.31, 4.0, 0.32, 4.1]),
    ),
    "a rise of the loss while WER falls to the end": (
        [],
        TRAIN,
        eval_logs(100, loss=[0.3, 0.4, 0.5, 0.6, 0.7], wer=[40, 30, 25, 22, 21]),
    ),
    "a loss of 0.0 with a gradient": (["weights-not-updating"], training_logs([0.0] * 9)),
    "a loss of 0.0 with no grad_norm": (["weights-not-updating"], training_logs([0.0] * 9, grad_norm=None)),
    "only blanks": (
        ["constant-predictions"],
        training_logs([3.1] * 50),
        eval_logs(loss=[3.0] * 9, wer=[1.0] * 9),
    ),
    "blanks while the loss still falls": ([], TRAIN, eval_logs(loss=falling(9), wer=[1.0] * 9)),
    "an accuracy that repeats while the eval loss falls": (
        [],
        training_logs([0.6] * 50),
        eval_logs(loss=[0.6 - 0.005 * index for index in range(9)], accuracy=[0.7] * 9),
    ),
    "chance among three classes": (
        ["not-learning"],
        training_logs([1.09, 1.11] * 25),
        eval_logs(accuracy=[0.33, 0.35, 0.31, 0.34]),
    ),
    "a flat loss that was first logged late": ([], training_logs([1.8, 1.79] * 10, 500)),
    "a model that ends worse than it began": (
        ["getting-worse"],
        training_logs([2.0, 2.5, 4.0] + [6.5, 6.6] * 10),
    ),
    "a policy's loss": (
        [],
        training_logs(
            [0.0] * 30 + [1e-4, 2e-4] * 9 + [0.3, 0.0], reward=falling()[::-1], reward_std=[0.5] * 50
        ),
    ),
    "a policy that has mastered its task": (
        [],
        training_logs([0.0] * 50, reward=[0.3] * 15 + [1.0] * 35, reward_std=[0.4] * 15 + [0.0] * 35),
    ),
    "a frozen policy": (
        ["weights-not-updating"],
        training_logs([0.0] * 9, grad_norm=[0] * 9, reward=[0.5] * 9, reward_std=[0.4] * 9),
    ),
    "equal rewards and no gradient": (
        ["no-reward-signal"],
        training_logs([0.0] * 9, grad_norm=[0] * 9, reward=[0.0] * 9, reward_std=[0.0] * 9),
    ),
    "evaluations that log only their speed": (["no-eval-loss"], TRAIN, [{"step": 50, "eval_runtime": 1.0}]),
    "DPO whose margin has made its loss 0": (
        [],
        training_logs([0.69, 0.16, 0, 0], grad_norm=None, **{"rewards/margins": [0, 25, 120, 140]}),
    ),
    "a loss too small to log": ([], training_logs([0.69, 0.16, 0, 0], grad_norm=[9, 0.1, 1e-7, 1e-8])),
    "both losses above their start, seldom logged": (
        ["getting-worse"],
        training_logs([1.25, 2.0, 2.15, 2.0, 1.8], 500),
        eval_logs(125, loss=[2.5, 3.6, 3.2, 3.5] + [4.0] * 8 + [3.3] * 8),
    ),
    "a score that collapses": (
        ["getting-worse"],
        TRAIN,
        eval_logs(100, accuracy=[0.8, 0.88, 0.9, 0.51, 0.5]),
    ),
    "a WER that collapses": (["getting-worse"], TRAIN, eval_logs(100, wer=[30, 22, 20, 97, 99])),
    "a score that slips": ([], TRAIN, eval_logs(100, accuracy=[0.8, 0.88, 0.9, 0.85, 0.84])),
    "a score of 12 rows that drops": ([], TRAIN, eval_logs(100, rows=12, accuracy=[0.8, 0.9, 0.9, 0.6, 0.6])),
    "a reward that collapses": (
        ["getting-worse"],
        training_logs([0.0] * 40, reward=[0.2] * 10 + [0.8] * 20 + [0.1] * 10, reward_std=[0.3] * 40),
    ),
    "a sparse reward that was lucky at first": (
        [],
        training_logs([0.0] * 40, reward=[0.1, 0, 0.1, 0] + [0] * 36, reward_std=[0.1] * 40),
    ),
    "the majority class behind a good accuracy": (
        ["constant-predictions"],
        TRAIN,
        eval_logs(250, loss=[0.21, 0.19], accuracy=[0.95] * 2, f1=[0.0] * 2),
    ),
    "the majority class, by its macro F1": (
        ["constant-predictions"],
        TRAIN,
        eval_logs(500, accuracy=[0.9], macro_f1=[0.9 / 1.9]),
    ),
    "the majority class at first": ([], TRAIN, eval_logs(250, accuracy=[0.95, 0.96], f1=[0.0, 0.4])),
    "the majority class of a model that ranks": (
        [],
        TRAIN,
        eval_logs(500, accuracy=[0.99], f1=[0], auc=[0.9]),
    ),
    "a gain of a percent at each evaluation": (
        [],
        training_logs([3.0, 3.02] * 25),
        eval_logs(100, loss=[3.0, 2.99, 2.985, 2.98, 2.975]),
    ),
    "harder rows, and an eval loss that goes on falling": (
        [],
        training_logs(falling() + [value + 1 for value in falling(30)]),
        eval_logs(100, loss=[3.0, 2.9, 2.8, 2.8, 2.8, 2.0, 1.7, 1.5]),
    ),
    "a rising eval loss under a score that is at its best": (
        [],
        TRAIN,
        eval_logs(loss=RISING, accuracy=[0.8, 0.85] + [0.9] * 8),
    ),
    "nothing logged": ([], closing_summary(3)),
}


@pytest.mark.parametrize("name", CASES)
def test_history_gets_its_codes(name, tmp_path):
    expected, *logs = CASES[name]
    assert codes(diagnose(write_run(tmp_path, *logs))) == expected


def test_score_of_the_reloaded_best_model_does_not_hide_overfitting(tmp_path):
    again = [eval_logs(loss=[0.45])[0] | {"step": 500}]
    write_run(tmp_path, TRAIN, eval_logs(loss=RISING), closing_summary(500), again, best_global_step=150)
    (finding,) = diagnose(tmp_path)
    assert "to 0.85 at step 500" in finding.evidence
    assert "The best step is 150." in finding.evidence


@pytest.mark.parametrize(
    ("after", "outcome"),
    [
        ([1.0, 0.3, 0.3], "It recovered by step 530."),
        ([3.0, 3.0], "It had not recovered by step 530 (3)."),
        ([0.3, 0.3, 5.0], "1 more spike followed, the last to 5 at step 540, which had not recovered"),
    ],
)
def test_spike_says_how_it_went_on(tmp_path, after, outcome):
    (finding,) = diagnose(write_run(tmp_path, training_logs([*falling(), 3.0, *after])))
    assert (finding.code, finding.step) == ("loss-spike", 510)
    assert outcome in finding.evidence


@pytest.mark.parametrize(
    ("losses", "norms", "evals", "step", "fix"),
    [
        ([3, 2, 0, 0, 0, 0], [1, 1, NAN, NAN, NAN, NAN], [2, NAN, NAN], 30, "last good checkpoint"),
        ([3, 2, 2, 1], [1, 1, NAN, NAN], [2, NAN], 30, "last good checkpoint"),
        ([3, 2, 2, 0], None, [NAN, NAN], 20, "last good checkpoint"),
        ([3, 2], [1, 1], [2, NAN], 40, "last good checkpoint"),
        ([3, 2, 2, 1], [1, 1, 1, 1], [NAN, NAN], 20, "Look in the eval set"),
        ([3], [1], [NAN], 20, "See whether the checkpoint"),
    ],
)
def test_the_earliest_evidence_of_a_nan_decides_its_step_and_its_fix(
    tmp_path, losses, norms, evals, step, fix
):
    (finding,) = diagnose(
        write_run(tmp_path, training_logs(losses, grad_norm=norms), eval_logs(20, loss=evals))
    )
    assert (finding.code, finding.step) == ("non-finite", step)
    assert fix in finding.fix


@pytest.mark.parametrize(("last", "goes_back"), [(0.3, False), (2.0, True)])
def test_going_back_is_advised_only_where_the_eval_loss_shows_harm(tmp_path, last, goes_back):
    logs = training_logs([*falling(), 3.0, 0.3]), eval_logs(260, loss=[0.4, last])
    (finding,) = diagnose(write_run(tmp_path, *logs))
    assert (finding.code, "earlier checkpoint" in finding.fix) == ("loss-spike", goes_back)


@pytest.mark.parametrize(("rate", "said"), [(3e-3, "high for fine-tuning"), (5e-5, "The cause is not known")])
def test_the_rate_is_blamed_for_a_worse_model_only_if_it_is_high(tmp_path, rate, said):
    logs = training_logs(falling()[::-1], learning_rate=[rate] * 50), eval_logs(loss=RISING)
    (finding,) = diagnose(write_run(tmp_path, *logs))
    assert said in finding.evidence


def test_noise_alone_is_no_finding(tmp_path):
    for seed in range(60):
        rng = random.Random(seed)
        noise = rng.choice([0.01, 0.05, 0.2])
        train = training_logs([loss * rng.lognormvariate(0, noise) for loss in falling(200)])
        scores = eval_logs(
            loss=[(0.3 + loss) * rng.lognormvariate(0, noise / 4) for loss in falling(200)[::5]]
        )
        assert diagnose(write_run(tmp_path, train, scores)) == [], seed


@pytest.mark.slow
@pytest.mark.parametrize("scatter", [0.15, 0.5, 1.0])
def test_a_long_run_with_small_batches_has_no_spike(tmp_path, scatter):
    rng = random.Random(0)
    hard = (4 if rng.random() < 0.001 else 1 for _ in range(20_000))
    losses = [
        (1 + 2 * 0.999**step) * rng.lognormvariate(0, scatter) * times for step, times in enumerate(hard)
    ]
    assert diagnose(write_run(tmp_path, training_logs(losses, 1))) == []


def test_overfitting_recommends_the_best_step_by_the_runs_own_metric_and_says_if_it_was_not_saved(tmp_path):
    scores = eval_logs(loss=RISING, wer=[40, 30, 28, 26, 20, 22, 27, 29, 30, 31])
    (finding,) = diagnose(write_run(tmp_path, TRAIN, scores))
    assert "The best step is 250, by eval_wer." in finding.evidence
    assert "no checkpoint of step 250" in finding.fix
    write_run(tmp_path / "checkpoint-250")
    assert diagnose(tmp_path)[0].fix.startswith("Use checkpoint-250.")


@pytest.mark.parametrize(("loss", "blamed"), [(0.0, "labels are masked"), (2.0, "not frozen")])
def test_a_zero_gradient_is_blamed_on_what_the_loss_shows(tmp_path, loss, blamed):
    (finding,) = diagnose(write_run(tmp_path, training_logs([loss] * 9, grad_norm=[0] * 9)))
    assert blamed in finding.fix


@pytest.mark.parametrize(("best", "step", "found"), [(40, 50, ["best-metric-reversed"]), (20, 150, [])])
def test_a_saved_run_shows_that_it_kept_its_worst_wer(tmp_path, best, step, found):
    write_run(tmp_path, TRAIN, eval_logs(wer=[40, 30, 20]), best_metric=best, best_global_step=step)
    assert codes(diagnose(tmp_path)) == found


def test_low_loss_is_a_leak_only_in_a_language_model_before_its_rows_repeat(tmp_path):
    losses = [4.0, 0.4, 0.02, 0.01, 0.01]
    assert diagnose(write_run(tmp_path, training_logs(losses))) == []
    (tmp_path / "config.json").write_text(json.dumps({"architectures": ["LlamaForCausalLM"]}))
    assert codes(diagnose(tmp_path)) == ["label-leak"]
    assert diagnose(write_run(tmp_path, training_logs(losses, epoch=[1, 2, 3, 4, 5]))) == []


values = st.floats() | st.sampled_from([0, 1, 10**400, None, True, "x", [1], {"a": 1}])
keys = st.sampled_from(
    [
        "loss",
        "grad_norm",
        "learning_rate",
        "epoch",
        "eval_loss",
        "eval_accuracy",
        "eval_wer",
        "reward",
        "reward_std",
        "eval_runtime",
        "eval_samples_per_second",
    ]
)


@pytest.mark.slow
@given(st.lists(st.dictionaries(keys, values, min_size=4), min_size=12, max_size=30))
def test_any_values_are_judged_without_an_error(tmp_path, entries):
    write_run(tmp_path, [entry | {"step": step // 2 * 40} for step, entry in enumerate(entries)])
    assert set(codes(diagnose(tmp_path))) <= set(CODES)
