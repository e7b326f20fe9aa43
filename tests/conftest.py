import gc
import os
import shutil

import pytest
from hypothesis import settings

import finetune
from finetune._internal.tensorflow_setup import load_tensorflow
from finetune.config.compose import load_config
from finetune.planning.presets import GOOD
from tests.helpers import (
    RESNET_OVERRIDE,
    create_class_directories,
    locate_checkpoint_or_skip,
    save_tiny_model,
)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    if config.getoption("numprocesses"):  # the controller of xdist's workers runs no test
        return
    load_tensorflow()
    import tensorflow as tf

    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


def pytest_collection_finish():
    gc.freeze()  # otherwise every full collection traverses all imported modules
    gc.set_threshold(200_000)  # tracing allocates millions of objects, and little of it is garbage


@pytest.fixture(scope="module", autouse=True)
def freeze_surviving_objects():
    """Each fine-tuning stage collects garbage, in a time that grows with the unfrozen objects."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    os.environ["FINETUNE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_ASSETS_CACHE"] = str(tmp_path_factory.mktemp("assets"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def isolated_cache_and_working_directory(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("FINETUNE_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    create_class_directories(root / "train", 23)
    create_class_directories(root / "test", 8, seed=1)
    return root


@pytest.fixture(scope="session")
def tiny_model_overrides(tmp_path_factory):
    """The overrides that select a small custom Keras model."""
    path = save_tiny_model(tmp_path_factory.mktemp("model") / "tiny.keras")
    return ["model=keras", f"model.path={path}", "model.tail=two", "precision=float32"]


@pytest.fixture
def train_tiny_model(image_directory, tiny_model_overrides):
    """A function that trains the tiny model with further overrides, and returns the run."""

    def run_training(*overrides, data=image_directory, **options):
        return finetune.train(data, "keras", [*tiny_model_overrides[1:], *overrides], **options)

    return run_training


@pytest.fixture(scope="session")
def resnet_run(tmp_path_factory, image_directory, session_cache):
    """A real pretrained model, fine-tuned, in the default precision."""
    overrides = [RESNET_OVERRIDE, "model.size=64", "train.epochs=2"]
    return finetune.train(
        image_directory, overrides=overrides, output=tmp_path_factory.mktemp("run")
    )


@pytest.fixture(scope="session")
def default_run(tmp_path_factory, image_directory, session_cache):
    """Two real backbones with a linear probe, as with no settings, but at a small input size."""
    for name in GOOD.sizes:
        locate_checkpoint_or_skip(load_config(f"model={name}"))
    return finetune.train(
        image_directory, overrides=["model.size=64"], output=tmp_path_factory.mktemp("run")
    )


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
