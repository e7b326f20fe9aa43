import json
import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from PIL import Image

import finetune
from finetune import FinetuneError
from finetune.export import exporter
from finetune.export import usage as usage_module
from finetune.inference.exported import load_export
from tests.helpers import CLASS_COLORS, ROOT, run_cli, save_image

OUTPUTS = {"savedmodel": "served", "litert": "a.tflite", "onnx": "a.onnx"}


def run_usage(code, model_path, image_path):
    variables = {"PATH": str(model_path), "PHOTO": str(image_path)}
    exec(code, variables)
    return variables


@pytest.mark.parametrize(
    ("format", "precision"),
    [("savedmodel", "float32"), ("litert", "float32"), ("litert", "float16"), ("onnx", "float32")],
)
def test_export_agrees_with_predict(resnet_run, image_directory, format, precision):
    run, output = f"run={resnet_run.path}", OUTPUTS[format]
    run_cli("export", run, f"format={format}", f"output={output}", f"precision={precision}")
    run_cli(
        "predict", run, f"images={image_directory}/test", f"export={output}", "output=out.jsonl"
    )
    actual = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    expected = resnet_run.predict(image_directory / "test", precision="float32")
    assert [row["label"] for row in actual] == [prediction.label for prediction in expected]
    assert [row["confidence"] for row in actual] == pytest.approx(
        [p.confidence for p in expected], abs=0.01
    )
    assert {row["unfamiliar"] for row in actual} == {None}
    metadata = load_export(Path(output))[1]
    assert (metadata["classes"], metadata["preprocessing"]["size"]) == (resnet_run.classes, 64)
    variables = run_usage(metadata["usage"], output, expected[0].path)
    assert variables["classes"][np.argmax(variables["probabilities"])] == expected[0].label


def test_savedmodel_holds_its_weights_as_constants(train_tiny_model):
    """With variable filters, oneDNN convolves a single image 1,000 times slower on AVX2."""
    train_tiny_model("recipe=probe").export("savedmodel", "served")
    signatures = tf.saved_model.load("served").signatures
    assert {name: len(f.variables) for name, f in signatures.items()} == {
        "serving_default": 0,
        "cropped": 0,
    }


def test_an_export_whose_usage_disagrees_leaves_no_file(train_tiny_model, monkeypatch):
    run = train_tiny_model("recipe=probe")
    swapped = usage_module._CALLS["onnx"].replace("(image)[None]", "(image)[None, ..., ::-1]")
    monkeypatch.setitem(usage_module._CALLS, "onnx", swapped)
    with pytest.raises(FinetuneError, match=r"usage example disagrees.*outputs"):
        run.export("onnx", "out/a.onnx")
    assert not list(Path("out").iterdir())


@pytest.mark.parametrize("format", OUTPUTS)
@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_multilabel_and_regression_exports_keep_their_task_and_ood_flags(
    train_tiny_model, image_directory, task, format
):
    files = sorted(image_directory.glob("train/*/*"))
    cells = {
        name: f"{name};any" if task == "multilabel" else c[0] for name, c in CLASS_COLORS.items()
    }
    Path("t.csv").write_text(
        "path,label\n" + "".join(f"{f},{cells[f.parent.name]}\n" for f in files)
    )
    run = train_tiny_model("recipe=probe", f"task={task}", data="t.csv")
    run_cli(
        "export",
        f"run={run.path}",
        f"format={format}",
        f"output={OUTPUTS[format]}",
        "unfamiliar=true",
    )
    metadata = load_export(Path(OUTPUTS[format]))[1]
    assert type(run.task).from_json(metadata) == run.task
    outlier = save_image(Image.new("RGB", (32, 32), (255, 255, 0)), Path("outlier.png"))
    inlier = save_image(Image.open(files[0]).resize((32, 32)), Path("inlier.png"))
    for sample, flag in ((inlier, False), (outlier, True)):
        variables = run_usage(metadata["usage"], OUTPUTS[format], sample)
        expected = run.get_predictor()(run.metadata.decoder.decode_centered(str(sample))[None])[0]
        assert variables[run.task.output_name] == pytest.approx(expected, rel=1e-3, abs=1e-3)
        assert variables["unfamiliar"] == run.predict(sample)[0].unfamiliar == flag


