"""One suite of checks that every dense task passes, from its files to its exports."""

import base64
import io
import json
import os
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image, ImageOps
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import finetune
from finetune import FinetuneError
from finetune.tasks import TASKS, load_task
from finetune.tasks.segmentation.task import decode_mask
from tests.dense.scenes import COLORS, SIZE, create_dataset, create_scene, format_coco
from tests.helpers import read_csv_rows, run_cli, run_cli_subprocess, serve_run

FIRST_METRICS = {
    "anomaly": ["auroc", "pixel_auroc", "recall", "false_positive_rate"],
    "segmentation": ["mean_iou", "per_class"],
    "detection": ["map50", "map50_95"],
}
COLUMNS = {
    "anomaly": ["label", "score"],
    "segmentation": ["mask", "background", "blue", "red"],
    "detection": ["label", "confidence", "x_min", "y_min", "x_max", "y_max"],
}


@pytest.fixture(scope="module")
def get_run(tmp_path_factory, tiny_model_overrides):
    runs = {}

    def train_once(task):
        if task not in runs:
            root = create_dataset(tmp_path_factory.mktemp(task), task)
            settings = [*tiny_model_overrides[1:], "model.size=80", f"cache.dir={root}_cache"]
            settings += [] if task == "anomaly" else ["train.epochs=20"]
            runs[task] = root, finetune.train(root, "keras", settings, output=f"{root}_run")
        return runs[task]

    return train_once


@pytest.fixture(scope="module", params=[name for name in TASKS if TASKS[name].is_dense])
def task_name(request):
    return request.param


def list_test_images(root):
    return sorted(
        path for path in root.glob("test/*/*") if path.parent.name not in ("masks", "labels")
    )


def get_cache_override(run):
    return f"cache.dir={run.directory.read_config().cache.dir}"


def test_task_is_inferred_and_learned(get_run, task_name):
    _, run = get_run(task_name)
    metrics, names = run.metrics["test"], FIRST_METRICS[task_name]
    assert run.task.name == task_name and list(metrics)[: len(names)] == names
    low, high = metrics[f"{names[0]}_interval"]
    assert 0.8 < metrics[names[0]] <= high and low < metrics[names[0]]
    assert run.metadata.decoder.geometry.shape == (64, 96)
    assert load_task(json.loads(json.dumps(run.task.to_json()))) == run.task
    assert run.task.diagnostics.overlay_legend in run.directory.report.read_text()


def test_evaluate_and_the_stock_keras_model_reproduce_the_metrics(get_run, task_name):
    root, run = get_run(task_name)
    actual = run.evaluate(root, [get_cache_override(run)])
    for name in (*run.task.metric_names, "loss", "photos"):
        assert actual[name] == pytest.approx(run.metrics["test"][name], abs=1e-4)
    paths = [str(path) for path in list_test_images(root) if path.suffix == ".png"]
    outputs = np.asarray(
        keras.saving.load_model(run.directory.model)(np.stack([*map(Image.open, paths)]))
    )
    pixels = np.stack([*map(run.metadata.decoder.decode_centered, paths)])
    np.testing.assert_allclose(outputs, run.get_predictor()(pixels), atol=2e-3)


def test_predict_writes_its_columns_and_a_map_for_each_image(get_run, task_name):
    root, run = get_run(task_name)
    images = root / "test" / ("stain" if task_name == "anomaly" else "images")
    run_cli(
        "predict",
        f"run={run.path}",
        f"images={images}",
        "output=out.csv",
        "maps=maps",
        get_cache_override(run),
    )
    rows = read_csv_rows("out.csv")
    assert list(rows[0]) == ["path", *COLUMNS[task_name], "error", "unfamiliar"]
    assert {row["path"] for row in rows} == {*map(str, images.iterdir())}
    assert {Image.open(f"maps/{path.stem}.png").size for path in images.iterdir()} == {SIZE}


