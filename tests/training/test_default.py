"""The run with no settings, and runs that start from a previous one."""

import json
import shutil

import keras
import numpy as np
import pytest
from PIL import Image, ImageOps

import finetune
from finetune import FinetuneError
from finetune.config.schema import ModelConfig
from finetune.tasks import Multiclass
from finetune.training.backbones import plan_prior_backbones
from finetune.training.feature_cache import FeatureCache
from tests.helpers import (
    CLASS_COLORS,
    create_class_directories,
    create_image,
    read_csv_rows,
    save_image,
)


def test_every_image_is_trained_on_and_scored_out_of_fold(default_run):
    splits = [row["split"] for row in read_csv_rows(default_run.directory.split)]
    assert (splits.count("train"), splits.count("test")) == (69, 24)
    assert len(read_csv_rows(default_run.directory.predictions)) == 93
    assert default_run.metrics["val"]["photos"] == 69 and default_run.metrics["out_of_fold"]
    assert "auto" not in default_run.directory.plan.read_text()


def test_test_metrics_are_those_of_the_saved_float32_model(default_run):
    rows = [
        row for row in read_csv_rows(default_run.directory.predictions) if row["split"] == "test"
    ]
    model = keras.saving.load_model(default_run.directory.model)
    outputs = np.asarray(
        model(np.stack([default_run.metadata.decoder.decode_centered(r["path"]) for r in rows]))
    )
    assert [default_run.classes[n] for n in outputs.argmax(1)] == [r["predicted"] for r in rows]
    assert outputs.max(1) == pytest.approx([float(r["confidence"]) for r in rows], abs=0.02)
    assert json.loads(default_run.directory.metadata.read_text())["model"] == "convnext+mobilenet"
    assert default_run.metrics["test"]["accuracy"] > 0.85


def test_a_subject_at_one_end_of_a_wide_image_is_seen(train_tiny_model, tmp_path):
    for n in range(45):
        name, color = list(CLASS_COLORS.items())[n % 3]
        wide = create_image([n, 1], size=(144, 40))
        wide.paste(create_image(n, color, (40, 40)), (104 * (n % 2), 0))
        save_image(wide, tmp_path / name / f"{n}.png")
    assert train_tiny_model(data=tmp_path).metrics["val"]["accuracy"] > 0.85


def test_only_new_images_pass_through_the_backbone(
    train_tiny_model, image_directory, tmp_path, monkeypatch
):
    data = shutil.copytree(image_directory, tmp_path / "set")
    computed, compute = [], FeatureCache.compute
    train_tiny_model(data=data)
    create_class_directories(data / "train", 3, seed=5, colors={"grey": (120, 120, 120)})
    monkeypatch.setattr(
        FeatureCache, "compute", lambda f, p, *r: computed.extend(p) or compute(f, p, *r)
    )
    assert "grey" in train_tiny_model(data=data).classes and len(computed) == 3


def test_optional_fine_tuning_is_selected_only_if_it_validates_better(train_tiny_model, tmp_path):
    colors = {"a": (120, 120, 120), "b": (132, 112, 120)}
    run = train_tiny_model(
        "preset=best", data=create_class_directories(tmp_path, 110, colors=colors)
    )
    history, selected = run.metrics["history"], run.metrics["kept"]
    assert [*dict.fromkeys(row["stage"] for row in history)] == ["probe", "tail", "head"]
    best, (first, *_, last) = min(history, key=lambda row: row["val_loss"]), history
    best = last if best is first and last["val_accuracy"] > first["val_accuracy"] else best
    assert (selected["stage"], selected["epoch"]) == (best["stage"], best["epoch"])
    scored = {row["split"] for row in read_csv_rows(run.directory.predictions)}
    assert scored == ({"train"} if selected["stage"] == "probe" else {"val"})


def test_training_images_of_previous_runs_are_never_scored(train_tiny_model, tmp_path, capsys):
    def continue_training(previous_run, data):
        return finetune.train(data, overrides=[f"model.weights={previous_run.path}"])

    first = train_tiny_model(
        "recipe=tail", "data.fit=pad", data=create_class_directories(tmp_path / "1", 10)
    )
    second = continue_training(first, create_class_directories(tmp_path / "2", 5, seed=1))
    last = create_class_directories(
        tmp_path / "3", 5, seed=2, colors={k: CLASS_COLORS[k] for k in ("red", "blue")}
    )
    trained = [
        r
        for r in read_csv_rows(first.directory.split)
        if r["split"] == "train" and r["label"] != "green"
    ]
    for n, row in enumerate(trained):
        duplicate = ImageOps.mirror(Image.open(row["path"]))
        save_image(duplicate, last / row["label"] / f"old{n}.jpg", quality=95)
    shutil.rmtree(tmp_path / "1")
    shutil.rmtree(first.path)
    capsys.readouterr()
    third = continue_training(second, last)
    scored = [row["path"] for row in read_csv_rows(third.directory.predictions)]
    assert len(scored) == third.metrics["val"]["photos"] == 10
    assert not any("old" in path for path in scored)
    assert third.metadata.decoder.geometry.fit == "pad"
    assert "will not know green" in capsys.readouterr().err
    for new_image in last.glob("*/*.png"):
        new_image.unlink()
    with pytest.raises(FinetuneError, match="cannot be scored"):
        continue_training(second, last)


def test_all_backbones_of_a_previous_run_are_kept_only_for_shared_classes(default_run):
    def plan_backbones(*classes, size=None):
        settings = ModelConfig(weights=str(default_run.path), size=size)
        plans = plan_prior_backbones(settings, Multiclass(classes))
        return [(plan.model.name, plan.branch_index, plan.size) for plan in plans]

    assert plan_backbones("red", "blue", "grey") == [("convnext", 0, 64), ("mobilenet", 1, 64)]
    assert plan_backbones("cat", "dog") == plan_backbones("red", "blue", size=96) == []


def test_continued_run_keeps_the_head_and_scores_only_new_images(
    train_tiny_model, image_directory, tmp_path
):
    first, data = train_tiny_model(), create_class_directories(tmp_path / "new", 2, seed=7)
    old_image = shutil.copy(min(image_directory.glob("train/red/*")), data / "red")
    run = finetune.train(data, model={"weights": first})
    assert run.metrics["prior"]["images"] == 68 and run.metrics["val"]["photos"] == 6
    assert str(old_image) not in run.directory.predictions.read_text()
    assert len(run.read_training_images().digests) == 69 + 6
    assert not run.read_training_images(backbone_only=True).digests
    kernels = (each.network.head.kernel for each in (run, first))
    centered = [(kernel - kernel.mean(1, keepdims=True)).ravel() for kernel in kernels]
    assert np.corrcoef(*centered)[0, 1] > 0.98
