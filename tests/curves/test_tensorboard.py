import json
import math
import pickle

import numpy as np
import optuna
import pytest
import torch
from tensorboard.plugin_util import markdown_to_safe_html
from torch.utils.tensorboard import SummaryWriter

from hf_trainkit import (
    CombinedTensorBoardCallback,
    LossTermsCallback,
    TrainingHealthCallback,
    recommended_callbacks,
)
from tests.support.curves import LOSS, At, logged, runs_under, steps, warnings_in, written
from tests.support.health import AfterStep, poison
from tests.support.loss_terms import TwoTerms
from tests.support.secrets import SECRET, trainer_with_secrets
from tests.support.trainers import classification_rows, classifier_trainer, tiny_classifier


@pytest.fixture
def tb(tmp_path):
    return tmp_path / "tb"


@pytest.fixture
def make(tmp_path, tb):
    def trainer_with_curves(*callbacks, **arguments):
        return classifier_trainer(
            tmp_path / "out", [CombinedTensorBoardCallback(tb), *callbacks], **arguments
        )

    return trainer_with_curves


def test_train_and_eval_share_a_tag_in_a_folder_each(make, tb):
    trainer = make()
    trainer.train()
    history = trainer.state.log_history
    assert runs_under(tb) == ["eval", "train"]
    assert written(tb / "train")[LOSS] == logged(history, "loss")
    assert written(tb / "eval")[LOSS] == logged(history, "eval_loss")
    assert written(tb / "eval")["combined/accuracy"] == logged(history, "eval_accuracy")


@pytest.mark.parametrize("added_later", [False, True])
def test_rate_speed_and_closing_summary_bend_no_curve(tmp_path, tb, added_later):
    callback = CombinedTensorBoardCallback(tb)
    trainer = classifier_trainer(
        tmp_path, [] if added_later else [callback], include_num_input_tokens_seen=True
    )
    if added_later:
        trainer.add_callback(callback)
    result = trainer.train()
    train, evaluated = written(tb / "train"), written(tb / "eval")
    assert runs_under(tb) == ["eval", "train"]
    assert {tag for tag in train | evaluated if tag.startswith("combined/")} == {LOSS, "combined/accuracy"}
    assert steps(train[LOSS]) == steps(train["optimizer/learning_rate"]) == [2, 4, 6, 8]
    assert steps(train["optimizer/grad_norm"]) == [2, 4, 6, 8]
    assert steps(evaluated["speed/samples_per_second"]) == [4, 8]
    assert train["summary/train_loss"] == [(8, pytest.approx(result.training_loss))]


def test_each_eval_set_and_predict_get_a_folder(make, tb):
    rows = classification_rows(8)
    trainer = make(trainer={"eval_dataset": {"wiki": rows, "wiki_long": rows, "../up": rows}})
    trainer.train()
    metrics = trainer.predict(rows).metrics
    assert runs_under(tb) == ["eval_..%2Fup", "eval_wiki", "eval_wiki_long", "test", "train"]
    assert written(tb / "eval_wiki_long")[LOSS] == logged(trainer.state.log_history, "eval_wiki_long_loss")
    assert written(tb / "test")["combined/accuracy"] == [(8, pytest.approx(metrics["test_accuracy"]))]


def test_scoring_the_training_set_stays_off_the_training_curve(make, tb):
    trainer = make()
    trainer.train()
    metrics = trainer.evaluate(trainer.train_dataset, metric_key_prefix="train")
    assert steps(written(tb / "train")[LOSS]) == [2, 4, 6, 8]
    assert written(tb / "train_set")[LOSS] == [(8, pytest.approx(metrics["train_loss"]))]


def test_the_users_own_numbers_and_strings_appear(make, tb, caplog):
    values = {"a": 1, "b": np.float32(2), "c": torch.tensor([3.0]), "eval_a": 4.0, "note": "so far \ud800"}
    trainer = make(At(3, lambda: trainer.log(dict(values))), save_strategy="steps", save_steps=4)
    trainer.train()
    train = written(tb / "train")
    assert [train[f"combined/{key}"] for key in "abc"] == [[(3, 1)], [(3, 2)], [(3, 3)]]
    assert written(tb / "eval")["combined/a"] == [(3, 4)]
    assert train["text/note"] == [(3, r"    so far \ud800")]
    assert warnings_in(caplog) == []


