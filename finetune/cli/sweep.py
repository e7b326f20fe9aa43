"""The trials of a hyperparameter sweep, and the table that ranks them by validation metric."""

import gc
import statistics
import sys
import traceback
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from finetune._internal.console import format_table, log
from finetune._internal.event_file import EventFile
from finetune._internal.files import (
    find_available_path,
    open_text,
    read_json,
    write_csv,
    write_json,
    write_output,
)
from finetune.config.compose import get_override_key, run_hydra, to_absolute_path, to_config
from finetune.errors import FinetuneError, get_user_message

_RECORDS_DIRECTORY = ".trials"


def run_sweep(composed: DictConfig, flags: Sequence[str], overrides: Sequence[str]) -> None:
    directory = to_absolute_path(composed.hydra.sweep.dir)
    # The table lists only this command's trials. Earlier run directories stay, and are reused.
    for record_path in (directory / _RECORDS_DIRECTORY).glob("*.json"):
        record_path.unlink()
    overrides = [*overrides, f"hydra.sweep.dir={directory}"]
    if composed.hydra.sweeper.get("sampler", {}).get("seed", 0) is None:
        overrides.append(f"hydra.sweeper.sampler.seed={composed.seed}")  # for reproducibility
    run_hydra(run_trial, flags, overrides, sweep=True)
    report_sweep(directory)


def run_trial(composed: DictConfig) -> float:
    """Train and record a Hydra job. Return the sweeper's objective; a failure has a metric of 0."""
    from finetune.api.job import run_job

    hydra = HydraConfig.get()
    path, overrides, index = Path(hydra.runtime.output_dir), hydra.overrides.task, hydra.job.num
    log.info(f"\nTrial {index}: {' '.join(overrides)}")
    settings = {get_override_key(item): item.partition("=")[2].strip("'") for item in overrides}
    record: dict[str, Any] = {"settings": settings, "run": str(path), "metric": None, "error": None}
    metric = 0.0
    try:
        if run := run_job(to_config(composed), path):
            record |= {"metric": run.task.metric_names[0], "val": run.metrics["val"]}
            metric = record["val"][record["metric"]] or 0.0
    except Exception as error:
        record["error"] = get_user_message(error) or traceback.format_exc()
        log.error(f"error: trial {index} failed: {record['error']}")
    write_json(Path(hydra.sweep.dir, _RECORDS_DIRECTORY, f"{index:05}.json"), record)
    if "keras" in sys.modules:
        sys.modules["keras"].backend.clear_session(free_memory=False)
    gc.collect()
    # Sweepers minimize by default. In either direction, the optimum must be the best metric.
    return metric if "maximize" in str(hydra.sweeper.get("direction")) else 1 - metric


def report_sweep(sweep_directory: Path) -> None:
    """Write and print the ranked table. The folds of a cross-validation share one row."""
    record_paths = sorted((sweep_directory / _RECORDS_DIRECTORY).glob("*.json"))
    trials = [read_json(path) for path in record_paths]
    keys = dict.fromkeys(key for trial in trials for key in trial["settings"])
    varied = [key for key in keys if len({trial["settings"].get(key) for trial in trials}) > 1]
    compared = [key for key in varied if key != "data.fold"]
    groups = defaultdict(list)
    for trial in trials:
        groups[tuple(trial["settings"].get(key, "") for key in compared)].append(trial)
        if not trial["error"]:
            _log_hparams(trial, varied)
    entries = [(*_summarize_folds(folds), values) for values, folds in groups.items()]
    entries.sort(key=lambda entry: entry[0])
    rows = [(rank, *values, *cells) for rank, (_, cells, values) in enumerate(entries, 1)]
    metric = next(filter(None, (trial["metric"] for trial in trials)), "accuracy")
    header = ("rank", *compared, f"val_{metric}", "spread", "val_loss", "runs", "run", "error")
    path = find_available_path(sweep_directory / "results.csv")
    with write_output(path) as temporary_path, open_text(temporary_path) as file:
        write_csv(file, [header, *rows])
    columns = [index for index in range(len(header)) if any(row[index] != "" for row in rows)]
    print("\n" + format_table([[row[index] for index in columns] for row in (header, *rows)]))
    log.info(f"Table: {path}")
    if rows and not rows[0][-1]:
        log.info(f"Best run, by validation {metric.replace('_', ' ')}: {rows[0][-2]}")
    if failure_count := sum(bool(trial["error"]) for trial in trials):
        raise FinetuneError(f"{failure_count} of {len(trials)} trials failed.")


def _summarize_folds(folds: list[dict[str, Any]]) -> tuple[tuple[float, float], list[Any]]:
    """Return a sort key, and the cells: metric, spread, loss, run count, run and error."""
    if failed := next((trial for trial in folds if trial["error"]), None):
        reason = failed["error"].strip().splitlines()[-1 if "Traceback" in failed["error"] else 0]
        return (1, 0), ["", "", "", len(folds), failed["run"], reason]
    if None in (metrics := [trial["val"][trial["metric"]] for trial in folds]):
        return (1, 0), ["", "", "", len(folds), folds[0]["run"], "no validation metric to rank by"]
    mean, loss = statistics.mean(metrics), statistics.mean(trial["val"]["loss"] for trial in folds)
    spread = round(statistics.stdev(metrics), 4) if len(folds) > 1 else ""
    return (-mean, loss), [round(mean, 4), spread, round(loss, 4), len(folds), folds[0]["run"], ""]


def _log_hparams(trial: dict[str, Any], varied: Sequence[str]) -> None:
    """Write the `varied` settings for TensorBoard's HParams dashboard."""
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb

    def parse_value(text: str) -> float | str:
        try:
            return float(text)
        except ValueError:
            return text

    values = {key: parse_value(trial["settings"].get(key, "")) for key in varied}
    summary = hparams_pb(values, trial_id=Path(trial["run"]).name)
    EventFile(Path(trial["run"], "tensorboard")).write_summaries([summary])
