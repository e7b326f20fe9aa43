"""A previous run's head as the prior of a new one, on synthetic features."""

from types import SimpleNamespace

import numpy as np
import pytest

from finetune.heads.base import FeatureBlock, FeatureSet
from finetune.heads.linear import LinearHead
from finetune.tasks import Multiclass, Multilabel, Regression
from finetune.tasks.transfer import SharedOutputs
from finetune.training.prior import Prior, blend_heads

WIDTH, PREVIOUS_COUNT = 60, 300
CENTERS = np.random.default_rng(0).normal(0, 0.4, (4, WIDTH))
THREE_CLASSES = Multiclass(("a", "b", "c"))


def create_features(count, seed, class_count=3):
    classes = np.arange(count) % class_count
    noise = np.random.default_rng(seed).normal(size=(count, WIDTH))
    return (CENTERS[classes] + noise).astype("f4"), classes


def fit_head(task, x, labels, previous=None):
    """Return the calibrated task and head, and the blend with `previous`, a (task, head)."""
    rows = np.arange(len(x))
    features = FeatureSet(x.__getitem__, [FeatureBlock("x", [WIDTH], 1)], labels, rows * 0, rows)
    head_fit, blend = LinearHead.fit(features, task), None
    if previous:
        outputs = SharedOutputs.find(task, previous[0])
        prior = Prior(SimpleNamespace(path="previous"), outputs, PREVIOUS_COUNT)
        head_fit, blend = blend_heads(head_fit, outputs.convert_head(previous[1]), prior, features)
    calibration = task.calibrate(head_fit.scores, labels, False)
    task, scale, shift = blend.shrink_calibration(calibration) if blend else calibration
    return task, head_fit.head.rescale(scale, shift), blend


def predict_labels(model, x):
    return model[0].decode_outputs(model[0].apply_activation(model[1].predict(x)))


@pytest.fixture(scope="module")
def previous():
    return fit_head(THREE_CLASSES, *create_features(PREVIOUS_COUNT, 1))


def test_few_images_keep_the_predictions_under_another_class_order(previous):
    (x, classes), (held_out, _) = create_features(9, 2), create_features(600, 3)
    task, expected = Multiclass(("c", "b", "a")), 2 - predict_labels(previous, held_out)
    model = fit_head(task, x, 2 - classes, previous)
    assert model[2].weight == pytest.approx(300 / 309)
    assert (predict_labels(model, held_out) == expected).mean() > 0.98
    assert (predict_labels(fit_head(task, x, 2 - classes), held_out) == expected).mean() < 0.85


def test_many_images_override_the_previous_head(previous):
    (x, classes), (held_out, labels) = create_features(900, 2), create_features(600, 3)
    swap = np.array([0, 2, 1])
    model = fit_head(THREE_CLASSES, x, swap[classes], previous)
    assert (predict_labels(model, held_out) == swap[labels]).mean() > 0.85


def test_head_that_shares_only_the_class_names_is_not_used(previous):
    x, classes = create_features(90, 2)
    assert fit_head(THREE_CLASSES, x, (classes + 1) % 3, previous)[2] is None


def test_new_class_is_learned_beside_the_previous_ones(previous):
    task, (held_out, labels) = Multiclass(("a", "b", "c", "d")), create_features(800, 3, 4)
    blended, alone = (
        predict_labels(fit_head(task, *create_features(40, 2, 4), prior), held_out) == labels
        for prior in (previous, None)
    )
    assert blended.mean() > alone.mean() and blended[labels == 3].mean() > 0.5


def test_few_images_keep_the_tags_and_their_thresholds():
    task, tags = Multilabel(("a", "b", "c"), (0.5,) * 3), np.eye(3, dtype=bool)
    (x, classes), (new, new_classes) = create_features(300, 1), create_features(9, 2)
    previous, held_out = fit_head(task, x, tags[classes]), create_features(600, 3)[0]
    model = fit_head(task, new, tags[new_classes], previous)
    assert (predict_labels(model, held_out) == predict_labels(previous, held_out)).mean() > 0.98


def test_few_images_keep_the_values_in_their_units():
    def fit_values(x, previous=None):
        values = 50 + 10 * x[:, 0].astype(float)
        task = Regression(("value",), values.mean(), values.std(), (None, None), 0)
        return fit_head(task, x, values, previous)

    previous, held_out = fit_values(create_features(300, 1)[0]), create_features(600, 3)[0]
    model = fit_values(create_features(9, 2)[0], previous)
    assert np.abs(predict_labels(model, held_out) - predict_labels(previous, held_out)).mean() < 0.5


def test_unrelated_outputs_are_not_shared():
    ages, prices = (Regression(("value",), x, x / 3, (None, None), 0) for x in (40, 9000))
    assert SharedOutputs.find(ages, prices) is None
    assert SharedOutputs.find(Multiclass(("a", "x")), THREE_CLASSES) is None
    assert SharedOutputs.find(Multilabel(("a", "b"), (0.5, 0.5)), THREE_CLASSES) is None
