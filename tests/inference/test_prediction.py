import csv
import io
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import finetune
from finetune import FinetuneError
from finetune.inference.mixed_precision import create_tensorflow_predictor
from tests.helpers import (
    CLASS_COLORS,
    RESNET_OVERRIDE,
    create_class_directories,
    create_image,
    read_csv_rows,
    run_cli,
    save_image,
)


def test_predict_reproduces_the_stored_predictions(resnet_run, image_directory):
    run_cli(
        "predict",
        f"run={resnet_run.path}",
        f"images={image_directory}/test",
        "output=out.csv",
        "top_k=2",
    )
    rows = read_csv_rows("out.csv")
    assert list(rows[0])[:5] == ["path", "label", "confidence", "label_2", "confidence_2"]
    is_correct = [row["label"] == Path(row["path"]).parent.name for row in rows]
    assert np.mean(is_correct) == resnet_run.metrics["test"]["accuracy"] > 0.7
    saved = {row["path"]: row for row in read_csv_rows(resnet_run.path / "predictions.csv")}
    assert all(saved[row["path"]]["predicted"] == row["label"] for row in rows)
    confidences = [float(row["label_confidence"]) for row in saved.values()]
    assert confidences == sorted(confidences)


@pytest.mark.parametrize("fit", ["crop", "pad", "squash"])
def test_the_saved_model_resizes_as_the_loader_does(train_tiny_model, fit):
    run = train_tiny_model("recipe=probe", f"data.fit={fit}")
    for seed, size in enumerate([(300, 170), (75, 131), (20, 20), (500, 60)]):
        image = create_image(seed, size=size)
        [prediction] = run.predict(image, top_k=3, precision="float32")
        expected = np.asarray(run.model(np.asarray(image, "f4")[None]))[0]
        assert dict(prediction.top) == pytest.approx(
            dict(zip(run.classes, expected, strict=True)), abs=0.02
        )


def test_the_model_predicts_where_finetune_cannot_be_imported(resnet_run, image_directory):
    code = (
        "import sys; sys.modules['finetune'] = None\n"
        "import keras, numpy as np\n"
        "x = np.load('pixels.npy')\n"
        "print(keras.saving.load_model(sys.argv[1]).predict(x, verbose=0).tolist())"
    )
    files = sorted(image_directory.glob("test/*/*"))
    np.save(
        "pixels.npy", [resnet_run.metadata.decoder.decode_centered(str(file)) for file in files]
    )
    stdout = subprocess.check_output([sys.executable, "-c", code, resnet_run.path / "model.keras"])
    predictions = resnet_run.predict(files, top_k=3, precision="float32")
    actual, expected = (
        np.array([[value for _, value in sorted(p.top)] for p in predictions]),
        json.loads(stdout),
    )
    assert np.abs(actual - expected).max() < 1e-4
    assert (actual.argmax(1) == np.argmax(expected, 1)).all()


def test_prediction_is_independent_of_batch_and_input_type(resnet_run, image_directory):
    files = sorted(image_directory.glob("test/*/*"))
    in_batch = resnet_run.predict(files, precision="float32")[7]
    for source in (files[7], Image.open(files[7]), [np.asarray(Image.open(files[7]))]):
        [prediction] = resnet_run.predict(source, precision="float32")
        assert prediction.confidence == pytest.approx(in_batch.confidence, abs=1e-4)


def test_borderline_predictions_are_recomputed_in_float32(resnet_run, image_directory):
    network = resnet_run.network
    pixels = np.stack(
        [
            resnet_run.metadata.decoder.decode_centered(str(p))
            for p in image_directory.glob("test/*/*")
        ]
    )
    tied = replace(
        network,
        head=network.head.rescale(1, -np.log(resnet_run.get_predictor("float32")(pixels)[0])),
    )
    bfloat16, float32 = (
        create_tensorflow_predictor(tied, [dtype])(pixels) for dtype in ("bfloat16", "float32")
    )
    errors = np.abs(bfloat16 - float32).max(1)
    assert errors[0] < 1e-4 < errors.max()


def test_unreadable_files_keep_their_rows_and_formulas_are_escaped(
    train_tiny_model, tmp_path, capsys, monkeypatch
):
    colors = {"=SUM(A1)": (200, 30, 30), "-1": (30, 30, 200)}
    run = train_tiny_model(
        "recipe=probe", data=create_class_directories(tmp_path / "set", 6, 0, colors)
    )
    monkeypatch.chdir(tmp_path)
    for name, color in zip("ac", colors.values(), strict=True):
        save_image(create_image(0, color), tmp_path / f"new/{name}.png")
    Path("new/b.png").write_text("broken")
    Path("list.csv").write_text("file\nnew/a.png\nnew/b.png\nnew/c.png\n")
    for images in ("new", "new/*.png", "list.csv"):
        run_cli("predict", "run=latest", f"images={images}")
        rows = sorted(csv.DictReader(io.StringIO(capsys.readouterr().out)), key=lambda r: r["path"])
        assert [row["label"] for row in rows] == ["'=SUM(A1)", "", "-1"]
        assert "not an image" in rows[1]["error"]
    run_cli("predict", f"run={run.path}", "images=new", "output=out.jsonl")
    assert json.loads(Path("out.jsonl").read_text().splitlines()[0])["label"] == "=SUM(A1)"


