import csv
import gc
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import yaml
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from finetune import FinetuneError
from finetune.training.feature_cache import FeatureCache
from tests.helpers import read_metrics, run_cli, run_cli_subprocess


@pytest.fixture
def sweep_args(tiny_model_overrides, image_directory):
    return ["-m", *tiny_model_overrides, f"data.path={image_directory}", "hydra.sweep.dir=out"]


def read_results():
    return list(csv.DictReader(Path("out/results.csv").read_text().splitlines()))


def test_failed_trial_is_reported_immediately_and_finished_trials_are_reused(sweep_args, capsys):
    args = [*sweep_args, "train.epochs=3", "train.head_lr_scale=1e40,0,100"]
    with pytest.raises(FinetuneError, match="1 of 3 trials failed"):
        run_cli(*args)
    stderr = capsys.readouterr().err
    assert stderr.index("trial 0 failed") < stderr.index("Trial 1")
    assert float(read_results()[-1]["train.head_lr_scale"]) == 1e40
    keys = [(-float(row["val_accuracy"]), float(row["val_loss"])) for row in read_results()[:2]]
    assert keys == sorted(keys) and f"by validation accuracy: {read_results()[0]['run']}" in stderr
    assert EventAccumulator("out/1/tensorboard").Reload().PluginTagToContent("hparams")
    modified_time = Path("out/1/model.keras").stat().st_mtime_ns
    Path("out/2/metrics.json").unlink()
    with pytest.raises(FinetuneError):
        run_cli(*args)
    assert Path("out/1/model.keras").stat().st_mtime_ns == modified_time
    assert Path("out/2/metrics.json").exists()


def test_cross_validation_reports_mean_and_spread_and_extracts_features_once(
    sweep_args, monkeypatch
):
    computed, compute = [], FeatureCache.compute
    monkeypatch.setattr(
        FeatureCache, "compute", lambda f, p, *r: computed.extend(p) or compute(f, p, *r)
    )
    run_cli(*sweep_args, "recipe=probe", "data.fold=0,1,2,3,4")
    [row], folds = read_results(), [read_metrics(f"out/{n}")["val"] for n in range(5)]
    assert float(row["val_accuracy"]) == pytest.approx(
        np.mean([f["accuracy"] for f in folds]), abs=1e-4
    )
    assert row["spread"] and sum(fold["photos"] for fold in folds) == 69 and len(computed) == 93


def test_trials_leak_no_graphs_or_variables(sweep_args):
    def count_tensorflow_objects():
        gc.collect()
        return sum(issubclass(type(item), tf.Graph | tf.Variable) for item in gc.get_objects())

    sweep_args += ["train.epochs=1", "precision=bfloat16"]
    run_cli(*sweep_args, "seed=0")
    before = count_tensorflow_objects()
    run_cli(*sweep_args, "seed=0,1,2,3")
    assert count_tensorflow_objects() <= before


@pytest.mark.parametrize(
    "plugin",
    [
        "hydra/launcher=joblib hydra.launcher.n_jobs=2 probe.l2=0.1,1",
        "hydra/launcher=submitit_local probe.l2=0.1,1",
        "hydra/sweeper=optuna hydra.sweeper.n_trials=2 probe.l2=interval(0.01,1)",
    ],
)
def test_sweep_runs_with_hydra_launcher_and_sweeper_plugins(sweep_args, plugin):
    process = run_cli_subprocess(*sweep_args, "recipe=probe", *plugin.split())
    assert process.returncode == 0, process.stderr
    assert [float(row["val_accuracy"]) > 0.8 for row in read_results()] == [True, True]


@pytest.mark.parametrize("direction", ["minimize", "maximize"])
def test_search_optimizes_accuracy_in_either_direction(sweep_args, direction):
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=1", "probe.l2=interval(0.01,1)"]
    run_cli(*sweep_args, "recipe=probe", *search, f"hydra.sweeper.direction={direction}")
    results = yaml.safe_load(Path("out/optimization_results.yaml").read_text())
    assert results["best_value"] == (direction == "maximize")


def test_search_is_reproducible(sweep_args):
    def run_search():
        search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "probe.l2=interval(0.01,1)"]
        run_cli(*sweep_args, *search)
        return sorted(row["probe.l2"] for row in read_results())

    assert run_search() == run_search()
