"""One run on two real processes: killed under torchrun, then resumed under `accelerate launch`."""

from types import SimpleNamespace

import pytest

from hf_trainkit import TrainMetricsCallback
from tests.support.curves import LOSS, At, Crash, crash, runs_under, steps, tensorboard, wandb_runs, written
from tests.support.curves_run import curves_trainer
from tests.support.mlflow_runs import mlflow_runs
from tests.support.processes import free_port, run_on_two_ranks, run_python

pytestmark = pytest.mark.slow

SCRIPT = ["-m", "tests.support.curves_run"]
KEYS = {"train": "loss", "eval": "eval_loss", "train_sample": "train_sample_loss"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("two")
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2, "--num_machines", 1]
    launch += ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("WANDB_SERVICE", raising=False)  # an earlier test's, which would outlive the kill
        for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(out))
        patch.setenv("MLFLOW_TRACKING_URI", (out / "mlruns").as_uri())
        _, killed = run_on_two_ranks(*SCRIPT, out, "--trackers", "--kill_at", 11)
        assert "SIGKILL" in killed, killed
        (folder,) = (out / "runs").iterdir()
        before_resume = {split: written(folder / split)[LOSS] for split in KEYS}
        code, resumed = run_python(*launch, *SCRIPT, out, "--trackers", "--resume")
        assert code == 0, resumed
    return SimpleNamespace(out=out, folder=folder, before_resume=before_resume, outputs=[killed, resumed])


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    """It is resumed too, since a resumed run takes a new training sample."""
    out = tmp_path_factory.mktemp("one")
    with pytest.raises(Crash):
        curves_trainer(out, [TrainMetricsCallback(24), At(7, crash)]).train()
    (trainer := curves_trainer(out, [TrainMetricsCallback(24)])).train(resume_from_checkpoint=True)
    history = trainer.state.log_history
    return {
        split: [
            (entry["step"], pytest.approx(entry[key], abs=tolerance)) for entry in history if key in entry
        ]
        for split, key in KEYS.items()
        # Version 4 rounds the training loss to four places.
        for tolerance in [1.1e-4 if split == "train" else 1e-6]
    }


def test_both_launchers_start_two_processes_that_say_things_once(run):
    for output in run.outputs:
        assert output.count("rank 0 of 2") == output.count("rank 1 of 2") == 1
        assert output.count("tensorboard --logdir") == 1
        assert output.count("CombinedTensorBoardCallback skips 'shape'") == 1


def test_each_point_is_written_once_with_the_value_of_one_process(run, one_process):
    assert steps(run.before_resume["train"]) == [2, 4, 6, 8, 10]
    for split, curve in one_process.items():
        assert steps(run.before_resume[split]) == steps(curve[:-1])
        alike = 3 if split == "train_sample" else 5
        assert run.before_resume[split][:alike] == curve[:alike]


def test_after_the_resume_tensorboard_shows_the_curves_of_one_process(run, one_process):
    assert runs_under(run.out / "runs") == [f"{run.folder.name}/{split}" for split in sorted(KEYS)]
    with tensorboard(run.folder, load_fast="false") as served:
        for split, curve in one_process.items():
            assert served(split, LOSS, curve) == curve


def test_each_launch_has_one_wandb_run_and_the_last_has_the_whole_curves(run, one_process):
    killed, resumed = wandb_runs(run.out)
    assert killed.id != resumed.id  # Offline, one id would let the second sync erase the first.
    assert resumed.panels("loss")[-1] == one_process
    assert resumed.values("eval/loss") == one_process["eval"]


def test_both_launches_share_one_mlflow_run_that_has_the_whole_curves(run, one_process):
    (shared,) = mlflow_runs(run.out)
    assert (shared.state, shared.tags["trainkit.status"]) == ("FINISHED", "finished")
    assert "Resumed from step 6" in shared.tags["trainkit.status_detail"]
    # The first attempt's later points stay, and its training sample was another.
    assert {
        split: list(dict(curve).items()) for split, curve in shared.overlay("loss").items()
    } == one_process
