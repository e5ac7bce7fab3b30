import itertools
import math

import pytest
import wandb
from transformers import TrainerCallback

from hf_trainkit import CombinedWandbCallback, TrainMetricsCallback, recommended_callbacks
from hf_trainkit._curves.wandb import MAX_PANELS, REDRAWS_PER_RUN
from hf_trainkit._sinks.wandb import POINTS_PER_CURVE, ROWS_PER_PANEL
from tests.support.curves import At, Crash, crash, logged, steps, wandb_runs, warnings_in
from tests.support.secrets import SECRET, trainer_with_secrets
from tests.support.trainers import classification_rows, classifier_trainer, tiny_classifier


@pytest.fixture
def finished_runs(tmp_path):
    def finish_and_read():
        wandb.finish()
        wandb.teardown()
        return wandb_runs(tmp_path)

    finish_and_read()  # or the client would keep an earlier test's folder
    yield finish_and_read
    finish_and_read()


def test_alone_it_logs_values_and_overlays_them(tmp_path, finished_runs):
    callbacks = [CombinedWandbCallback, TrainMetricsCallback(8)]
    trainer = classifier_trainer(tmp_path, callbacks)
    result = trainer.train()
    history = list(trainer.state.log_history)
    predicted = trainer.predict(trainer.eval_dataset).metrics
    (run,) = finished_runs()
    assert run.values("train/loss") == logged(history, "loss")
    assert run.values("eval/accuracy") == logged(history, "eval_accuracy")
    assert run.panels("loss")[-1] == {
        "train": logged(history, "loss"),
        "eval": logged(history, "eval_loss"),
        "train_sample": logged(history, "train_sample_loss"),
        "test": [(8, pytest.approx(predicted["test_loss"]))],
    }
    assert {split: steps(curve) for split, curve in run.panels("accuracy")[0].items()} == {
        "eval": [4],
        "train_sample": [4],
    }
    assert run.panels("learning_rate") == []
    assert run.summary["train_loss"] == pytest.approx(result.training_loss)
    assert run.config["model"] == "BertForSequenceClassification"


def test_the_config_holds_the_settings_and_no_secret(tmp_path, finished_runs):
    trainer_with_secrets(tmp_path, [CombinedWandbCallback]).train()
    (run,) = finished_runs()
    assert (run.config["hidden_size"], run.config["learning_rate"]) == (16, 1e-3)
    assert not any(SECRET.encode() in record.SerializeToString() for record in run.records)


def test_it_shares_the_stock_loggers_run_and_loses_none_of_its_points(tmp_path, finished_runs):
    sets = {"a": classification_rows(8), "b": classification_rows(8, seed=2)}
    trainer = classifier_trainer(
        tmp_path, [CombinedWandbCallback], trainer={"eval_dataset": sets}, report_to="wandb"
    )
    trainer.train()
    (run,) = finished_runs()
    assert run.values("train/loss") == logged(trainer.state.log_history, "loss")
    assert [set(panel) for panel in run.panels("loss")] == [{"train", "eval_a", "eval_b"}] * 2
    assert run.panels("loss")[-1]["eval_b"] == logged(trainer.state.log_history, "eval_b_loss")


def test_it_never_finishes_the_users_run(tmp_path, finished_runs):
    mine = wandb.init()
    trainer = classifier_trainer(tmp_path, [CombinedWandbCallback], max_steps=4)
    trainer.train()
    trainer.train()
    assert wandb.run is mine
    mine.log({"afterwards": 1, "train/global_step": 4})
    (run,) = finished_runs()
    assert run.values("afterwards") == [(4, 1)]
    assert steps(run.panels("loss")[-1]["train"]) == [2, 4]


@pytest.fixture
def as_if_online(monkeypatch):
    monkeypatch.setattr("hf_trainkit._curves.wandb.is_offline", lambda: False)


@pytest.mark.slow
def test_an_offline_resume_is_a_whole_run_under_a_new_id(tmp_path, finished_runs):
    saving = {"save_strategy": "steps", "save_steps": 4}
    classifier_trainer(tmp_path, [CombinedWandbCallback], max_steps=4, **saving).train()
    (first,) = finished_runs()
    trainer = classifier_trainer(tmp_path, [CombinedWandbCallback], **saving)
    trainer.train(resume_from_checkpoint=True)
    (second,) = (run for run in finished_runs() if run.id != first.id)
    assert second.values("train/loss") == logged(trainer.state.log_history, "loss")
    assert steps(second.values("eval/accuracy")) == [4, 8]


@pytest.mark.slow
def test_the_recommended_callbacks_draw_there_only_when_the_run_reports_there(
    tmp_path, finished_runs, caplog
):
    classifier_trainer(tmp_path, recommended_callbacks(), max_steps=2).train()
    assert wandb.run is None
    odd = ["a*b", "x" * 300, "../up", "é: \ud800?"]
    parts = {"compute_metrics": lambda scored: {"PER": {"f1": 0.5}}}
    trainer = classifier_trainer(tmp_path, recommended_callbacks(), trainer=parts, report_to="wandb")
    trainer.train()
    wandb.finish()
    parts = {"compute_metrics": lambda scored: dict.fromkeys(odd, 1.0)}
    classifier_trainer(tmp_path, [CombinedWandbCallback], trainer=parts, max_steps=4).train()
    alone, reported = sorted(finished_runs(), key=lambda run: len(run.values("train/loss")))
    assert reported.panels("loss")[-1]["eval"] == logged(trainer.state.log_history, "eval_loss")
    assert reported.panels("PER/f1")[-1]["eval"] == [(4, 0.5), (8, 0.5)]
    assert steps(reported.values("train/speed/padding_share")) == [2, 4, 6, 8]
    assert steps(alone.panels("loss")[-1]["eval"]) == [4]
    assert not [warning for warning in warnings_in(caplog) if "W&B" in warning]


