"""The plans of the dense tasks, and fine-tuning, resuming and sweeping a decoder."""

import json
import re
from dataclasses import replace

import keras
import numpy as np
import pytest

import finetune
from finetune import FinetuneError
from finetune.config.compose import load_config
from finetune.planning.hardware import Hardware
from finetune.planning.plan import DataSummary, Plan, Upgrade
from finetune.planning.resolve import resolve_plan
from finetune.tasks.dense import Schedule
from tests.dense.scenes import create_dataset, write_text
from tests.helpers import read_csv_rows, read_saved_weights, run_cli

BOXES = DataSummary(
    "detection", 3, 300, frame_size=(640, 480), resolution=(20, 10), schedule=Schedule(20, 2)
)


def create_plan(*overrides, data=BOXES):
    return resolve_plan(load_config(*overrides), data, Hardware())


def test_the_input_has_the_aspect_ratio_of_the_images_and_one_patch_for_each_cell():
    plan = create_plan()
    assert plan.grid == (18, 24) and plan.geometry.shape == (288, 384)
    assert [backbone.pyramid.shape for backbone in plan.backbones] == [(252, 336), (288, 384)]
    assert Plan.from_json(json.loads(json.dumps(plan.to_json()))) == plan


def test_small_regions_in_large_images_are_tiled_and_small_images_are_not_enlarged_for_them():
    large = replace(BOXES, frame_size=(4000, 2000), resolution=(30, 60))
    pyramid = create_plan(data=large).backbones[0].pyramid
    assert np.prod(pyramid.tiles) >= 4 and np.prod(pyramid.tile_shape) <= 1200 * 14**2
    assert np.prod(create_plan(data=large).grid) == pytest.approx(60**2, rel=0.1)
    assert create_plan(data=replace(large, frame_size=(400, 400))).geometry.shape == (480, 480)


def test_presets_and_time_limit_choose_the_backbones_and_the_stages():
    plans = [create_plan(f"preset={name}") for name in ("quick", "good", "best")]
    assert [len(plan.backbones) for plan in plans] == [1, 2, 2]
    assert [plan.stages[-1].freeze for plan in plans] == ["all", "all", "tail"]
    assert create_plan("time_limit=100000").stages == plans[2].stages
    limit = plans[1].expected_seconds / 2
    assert create_plan(f"time_limit={limit}").expected_seconds <= limit
    with pytest.raises(FinetuneError, match="time_limit=1 is too short"):
        create_plan("time_limit=1")
    assert not create_plan(data=replace(BOXES, has_sides=True)).augment.hflip


def test_only_a_default_run_with_sufficient_labels_starts_with_mobilenet_alone():
    summary = replace(BOXES, schedule=Schedule(10, 2, has_sufficient_labels=True))
    plan = create_plan(data=summary)
    assert [backbone.model.name for backbone in plan.candidates] == ["mobilenet", "dinov2"]
    assert len(plan.backbones) == 1 and not create_plan().upgrades
    assert Plan.from_json(json.loads(json.dumps(plan.to_json()))) == plan
    for override in ("preset=best", "recipe=tail", "train.lr=0.01", "time_limit=100000"):
        assert len(create_plan(override, data=summary).backbones) == 2


@pytest.mark.parametrize(("error_reduction", "backbone_count"), [(0, 1), (1, 2)])
def test_the_upgrade_trains_a_new_decoder_only_if_it_can_gain(
    tmp_path, tiny_model_overrides, monkeypatch, error_reduction, backbone_count
):
    def resolve_with_upgrade(*args):
        plan = resolve_plan(*args)
        other = replace(plan.backbones[0], model=replace(plan.backbones[0].model, name="other"))
        return replace(plan, upgrades=(Upgrade(other, error_reduction),))

    monkeypatch.setattr("finetune.api.job.resolve_plan", resolve_with_upgrade)
    root = create_dataset(tmp_path, "detection", 12, 2)
    settings = [*tiny_model_overrides[1:], "model.size=48", "train.epochs=1"]
    run = finetune.train(root, "keras", settings)
    plan = run.directory.read_plan()
    assert len(plan.backbones) == len(run.metadata.backbones) == backbone_count
    assert not plan.upgrades and "validation mAP50 of 0." in plan.reasons["backbones"]
    assert [row["epoch"] for row in run.metrics["history"]] == [1]
    assert run.evaluate(root)["loss"] == pytest.approx(run.metrics["test"]["loss"], abs=1e-4)


