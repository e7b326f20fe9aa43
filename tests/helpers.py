"""Test utilities: synthetic images, a tiny model, and the command line."""

import csv
import io
import json
import os
import socket
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from finetune.api.job import prepare_dataset, read_labels
from finetune.backbones.download import HubAccessError
from finetune.backbones.hub import locate_checkpoint
from finetune.cache.shards import Cache
from finetune.config.compose import load_config
from finetune.planning.hardware import Hardware
from finetune.planning.resolve import resolve_plan
from finetune.training.backbones import plan_explicit_backbone

ROOT = Path(__file__).parent.parent
THOROUGH = bool(os.environ.get("FINETUNE_THOROUGH"))  # adds the cases that are too slow for CI
# These weights are always reachable, so the core's tests use them.
RESNET_OVERRIDE = "model.weights=timm/resnet18.a1_in1k"
CLASS_COLORS = {"blue": (60, 70, 170), "green": (60, 170, 70), "red": (170, 60, 70)}


def create_image(seed, color=(120, 120, 120), size=(48, 40)):
    coarse = np.random.default_rng(seed).normal(color, 45, (5, 6, 3)).clip(0, 255)
    return Image.fromarray(coarse.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def save_image(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def create_class_directories(root, count, seed=0, colors=CLASS_COLORS):
    for index, (name, color) in enumerate(colors.items()):
        for n in range(count):
            save_image(create_image([seed, index, n], color), root / name / f"{name}{seed}_{n}.png")
    return root


def save_tiny_model(path):
    """A residual network with a nested model and BatchNorm statistics that are not neutral."""
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)

    def create_block(name, stride):
        conv = layers.Conv2D(16, 3, stride, "same", name=f"{name}_conv")
        return [conv, layers.BatchNormalization(name=f"{name}_bn"), layers.ReLU(name=name)]

    inputs = keras.Input((32, 32, 3))
    x = layers.Rescaling(1 / 127.5, -1)(inputs)
    x = keras.Sequential(
        [keras.Input((32, 32, 3)), *create_block("one", 2), *create_block("two", 2)]
    )(x)
    y = x
    for layer in create_block("three", 1):
        y = layer(y)
    x = layers.Add(name="joined")([x, y])
    for layer in create_block("four", 2):
        x = layer(x)
    x = layers.Dense(7, "softmax")(layers.GlobalAveragePooling2D()(x))
    model, random = keras.Model(inputs, x), np.random.default_rng(0)
    for weight in model.weights:
        if weight.name in ("moving_mean", "moving_variance", "gamma", "beta"):
            weight.assign(weight + random.uniform(-0.2, 0.2, weight.shape).astype("f4"))
    model.save(path)
    return path


def load_dataset(path, *overrides, size=32):
    return load_task_and_dataset(path, *overrides, size=size)[1]


def load_task_and_dataset(path, *overrides, size=32):
    """Open the data as a fine-tuning run does, and so with a validation split."""
    args = ["model=resnet18", f"model.size={size}", "recipe=tail", "data.fit=crop", *overrides]
    config = load_config(*([f"data.path={path}"] if path else []), *args)
    with Cache(config.cache) as cache:
        task, index, summary = read_labels(config, cache)
        plan = resolve_plan(
            config, summary, Hardware(), plan_explicit_backbone(config.model, pretrained=False)
        )
        return task, prepare_dataset(config, plan, task, index, cache, None)


def read_csv_rows(path):
    return list(csv.DictReader(io.StringIO(Path(path).read_text())))


def locate_checkpoint_or_skip(config):
    try:
        return locate_checkpoint(config.model)
    except HubAccessError as error:
        pytest.skip(str(error))


def run_cli_subprocess(*args, **options):
    command = [sys.executable, "-m", "finetune", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def run_cli(*args):
    """Run the command line in this process, where TensorFlow is loaded already."""
    from finetune.cli.main import dispatch_command

    dispatch_command([str(arg) for arg in args])


def read_saved_weights(run):
    """Return the flattened arrays of a run's model.keras, read without Keras."""
    arrays = []
    with (
        zipfile.ZipFile(Path(run) / "model.keras") as archive,
        archive.open("model.weights.h5") as raw,
        h5py.File(raw) as file,
    ):
        file.visititems(lambda _, x: arrays.append(x[()]) if isinstance(x, h5py.Dataset) else None)
    return np.concatenate([array.ravel() for array in arrays])


def read_metrics(run):
    return json.loads((Path(run) / "metrics.json").read_text())


@contextmanager
def serve_run(run, predictor=None):
    """Yield an HTTP client for a server of `run`, on a free loopback port in this process."""
    import httpx2
    import uvicorn

    from finetune.serving.app import create_app

    app = create_app(run.metadata, predictor or run.get_predictor("float32"))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = pool.submit(server.run, [listener])
        try:
            with httpx2.Client(base_url=url, timeout=60, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            serving.result()