def test_other_values_get_one_warning_per_key_and_checkpoints_still_save(make, tb, caplog):
    def log():
        trainer.log({"matrix": np.eye(2), "pair": torch.ones(2), "table": [{"a": 1}], "nothing": None})

    trainer = make(At(1, log), At(3, log), save_strategy="steps", save_steps=4)
    trainer.train()
    assert [warning.split("'")[1] for warning in warnings_in(caplog)] == [
        "matrix",
        "pair",
        "table",
        "nothing",
    ]
    assert steps(written(tb / "train")[LOSS]) == [2, 4, 6, 8]


def test_arguments_and_config_are_recorded_without_secrets(tmp_path):
    trainer_with_secrets(tmp_path, recommended_callbacks()).train()
    (folder,) = tmp_path.glob("runs/*/train")
    arguments, config = (json.loads(written(folder)[tag][0][1]) for tag in ("args", "model_config"))
    assert (arguments["learning_rate"], arguments["lr_scheduler_type"]) == (1e-3, "linear")
    assert (arguments["storage"], config["hidden_size"]) == ({"retries": 3}, 16)
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert {"report.html", "trainkit_run.json"} <= {file.name for file in files}
    assert [file.name for file in files if SECRET.encode() in file.read_bytes()] == []


def test_the_default_folder_is_under_output_dir_and_announced_once(tmp_path, caplog):
    trainer = classifier_trainer(tmp_path / "my run", [CombinedTensorBoardCallback])
    trainer.train()
    trainer.evaluate()
    (run,) = (tmp_path / "my run" / "runs").iterdir()
    assert runs_under(run) == ["eval", "train"]
    commands = [message for message in caplog.messages if "tensorboard --logdir" in message]
    assert commands == [f"See the curves with: tensorboard --logdir '{run.parent}'"]


def test_the_folder_given_to_transformers_is_used(tmp_path, tb, monkeypatch):
    trainer = classifier_trainer(tmp_path / "out", [CombinedTensorBoardCallback])
    if getattr(trainer.args, "logging_dir", None):
        trainer.args.logging_dir = str(tb)
    else:
        monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tb))
    trainer.train()
    assert runs_under(tb) == ["eval", "train"]


def test_the_callers_writers_are_used_and_left_open(tmp_path, tb):
    with SummaryWriter(tb / "train") as train, SummaryWriter(tb / "validation") as validation:
        callback = CombinedTensorBoardCallback(tb_writers={"train": train, "eval": validation})
        trainer = classifier_trainer(tmp_path / "out", [callback])
        trainer.train()
        trainer.predict(trainer.eval_dataset)
        assert None not in (train.file_writer, validation.file_writer)
        assert runs_under(tb) == ["test", "train", "validation"]
        assert written(tb / "validation")[LOSS] == logged(trainer.state.log_history, "eval_loss")
        assert written(tb / "train")[LOSS] == logged(trainer.state.log_history, "loss")


@pytest.mark.parametrize(
    "arguments", [{"log_dir": {}}, {"tb_writers": ["a"]}, {"tb_writers": {"train": "a"}}]
)
def test_a_wrong_argument_is_named(arguments):
    with pytest.raises(TypeError, match=f"{next(iter(arguments))} must be"):
        CombinedTensorBoardCallback(**arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [({"eval_steps": 3, "max_steps": 9}, [3, 6, 9]), ({"eval_strategy": "epoch", "max_steps": 32}, [16, 32])],
)
def test_every_evaluation_has_a_training_point(make, tb, arguments, expected):
    make(logging_strategy="no", **arguments).train()
    assert steps(written(tb / "train")[LOSS]) == steps(written(tb / "eval")[LOSS]) == expected


def test_a_fresh_run_gets_a_new_folder_and_leaves_the_old_files_alone(make, tb):
    make().train()
    before = {file: file.read_bytes() for file in tb.rglob("*tfevents*")}
    trainer = make()
    trainer.train()
    trainer.train()
    assert runs_under(tb) == ["eval", "run-2/eval", "run-2/train", "run-3/eval", "run-3/train", "train"]
    assert {file: file.read_bytes() for file in tb.glob("*/*tfevents*")} == before
    assert written(tb / "run-3/train")[LOSS] == logged(trainer.state.log_history, "loss")


