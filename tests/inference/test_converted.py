import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

import finetune
from finetune import FinetuneError
from finetune.config.schema import CacheConfig
from finetune.inference.mixed_precision import create_tensorflow_predictor
from finetune.inference.onnx_cache import load_onnx_predictor
from tests.helpers import read_csv_rows, run_cli


def list_cached_models():
    return list(Path(os.environ["FINETUNE_CACHE"]).glob("models/*/*.bin"))


def test_second_prediction_needs_no_tensorflow(train_tiny_model, image_directory):
    run = train_tiny_model("recipe=probe")
    before = sorted(run.path.rglob("*"))
    args = [f"run={run.path}", f"images={image_directory}/test"]
    run_cli("predict", *args, "output=first.csv")
    hidden = ("tensorflow", "keras", "scipy", "cv2", "onnx", "h5py")
    code = f"import sys; sys.modules.update(dict.fromkeys({hidden}))\n"
    code += "from finetune.cli.main import main; main()"
    subprocess.run([sys.executable, "-c", code, "predict", *args, "output=again.csv"], check=True)
    assert read_csv_rows("again.csv") == read_csv_rows("first.csv")
    assert sorted(run.path.rglob("*")) == before


def test_onnx_cache_is_rebuilt_after_corruption_or_a_model_change(
    train_tiny_model, image_directory, monkeypatch, tmp_path
):
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path))  # other tests reuse the shared one
    run = train_tiny_model("recipe=probe")
    first = run.predict(image_directory / "test")
    assert list_cached_models()
    for path in list_cached_models():
        path.write_bytes(path.read_bytes()[:-9] + b"damaged!!")
    assert finetune.load(run.path).predict(image_directory / "test") == first
    run.model.get_layer("head").bias.assign([1000, 0, 0])
    run.model.save(run.directory.model)
    assert {p.label for p in finetune.load(run.path).predict(image_directory / "test")} == {"blue"}
    run_cli("cache", "clear=true")
    assert not list_cached_models()


def test_predict_needs_no_cache_directory(train_tiny_model, image_directory, monkeypatch):
    run = train_tiny_model("recipe=probe")
    Path("file").touch()
    monkeypatch.setenv("FINETUNE_CACHE", str(Path("file/cache").absolute()))
    run_cli("predict", f"run={run.path}", f"images={image_directory}/test", "output=out.csv")
    assert len(read_csv_rows("out.csv")) == len(run.predict(image_directory / "test")) == 24


def test_runtimes_agree_on_a_run_with_two_backbones(default_run, image_directory, monkeypatch):
    predictions = default_run.predict(image_directory / "test", 3, "float32")
    pixels = np.stack([default_run.metadata.decoder.decode_centered(p.path) for p in predictions])
    outputs, flags, _ = create_tensorflow_predictor(default_run.network, None).predict_with_flags(
        pixels
    )
    assert (
        np.abs([[value for _, value in sorted(p.top)] for p in predictions] - outputs).max() < 1e-4
    )
    assert [prediction.unfamiliar for prediction in predictions] == flags.tolist()
    monkeypatch.setattr("finetune.inference.prediction.MAX_SMALL_INPUT", 5)
    assert [p.label for p in default_run.predict(image_directory / "test")] == [
        p.label for p in predictions
    ]


def test_unsupported_layer_falls_back_to_tensorflow_and_tf2onnx(image_directory, monkeypatch):
    unsupported = [layers.Conv2D(8, 3, dilation_rate=2), layers.ELU(), layers.GlobalMaxPooling2D()]
    keras.utils.set_random_seed(0)
    keras.Sequential([keras.Input((32, 32, 3)), layers.Rescaling(1 / 255), *unsupported]).save(
        "o.keras"
    )
    run = finetune.train(image_directory, "keras", ["model.path=o.keras", "recipe=probe"])
    assert load_onnx_predictor(run, CacheConfig(), ["float32"]) is None
    is_correct = [
        p.label == Path(p.path).parent.name for p in run.predict(image_directory / "test")
    ]
    assert np.mean(is_correct) == run.metrics["test"]["accuracy"]
    assert run.export("onnx", "a.onnx", unfamiliar=True)["agreement"] == 1
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    with pytest.raises(FinetuneError, match=r'pip install ".\[onnx\]"'):
        run.export("onnx", "a.onnx")
