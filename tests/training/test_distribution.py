import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

import finetune
from tests.helpers import read_saved_weights

# 63 training images divide into neither batches of 10 nor their halves.
SETTINGS = [
    "recipe=full",
    "train.optimizer=sgd",
    "train.lr=0.02",
    "train.batch_size=10",
    "train.epochs=2",
]


@pytest.fixture(scope="module")
def baseline_weights(image_directory, tiny_model_overrides, tmp_path_factory):
    """The weights after training on one device, which the learning rate visibly changes."""

    def train_weights(*overrides):
        overrides = [*tiny_model_overrides[1:], *SETTINGS, *overrides]
        output = tmp_path_factory.mktemp("run")
        return read_saved_weights(
            finetune.train(image_directory, "keras", overrides, output=output).path
        )

    weights = train_weights()
    assert np.abs(weights - train_weights("train.lr=0.01")).max() > 1e-2
    return weights


@pytest.mark.parametrize("setting", ["devices=2", "train.accumulate=2"])
def test_two_half_batches_give_the_baseline_weights(train_tiny_model, baseline_weights, setting):
    weights = read_saved_weights(train_tiny_model(*SETTINGS, setting).path)
    np.testing.assert_allclose(weights, baseline_weights, atol=1e-4)


def test_features_from_two_devices_give_the_same_head(train_tiny_model, tmp_path):
    one, two = (train_tiny_model(f"devices={n}", f"cache.dir={tmp_path}/{n}") for n in (1, 2))
    np.testing.assert_allclose(
        read_saved_weights(two.path), read_saved_weights(one.path), atol=1e-3
    )


def test_the_tail_recipe_runs_on_two_devices_with_batch_statistics(train_tiny_model):
    assert train_tiny_model("devices=2", "train.batchnorm=train").metrics["val"]["photos"] == 6


def test_two_workers_give_the_baseline_weights_and_only_the_chief_writes(
    image_directory, tiny_model_overrides, baseline_weights, tmp_path
):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (a, b)]}
    command = [
        sys.executable,
        "-m",
        "finetune",
        f"data.path={image_directory}",
        *tiny_model_overrides,
        *SETTINGS,
    ]

    def start_worker(index):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        environment = os.environ | {"TF_CONFIG": config}
        return subprocess.Popen([*command, f"hydra.run.dir={tmp_path}/{index}"], env=environment)

    workers = [start_worker(0), start_worker(1)]
    try:
        assert [worker.wait(120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    np.testing.assert_allclose(read_saved_weights(tmp_path / "0"), baseline_weights, atol=1e-4)
    assert not (tmp_path / "1").exists()