def test_another_programs_curves_are_not_drawn_over(make, tb):
    with SummaryWriter(tb / "train") as writer:
        writer.add_scalar(LOSS, 1.0, 100)
    make().train()
    assert runs_under(tb) == ["run-2/eval", "run-2/train", "train"]


@pytest.mark.parametrize(
    ("hp_name", "prefix"), [(None, "trial-"), (lambda trial: f"try{trial.number}", "try")]
)
def test_each_search_trial_gets_its_own_folder(make, tb, hp_name, prefix):
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    make(trainer={"model_init": lambda: tiny_classifier()}).hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 1e-4, 1e-2)},
        backend="optuna",
        n_trials=2,
        hp_name=hp_name,
    )
    assert runs_under(tb) == [f"{prefix}{number}/{split}" for number in (0, 1) for split in ("eval", "train")]
    assert steps(written(tb / f"{prefix}1/train")[LOSS]) == [2, 4, 6, 8]


@pytest.mark.parametrize("eval_on_start", [False, True])
def test_evaluating_first_starts_the_same_curve(make, tb, eval_on_start):
    trainer = make(eval_on_start=eval_on_start)
    first = trainer.evaluate()["eval_loss"]
    assert written(tb / "eval")[LOSS] == [(0, pytest.approx(first))]
    trainer.train()
    assert runs_under(tb) == ["eval", "train"]
    assert steps(written(tb / "eval")[LOSS]) == [0, 4, 8]


def test_scores_of_the_restored_best_model_do_not_bend_the_curve(make, tb):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = make(save_strategy="steps", save_steps=4, learning_rate=1e-2, max_steps=16, **best)
    trainer.train()
    best_step, curve = trainer.state.best_global_step, logged(trainer.state.log_history, "eval_loss")
    assert best_step < 16
    final = trainer.evaluate()["eval_loss"]
    trainer.predict(trainer.eval_dataset)
    assert written(tb / "eval")[LOSS] == curve
    assert written(tb / "eval")["summary/loss"] == [(best_step, pytest.approx(final))]
    assert steps(written(tb / "test")[LOSS]) == [best_step]


def test_the_stock_logger_works_beside_it(tmp_path):
    trainer = classifier_trainer(tmp_path, [CombinedTensorBoardCallback], report_to="tensorboard")
    trainer.train()
    found = [written(tmp_path / run) for run in runs_under(tmp_path)]
    losses = logged(trainer.state.log_history, "loss")
    assert [run["train/loss"] for run in found if "train/loss" in run] == [losses]
    assert [run[LOSS] for run in found if "optimizer/grad_norm" in run] == [losses]


def test_the_callback_can_be_pickled_during_a_run(make):
    copies = []
    trainer = make(At(5, lambda: copies.append(pickle.loads(pickle.dumps(callback)))))
    (callback,) = (
        c for c in trainer.callback_handler.callbacks if isinstance(c, CombinedTensorBoardCallback)
    )
    trainer.train()
    assert [copy.log_dir for copy in copies] == [callback.log_dir]


def test_a_nan_that_trainer_logs_as_zero_is_drawn_as_nan(tmp_path):
    trainer = classifier_trainer(
        tmp_path, [CombinedTensorBoardCallback(tmp_path / "tb"), AfterStep({4}, poison)]
    )
    trainer.train()
    assert logged(trainer.state.log_history, "loss")[-1] == (8, 0)
    assert [math.isnan(value) for _, value in written(tmp_path / "tb/train")[LOSS]] == [
        False,
        False,
        True,
        True,
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"max_steps": 3}, [1, 2, 3]),
        ({"max_steps": 32}, [*range(3, 31, 3), 32]),
        ({"max_steps": 12, "logging_steps": 100}, [*range(1, 13)]),
        ({"max_steps": 12, "logging_steps": 5}, [5, 10]),
    ],
)
def test_a_short_run_gets_about_ten_points_and_a_word_on_its_unused_eval_set(
    make, tb, caplog, arguments, expected
):
    make(**{"logging_steps": 500, "eval_strategy": "no"} | arguments).train()
    assert steps(written(tb / "train")[LOSS]) == expected
    (warning,) = warnings_in(caplog)
    assert 'eval_strategy="steps"' in warning


