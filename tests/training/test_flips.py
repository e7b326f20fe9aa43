import numpy as np
import pytest
from PIL import Image, ImageDraw

from finetune.heads.base import FeatureBlock
from finetune.heads.linear import DEFAULT_L2, INTERCEPT_FEATURE, compute_standardization
from finetune.training.flips import compute_out_of_fold_scores
from tests.helpers import read_saved_weights, save_image
from tests.training.test_resume import InterruptAtEpoch

MESSAGE = "Horizontal flips are disabled"


def create_arrows(root, count):
    random = np.random.default_rng(0)
    outline = np.array([(-12, -3), (0, -3), (0, -11), (12, 0), (0, 11), (0, 3), (-12, 3)])
    for name, direction in (("left", -1), ("right", 1)):
        for index in range(count):
            image = Image.fromarray(random.integers(0, 90, (32, 32, 3), np.uint8))
            points = outline * (direction, 1) * random.uniform(0.7, 1.1) + random.uniform(13, 19, 2)
            color = tuple(random.integers(150, 256, 3).tolist())
            ImageDraw.Draw(image).polygon(points.ravel().tolist(), color)
            save_image(image, root / name / f"{index}.png")
    return root


def test_flipped_scores_equal_those_of_refitting_without_the_group():
    random, groups = np.random.default_rng(0), np.arange(20) % 7
    original, flipped, targets = (
        random.normal(size=shape).astype("f4") for shape in ((20, 9), (5, 9), (20, 2))
    )
    mean, scale = compute_standardization(original, [FeatureBlock("", [9], 1)])
    x, flipped_x = (
        np.insert((rows - mean) * scale / DEFAULT_L2**0.5, 0, INTERCEPT_FEATURE, 1)
        for rows in (original, flipped)
    )
    _, scores = compute_out_of_fold_scores(original, flipped, targets, groups)
    for row, score in enumerate(scores):
        others = groups != groups[row]
        kernel = np.linalg.solve(
            x[others].T @ x[others] + np.eye(10), x[others].T @ targets[others]
        )
        np.testing.assert_allclose(score, flipped_x[row] @ kernel, atol=1e-3)


def test_arrows_are_not_flipped_even_after_a_resume(train_tiny_model, tmp_path, capsys):
    data, settings = create_arrows(tmp_path / "arrows", 30), ("recipe=full", "train.epochs=2")
    with pytest.raises(KeyboardInterrupt):
        train_tiny_model(*settings, data=data, output="run", callbacks=[InterruptAtEpoch(1)])
    resumed = train_tiny_model(*settings, data=data, output="run", callbacks=[InterruptAtEpoch(2)])
    assert capsys.readouterr().err.count(MESSAGE) == 1
    unflipped = train_tiny_model(
        *settings, "augment.hflip=false", data=data, callbacks=[InterruptAtEpoch(2)]
    )
    assert resumed.metrics["history"] == unflipped.metrics["history"]
    assert np.array_equal(read_saved_weights(resumed.path), read_saved_weights(unflipped.path))


def test_colors_are_flipped(train_tiny_model, capsys):
    train_tiny_model("train.epochs=1")
    assert MESSAGE not in capsys.readouterr().err


def test_flip_detection_can_be_disabled(train_tiny_model, tmp_path, capsys):
    data, settings = create_arrows(tmp_path, 30), ("recipe=full", "augment.detect_flips=false")
    with pytest.raises(KeyboardInterrupt):
        train_tiny_model(*settings, data=data, callbacks=[InterruptAtEpoch(0)])
    assert MESSAGE not in capsys.readouterr().err
