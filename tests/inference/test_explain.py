import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import finetune
from finetune.artifacts.network import Branch, Network
from finetune.backbones.backbone import build_backbone
from finetune.backbones.pooling import get_feature_width, select_feature_groups
from finetune.config.compose import load_config
from finetune.data.images.geometry import Geometry
from finetune.heads.linear import LinearHead
from finetune.inference.heatmaps import overlay_heatmap
from finetune.inference.saliency import Saliency
from finetune.planning.presets import GOOD
from finetune.tasks import Regression
from tests.helpers import (
    CLASS_COLORS,
    ROOT,
    create_image,
    locate_checkpoint_or_skip,
    read_csv_rows,
    run_cli,
    save_image,
)

WIDTH, HEIGHT, SUBJECT_SIZE = 160, 120, 48


def write_subject_images(root, count, seed, names=("blue", "red")):
    """Write images of a subject on gray, and return its boxes as fractions of the size."""
    random, boxes = np.random.default_rng(seed), {}
    for n in range(count):
        name, corner = (
            names[n % len(names)],
            random.integers([WIDTH - SUBJECT_SIZE, HEIGHT - SUBJECT_SIZE]),
        )
        background = Image.new("RGB", (WIDTH, HEIGHT), "grey")
        background.paste(
            create_image([seed, n], CLASS_COLORS[name], (SUBJECT_SIZE, SUBJECT_SIZE)), tuple(corner)
        )
        box = np.array([corner, corner + SUBJECT_SIZE]) / (WIDTH, HEIGHT)
        boxes[str(save_image(background, Path(root, name, f"{n}.png")))] = box
    return boxes


def compute_hit_rate(index, boxes, tolerance=0):
    peaks = [
        (boxes[row["path"]], [float(row["x"]), float(row["y"])]) for row in read_csv_rows(index)
    ]
    assert len(peaks) == len(boxes)
    return np.mean(
        [
            ((low - tolerance <= peak) & (peak <= high + tolerance)).all()
            for (low, high), peak in peaks
        ]
    )


def test_saliency_of_two_backbones_peaks_on_the_subject():
    for name in GOOD.sizes:
        locate_checkpoint_or_skip(load_config(f"model={name}"))
    write_subject_images("train", 32, 0)
    run = finetune.train("train", overrides=["model.size=128"])
    assert len(run.metadata.backbones) == 2
    boxes = write_subject_images("new", 19, 1)
    assert compute_hit_rate(run.explain("new", "maps"), boxes) >= 0.9


def test_saliency_of_a_fine_tuned_run_follows_the_label(train_tiny_model):
    write_subject_images("train", 40, 0)
    boxes = write_subject_images("new", 20, 1)
    run = train_tiny_model("recipe=tail", "train.epochs=1", "model.size=96", data="train")
    # Random filters respond to the subject's outline, which a cell of 8 pixels straddles.
    assert compute_hit_rate(run.explain("new", "maps"), boxes, tolerance=8 / 96) >= 0.9
    both = Image.new("RGB", (WIDTH, HEIGHT), "grey")
    for name, left in (("blue", 15), ("red", 97)):
        both.paste(create_image(5, CLASS_COLORS[name], (SUBJECT_SIZE, SUBJECT_SIZE)), (left, 36))
    [blue], [red] = (read_csv_rows(run.explain([both], name, name)) for name in ("blue", "red"))
    assert float(blue["x"]) < 0.45 < 0.55 < float(red["x"])


def test_each_transformer_pooling_localizes_the_subject():
    backbone = build_backbone(locate_checkpoint_or_skip(load_config("model=dinov2")), 112)
    feature_layers = tuple(
        layer for group in select_feature_groups(backbone.graph) for layer in group.feature_layers
    )
    widths = [get_feature_width(backbone.graph, layer) for layer in feature_layers]
    poolings = np.repeat([layer.pooling for layer in feature_layers], widths)
    kernel = (poolings[:, None] == np.unique(poolings)) * np.random.default_rng(0).normal(
        size=(len(poolings), 1)
    )
    task, count = Regression(("value",), 0, 1, (None, None), 0), kernel.shape[1]
    branches = (Branch("dinov2", backbone, feature_layers),)
    network = Network(task, branches, LinearHead(kernel.astype("f4"), np.zeros(count, "f4")))
    pixels = np.full((1, 112, 112, 3), np.multiply(backbone.weights.mean, 255).round(), np.uint8)
    pixels[0, 14:42, 70:98] = create_image(0, (200, 40, 200), (28, 28))
    weights = np.eye(count, dtype="f4")
    weight_rows = iter(weights)
    saliency = Saliency(network, lambda logits: np.tile(next(weight_rows), (len(logits), 1)), True)
    for pooling in np.unique(poolings):
        [(_, heatmap)] = saliency(pixels)
        y, x = (
            (np.array(np.unravel_index(heatmap.argmax(), heatmap.shape)) + 0.5) * 112 / len(heatmap)
        )
        assert np.abs([y - 28, x - 84]).max() <= 21, pooling