def test_stream_consumes_its_input_lazily(resnet_run):
    def generate_images():
        while True:
            yield create_image(0)

    assert next(resnet_run.stream(generate_images())).label in resnet_run.classes


def test_no_output_replaces_the_users_files(resnet_run, image_directory):
    Path("labels.csv").write_text("file,species\n")
    for output in (
        "labels.csv",
        image_directory / "test/red/red1_0.png",
        resnet_run.path / "predictions.csv",
    ):
        before = Path(output).read_bytes()
        with pytest.raises(FinetuneError):
            run_cli(
                "predict", f"run={resnet_run.path}", f"images={image_directory}", f"output={output}"
            )
        assert Path(output).read_bytes() == before


def test_a_moved_run_predicts_and_weights_on_disk_train_with_no_network(
    resnet_run, image_directory, tmp_path
):
    moved = shutil.copytree(resnet_run.path, tmp_path / "moved")
    code = (
        "import sys, os\n"
        "network = ('socket.connect', 'socket.getaddrinfo')\n"
        "sys.addaudithook(lambda event, _: event in network and os._exit(7))\n"
        "import finetune\n"
        f"images = {str(image_directory)!r}\n"
        f"finetune.train(images, overrides=[{RESNET_OVERRIDE!r}, 'model.size=32'])\n"
        f"print(len(finetune.load({str(moved)!r}).predict({str(image_directory / 'test')!r})))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], env=os.environ) == b"24\n"


def test_evaluate_matches_classes_by_name_and_counts_training_images(
    resnet_run, image_directory, tmp_path
):
    run_cli(
        "evaluate", f"run={resnet_run.path}", f"data.path={image_directory}", "output=scores.json"
    )
    scores = json.loads(Path("scores.json").read_text())
    assert (scores["accuracy"], scores["trained_on"]) == (resnet_run.metrics["test"]["accuracy"], 0)
    shutil.copytree(image_directory / "train/red", tmp_path / "red")
    scores = resnet_run.evaluate(tmp_path)
    assert scores["accuracy"] > 0.8 and scores["trained_on"] == 23
    (tmp_path / "red").rename(tmp_path / "pink")
    with pytest.raises(FinetuneError, match="does not know: pink"):
        resnet_run.evaluate(tmp_path)


def test_every_command_reads_the_same_tiff_page(train_tiny_model, tmp_path):
    run, images = train_tiny_model("recipe=probe"), tmp_path / "stacks"
    (images / "red").mkdir(parents=True)
    pages = [create_image(0, CLASS_COLORS[name]) for name in ("blue", "red")]
    pages[0].save(images / "red/a.tif", save_all=True, append_images=pages[1:])
    source = (f"run={run.path}", f"images={images}", "data.page=1")
    run_cli("predict", *source, "output=out.csv")
    run_cli("embed", *source, "output=out.h5")
    finetune.embed(pages, "pages.h5", [f"run={run.path}"])
    with h5py.File("out.h5") as file, h5py.File("pages.h5") as by_page:
        blue, red = np.abs(by_page["features"][()] - file["features"][0]).max(1)
        assert red < 1e-5 < blue
    assert read_csv_rows("out.csv")[0]["label"] == "red"
    assert [run.evaluate(images, [f"data.page={n}"])["accuracy"] for n in (0, 1)] == [0, 1]
    with pytest.raises(FinetuneError, match="no effect on evaluate"):
        run.evaluate(images, ["data.fit=pad"])


def test_embed_writes_features_and_paths_row_for_row(resnet_run, image_directory, tmp_path):
    images = shutil.copytree(image_directory / "test", tmp_path / "images")
    (images / "blue/a_broken.png").touch()
    source = (f"run={resnet_run.path}", f"images={images}")
    run_cli("embed", *source, "output=pooled.h5")
    run_cli("embed", *source, "output=maps.h5", "layer=layer3", "pool=false")
    with h5py.File("pooled.h5") as pooled, h5py.File("maps.h5") as maps:
        assert maps["features"].shape == (24, 4, 4, 256)
        pixels = np.stack(
            [*map(resnet_run.metadata.decoder.decode_centered, pooled["paths"].asstr())]
        )
        expected = resnet_run.network.branches[0].build_model()(pixels.astype(np.float32))[0]
        errors = np.linalg.norm(pooled["features"][()] - expected, axis=1)
    assert (errors < 0.05 * np.linalg.norm(expected, axis=1)).all()  # it may compute in bfloat16