@pytest.mark.slow
def test_a_resume_continues_its_run_and_a_fresh_start_does_not(tmp_path, finished_runs, as_if_online):
    def make(*callbacks):
        return classifier_trainer(
            tmp_path, [CombinedWandbCallback, *callbacks], save_strategy="steps", save_steps=4
        )

    with pytest.raises(Crash):
        make(At(7, crash)).train()
    (first,) = finished_runs()
    trainer = make()
    trainer.train(resume_from_checkpoint=True)
    make().train()
    later = [run for run in finished_runs() if run.folder != first.folder]
    assert sorted(run.id == first.id for run in later) == [False, True]
    continued = next(run for run in later if run.id == first.id)
    assert continued.panels("loss")[-1]["train"] == logged(trainer.state.log_history, "loss")


@pytest.mark.slow
@pytest.mark.swallows
def test_a_run_that_cannot_be_continued_is_replaced(
    tmp_path, finished_runs, as_if_online, monkeypatch, caplog
):
    def refusing_init(id=None, real=wandb.init, **options):
        if id:
            raise wandb.errors.CommError("that run was deleted")
        return real(**options)

    saving = {"save_strategy": "steps", "save_steps": 4}
    classifier_trainer(tmp_path, [CombinedWandbCallback], max_steps=4, **saving).train()
    (first,) = finished_runs()
    monkeypatch.setattr(wandb, "init", refusing_init)
    classifier_trainer(tmp_path, [CombinedWandbCallback], **saving).train(resume_from_checkpoint=True)
    (second,) = (run for run in finished_runs() if run.id != first.id)
    assert steps(second.panels("loss")[-1]["train"]) == [2, 4, 6, 8]
    assert "that run was deleted" in "".join(warnings_in(caplog))


@pytest.mark.slow
def test_each_search_trial_gets_its_own_run(tmp_path, finished_runs):
    parts = {"model_init": lambda: tiny_classifier()}
    classifier_trainer(tmp_path, [CombinedWandbCallback], trainer=parts, max_steps=4).hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 1e-4, 1e-2)},
        backend="optuna",
        n_trials=2,
    )
    runs = finished_runs()
    assert len({run.id for run in runs}) == len({run.config["learning_rate"] for run in runs}) == 2
    assert [steps(run.values("train/loss")) for run in runs] == [[2, 4]] * 2


@pytest.mark.slow
def test_a_long_run_is_redrawn_a_bounded_number_of_times(tmp_path, finished_runs):
    trainer = classifier_trainer(
        tmp_path, [CombinedWandbCallback], max_steps=60, logging_steps=1, eval_strategy="no"
    )
    trainer.train()
    (run,) = finished_runs()
    assert REDRAWS_PER_RUN <= len(run.panels("loss")) <= REDRAWS_PER_RUN + 1
    assert steps(run.panels("loss")[-1]["train"]) == list(range(1, 61))


@pytest.mark.swallows
def test_a_run_finished_mid_training_is_one_warning(tmp_path, finished_runs, caplog):
    trainer = classifier_trainer(tmp_path, [CombinedWandbCallback, At(3, lambda: wandb.finish())])
    trainer.train()
    assert warnings_in(caplog) == [
        "CombinedWandbCallback cannot log to W&B (its run was finished). The run goes on."
    ]
    assert trainer.state.global_step == 8


@pytest.mark.slow
def test_panels_keep_spikes_within_their_limits(tmp_path, finished_runs, caplog):
    class LongPast(TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            state.log_history += [
                {"step": step, "loss": 9.0 if step == 3331 else 1.0} for step in range(1, 5000)
            ]
            state.log_history[7]["loss"] = math.nan
            for split, step in itertools.product(range(40), range(1, 100)):
                state.log_history.append(
                    {"step": step, f"eval_{split}_f1": 0.5, f"eval_{split}_runtime": 1.0}
                )
            state.log_history.append({"step": 4999} | {f"mine_{number}": 1.0 for number in range(40)})
            state.global_step = 4999

    classifier_trainer(
        tmp_path,
        [LongPast, CombinedWandbCallback],
        max_steps=5000,
        eval_strategy="no",
        trainer={"eval_dataset": None},
    ).train()
    (run,) = finished_runs()
    curve, splits = run.panels("loss")[-1]["train"], run.panels("f1")[-1]
    assert (3331, 9.0) in curve
    assert (curve[0][0], curve[-1][0]) == (1, 5000)
    assert len(curve) <= POINTS_PER_CURVE
    assert all(math.isfinite(value) for _, value in curve)
    assert len(splits) == 40
    assert sum(map(len, splits.values())) <= ROWS_PER_PANEL
    assert sum(bool(run.panels(f"mine_{number}")) for number in range(40)) == MAX_PANELS - 2
    assert warnings_in(caplog) == [f"Only the first {MAX_PANELS} metrics get a combined W&B panel."]