class Interrupt(keras.callbacks.Callback):
    def __init__(self, epoch_count):
        super().__init__()
        self.remaining, self.logs = epoch_count, []

    def on_epoch_begin(self, epoch, logs=None):
        if not self.remaining:
            raise KeyboardInterrupt
        self.remaining -= 1

    def on_epoch_end(self, epoch, logs=None):
        self.logs.append(dict(logs))


def test_fine_tuning_changes_only_the_last_blocks_and_resumes_exactly(
    tmp_path, tiny_model_overrides
):
    root = create_dataset(tmp_path / "data", "detection", 12, 2)
    settings = [*tiny_model_overrides[1:], "model.size=48", "recipe=tail", "train.epochs=2"]

    def train(name, callback, *extra):
        return finetune.train(root, "keras", [*settings, *extra], output=name, callbacks=[callback])

    expected = train("whole", callback := Interrupt(-1))
    assert {"loss", "val_loss"} <= callback.logs[-1].keys()
    with pytest.raises(KeyboardInterrupt):
        train("resumed", Interrupt(len(callback.logs) - 1))
    labels = root / "train/labels/0.txt"
    original = labels.read_text()
    write_text(labels, original.replace("0.", "0.0", 1))
    with pytest.raises(FinetuneError, match="a run on other masks or boxes"):
        train("resumed", Interrupt(-1))
    write_text(labels, original)
    # Without room for a cache, the same features are computed on every read.
    train("resumed", callback := Interrupt(-1), "cache.max_gb=0", "cache.dir=empty")
    assert len(callback.logs) == 1
    assert np.array_equal(read_saved_weights("resumed"), read_saved_weights("whole"))

    pretrained = keras.saving.load_model(tiny_model_overrides[1].partition("=")[2])
    before = {w.path.split("/")[-2] + w.name: w.numpy() for w in pretrained.weights}
    weights = expected.network.branches[0].backbone.graph.layers
    changed = {
        layer.name
        for layer in weights
        for w in layer.weights
        if not np.array_equal(w, before[layer.name + w.name])
    }
    assert changed == {"four_conv"}


def test_fine_tuning_in_bfloat16_reports_the_metrics_of_the_float32_model(
    tmp_path, tiny_model_overrides
):
    root = create_dataset(tmp_path, "segmentation", 12, 2)
    settings = [*tiny_model_overrides[1:], "model.size=48", "recipe=tail", "train.epochs=1"]
    run = finetune.train(root, "keras", [*settings, "precision=bfloat16"])
    assert run.directory.read_plan().tail_precision == run.metrics["precision"] == "bfloat16"
    assert run.metrics["history"][-1]["loss"] < run.metrics["history"][0]["loss"]
    assert run.evaluate(root)["loss"] == pytest.approx(run.metrics["test"]["loss"], abs=1e-4)


def test_a_sweep_shares_the_feature_maps_and_a_profile_has_timed_steps(
    tmp_path, tiny_model_overrides, capsys
):
    root = create_dataset(tmp_path, "segmentation", 20, 0)
    settings = [
        *tiny_model_overrides,
        f"data.path={root}",
        "model.size=48",
        "train.epochs=4",
        "profile=on",
        "profile.steps=3",
    ]
    run_cli("-m", *settings, "train.lr=1e-6,1e-2", "hydra.sweep.dir=out")
    assert [row["train.lr"] for row in read_csv_rows("out/results.csv")] == ["0.01", "1e-06"]
    output = capsys.readouterr().err
    assert (
        output.count("Caching feature maps of view 1") == 1
        and len(re.findall(r"decoder is \w+-bound.*traced steps: \d", output)) == 2
    )