@pytest.mark.parametrize("task", ["anomaly", "segmentation"])
def test_predict_skips_the_masks_of_a_data_set(get_run, task, capsys):
    root, run = get_run(task)
    images = {*map(str, root.rglob("*.png")), *map(str, root.rglob("*.jpg"))}
    masks = {path for path in images if {"masks", "ground_truth"} & {*Path(path).parts}}
    run_cli("predict", f"run={run.path}", f"images={root}", "output=out.csv")
    assert f"Skipping {len(masks)} masks" in capsys.readouterr().err
    assert {row["path"] for row in read_csv_rows("out.csv")} == images - masks
    assert {prediction.path for prediction in run.predict(root)} == images - masks


def test_the_server_agrees_with_predict(get_run, task_name):
    root, run = get_run(task_name)
    paths = list_test_images(root)[-4:]
    with serve_run(run) as client:
        files = [("files", (str(path), path.read_bytes())) for path in paths]
        served = client.post("/predict", files=files).json()["predictions"]
    expected = json.loads(json.dumps([*map(run.task.to_record, run.predict(paths))]))
    for actual, value in zip(*map(keras.tree.flatten, (served, expected)), strict=True):
        assert actual == (pytest.approx(value, abs=2e-3) if isinstance(value, float) else value)
    if task_name == "segmentation":
        assert (
            Image.open(io.BytesIO(base64.b64decode(served[0]["mask"].split(",")[1]))).size == SIZE
        )


@pytest.mark.parametrize("format", ["onnx", "litert"])
def test_the_usage_of_an_export_finishes_the_prediction(get_run, task_name, format):
    root, run = get_run(task_name)
    path, image = Path("model.onnx" if format == "onnx" else "model.tflite"), root / "test"
    image = next(image.glob("*/41.jpg"))
    variables = {"PATH": str(path), "PHOTO": str(image)}
    exec(run.export(format, path)["usage"], variables)
    [prediction] = run.predict(image)
    if task_name == "anomaly":
        assert (variables["label"], variables["score"]) == (
            prediction.label,
            pytest.approx(prediction.score, 1e-3),
        )
    elif task_name == "segmentation":
        assert np.mean(variables["mask"] == np.asarray(prediction.mask)) > 0.999
    else:
        np.testing.assert_allclose(
            variables["boxes"][:, :4], [box[2:] for box in prediction.boxes], atol=0.05
        )


def test_compare_and_inspect_work_and_other_commands_say_that_they_do_not(
    get_run, task_name, capsys
):
    root, run = get_run(task_name)
    assert run.compare(run)["verdict"] == "same"
    run_cli("inspect", f"data.path={root}")
    assert task_name in capsys.readouterr().out and Image.open("batch.png").width == 1600
    with pytest.raises(FinetuneError, match="maps=DIR"):
        run.explain(root / "test", "heatmaps")
    with pytest.raises(FinetuneError, match=f"task={task_name}"):
        run.threshold("strict", label="red", min_recall=0.9)
    with pytest.raises(FinetuneError, match="no image embeddings"):
        finetune.embed(root, "features.h5", [f"run={run.path}"])
    with pytest.raises(FinetuneError, match="only a part of its backbone"):
        finetune.train(root, model={"weights": run})
    with pytest.raises(FinetuneError, match="does not support recipe=full"):
        finetune.train(root, recipe="full")


def test_written_masks_reproduce_the_metrics(get_run):
    root, run = get_run("segmentation")
    run_cli(
        "predict",
        f"run={run.path}",
        f"images={root}/test/images",
        "output=out.csv",
        "maps=maps",
        get_cache_override(run),
    )
    rows = read_csv_rows("out.csv")
    predicted = np.stack([Image.open(row["mask"]) for row in rows])
    expected = np.stack([create_scene(int(Path(row["path"]).stem))[1] for row in rows])
    ious = [
        ((predicted == n) & (expected == n)).sum() / ((predicted == n) | (expected == n)).sum()
        for n in range(3)
    ]
    assert np.mean(ious) == pytest.approx(run.metrics["test"]["mean_iou"], abs=1e-4)
    assert float(rows[0]["red"]) == pytest.approx((predicted[0] == 2).mean(), abs=1e-6)


