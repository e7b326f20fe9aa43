"""Held-out images that duplicate a training image, or share its group, count in no metric."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import finetune
from finetune.reporting.verdict import format_metric_lines
from finetune.tasks import Multiclass
from finetune.training.validation import get_groups
from tests.helpers import create_class_directories, read_csv_rows, run_cli


def write_table(root, get_group):
    """A table of the images of root/train and root/test, with a `batch` column."""
    rows = (
        f"{path},{path.parent.name},{path.parts[-3]},{get_group(path.parts[-3], index)}\n"
        for split in ("train", "test")
        for index, path in enumerate(sorted(root.glob(f"{split}/*/*")))
    )
    (table := Path("labels.csv")).write_text("path,label,split,batch\n" + "".join(rows))
    return table


def test_every_command_excludes_duplicates_of_training_images(train_tiny_model, image_directory):
    data = shutil.copytree(image_directory, Path("data"))
    for path in sorted(data.glob("train/red/*"))[:5]:
        shutil.copy(path, data / "test/blue")
    run = train_tiny_model("recipe=probe", data=data)
    test = run.metrics["test"]
    assert (test["photos"], test["with_overlap"]["photos"]) == (24, 29)
    assert run.metrics["verdict"]["figure"] == test["accuracy"] > test["with_overlap"]["accuracy"]
    evaluated = run.evaluate(data)
    for key in ("accuracy", "accuracy_interval", "per_class"):
        assert evaluated[key] == test[key]
        assert evaluated["with_overlap"][key] == test["with_overlap"][key]
    [record] = run.threshold("strict", label="blue", min_recall=0.8).metrics["thresholds"]
    assert record["test"]["found"] + record["test"]["missed"] == 8
    for path in sorted((new := create_class_directories(Path("new"), 2, seed=5)).glob("*/*")):
        Image.open(path).save(path.with_suffix(".jpg"), quality=95)
    evaluated = run.evaluate(new)
    assert (evaluated["photos"], evaluated["groups"]) == (12, 6)
    assert evaluated["accuracy_interval"][0] < 0.61  # Wilson's bound for 6 of 6


def test_evaluate_and_compare_respect_explicit_groups(train_tiny_model, image_directory):
    table = write_table(image_directory, lambda split, n: f"{'train' if n < 4 else split}{n // 2}")
    run = train_tiny_model("recipe=probe", "data.group=batch", data=table)
    test, evaluated = run.metrics["test"], run.evaluate(table)
    assert (test["photos"], test["groups"], evaluated["trained_on"]) == (20, 10, 0)
    assert evaluated["accuracy_interval"] == test["accuracy_interval"]
    assert run.evaluate(image_directory / "test")["photos"] == 20
    run.directory.scores.unlink()  # the source's training images now show the overlap
    comparison = run.compare(run, table)
    assert (comparison["photos"], comparison["groups"], comparison["left_out"]) == (
        20,
        10,
        {"learned_from": 4},
    )


def test_splits_that_wholly_overlap_are_replaced_by_out_of_fold_scores(train_tiny_model, capsys):
    data = create_class_directories(Path("data/train").absolute(), 12).parent
    for split in ("val", "test"):
        shutil.copytree(data / "train", data / split)
    run = train_tiny_model("recipe=probe", data=data)
    metrics = run.metrics
    assert (metrics["test"]["photos"], metrics["test"]["with_overlap"]["photos"]) == (0, 36)
    assert "accuracy" not in metrics["test"] and "Every test image" in capsys.readouterr().err
    assert metrics["out_of_fold"] and metrics["verdict"]["part"] == "val"
    assert [row["split"] for row in read_csv_rows(run.directory.split)].count("val") == 36
    assert "test" not in run.threshold("new", label="red", min_recall=0.5).metrics["thresholds"][0]
    run_cli("evaluate", f"run={run.path}", f"data.path={data}")
    assert "Training accuracy" in capsys.readouterr().out and not run.evaluate(data)["held_out"]
    with pytest.raises(finetune.FinetuneError, match="none can validate"):
        train_tiny_model("recipe=tail", data=data)


def test_overlapping_validation_images_neither_select_nor_calibrate(train_tiny_model):
    data = create_class_directories(Path("data/train").absolute(), 10).parent
    create_class_directories(data / "val", 4, seed=1)
    shutil.copytree(data / "val", data / "test")  # never trained on, so no overlap
    clean = train_tiny_model("train.epochs=1", data=data).metrics
    shutil.copytree(data / "train/red", data / "val/blue", dirs_exist_ok=True)
    leaky = train_tiny_model("train.epochs=1", data=data).metrics
    assert (leaky["val"]["photos"], leaky["val"]["with_overlap"]["photos"]) == (12, 22)
    assert leaky["temperature"] == pytest.approx(clean["temperature"], rel=1e-3)
    losses = ([row["val_loss"] for row in metrics["history"]] for metrics in (leaky, clean))
    assert next(losses) == pytest.approx(next(losses), rel=1e-3)
    assert leaky["test"]["photos"] == 12


def test_an_image_sequence_is_one_group_and_no_group_of_another_split():
    dataset = SimpleNamespace(groups={"a": 1, "b": 2, "c": 3, "test": 0})
    probe = SimpleNamespace(
        training_samples=["a", "b", "c"], head_fit=SimpleNamespace(groups=np.array([0, 0, 1]))
    )
    a, b, c = get_groups(dataset, ["a", "b", "c"], probe)
    assert a == b and len({a, c, *get_groups(dataset, ["test"], probe)}) == 3


def test_stored_metrics_that_nest_without_overlap_are_shown_in_the_current_order():
    task, labels = Multiclass(("a", "b")), np.arange(10) % 2
    total, held_out = (
        task.compute_metrics(np.eye(2)[labels[:count]], labels[:count]) for count in (10, 6)
    )
    stored = format_metric_lines(task, {"val": total | {"without_overlap": held_out}})
    assert stored == format_metric_lines(task, {"val": held_out | {"with_overlap": total}})
    assert "6 images" in stored[0] and "4 images that overlap" in stored[1]