def test_no_added_point_falls_just_beside_an_evaluations(make, tb):
    make(logging_steps=500, max_steps=30, eval_steps=10).train()
    assert steps(written(tb / "train")[LOSS]) == [3, 6, 10, 12, 15, 18, 20, 24, 27, 30]


class TakesAnyKeyword(torch.nn.Module):
    """Trainer finds no label argument here, and expects the loss to be divided by num_items_in_batch."""

    def __init__(self):
        super().__init__()
        self.inner = tiny_classifier()

    def forward(self, **batch):
        logits = self.inner(input_ids=batch["input_ids"]).logits
        return {"loss": torch.nn.functional.cross_entropy(logits, batch["labels"]), "logits": logits}


@pytest.mark.slow
@pytest.mark.parametrize("others", [[], [TrainingHealthCallback]], ids=["alone", "with the health check"])
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "give no loss"),
        ({"label_names": ["labels"], "gradient_accumulation_steps": 4}, "4 times too large"),
    ],
)
def test_a_missing_or_multiplied_loss_is_told_once(make, caplog, others, arguments, words):
    make(*others, trainer={"model": TakesAnyKeyword()}, remove_unused_columns=False, **arguments).train()
    assert sum(words in warning for warning in warnings_in(caplog)) == 1


def test_nested_scores_become_curves_and_the_main_one_leads_across_a_resume(make, tb, caplog):
    def seqeval(scored):
        return {"PER": {"f1": np.float32(0.5), "number": np.int64(3)}, "overall_f1": 0.25}

    arguments = {"trainer": {"compute_metrics": seqeval}, "save_strategy": "steps", "save_steps": 4}
    make(max_steps=4, **arguments).train()
    make(**arguments).train(resume_from_checkpoint=True)
    train, evaluated = written(tb / "train"), written(tb / "eval")
    assert evaluated["combined/PER/f1"] == [(4, 0.5), (8, 0.5)]
    assert sorted(evaluated)[:3] == ["at_a_glance/loss", "at_a_glance/overall_f1", "combined/PER/f1"]
    assert evaluated["at_a_glance/overall_f1"] == [(4, 0.25), (8, 0.25)]
    assert train["at_a_glance/loss"] == train[LOSS]
    assert steps(train[LOSS]) == [2, 4, 6, 8]
    assert warnings_in(caplog) == []


def test_text_stays_text_and_an_odd_name_costs_no_curve(make, tb):
    rows = classification_rows(4)
    trainer = make(trainer={"eval_dataset": dict.fromkeys(["é" * 300, "é" * 301, "ok"], rows)}, max_steps=4)
    trainer.train()
    trainer.log({"note": "2*3*4 __init__ <b>x</b>\n\n![i](y.png)"})
    assert [steps(written(tb / run)[LOSS]) for run in runs_under(tb)] == [[4], [4], [4], [2, 4]]
    shown = markdown_to_safe_html(written(tb / "train")["text/note"][0][1])
    assert "2*3*4 __init__ &lt;b&gt;x&lt;/b&gt;\n\n![i](y.png)" in shown


def test_the_trials_of_a_search_share_a_folder_and_keep_their_objective(tmp_path, monkeypatch):
    dates = map(str, range(9))
    monkeypatch.setattr("hf_trainkit._curves.tensorboard.dated_name", lambda: next(dates))
    parts = {"model_init": lambda: TwoTerms(), "compute_metrics": None}
    trainer = classifier_trainer(
        tmp_path, [CombinedTensorBoardCallback, LossTermsCallback], trainer=parts, max_steps=4
    )
    best = trainer.hyperparameter_search(lambda trial: {}, backend="optuna", n_trials=2)
    assert runs_under(tmp_path / "runs") == [
        f"0/trial-{n}/{split}" for n in (0, 1) for split in ("eval", "train")
    ]
    assert "eval_penalty" in trainer.state.log_history[-2]
    assert best.objective == trainer.state.log_history[-2]["eval_loss"]
