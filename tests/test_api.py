import os
import subprocess
import sys
import zipfile
from pathlib import Path

import hydra
import keras
import numpy as np
import pytest
import tensorflow as tf

import finetune
from finetune._internal import tensorflow_setup
from finetune._internal.keras_private import get_sublayers
from finetune.api.settings import compose_settings, flatten_settings
from finetune.config.compose import load_config, to_config
from finetune.training.backbones import plan_explicit_backbone
from tests.helpers import (
    CLASS_COLORS,
    RESNET_OVERRIDE,
    ROOT,
    create_image,
    run_cli,
    save_tiny_model,
)


def test_train_accepts_arrays_and_custom_callbacks_loss_and_optimizer(train_tiny_model):
    images = np.stack([create_image([n, *c], c) for n in range(15) for c in CLASS_COLORS.values()])
    observed = []

    class StopAfterTwoEpochs(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            observed.append((logs["val_accuracy"], self.model.optimizer.name, self.model.loss.name))
            self.model.stop_training = epoch == 1

    loss = keras.losses.CategoricalFocalCrossentropy(from_logits=True, name="custom")
    run = train_tiny_model(
        data=(images.astype("f4"), [0, 1, 2] * 15),
        callbacks=[StopAfterTwoEpochs()],
        loss=loss,
        optimizer=lambda: keras.optimizers.Lion(1e-4),
    )
    assert observed == [
        (row["val_accuracy"], "lion", "custom") for row in run.metrics["history"][1:]
    ]
    assert [row["learning_rate"] for row in run.metrics["history"][1:]] == pytest.approx([1e-4] * 2)
    assert len(observed) == 2
    assert [prediction.label for prediction in run.predict(images[:3])] == ["0", "1", "2"]


def test_keyword_settings_reach_the_config_unchanged():
    odd = "/data/é 'a', b=${c} \\[2024_01]"
    settings = {
        "model": {"name": "resnet18", "size": np.int64(64), "mean": (0, 0, 0), "std": np.ones(3)},
        "data": {"path": Path(odd), "classes": ["007", "null", odd], "label_column": "'null'"},
        "train": {"lr": 1e-4, "freeze": 2},
        "recipe": {"name": "tail", "stages": [{"name": "one", "epochs": 2}]},
        "augment": "none",
        "profile": True,
        "cache.max_gb": 1,
    }
    overrides = (
        "model=resnet18 model.size=64 model.mean=[0,0,0] model.std=[1,1,1] train.lr=1e-4 seed=3 "
        "train.freeze=2 recipe=tail augment=none profile=on cache.max_gb=1 "
        "recipe.stages=[{name:one,epochs:2}]"
    )
    expected = load_config(*overrides.split())
    expected.data.path, expected.data.label_column = odd, "'null'"
    expected.data.classes = ["007", "null", odd]
    assert to_config(compose_settings(flatten_settings(settings), ["seed=3"])) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"epochs": 3}, 'Did you mean "train.epochs"'),
        ({"train": {"learning_rate": 1}}, 'Did you mean "train.lr"'),
        ({"train": {"epochs": 1.5}}, "train.epochs=1.5"),
        ({"train": {"optimizer": object()}}, "optimizer="),
        ({"seed": 1, "overrides": ["seed=2"]}, "seed is set twice"),
        ({"train": {"lr": 1}, "train.lr": 1}, "train.lr is set twice"),
        ({"data": {"path": "other"}}, "data.path is set twice"),
        ({"top_k": 2}, "no effect on train"),
        ({"model": 3}, "keras.Model"),
    ],
)
def test_invalid_keyword_setting_is_rejected(arguments, message):
    with pytest.raises(finetune.FinetuneError, match=message):
        finetune.train("images", **arguments)


def test_keras_model_trains_on_a_dataset_and_is_not_modified(image_directory, tmp_path):
    model = keras.saving.load_model(save_tiny_model(tmp_path / "tiny.keras"))
    model.trainable, weights = False, model.get_weights()
    config = model.to_json()
    dataset = keras.utils.image_dataset_from_directory(
        image_directory / "train", class_names=["red", "blue", "green"], image_size=(32, 32), seed=0
    )
    with pytest.raises(finetune.FinetuneError, match="Multiply them by 255"):
        finetune.train((np.ones((2, 8, 8, 3)), ["a", "b"]), model, output="run")
    settings = {"recipe": "full", "train": {"epochs": 1}, "output": "run"}
    run = finetune.train(dataset, model, **settings)
    assert run.classes == dataset.class_names and run.metrics["val"]["accuracy"] > 0.8
    assert model.to_json() == config and all(
        map(np.array_equal, model.get_weights(), weights, strict=True)
    )
    assert Path(run.directory.read_config().model.path).parent == run.path
    assert run.evaluate(dataset)["trained_on"] > 50
    paths = sorted(image_directory.glob("test/*/*"))[::8]
    expected = [prediction.top for prediction in run.predict(paths)]
    for images in (
        [path.read_bytes() for path in paths],
        tf.data.Dataset.from_tensor_slices([*map(str, paths)]),
    ):
        assert [prediction.top for prediction in run.predict(images)] == expected

    files = sorted(run.path.iterdir())
    assert finetune.train(dataset, model, **settings).metrics == run.metrics
    model.weights[0].assign(model.weights[0] + 1)
    with pytest.raises(finetune.FinetuneError, match=r"other settings \(model.path\)"):
        finetune.train(dataset, model, **settings)
    assert sorted(run.path.iterdir()) == files