def test_predicted_rows_reproduce_the_metrics_in_pycocotools(get_run):
    root, run = get_run("detection")
    run_cli(
        "predict",
        f"run={run.path}",
        f"images={root}/test/images",
        "output=out.csv",
        "min_confidence=0.001",
        get_cache_override(run),
    )
    paths = [*map(str, list_test_images(root))]
    assert ImageOps.exif_transpose(rotated := Image.open(paths[1])).size == SIZE != rotated.size
    reference = COCO()
    reference.dataset = json.loads(
        format_coco(
            {path: create_scene(int(Path(path).stem))[2] for path in paths}, area=1, iscrowd=0
        )
    )
    for index, annotation in enumerate(reference.dataset["annotations"], 1):
        annotation["id"] = index
    reference.createIndex()
    results = []
    for row in read_csv_rows("out.csv"):
        x1, y1, x2, y2 = (float(row[key]) for key in COLUMNS["detection"][2:])
        ids = {
            "image_id": 10 * paths.index(row["path"]),
            "category_id": (7, 3)[[*COLORS].index(row["label"])],
        }
        results.append(
            ids | {"bbox": [x1, y1, x2 - x1, y2 - y1], "score": float(row["confidence"])}
        )
    evaluation = COCOeval(reference, reference.loadRes(results), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    metrics = run.metrics["test"]
    assert [metrics["map50_95"], metrics["map50"]] == pytest.approx(evaluation.stats[:2], abs=1e-3)


def test_an_image_without_a_detection_has_one_blank_row(get_run):
    _, run = get_run("detection")
    frame = run.predict([create_scene(0)[0]], min_confidence=1).to_frame()
    assert len(frame) == 1 and frame.label.isna().all()


def test_a_new_false_positive_rate_changes_the_saved_model(get_run):
    root, run = get_run("anomaly")
    with pytest.raises(
        FinetuneError, match="needs 99 independent normal images, and this run has 40"
    ):
        run.threshold("strict", false_positive_rate=0.01)
    lenient = run.threshold("lenient", false_positive_rate=0.3)
    assert run.metrics["val"]["false_positive_rate"] <= 0.05
    assert lenient.metrics["val"]["false_positive_rate"] == pytest.approx(0.3, abs=0.04)
    assert lenient.metrics["test"]["auroc"] == run.metrics["test"]["auroc"]
    stored = {
        row["path"]: float(row["score"]) for row in read_csv_rows(lenient.directory.predictions)
    }
    for prediction in lenient.predict(list_test_images(root)):
        assert prediction.score == pytest.approx(stored[prediction.path], rel=1e-3)


def test_normal_images_alone_give_a_model_whose_recall_is_declared_unmeasured(tiny_model_overrides):
    images = [create_scene(n, 0)[0] for n in range(5)]
    run = finetune.train(
        images, "keras", [*tiny_model_overrides[1:], "model.size=80"], task="anomaly"
    )
    verdict = run.metrics["verdict"]
    assert run.metrics["val"]["auroc"] is None and "not measured" in verdict["summary"]
    assert "extrapolated" in verdict["findings"][0]
    assert run.predict(create_scene(9)[0])[0].label == "anomalous"
    with pytest.raises(FinetuneError, match="nothing says whether the images"):
        run.evaluate(images)
    with pytest.raises(FinetuneError, match=r"does not support data\.fold"):
        finetune.train(images, task="anomaly", data={"fold": 0})
    with pytest.raises(FinetuneError, match="5 or more normal training images, and there are 4"):
        finetune.train(images[:4], "keras", tiny_model_overrides[1:], task="anomaly")


def test_converted_backbones_and_a_decoder_predict_without_tensorflow(get_run):
    root, _ = get_run("segmentation")
    settings = ["model.weights=timm/resnet18.a1_in1k", "model.size=80", "precision=float32"]
    run = finetune.train(root, overrides=[*settings, "train.epochs=1"])
    image = root / "test/images/40.png"
    result = run_cli_subprocess(
        "predict",
        f"run={run.path}",
        f"images={image}",
        "maps=maps",
        env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
    )
    assert (
        result.returncode == 0
        and "| onnxruntime" in result.stderr
        and "| tensorflow" not in result.stderr
    )
    probabilities = np.asarray(
        keras.saving.load_model(run.directory.model)(np.stack([Image.open(image)] * 2))
    )
    assert (
        np.mean(decode_mask(probabilities[0], SIZE) == np.asarray(Image.open("maps/40.png")))
        > 0.999
    )
