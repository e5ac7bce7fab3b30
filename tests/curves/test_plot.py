import io
import math

import pytest

from hf_trainkit import plot_curves
from tests.support.histories import closing_summary, eval_logs, falling, training_logs, write_run
from tests.support.trainers import classifier_trainer

EVALS = eval_logs(100, loss=[0.9, 0.6, 0.5, 0.55, 0.7], accuracy=[0.5, 0.6, 0.7, 0.8, 0.75])


@pytest.fixture
def folder(tmp_path):
    return write_run(tmp_path / "base", training_logs(falling()), EVALS)


def named_lines(axes):
    return {line.get_label(): line for line in axes.lines if not line.get_label().startswith("_")}


def stars(axes):
    return [tuple(line.get_xydata()[0]) for line in axes.lines if line.get_marker() == "*"]


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_real_run_has_a_panel_per_metric_with_train_and_eval_overlaid(tmp_path):
    trainer = classifier_trainer(tmp_path)
    trainer.train()
    trainer.save_state()
    figure = plot_curves(tmp_path)
    assert [axes.get_title() for axes in figure.axes] == ["loss", "accuracy"]
    lines = named_lines(figure.axes[0])
    for split, key in (("train", "loss"), ("eval", "eval_loss")):
        logged = [[entry["step"], entry[key]] for entry in trainer.state.log_history if key in entry]
        assert lines[split].get_xydata().tolist() == logged
    assert figure.canvas.manager is None  # pyplot does not know it


def test_best_step_is_trainers_own_or_else_the_best_by_the_main_metric(folder):
    assert [stars(axes) for axes in plot_curves(folder).axes] == [[(400, 0.55)], [(400, 0.8)]]
    write_run(folder, training_logs(falling()), EVALS, best_global_step=300)
    assert legend(plot_curves(folder)) == ["train", "eval", "best step (300)"]


def test_score_of_the_reloaded_best_model_is_not_drawn_at_the_last_step(folder):
    again = [EVALS[2] | {"step": 500}]
    write_run(folder, EVALS, closing_summary(500), again, best_global_step=300)
    assert list(named_lines(plot_curves(folder).axes[0])["eval"].get_ydata()) == [0.9, 0.6, 0.5, 0.55, 0.7]


def test_lines_of_several_runs_differ_in_more_than_colour(tmp_path):
    runs = [write_run(tmp_path / name / "out", training_logs(falling()), EVALS) for name in "abc"]
    figure = plot_curves(runs)
    lines = named_lines(figure.axes[0]).values()
    assert len({(line.get_marker(), line.get_linestyle()) for line in lines}) == 6
    assert legend(figure) == ["a/out", "b/out", "c/out", "train", "eval", "best step"]


def test_smoothing_calms_the_line_and_keeps_the_raw_one_faint(tmp_path):
    axes = plot_curves(write_run(tmp_path, training_logs([1.0, 3.0] * 30)), smooth=0.9).axes[0]
    raw, smoothed = axes.lines
    assert list(raw.get_ydata()) == [1.0, 3.0] * 30
    assert raw.get_alpha() < 0.5
    assert smoothed.get_ydata()[0] == pytest.approx(1.0)
    assert list(smoothed.get_ydata()[-10:]) == pytest.approx([2.0] * 10, abs=0.06)


def test_tail_fits_both_axes_to_the_last_steps(folder):
    axes = plot_curves(folder, tail=0.2).axes[0]
    assert named_lines(axes)["train"].get_xdata()[0] == 400
    assert axes.get_xlim()[0] > 350
    assert axes.get_ylim()[1] < 0.8


def test_metrics_choose_and_order_the_panels(folder):
    figure = plot_curves(folder, metrics=["learning_rate", "eval_accuracy"])
    assert [axes.get_title() for axes in figure.axes] == ["learning_rate", "accuracy"]


def test_nan_that_trainer_logged_as_zero_is_marked_and_not_drawn_as_zero(tmp_path):
    figure = plot_curves(write_run(tmp_path, training_logs([3.4, 2.6, 0.0], grad_norm=[1, 1, math.nan])))
    assert math.isnan(named_lines(figure.axes[0])["train"].get_ydata()[-1])
    assert "NaN or infinite" in legend(figure)


def test_long_history_is_thinned_but_keeps_its_spike(tmp_path):
    losses = [9.0 if step == 12_345 else 1.0 for step in range(20_000)]
    line = named_lines(plot_curves(write_run(tmp_path, training_logs(losses))).axes[0])["train"]
    assert len(line.get_xdata()) < 5000
    assert max(line.get_ydata()) == 9.0


@pytest.mark.slow
def test_odd_names_and_values_are_drawn(tmp_path):
    scores = eval_logs(**{"$\\cost$": [1, 2], "report": ["text", [{"a": 1}]], "_private": [None, 1]})
    figure = plot_curves([write_run(tmp_path / name, scores) for name in ("_a", "$b^$")])
    figure.savefig(io.BytesIO(), format="svg")
    assert len(figure.axes) == 2
    assert len(legend(figure)) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"smooth": 1}, "below 1"),
        ({"smooth": math.nan}, "below 1"),
        ({"tail": 50}, "at most 1"),
        ({"metrics": "f1"}, "'f1'. Choose from: accuracy, "),
    ],
)
def test_bad_options_are_refused(folder, options, message):
    with pytest.raises(ValueError, match=message):
        plot_curves(folder, **options)


def test_run_with_nothing_to_draw_says_why(tmp_path):
    with pytest.raises(ValueError, match="smaller logging_steps"):
        plot_curves(write_run(tmp_path, closing_summary(30)))


def test_the_default_figure_fits_a_page_leads_with_what_matters_and_names_the_rest(tmp_path):
    classes = {
        f"C{n}_{score}": [0, (n + 1) / 200] for n in range(160) for score in ("f1", "precision", "recall")
    }
    scores = eval_logs(rows_seen=[9, 9], **classes, overall_recall=[0.2, 0.3], overall_f1=[0.2, 0.4])
    figure = plot_curves(write_run(tmp_path, training_logs(falling()), scores))
    assert [axes.get_title() for axes in figure.axes] == ["loss", "overall_f1", "overall_recall"]
    assert "480 further metrics (C0_f1, " in figure.get_supxlabel()
    assert "1 constant (rows_seen)" in figure.left_out
    many = {f"metric_{letter}": falling() for letter in "abcdefghijklmnopqrst"}
    figure = plot_curves(write_run(tmp_path, training_logs(falling(), **many, reward=falling())))
    assert [axes.get_title() for axes in figure.axes][:3] == ["reward", "loss", "metric_a"]
    assert len(figure.axes) == 12
    assert (figure.get_size_inches() <= (8.27, 11)).all()