@pytest.mark.parametrize("is_in_graph", [False, True])
def test_application_model_gets_its_preprocess_input_once(is_in_graph):
    keras.utils.set_random_seed(0)
    preprocess = keras.applications.vgg16.preprocess_input
    base = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Conv2D(4, 3)], name="vgg16")
    inputs = keras.Input((8, 8, 3))
    keras.Model(inputs, base(preprocess(inputs) if is_in_graph else inputs)).save("a.keras")
    images = np.asarray(create_image(0, size=(8, 8)), "f4")[None]
    expected = np.mean(base(preprocess(images.copy())), (1, 2))
    features = finetune.backbone("keras", ["model.path=a.keras"])(images)
    np.testing.assert_allclose(features, expected, atol=1e-3)


def test_train_preserves_the_callers_dtype_policy_stderr_and_hydra_state(image_directory):
    keras.config.set_dtype_policy("mixed_float16")
    stderr = (sys.stderr, os.fstat(2).st_ino)
    try:
        with hydra.initialize(version_base=None):
            run = finetune.train(
                image_directory, overrides=[RESNET_OVERRIDE, "model.size=32", "train.epochs=1"]
            )
            assert hydra.compose(overrides=["+custom=1"]) == {"custom": 1}
        assert {layer.dtype_policy.name for layer in get_sublayers(run.model)} == {"float32"}
        assert keras.config.dtype_policy().name == "mixed_float16"
    finally:
        keras.config.set_dtype_policy("float32")
    assert (sys.stderr, os.fstat(2).st_ino) == stderr


def test_train_and_predict_preserve_process_wide_state(tiny_model_overrides, image_directory):
    code = f"""
import logging, os, sys, warnings
from PIL import Image
def get_state():
    return dict(os.environ), Image.MAX_IMAGE_PIXELS, sys.getswitchinterval(), logging.root.level
before = get_state()
import finetune
run = finetune.train({str(image_directory)!r}, "keras", {tiny_model_overrides[1:]!r})
run.predict({str(image_directory / "test")!r})
after = get_state()
changed = {{k for k in after[0] if after[0][k] != before[0].get(k)}}
assert not changed & {{"KERAS_BACKEND", "TF_ENABLE_ONEDNN_OPTS", "LD_LIBRARY_PATH"}}, changed
assert after[1:] == before[1:] and not any("PIL" in str(f[3]) for f in warnings.filters)
assert not logging.getLogger("tensorflow").level >= logging.ERROR
"""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("TF_", "KERAS_"))}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


@pytest.mark.parametrize(
    ("owns_process", "explicit", "expected"),
    [(True, None, "1"), (True, "0", "0"), (False, None, None)],
)
def test_only_the_command_line_enables_onednn(owns_process, explicit, expected, monkeypatch):
    monkeypatch.setattr(tensorflow_setup, "_owns_process", owns_process)
    monkeypatch.setattr(os, "environ", {"TF_ENABLE_ONEDNN_OPTS": explicit} if explicit else {})
    with tensorflow_setup.set_default_environment(tensorflow_setup._get_startup_environment()):
        assert os.environ.get("TF_ENABLE_ONEDNN_OPTS") == expected


def test_demo_is_accurate_and_its_augmentation_does_not_leak_into_other_runs(resnet_run):
    run = finetune.train(overrides=[RESNET_OVERRIDE, "recipe=probe", "model.size=48"])
    assert run.metrics["test"]["accuracy"] > 0.9 and not run.directory.read_plan().augment.hflip
    assert resnet_run.directory.read_plan().augment.hflip


def test_setting_that_a_command_ignores_is_rejected():
    with pytest.raises(finetune.FinetuneError, match="no effect on predict"):
        run_cli("predict", "run=a", "images=b", "train.lr=1")
    with pytest.raises(finetune.FinetuneError, match="no effect on embed"):
        finetune.embed("images", "a.h5", ["train.lr=1"])


def test_bare_directory_argument_suggests_data_path(image_directory):
    with pytest.raises(finetune.FinetuneError, match=r"data\.path="):
        run_cli(image_directory)


def test_built_wheel_runs_outside_the_checkout(tmp_path, tiny_model_overrides, image_directory):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site := tmp_path / "site")
    code = "import finetune.config.compose as c, finetune.cli.main as m; print(c.CONF); m.main()"
    args = [
        *tiny_model_overrides,
        f"data.path={image_directory}",
        "+experiment=cross_validation",
        "data.fold=0",
    ]
    environment = os.environ | {"PYTHONPATH": str(site)}
    stdout = subprocess.check_output(
        [sys.executable, "-c", code, *args], env=environment, text=True
    )
    assert stdout.startswith(str(site)) and list(Path().glob("sweeps/*/0/report.html"))


def test_a_custom_model_that_is_replaced_at_the_same_path_is_read_again(tmp_path):
    normalization = ("model.mean=[0,0,0]", "model.std=[1,1,1]")
    config = load_config("model=keras", f"model.path={tmp_path}/a.keras", *normalization)
    for size in (16, 24):
        layers = [keras.Input((size, size, 3)), keras.layers.Conv2D(4, 3)]
        keras.Sequential(layers).save(tmp_path / "a.keras")
        assert plan_explicit_backbone(config.model).size == size