@pytest.mark.parametrize(
    ("fit", "crop", "peak"),
    [("squash", 1, (0.3, 0.7)), ("crop", 0.5, (0.45, 0.6)), ("pad", 1, (0.3, 0.9))],
)
def test_overlay_maps_the_model_input_to_image_coordinates(fit, crop, peak):
    heatmap = np.zeros((55, 55))
    heatmap[38, 16] = 1
    white = Image.new("RGB", (400, 200), "white")
    overlay, actual_peak = overlay_heatmap(white, heatmap, Geometry(32, crop, fit=fit))
    assert actual_peak == pytest.approx(peak, abs=0.01)
    assert overlay.size == white.size
    assert overlay.getpixel((int(400 * peak[0]), int(200 * peak[1])))[2] < 130
    assert (overlay.getpixel((399, 0)) == (255, 255, 255)) == (fit != "crop")


def test_output_mirrors_subdirectories_without_name_collisions(capsys):
    for seed, name in enumerate(["a/x.png", "b/x.png", "b/x.jpg", "heatmaps.csv/x.png"]):
        save_image(create_image(seed, size=(2000, 500) if seed else (20, 40)), Path("in", name))
    Path("in/a/broken.jpg").write_bytes(b"\xff\xd8 no image")
    args = ["explain", f"run={ROOT / 'tests/runs/format_1'}", "images=in", "output=in/maps"]
    for _ in range(2):  # the second time, the first output is among the inputs
        run_cli(*args)
        rows = {
            Path(r["path"]).relative_to(Path.cwd()): r
            for r in read_csv_rows("in/maps/heatmaps.csv")
        }
        assert len(rows) == 5
    assert "broken.jpg" in capsys.readouterr().err
    assert rows.pop(Path("in/a/broken.jpg"))["error"]
    assert len({row["heatmap"] for row in rows.values()}) == 4
    assert rows[Path("in/a/x.png")]["heatmap"] == "a/x.jpg"
    sizes = sorted(Image.open(f"in/maps/{row['heatmap']}").size for row in rows.values())
    assert sizes == [(160, 320), *[(1024, 256)] * 3]


def test_output_never_replaces_a_user_directory(train_tiny_model, image_directory):
    run, directory = (
        train_tiny_model("recipe=probe"),
        shutil.copytree(image_directory / "test", Path("user_images")),
    )
    run.explain(directory / "red", "maps")
    Path("maps/notes.txt").write_text("mine")
    for output in ("user_images", "user_images/red", "maps", ".", run.path):
        with pytest.raises(finetune.FinetuneError, match=r"inputs|not an earlier output"):
            run.explain(directory / "red", output)
    assert Path("maps/notes.txt").read_text() == "mine"
    with pytest.raises(finetune.FinetuneError, match='Did you mean "red"'):
        run.explain(directory, "other", label="rde")
    with pytest.raises(finetune.FinetuneError, match="none of the images"):
        run.explain([Path("maps/notes.txt")], "other")
    assert not Path("other").exists()


@pytest.mark.parametrize(
    ("task", "labels"),
    [("multilabel", {"blue": "cold;any", "red": "warm"}), ("regression", {"blue": 1, "red": 5})],
)
def test_multilabel_and_regression_runs_are_explained(train_tiny_model, task, labels):
    rows = (
        f"{path},{labels[Path(path).parent.name]}\n"
        for path in write_subject_images("train", 60, 0)
    )
    Path("labels.csv").write_text("path,label\n" + "".join(rows))
    run = train_tiny_model("recipe=probe", f"task={task}", "model.size=96", data="labels.csv")
    boxes = write_subject_images("new", 10, 1)
    index = run.explain("new", "maps")
    assert compute_hit_rate(index, boxes) >= 0.9
    if task == "regression":
        values = [prediction.value for prediction in run.predict("new")]
        assert [float(row["value"]) for row in read_csv_rows(index)] == pytest.approx(
            values, abs=1e-3
        )
        with pytest.raises(finetune.FinetuneError, match="gives a number"):
            run.explain("new", "maps", label="value")
    else:
        assert {row["label"] for row in read_csv_rows(run.explain("new", "maps", "warm"))} == {
            "warm"
        }
