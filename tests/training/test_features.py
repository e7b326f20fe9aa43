import shutil
from collections import Counter
from dataclasses import replace
from functools import partial

import keras
import numpy as np
import pytest

from finetune.cache.shards import Cache
from finetune.config.compose import load_config
from finetune.config.schema import NO_AUGMENTATION, AugmentConfig, CacheConfig
from finetune.planning.resolve import resolve_plan
from finetune.runtimes import RUNTIMES, create_extractor
from finetune.runtimes.split import SplitBackbone, TailExtractor, find_frozen_block
from finetune.runtimes.tensorflow import TensorFlowExtractor
from finetune.training.backbones import load_backbone, plan_embedding_backbone
from finetune.training.feature_cache import FeatureCache, View
from tests.helpers import create_image, load_dataset, read_csv_rows, read_saved_weights, save_image

VIEW = View(32, AugmentConfig(), 1)


@pytest.fixture
def cache():
    with Cache(CacheConfig()) as opened:
        yield opened


@pytest.fixture
def backbone(tiny_model_overrides):
    return load_backbone(plan_embedding_backbone(load_config(*tiny_model_overrides).model))


def test_the_tail_on_cached_features_equals_the_whole_model(image_directory, backbone, cache):
    dataset, split_index = load_dataset(image_directory), backbone.graph.find_split_index("two")
    extractor = create_extractor("tensorflow", backbone, "float32", stop=split_index)
    prefix = FeatureCache(extractor, View(32, NO_AUGMENTATION), dataset.image_cache, cache)
    prefix.fill(dataset.train, "")
    tail = create_extractor("tensorflow", backbone, "float32", start=split_index)
    pooled = next(tail.extract([prefix.read(dataset.train[::-1])]))
    whole = backbone.build_model("whole")(dataset.image_cache.read_centered(dataset.train[::-1]))
    np.testing.assert_allclose(pooled, whole, atol=1e-3)


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("freeze", ["1", "joined", "all"])
def test_a_split_backbone_gives_the_features_of_the_whole(backbone, runtime, freeze):
    create = partial(create_extractor, runtime, backbone, "float32")
    block = find_frozen_block(backbone, backbone.graph.find_split_index(freeze))
    split, layers = SplitBackbone(backbone, block, create), backbone.feature_layers
    batches = np.split(np.random.default_rng(0).integers(0, 256, (5, 32, 32, 3), np.uint8), [3])
    actual = TailExtractor(split, layers).extract(split.prefix.extract(batches))
    expected = create(feature_layers=layers).extract(batches)
    np.testing.assert_allclose(np.vstack([*actual]), np.vstack([*expected]), atol=1e-5)


def test_the_frozen_blocks_run_once_for_each_unaugmented_image(train_tiny_model, monkeypatch):
    counts, extract = Counter(), TensorFlowExtractor.__call__

    def count_images(extractor, inputs):
        counts.update(image.tobytes() for image in inputs if not extractor.start)
        return extract(extractor, inputs)

    monkeypatch.setattr(TensorFlowExtractor, "__call__", count_images)
    run = train_tiny_model("recipe=tail", "train.epochs=2")
    assert run.metrics["kept"]["stage"] == "head"
    assert len(counts) > 3 * (23 + 8) and {*counts.values()} == {1}


