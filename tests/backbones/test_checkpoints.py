"""Reading checkpoint files of each format, and the `convert` command."""

import json
import os
from pathlib import Path

import keras
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import finetune
from finetune import FinetuneError
from finetune.backbones.hub import locate_checkpoint
from finetune.backbones.references import create_test_pattern
from finetune.config.compose import load_config
from tests.helpers import RESNET_OVERRIDE, run_cli, run_cli_subprocess

IMAGE = create_test_pattern(64)[None]


def extract_features(weights):
    return np.asarray(finetune.backbone(overrides=[weights, "model.size=64"])(IMAGE))


@pytest.fixture(scope="module")
def tensors():
    return load_file(locate_checkpoint(load_config(RESNET_OVERRIDE).model).fetch_shards()[0])


@pytest.fixture(scope="module")
def expected_features():
    return extract_features(RESNET_OVERRIDE)


def write_shards(tensors, directory, write=save_file, suffix="safetensors", prefix=""):
    names = {prefix + key: f"shard-{n % 20:02}.{suffix}" for n, key in enumerate(tensors)}
    for name in {*names.values()}:
        shard = {key: tensors[key.removeprefix(prefix)] for key in names if names[key] == name}
        write(shard, directory / name)
    index = "model.safetensors" if suffix == "safetensors" else "pytorch_model.bin"
    (directory / f"{index}.index.json").write_text(json.dumps({"weight_map": names}))
    return f"model.weights={directory}"


def test_repository_preprocessing_is_read_from_its_config():
    weights = locate_checkpoint(load_config(RESNET_OVERRIDE).model).weights
    assert (weights.crop, weights.interpolation) == (0.95, "bicubic")


def test_key_prefix_and_classifier_are_ignored(tensors, expected_features, tmp_path):
    changed = tensors | {"fc.weight": np.zeros((5, 512), "f4")}
    weights = write_shards(changed, tmp_path, prefix="module.")
    assert np.array_equal(extract_features(weights), expected_features)


def test_pytorch_shards_are_read_without_executing_code(tensors, expected_features, tmp_path):
    import torch

    def write_torch_shard(shard, path):
        torch.save({key: torch.from_numpy(value.copy()) for key, value in shard.items()}, path)

    weights = write_shards(tensors, tmp_path, write_torch_shard, "bin")
    assert np.array_equal(extract_features(weights), expected_features)

    class ExecutableObject:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"conv1.weight": ExecutableObject()}, tmp_path / "code.pth")
    with pytest.raises(FinetuneError, match="could run code"):
        extract_features(f"model.weights={tmp_path}/code.pth")
    assert not (tmp_path / "ran").exists()


def test_error_names_the_truncated_shard(tensors, tmp_path):
    weights = write_shards(tensors, tmp_path)
    os.truncate(tmp_path / "shard-07.safetensors", 1000)
    with pytest.raises(FinetuneError, match="shard-07"):
        extract_features(weights)


def test_weights_override_only_a_model_of_the_same_family():
    assert (
        locate_checkpoint(load_config("model=resnet50", RESNET_OVERRIDE).model).model == "resnet18"
    )
    with pytest.raises(FinetuneError, match="Leave `model` out"):
        locate_checkpoint(load_config("model=inception", RESNET_OVERRIDE).model)


def test_convert_writes_a_verified_standalone_model(capsys):
    run_cli("convert", "model=resnet50", "output=backbone.keras")
    assert "match the source framework" in capsys.readouterr().err
    assert keras.saving.load_model("backbone.keras").output.shape == (None, 2048)


def test_convert_rejects_weights_with_constant_output(tensors, tmp_path):
    zero_stem = {"conv1.weight": 0 * tensors["conv1.weight"]}
    save_file(tensors | zero_stem, tmp_path / "constant.safetensors")
    with pytest.raises(FinetuneError, match="same output"):
        run_cli(
            "convert", f"model.weights={tmp_path}/constant.safetensors", "output=backbone.keras"
        )
    assert not Path("backbone.keras").exists()


def test_offline_error_explains_how_to_provide_weights(tmp_path, image_directory):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    process = run_cli_subprocess(f"data.path={image_directory}", env=offline)
    assert process.returncode == 1 and "model.weights=FILE" in process.stderr
    assert "offline" in process.stderr and "Traceback" not in process.stderr