def test_format_1_run_exports_without_ood_flags(image_directory):
    run = finetune.load(ROOT / "tests/runs/format_1")
    assert run.export("onnx", "a.onnx", images=image_directory / "test")["agreement"] == 1
    with pytest.raises(FinetuneError, match="Train it again"):
        run.export("onnx", "b.onnx", images=image_directory / "test", unfamiliar=True)


@pytest.mark.parametrize("is_current_format", [True, False])
@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_int8_is_calibrated_and_agrees(
    train_tiny_model, image_directory, format, is_current_format
):
    run = (
        train_tiny_model("recipe=probe")
        if is_current_format
        else finetune.load(ROOT / "tests/runs/format_1")
    )
    result = run.export(
        format, OUTPUTS[format], "int8", None if is_current_format else image_directory / "test"
    )
    assert result["agreement"] == 1 and result["probability_shift"] > 0
    if format == "onnx":  # or sums saturate on processors without VNNI
        weights = map(onnx.numpy_helper.to_array, onnx.load("a.onnx").graph.initializer)
        assert max(abs(w.astype(int)).max() for w in weights if w.dtype == np.int8) in (63, 64)


def test_two_backbones_are_exported_in_8_bits(default_run, image_directory):
    result = default_run.export(
        "onnx", "a.onnx", "int8", image_directory / "train", unfamiliar=True
    )
    assert result["agreement"] > 0.9
    assert Path("a.onnx").stat().st_size < 0.35 * default_run.directory.model.stat().st_size


def test_litert_export_has_standard_tflite_metadata(train_tiny_model):
    (run := train_tiny_model("recipe=probe")).export("litert", "a.tflite")
    model = schema.ModelT.InitFromPackedBuf(Path("a.tflite").read_bytes())
    [entry] = [entry for entry in model.metadata if entry.name == b"TFLITE_METADATA"]
    data = model.buffers[entry.buffer].data.tobytes()

    def read_scalar(code, offset):
        return struct.unpack_from(code, data, offset)[0]

    def locate_field(table, index):
        return table + read_scalar("<H", table - read_scalar("<i", table) + 4 + 2 * index)

    def follow_offsets(table, *steps):
        """A step is a field's index in the schema, or None for a vector's first table."""
        for step in steps:
            offset = table + 4 if step is None else locate_field(table, step)
            table = offset + read_scalar("<I", offset)
        return table

    assert data[4:8] == b"M001"
    graph = follow_offsets(read_scalar("<I", 0), 3, None)
    normalization = follow_offsets(graph, 2, None, 4, None, 1)
    assert [read_scalar("<f", follow_offsets(normalization, n) + 4) for n in (0, 1)] == [0, 1]
    labels = follow_offsets(graph, 3, None, 6, None)
    name = data[follow_offsets(labels, 0) + 4 :].partition(b"\0")[0].decode()
    assert data[locate_field(labels, 2)] == 2  # TENSOR_AXIS_LABELS
    assert zipfile.ZipFile("a.tflite").read(name).decode().splitlines() == run.classes


@pytest.mark.parametrize("task", ["multiclass", "regression"])
def test_an_export_that_disagrees_leaves_no_file(
    train_tiny_model, image_directory, monkeypatch, task
):
    files = sorted(image_directory.glob("train/*/*"))
    Path("t.csv").write_text("path,label\n" + "".join(f"{f},{len(f.parent.name)}\n" for f in files))
    run, spec = (
        train_tiny_model("recipe=probe", f"task={task}", data="t.csv"),
        exporter._FORMATS["onnx"],
    )
    other = finetune.load(run.path).model
    other.get_layer("head").kernel.assign(-other.get_layer("head").kernel)
    corrupted = spec._replace(
        write=lambda export, path: spec.write(export._replace(model=other), path)
    )
    monkeypatch.setitem(exporter._FORMATS, "onnx", corrupted)
    with pytest.raises(FinetuneError, match="disagrees"):
        run.export("onnx", "out/a.onnx")
    assert not list(Path("out").iterdir())


def test_a_missing_converter_gives_the_install_command(resnet_run, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    with pytest.raises(FinetuneError, match=r'pip install ".\[litert\]"'):
        resnet_run.export("litert", "a.tflite")


def test_savedmodel_never_replaces_an_image_directory(resnet_run, image_directory):
    with pytest.raises(FinetuneError, match="not an earlier output"):
        resnet_run.export("savedmodel", image_directory)
