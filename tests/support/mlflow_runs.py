"""Reading runs back from a local MLflow store."""

import json
import re
from pathlib import Path
from urllib.parse import parse_qs

from mlflow import MlflowClient


def mlflow_runs(folder, uri=None):
    """Return the runs in `folder/mlruns`, oldest first."""
    client = MlflowClient(uri or (folder / "mlruns").as_uri())
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    return [MLflowRun(client, run) for run in client.search_runs(experiments, order_by=["start_time"])]


class MLflowRun:
    def __init__(self, client, run):
        self.client, self.id, self.name, self.state = (
            client,
            run.info.run_id,
            run.info.run_name,
            run.info.status,
        )
        self.tags, self.params, self.keys = run.data.tags, run.data.params, set(run.data.metrics)
        self.artifacts = Path(run.info.artifact_uri.removeprefix("file://"))

    def values(self, key):
        history = sorted(
            self.client.get_metric_history(self.id, key), key=lambda each: (each.step, each.timestamp)
        )
        return [(each.step, each.value) for each in history]

    def overlay(self, metric):
        """Return the curves, by split, of the chart to which the description links."""
        links = dict(re.findall(r"\[`(.+?)`\]\(#/metric\?(.+?)\)", self.tags["mlflow.note.content"]))
        query = parse_qs(links[metric])
        assert (json.loads(query["runs"][0]), query["x_axis"]) == ([self.id], ["step"])
        return {key.rpartition("/")[2]: self.values(key) for key in json.loads(query["plot_metric_keys"][0])}