def test_test_metrics_follow_a_callback_that_changes_a_frozen_layer(train_tiny_model):
    class ScaleFirstKernel(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            kernel = next(weight for weight in self.model.weights if "one_conv" in weight.path)
            kernel.assign(0.8 * kernel)

    run = train_tiny_model("recipe=tail", "train.epochs=1", callbacks=[ScaleFirstKernel()])
    rows = read_csv_rows(run.directory.predictions)
    predictions = run.predict([row["path"] for row in rows])
    expected = [float(row["confidence"]) for row in rows]
    assert [prediction.confidence for prediction in predictions] == pytest.approx(
        expected, abs=1e-3
    )


def test_only_a_changed_input_misses_the_cache(image_directory, backbone, cache, tmp_path):
    def count_misses(
        data=image_directory, block="two", dtype="float32", view=VIEW, size=32, model=backbone
    ):
        dataset, stop = load_dataset(data, size=size), model.graph.find_split_index(block)
        extractor = create_extractor("tensorflow", model, dtype, stop=stop)
        features = FeatureCache(extractor, view, dataset.image_cache, cache)
        missing = features.count_missing_bytes(dataset.test)
        features.fill(dataset.test, "")
        return missing // (8 * 8 * 16 * 2)

    def perturb_layer(name):
        [layer] = (layer for layer in backbone.graph.layers if layer.name == name)
        layer.weights[-1].assign_add(np.full(16, 1e-3, "f4"))

    assert [count_misses(), count_misses()] == [24, 0]
    moved = shutil.copytree(image_directory, tmp_path / "moved")
    (moved / "test/red/red1_0.png").rename(moved / "test/blue/renamed.png")
    perturb_layer("four_conv")
    assert count_misses(moved, view=replace(VIEW, augment=AugmentConfig(mixup=1))) == 0
    save_image(create_image(99), moved / "test/blue/renamed.png")
    assert count_misses(moved) == 1
    assert count_misses(block="joined") and count_misses(dtype="bfloat16") and count_misses(size=40)
    assert count_misses(view=replace(VIEW, index=2)) and count_misses(view=replace(VIEW, size=24))
    assert count_misses(view=replace(VIEW, augment=AugmentConfig(hflip=False)))
    assert count_misses(model=replace(backbone, weights=replace(backbone.weights, mean=[0.1] * 3)))
    perturb_layer("one_bn")
    assert count_misses() == 24


def test_a_second_run_with_another_seed_and_learning_rate_reuses_the_prefix(
    train_tiny_model, monkeypatch, capsys
):
    train_tiny_model("recipe=tail")
    assert "Caching the frozen layers' outputs: about" in capsys.readouterr().err
    titles, compute = [], FeatureCache.compute
    monkeypatch.setattr(
        FeatureCache, "compute", lambda f, *r: titles.append(r[1]) or compute(f, *r)
    )
    monkeypatch.delattr("finetune.data.images.decode.Decoder.decode")
    assert train_tiny_model("seed=1", "train.lr=1e-3").metrics["test"]["accuracy"] > 0.9
    assert {*titles} == {"keras"}  # the held-out images, through the fine-tuned backbone


def test_an_uncached_prefix_gives_the_same_weights(train_tiny_model, capsys):
    settings = ("augment=none", "train.optimizer=sgd", "train.lr=0.01", "train.epochs=2")
    uncached = train_tiny_model(*settings, "cache.max_gb=0")
    assert "so they are not cached" in capsys.readouterr().err
    np.testing.assert_allclose(
        read_saved_weights(uncached.path),
        read_saved_weights(train_tiny_model(*settings).path),
        atol=0.02,
    )


@pytest.mark.parametrize("overrides", ["recipe=probe", "recipe=refine train.epochs=1"])
def test_a_run_on_onnx_runtime_gives_the_same_metrics(train_tiny_model, monkeypatch, overrides):
    def resolve_onnx_plan(*args):
        plan = resolve_plan(*args)
        return replace(plan, backbones=tuple(replace(b, runtime="onnx") for b in plan.backbones))

    def record_runtime(*args, **options):
        extractor = create_extractor(*args, **options)
        if not options.get("track_weights"):
            frozen_modules.add(type(extractor).__module__)
        return extractor

    expected, frozen_modules = train_tiny_model(*overrides.split()), set()
    monkeypatch.setattr("finetune.api.job.resolve_plan", resolve_onnx_plan)
    monkeypatch.setattr("finetune.training.features.create_extractor", record_runtime)
    run = train_tiny_model(*overrides.split())
    assert frozen_modules == {RUNTIMES["onnx"].partition(":")[0]}
    for split in ("val", "test"):
        assert run.metrics[split]["accuracy"] == expected.metrics[split]["accuracy"]
        assert run.metrics[split]["loss"] == pytest.approx(
            expected.metrics[split]["loss"], abs=1e-3
        )
