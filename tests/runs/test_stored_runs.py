"""Run directories of every released format still open. Never regenerate the stored ones."""

import csv
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import finetune
from finetune.artifacts.metadata import FORMAT
from tests.helpers import read_csv_rows, run_cli


@pytest.mark.parametrize("format", range(1, FORMAT + 1))
def test_a_stored_run_opens_and_reproduces_its_predictions(format, image_directory, capsys):
    run = finetune.load(Path(__file__).with_name(f"format_{format}"))
    with run.directory.predictions.open() as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == "test"]
    predictions = run.predict([image_directory / row["path"] for row in rows], 1, "float32")
    assert [prediction.label for prediction in predictions] == [row["predicted"] for row in rows]
    assert [prediction.confidence for prediction in predictions] == pytest.approx(
        [float(row["confidence"]) for row in rows], abs=0.01
    )
    assert run.evaluate(image_directory)["accuracy"] == run.metrics["test"]["accuracy"]
    assert run.directory.read_config().recipe.name == {1: "tail", 2: "auto", 3: "auto"}[format]
    assert run.metadata.decoder.version == (2 if format == 3 else 1)
    run_cli("resume", f"run={run.path}")
    assert "Test accuracy" in capsys.readouterr().err


def test_a_stored_format_2_run_keeps_its_plan_scores_and_ood_head(image_directory):
    run = finetune.load(Path(__file__).with_name("format_2"))
    assert run.directory.read_plan().split.out_of_fold
    noise = np.random.default_rng(0).integers(0, 2, (32, 32, 3), np.uint8) * 255
    assert run.predict([noise])[0].unfamiliar
    assert sum(prediction.unfamiliar for prediction in run.predict(image_directory / "test")) <= 3
    strict = run.threshold("strict", label="red", min_recall=0.8)
    assert strict.metrics["test"]["accuracy"] > 0.8


def test_a_run_that_format_1_left_unfinished_resumes_on_its_stored_split(
    image_directory, tiny_model_overrides, capsys
):
    directory = shutil.copytree(Path(__file__).with_name("format_1_unfinished"), Path("run"))
    Path("photos").symlink_to(image_directory)
    shutil.copy(tiny_model_overrides[1].removeprefix("model.path="), "tiny.keras")
    held_out = {
        row["digest"] for row in read_csv_rows(directory / "split.csv") if row["split"] == "val"
    }
    run_cli("resume", "run=run")
    assert re.findall(r"tail (\d)/5", capsys.readouterr().err) == ["4", "5"]
    run = finetune.load(directory)
    assert {
        digest.hex() for digest, split in run.directory.read_splits().items() if split == "val"
    } == held_out
    assert run.metadata.decoder.version == 1
    assert run.metadata.decoder.geometry.fit == "crop" and run.metrics["test"]["accuracy"] > 0.9
