"""tracker=mlflow, against a real local store."""

from pathlib import Path

import pytest

import finetune
from finetune import FinetuneError
from finetune.reporting.tracking import import_mlflow
from tests.helpers import run_cli


@pytest.fixture
def list_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "colors")
    client = import_mlflow().MlflowClient()

    def search_runs():
        runs = client.search_runs([client.get_experiment_by_name("colors").experiment_id])
        return client, sorted(runs, key=lambda run: run.info.start_time)

    return search_runs


def test_sweep_trials_and_fine_tuning_are_each_logged_once(
    list_runs, tiny_model_overrides, image_directory, train_tiny_model
):
    settings = [*tiny_model_overrides, f"data.path={image_directory}", "tracker=mlflow"]
    run_cli("-m", *settings, "probe.l2=0.1,1", "hydra.sweep.dir=sweep")
    tuned = train_tiny_model("train.epochs=2", output="tuned")
    for _ in range(2):  # a finished run can be logged afterwards
        train_tiny_model("train.epochs=2", "tracker=mlflow", output="tuned")
    client, logged = list_runs()
    assert [run.data.params.get("probe.l2") for run in logged] == ["0.1", "1.0", None]
    for run, saved in zip(
        logged, [*map(finetune.load, ("sweep/0", "sweep/1")), tuned], strict=True
    ):
        assert run.info.status == "FINISHED"
        assert run.data.metrics["test/loss"] == saved.metrics["test"]["loss"]
        report = client.download_artifacts(run.info.run_id, "report.html", ".")
        assert Path(report).read_bytes() == saved.directory.report.read_bytes()
    history = client.get_metric_history(logged[-1].info.run_id, "history/val_loss")
    values = [metric.value for metric in sorted(history, key=lambda metric: metric.step)]
    assert values == [row["val_loss"] for row in tuned.metrics["history"]]


def test_an_unusable_store_keeps_the_run(train_tiny_model, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "unknown-scheme:store")
    with pytest.raises(FinetuneError, match="is finished, but tracker=mlflow cannot log it"):
        train_tiny_model("tracker=mlflow", output="run")
    assert finetune.load("run").metrics["test"]["accuracy"] > 0.9
