"""Logging a finished run to an experiment tracker."""

import os
import re
import time
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from finetune._internal.console import log
from finetune.artifacts.saved_run import SavedRun
from finetune.config.schema import list_settings
from finetune.errors import FinetuneError, import_extra

_EXPERIMENT = "finetune"  # unless MLFLOW_EXPERIMENT_NAME is set
_DIRECTORY_TAG, _MODEL_TAG = "finetune.run", "finetune.model"


def import_mlflow() -> ModuleType:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    return import_extra("mlflow", "mlflow")


def log_to_mlflow(run: SavedRun) -> None:
    """Log the settings, the metrics and the report, unless the store has this run already."""
    mlflow = import_mlflow()
    try:
        client = mlflow.MlflowClient()
        run_id = _write_run(mlflow.entities, client, run)
    except Exception as error:  # its stores raise their own, SQL and HTTP errors
        raise FinetuneError(
            f"{run.path} is finished, but tracker=mlflow cannot log it: {error}\n"
            "Check MLFLOW_TRACKING_URI, then repeat the command with "
            f"hydra.run.dir={run.path}. It will only log the run."
        ) from error
    log.info(f"MLflow run: {run_id}")


def _write_run(entities: ModuleType, client: Any, run: SavedRun) -> str:
    experiment_id = _get_experiment_id(client)
    query = f"tags.`{_MODEL_TAG}` = '{run.identity}' and attributes.status = 'FINISHED'"
    for existing in client.search_runs([experiment_id], query):
        if existing.data.tags[_DIRECTORY_TAG] == str(run.path):
            return existing.info.run_id
    tags = {_DIRECTORY_TAG: str(run.path), _MODEL_TAG: run.identity}
    run_id = client.create_run(experiment_id, tags=tags, run_name=run.path.name).info.run_id
    settings = list_settings(run.directory.read_config())
    params = [entities.Param(key, str(value)) for key, _, value in settings if value is not None]
    timestamp = int(time.time() * 1000)
    metrics = [
        entities.Metric(name, value, timestamp, step)
        for name, value, step in _iterate_metrics(run.metrics)
    ]
    client.log_batch(run_id, metrics, params)
    directory = run.directory
    for path in (directory.report, directory.metrics, directory.plan, directory.config):
        if path.exists():
            client.log_artifact(run_id, str(path))
    client.set_terminated(run_id)
    return run_id


def _get_experiment_id(client: Any) -> str:
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _EXPERIMENT)
    if not (experiment := client.get_experiment_by_name(name)):
        try:
            return client.create_experiment(name)
        except Exception:  # a parallel trial may have created it meanwhile
            if not (experiment := client.get_experiment_by_name(name)):
                raise
    return experiment.experiment_id


def _iterate_metrics(metrics: Mapping[str, Any]) -> Iterator[tuple[str, float, int]]:
    """Yield (name, value, step) for the scalars of each split, and of each row of the history."""
    rows = [(split, 0, metrics.get(split, {})) for split in ("val", "test")]
    rows += [("history", step, row) for step, row in enumerate(metrics["history"], 1)]
    for prefix, step, row in rows:
        for name, value in row.items():
            if type(value) in (int, float):
                yield f"{prefix}/{re.sub(r'[^\w.-]', '_', name)}", value, step
