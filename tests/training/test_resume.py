import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from tensorflow.python.util._pywrap_util_port import IsMklEnabled

import finetune
from finetune import FinetuneError
from tests.helpers import (
    create_class_directories,
    create_image,
    read_metrics,
    read_saved_weights,
    run_cli,
    run_cli_subprocess,
    save_image,
)

KILL_COUNT = int(os.environ.get("FINETUNE_KILLS", 4))
# Each kill follows one of these log lines by a random delay, so that every phase is covered.
PHASES = ["decoded ", "frozen layers' outputs", "tail 2/", "tail 12/12"]


class InterruptAtEpoch(keras.callbacks.Callback):
    def __init__(self, epoch):
        super().__init__()
        self.epoch, self.epochs_run = epoch, []

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == self.epoch:
            raise KeyboardInterrupt
        self.epochs_run.append(epoch)


def interrupt_training(args, directory, log_text, delay, signal_number):
    args = [*args, f"hydra.run.dir={directory}", f"cache.dir={directory}-cache"]
    # The same kernels as in this process, which resumes the run, so that the weights are identical.
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": str(int(IsMklEnabled()))}
    with subprocess.Popen(
        [sys.executable, "-m", "finetune", *args],
        env=environment,
        stderr=subprocess.PIPE,
        text=True,
    ) as job:
        next(line for line in job.stderr if log_text in line)
        time.sleep(delay)
        job.send_signal(signal_number)
        return job.stderr.read(), job.wait()


def test_a_run_killed_at_any_moment_resumes_to_the_same_weights(tiny_model_overrides, tmp_path):
    create_class_directories(tmp_path / "set/train", 60)
    create_class_directories(tmp_path / "set/val", 34, seed=1)
    args = [
        *tiny_model_overrides,
        f"data.path={tmp_path}/set",
        "train.epochs=12",
        "train.batchnorm=train",
        "train.lr=0.003",
    ]
    run_cli(*args, f"hydra.run.dir={tmp_path}/whole")
    delays, unfinished = random.Random(0), 0
    for index in range(KILL_COUNT):
        directory = tmp_path / f"killed{index}"
        interrupt_training(
            args, directory, PHASES[index % 4], delays.uniform(0, 0.2), signal.SIGKILL
        )
        unfinished += not (directory / "metrics.json").exists()
        run_cli("resume", f"run={directory}")
        assert np.array_equal(read_saved_weights(directory), read_saved_weights(tmp_path / "whole"))
        assert read_metrics(directory)["history"] == read_metrics(tmp_path / "whole")["history"]
        assert not list(directory.glob(".partial*"))
    assert unfinished >= 0.75 * KILL_COUNT


def test_sigterm_prints_the_resume_command(tiny_model_overrides, image_directory, tmp_path):
    args = [*tiny_model_overrides, f"data.path={image_directory}", "train.epochs=5000"]
    stderr, status = interrupt_training(args, tmp_path / "my run", "tail 2/", 0, signal.SIGTERM)
    assert (
        status == 130 and f"resume 'run={tmp_path}/my run'" in stderr and "Traceback" not in stderr
    )


def test_resuming_restores_the_optimizer_and_early_stopping_and_repeats_no_epoch(
    train_tiny_model, tmp_path
):
    settings = (
        "train.epochs=30",
        "train.schedule=plateau",
        "train.lr=0.05",
        "train.patience=5",
        "train.warmup=0",
    )
    uninterrupted = train_tiny_model(*settings, callbacks=[InterruptAtEpoch(None)])
    history = uninterrupted.metrics["history"]
    assert history[-1]["learning_rate"] < 0.05 and len(history) < 31
    with pytest.raises(KeyboardInterrupt):
        train_tiny_model(*settings, output=tmp_path, callbacks=[InterruptAtEpoch(len(history) - 2)])
    resumed = train_tiny_model(
        *settings, output=tmp_path, callbacks=[callback := InterruptAtEpoch(None)]
    )
    assert callback.epochs_run == [len(history) - 2]
    assert np.array_equal(read_saved_weights(resumed.path), read_saved_weights(uninterrupted.path))


def test_a_finished_run_is_never_modified(train_tiny_model, image_directory, tmp_path, capsys):
    data, directory = shutil.copytree(image_directory, tmp_path / "set"), tmp_path / "run"
    train_tiny_model("recipe=probe", data=data, output=directory)
    before = {path: path.stat().st_mtime_ns for path in directory.rglob("*")}
    train_tiny_model("recipe=probe", data=data, output=directory)
    capsys.readouterr()
    run_cli("resume", f"run={directory}")
    assert "Test accuracy" in capsys.readouterr().err
    with pytest.raises(FinetuneError, match=r"other settings \(seed\)"):
        train_tiny_model("recipe=probe", "seed=1", data=data, output=directory)
    save_image(create_image(5), data / "train/red/new.png")
    with pytest.raises(FinetuneError, match="other images"):
        train_tiny_model("recipe=probe", data=data, output=directory)
    assert {path: path.stat().st_mtime_ns for path in directory.rglob("*")} == before


def test_a_finished_run_is_not_reported_again_after_any_input_changes(
    image_directory, tiny_model_overrides, tmp_path
):
    data = shutil.copytree(image_directory, tmp_path / "set")
    model_path = Path(shutil.copy(tiny_model_overrides[1].removeprefix("model.path="), tmp_path))
    rows = [
        {"path": path, "label": path.parent.name, "split": path.parts[-3], "site": index // 2}
        for index, path in enumerate(sorted(data.glob("*/*/*.png")))
    ]
    unlabelled = save_image(create_image(5), data / "unlabelled.png")

    def train_on_table(rows):
        pd.DataFrame(rows).to_csv(data / "labels.csv", index=False)
        overrides = [f"model.path={model_path}", "data.group=site"]
        return finetune.train(data / "labels.csv", "keras", overrides, output="run")

    assert train_on_table(rows).metrics == train_on_table(rows[::-1]).metrics
    changed_rows = {
        "splits": [rows[0] | {"split": "train"}, *rows[1:]],
        "labels": [rows[0] | {"label": "red"}, *rows[1:]],
        "groups": [rows[0] | {"site": 1}, *rows[1:]],
        "unlabelled images": [*rows, {"path": unlabelled, "split": "test", "site": 99}],
    }
    for name, changed in changed_rows.items():
        with pytest.raises(FinetuneError, match=f"a run on other .*{name}"):
            train_on_table(changed)
    model = keras.saving.load_model(model_path)
    model.set_weights([2 * weight for weight in model.get_weights()])
    model.save(model_path)
    with pytest.raises(FinetuneError, match="a run on other weights"):
        train_on_table(rows)


def test_unrelated_files_are_not_overwritten(train_tiny_model, tmp_path):
    (tmp_path / "config.yaml").write_text("mine: 1")
    with pytest.raises(FinetuneError, match="other files"):
        train_tiny_model(output=tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "mine: 1"


def test_a_full_disk_gives_a_clear_error_and_loses_nothing(
    tiny_model_overrides, image_directory, tmp_path
):
    import resource

    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    process = run_cli_subprocess(
        *tiny_model_overrides,
        f"data.path={image_directory}",
        f"hydra.run.dir={tmp_path}",
        preexec_fn=limit_file_size,
    )
    assert process.returncode == 1 and "error: File too large" in process.stderr
    assert "Traceback" not in process.stderr
    run_cli("resume", f"run={tmp_path}")
    assert read_metrics(tmp_path)["test"]["accuracy"] > 0.9
