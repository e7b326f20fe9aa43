"""Linear probes on converted backbones: no TensorFlow, int8, and a model that Keras never wrote."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest

import finetune
from finetune.artifacts.converted_backbone import ConvertedBackbone
from finetune.artifacts.network import Branch, Network
from finetune.artifacts.saving import save_network
from finetune.backbones.pooling import compute_features
from finetune.config.compose import load_config
from finetune.config.schema import CacheConfig
from finetune.data.images.geometry import Geometry
from finetune.heads.linear import LinearHead
from finetune.inference.mixed_precision import compute_float32_logits
from finetune.inference.onnx_cache import load_onnx_predictor
from finetune.runtimes.calibration import create_synthetic_images
from finetune.tasks import Multiclass, Multilabel, Regression
from finetune.training.feature_cache import FeatureCache
from tests.helpers import locate_checkpoint_or_skip, read_csv_rows, read_metrics, run_cli

SIZE = 64  # that of `default_run`, whose converted backbones these tests share


def create_branch(name, size=SIZE):
    backbone = ConvertedBackbone(locate_checkpoint_or_skip(load_config(f"model={name}")), size)
    return Branch(name, backbone, backbone.feature_layers)


def read_test_images(run, image_directory):
    files = sorted(image_directory.glob("test/*/*"))
    return np.stack([run.metadata.decoder.decode_centered(str(file)) for file in files])


def test_training_and_prediction_import_no_tensorflow_after_the_first_conversion(
    default_run, image_directory
):
    data, run = f"data.path={image_directory}", "run=out/0"
    commands = [
        ["-m", data, f"model.size={SIZE}", "probe.l2=null,1", "hydra.sweep.dir=out"],
        ["predict", run, f"images={image_directory}/test", "output=out.csv"],
        ["evaluate", run, data, "output=evaluation.json"],
    ]
    code = (
        "import sys; from finetune.cli.main import dispatch_command\n"
        f"for args in {commands}: dispatch_command(args)\n"
        "assert not sys.modules.keys() & {'tensorflow', 'keras', 'onnx'}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    test = read_metrics(Path("out/0"))["test"]
    assert test["loss"] == pytest.approx(default_run.metrics["test"]["loss"], abs=1e-5)
    rows, trained = read_csv_rows("out.csv"), finetune.load("out/0")
    pixels = np.stack([trained.metadata.decoder.decode_centered(row["path"]) for row in rows])
    outputs = np.asarray(keras.saving.load_model("out/0/model.keras")(pixels))
    assert [trained.classes[n] for n in outputs.argmax(1)] == [row["label"] for row in rows]
    assert outputs.max(1) == pytest.approx([float(row["confidence"]) for row in rows], abs=1e-3)


def test_the_cache_command_clears_the_converted_backbones(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path))
    create_branch("mobilenet", 32)
    assert list(tmp_path.rglob("*.bin"))
    run_cli("cache", "clear=true")
    assert not list(tmp_path.rglob("*.bin"))


def test_evaluate_reproduces_the_metrics_of_an_int8_run(default_run, image_directory):
    assert [b.precision for b in default_run.directory.read_plan().backbones] == ["int8", "float32"]
    metrics, expected = default_run.evaluate(image_directory), default_run.metrics["test"]
    assert metrics["accuracy"] == expected["accuracy"]
    assert metrics["loss"] == pytest.approx(expected["loss"], abs=1e-4)


def test_int8_features_are_close_to_float32_and_independent_of_the_batch(
    default_run, image_directory
):
    onnx = create_branch("convnext").backbone.onnx
    pixels = read_test_images(default_run, image_directory)
    pixels[0], pixels[1] = 0, pixels[1].mean(2, keepdims=True)  # a blank image, and a gray one
    int8, float32 = (onnx.compute_features(pixels, dtype) for dtype in ("int8", "float32"))
    errors = np.linalg.norm(int8 - float32, axis=1) / np.linalg.norm(float32, axis=1)
    assert errors.min() > 1e-4 and errors.max() < 0.1
    assert np.array_equal(onnx.compute_features(pixels[2::-1], "int8"), int8[2::-1])


def test_int8_gives_the_float32_label_of_an_image_on_the_decision_boundary(
    default_run, image_directory
):
    branches = [create_branch(name).backbone.onnx for name in ("convnext", "mobilenet")]
    pixels, dtypes = read_test_images(default_run, image_directory), ["int8", "float32"]
    features = [b.compute_features(pixels, t) for b, t in zip(branches, dtypes, strict=True)]
    exact = [branches[0].compute_features(pixels, "float32"), features[1]]
    network = default_run.network
    expected, rounded = (network.head.predict(np.hstack(x)) for x in (exact, features))
    assert np.ptp(rounded - expected, axis=1).max() < network.int8_margin
    for row, logits in enumerate(expected):
        tied = replace(network, head=network.head.rescale(1, -logits))
        actual = compute_float32_logits(tied, features, dtypes, lambda n, i: exact[n][i])
        assert np.abs(actual[row]).max() < 1e-3 < np.ptp(rounded[row] - logits)


def test_int8_is_rejected_if_it_moves_the_scores_too_far(
    default_run, image_directory, monkeypatch, capsys
):
    compute = FeatureCache.compute

    def compute_with_offset(cache, *args):
        return (x + 3 * ("int8" in cache.extractor.identity) for x in compute(cache, *args))

    monkeypatch.setattr(FeatureCache, "compute", compute_with_offset)
    run = finetune.train(image_directory, "convnext", [f"model.size={SIZE}"])
    assert "int8 is too imprecise" in capsys.readouterr().err and run.metadata.int8_margin is None
    assert run.metrics["precision"] == run.directory.read_plan().backbones[0].precision == "float32"
    metrics = run.evaluate(image_directory, ["precision=float32"])
    assert metrics["loss"] == pytest.approx(run.metrics["test"]["loss"], abs=1e-4)
    assert metrics["accuracy"] > 0.9


def test_an_edited_backbone_is_not_predicted_by_the_pretrained_conversion(image_directory):
    run = finetune.train(image_directory, "mobilenet", [f"model.size={SIZE}"])
    pixels = read_test_images(run, image_directory)
    before = load_onnx_predictor(run, CacheConfig(), ["float32"])(pixels)
    (kernel := run.model.get_layer("mobilenet").weights[0]).assign(-kernel)
    run.model.save(run.directory.model)
    after = load_onnx_predictor(finetune.load(run.path), CacheConfig(), ["float32"])(pixels)
    assert np.abs(after - np.asarray(run.model(pixels))).max() < 1e-3 < np.abs(after - before).max()


@pytest.fixture(scope="module")
def mobilenet_branch(session_cache):
    return create_branch("mobilenet")


def test_larger_images_are_resized_as_in_the_saved_model(mobilenet_branch):
    backbone, pixels = mobilenet_branch.backbone, create_synthetic_images(2, 90)
    x = backbone.normalize_pixels(keras.layers.Resizing(SIZE, SIZE)(pixels.astype("f4")))
    expected = np.hstack(compute_features(backbone.graph, backbone.feature_layers, x))
    actual = backbone.onnx.compute_features(pixels, "float32")
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize(
    ("task", "geometry"),
    [
        (Multilabel(("a", "b"), thresholds=(0.5, 0.5)), Geometry(SIZE, 0.875, "bicubic", "crop")),
        (
            Regression(("x",), mean=3.0, deviation=2.0, interval=1.0, bounds=(2.0, 4.0)),
            Geometry(80, 1, "bilinear", "pad"),
        ),
        (Multiclass(tuple("abcde")), Geometry(SIZE, 1, "bicubic", "squash")),
    ],
)
def test_the_written_model_equals_the_one_that_keras_builds(mobilenet_branch, task, geometry):
    pixels, count = create_synthetic_images(8, 100)[:, 30:], len(task.classes)
    kernel = np.random.default_rng(0).normal(0, 0.02, (mobilenet_branch.width, count))
    features = mobilenet_branch.backbone.onnx.compute_features(pixels[:, :, :70], "float32")
    head = LinearHead(kernel, -features.mean(0) @ kernel)
    network = Network(task, (mobilenet_branch,), head)
    save_network(network, geometry, path := Path("model.keras").absolute())
    expected = np.asarray(network.build_model(geometry)(pixels))
    assert np.ptp(expected, axis=0).max() > 0.1
    np.testing.assert_allclose(keras.saving.load_model(path)(pixels), expected, atol=1e-5)
