"""The default run adds a costlier backbone only where cross-validation shows a gain."""

from dataclasses import replace

import keras
import numpy as np
import pytest

import finetune
from finetune.planning import presets
from finetune.training import backbone_selection, trainer
from finetune.training.feature_cache import FeatureCache
from tests.helpers import create_class_directories, read_csv_rows

SETTINGS = ["model.size=64"]  # that of `default_run`, whose converted backbones these tests share
SIMILAR_COLORS = {"a": (120, 120, 120), "b": (130, 114, 120)}
SAMPLE_COUNT = 30


@pytest.fixture(autouse=True)
def small_samples(default_run, monkeypatch):
    monkeypatch.setattr(presets, "MIN_IMAGES_FOR_UPGRADES", 60)
    monkeypatch.setattr(backbone_selection, "_UPGRADE_SAMPLE_COUNT", SAMPLE_COUNT)


@pytest.fixture
def extracted_counts(monkeypatch):
    """The number of images that each backbone has run on."""
    counts, compute = {}, FeatureCache.compute

    def count_images(cache, samples, title, profiler):
        counts[title] = counts.get(title, 0) + len(samples)
        return compute(cache, samples, title, profiler)

    monkeypatch.setattr(FeatureCache, "compute", count_images)
    return counts


def weaken_backbone(monkeypatch, name):
    """Replace the features of the backbone `name` by noise, during the selection only."""
    create_feature_set = backbone_selection.create_feature_set

    def create_noisy_feature_set(task, dataset, features, samples):
        feature_set = create_feature_set(task, dataset, features, samples)
        x, start = feature_set.read(np.arange(len(samples))), 0
        for branch in features.branches:
            if branch.name == name:
                noise = np.random.default_rng(0).normal(size=(len(x), branch.width))
                x[:, start : start + branch.width] = noise
            start += branch.width
        return replace(feature_set, read=x.__getitem__)

    monkeypatch.setattr(backbone_selection, "create_feature_set", create_noisy_feature_set)


def test_an_easy_data_set_never_runs_the_upgrade(tmp_path, extracted_counts):
    colors = {"black": (0, 0, 0), "red": (255, 0, 0)}
    run = finetune.train(create_class_directories(tmp_path, 30, colors=colors), overrides=SETTINGS)
    assert extracted_counts == {"mobilenet": 60}
    assert "leaves too little" in run.directory.read_plan().reasons["backbones"]


def test_a_useless_upgrade_runs_only_on_the_sample(tmp_path, extracted_counts, monkeypatch):
    weaken_backbone(monkeypatch, "convnext")
    data = create_class_directories(tmp_path, 40, colors=SIMILAR_COLORS)
    plan = finetune.train(data, overrides=SETTINGS).directory.read_plan()
    assert extracted_counts == {"mobilenet": 80, "convnext": SAMPLE_COUNT}
    assert [backbone.model.name for backbone in plan.backbones] == ["mobilenet"]
    assert "would gain only" in plan.reasons["backbones"] and not plan.upgrades


def test_a_useful_upgrade_is_recorded_and_a_resumed_run_does_not_test_it_again(
    image_directory, extracted_counts, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    weaken_backbone(monkeypatch, "mobilenet")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "fit_linear_probe", interrupt)
        finetune.train(image_directory, overrides=SETTINGS, output="run")
    monkeypatch.setattr(trainer, "select_backbones", lambda *_: pytest.fail("selected again"))
    run = finetune.train(image_directory, overrides=SETTINGS, output="run")
    assert (extracted_counts["mobilenet"], extracted_counts["convnext"]) == (93, 93)
    assert [backbone.name for backbone in run.metadata.backbones] == ["convnext", "mobilenet"]
    assert "convnext at 64 gains" in run.directory.read_plan().reasons["backbones"]
    rows = [row for row in read_csv_rows(run.directory.predictions) if row["split"] == "test"]
    images = np.stack([run.metadata.decoder.decode_centered(row["path"]) for row in rows])
    outputs = np.asarray(keras.saving.load_model(run.directory.model)(images))
    assert [run.classes[n] for n in outputs.argmax(1)] == [row["predicted"] for row in rows]
