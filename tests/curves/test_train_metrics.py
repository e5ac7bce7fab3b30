import random
from pathlib import Path

import pytest
import torch
from transformers import EarlyStoppingCallback, TrainerCallback, default_data_collator

from hf_trainkit import CombinedTensorBoardCallback, TrainMetricsCallback
from tests.support.curves import LOSS, logged, runs_under, steps, warnings_in, written
from tests.support.trainers import accuracy, classification_rows, classifier_trainer, same_weights


def test_it_logs_the_training_sets_scores_in_eval_mode_to_every_logger(tmp_path):
    callbacks = [TrainMetricsCallback(), CombinedTensorBoardCallback(tmp_path / "tb")]
    trainer = classifier_trainer(tmp_path, callbacks, report_to="tensorboard")
    trainer.train()
    history = list(trainer.state.log_history)
    plain = classifier_trainer(tmp_path, trainer={"model": trainer.model}).evaluate(trainer.train_dataset)
    assert logged(history, "train_sample_loss")[-1] == (8, plain["eval_loss"])
    assert logged(history, "train_sample_accuracy")[-1] == (8, plain["eval_accuracy"])
    sample = written(tmp_path / "tb/train_sample")
    assert sample == {
        LOSS: logged(history, "train_sample_loss"),
        "combined/accuracy": logged(history, "train_sample_accuracy"),
    }
    (stock,) = runs_under(tmp_path / "runs")
    assert written(tmp_path / "runs" / stock)["train/train_sample_accuracy"] == sample["combined/accuracy"]


@pytest.mark.parametrize("kind", [lambda rows: rows, list, lambda rows: rows.to_iterable_dataset()])
def test_the_sample_is_the_same_each_time_and_scored_once_per_evaluation(tmp_path, kind):
    samples = []

    def compute_metrics(prediction):
        if len(prediction.label_ids) != 8:
            samples.append(prediction.inputs.tolist())
        return {}

    parts = {
        "train_dataset": kind(classification_rows()),
        "eval_dataset": {"a": classification_rows(8), "b": classification_rows(8)},
        "compute_metrics": compute_metrics,
    }
    classifier_trainer(
        tmp_path, [TrainMetricsCallback(10)], trainer=parts, include_for_metrics=["inputs"]
    ).train()
    assert samples == [samples[0]] * 2
    assert len(samples[0]) == 10
    assert all(row in list(classification_rows()["input_ids"]) for row in samples[0])


class NoisyCollator:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, rows):
        batch = default_data_collator(rows)
        batch["input_ids"][:, random.randrange(8)] = torch.randint(64, (), generator=self.generator)
        return batch


def test_weights_early_stopping_and_best_checkpoint_are_as_without_it(tmp_path):
    def train(*callbacks):
        trainer = classifier_trainer(
            tmp_path / str(len(callbacks)),
            [*callbacks, EarlyStoppingCallback(2)],
            trainer={"data_collator": NoisyCollator()},
            max_steps=40,
            learning_rate=1e-2,
            save_strategy="steps",
            save_steps=4,
            load_best_model_at_end=True,
            metric_for_best_model="loss",
            greater_is_better=True,
        )
        trainer.train()
        return trainer

    plain, scored = train(), train(TrainMetricsCallback(16))
    assert scored.state.global_step == plain.state.global_step < 40
    assert scored.state.best_global_step == plain.state.best_global_step
    for key in ("loss", "eval_loss"):
        assert [e.get(key) for e in scored.state.log_history if key in e] == [
            e.get(key) for e in plain.state.log_history if key in e
        ]
    assert same_weights(scored.model, plain.model)


def test_metrics_that_only_fit_the_eval_set_leave_the_loss_and_one_warning(tmp_path, caplog):
    def only_for_eval(prediction):
        assert len(prediction.label_ids) == 16
        return accuracy(prediction)

    trainer = classifier_trainer(tmp_path, [TrainMetricsCallback], trainer={"compute_metrics": only_for_eval})
    trainer.train()
    (warning,) = warnings_in(caplog)
    assert "logs only the loss" in warning
    assert steps(logged(trainer.state.log_history, "train_sample_loss")) == [4, 8]
    assert steps(logged(trainer.state.log_history, "eval_accuracy")) == [4, 8]


def test_a_stream_that_reading_would_use_up_is_left_alone(tmp_path, caplog):
    class Stream(torch.utils.data.IterableDataset):
        rows = iter(classification_rows(40))

        def __iter__(self):
            return self.rows

    trainer = classifier_trainer(tmp_path, [TrainMetricsCallback], trainer={"train_dataset": Stream()})
    trainer.train()
    (warning,) = warnings_in(caplog)
    assert "could use up training rows" in warning
    assert trainer.state.global_step == 8


@pytest.mark.parametrize("number", [0, -1, 0.5, "8", True])
def test_a_wrong_sample_size_is_refused(number):
    with pytest.raises(ValueError, match="num_examples must be"):
        TrainMetricsCallback(number)


def test_later_callbacks_and_compute_metrics_end_with_the_eval_set(tmp_path):
    last_entries = []

    class Later(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **kwargs):
            last_entries.append(state.log_history[-1].get("eval_loss") == metrics["eval_loss"])

    def write_predictions(prediction):
        (tmp_path / "rows.txt").write_text(str(len(prediction.label_ids)))
        return {}

    for is_late in (False, True):
        callbacks = [TrainMetricsCallback] * (not is_late) + [Later]
        trainer = classifier_trainer(tmp_path, callbacks, trainer={"compute_metrics": write_predictions})
        if is_late:
            trainer.add_callback(TrainMetricsCallback)
        plain = classifier_trainer(tmp_path).evaluate()["eval_loss"]
        assert trainer.evaluate()["eval_loss"] == plain
        assert steps(logged(trainer.state.log_history, "train_sample_loss")) == [0]
        assert (tmp_path / "rows.txt").read_text() == "16"
        trainer.train()
        assert (tmp_path / "rows.txt").read_text() == "16"
    assert last_entries == [True] * 6


def test_two_trainers_that_share_the_callbacks_keep_their_own_sample_and_folder(tmp_path):
    shared = [TrainMetricsCallback(), CombinedTensorBoardCallback()]
    one = classifier_trainer(tmp_path / "one", shared, learning_rate=0.03)
    other = classifier_trainer(
        tmp_path / "other", shared, trainer={"train_dataset": classification_rows(seed=7)}
    )
    one.evaluate()
    other.train()
    one.train()
    other.evaluate()
    for trainer in (one, other):
        plain = classifier_trainer(tmp_path, trainer={"model": trainer.model}).evaluate(trainer.train_dataset)
        assert logged(trainer.state.log_history, "train_sample_loss")[-1] == (8, plain["eval_loss"])
        curves = (written(folder).get(LOSS) for folder in Path(trainer.args.output_dir).glob("runs/*/train"))
        assert list(filter(None, curves)) == [logged(trainer.state.log_history, "loss")]


def test_a_best_score_so_far_does_not_take_in_the_sample(tmp_path):
    def eval_scores(*callbacks):
        most = 0

        def compute_metrics(prediction):
            nonlocal most
            most = max(most, len(prediction.label_ids))
            return {"most": most}

        return classifier_trainer(
            tmp_path, callbacks, trainer={"compute_metrics": compute_metrics}
        ).evaluate()["eval_most"]

    assert eval_scores(TrainMetricsCallback) == eval_scores() == 16
