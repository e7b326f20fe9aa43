from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import losses, metrics
from scipy.special import expit, log_softmax, softmax

from finetune import FinetuneError
from finetune.tasks.multiclass.task import Multiclass
from finetune.tasks.multilabel.task import Multilabel
from finetune.tasks.regression.task import Regression
from finetune.training.objective import KerasObjective
from finetune.training.options import KerasOptions

MULTICLASS, BINARY = Multiclass(("a", "b", "c")), Multiclass(("a", "b"))
MULTILABEL = Multilabel(("a", "b", "c"), (0.5,) * 3)
REGRESSION = Regression(("value",), 500.0, 100.0, (None, 550.0), 0)
RANDOM = np.random.default_rng(0)
LOGITS = RANDOM.normal(0, 2, (12, 3)).astype("f4")
LABELS = RANDOM.integers(0, 3, 12)
ONE_HOT = np.eye(3, dtype="f4")[LABELS]
MIXED = 0.7 * ONE_HOT + 0.3 * np.roll(ONE_HOT, 1, 0)
TAGS = (RANDOM.random((12, 3)) < 0.4).astype("f4")
WEIGHTS = RANDOM.uniform(0.5, 2, 12).astype("f4")


def compute_loss(task, loss, targets, logits):
    adapted = KerasObjective(task, KerasOptions(loss=loss)).custom_loss
    return float(tf.function(adapted)(targets, logits, WEIGHTS))


def evaluate_metric(task, metric, targets, logits):
    [value] = (
        KerasObjective(task, KerasOptions(metrics=[metric])).evaluate(targets, logits).values()
    )
    return value


@pytest.mark.parametrize(
    "loss",
    [
        losses.CategoricalCrossentropy(),
        losses.CategoricalCrossentropy(from_logits=True),
        losses.SparseCategoricalCrossentropy(),
        losses.SparseCategoricalCrossentropy(from_logits=True),
        losses.CategoricalFocalCrossentropy(alpha=1.0, gamma=0.0),
        "categorical_crossentropy",
        "sparse_categorical_crossentropy",
        partial(losses.sparse_categorical_crossentropy, from_logits=True),
        lambda y, logits: tf.nn.softmax_cross_entropy_with_logits(y, logits),
        lambda y, p: losses.categorical_crossentropy(y, p),
        lambda y, p: -tf.reduce_sum(y * tf.math.log(p), 1),
        lambda y, p: losses.sparse_categorical_crossentropy(y, p),
    ],
)
def test_each_form_of_cross_entropy_has_the_same_value_with_mixup_and_weights(loss):
    expected = np.mean(-(MIXED * log_softmax(LOGITS, 1)).sum(1) * WEIGHTS)
    assert compute_loss(MULTICLASS, loss, MIXED, LOGITS) == pytest.approx(float(expected), 1e-4)


@pytest.mark.parametrize("from_logits", [False, True])
def test_binary_losses_apply_to_each_tag_and_to_the_second_of_two_classes(from_logits):
    loss = losses.BinaryFocalCrossentropy(from_logits=from_logits)
    expected = losses.BinaryFocalCrossentropy()(TAGS, expit(LOGITS), WEIGHTS)
    assert compute_loss(MULTILABEL, loss, TAGS, LOGITS) == pytest.approx(float(expected), 1e-4)
    targets, logits = np.hstack([1 - TAGS[:, :1], TAGS[:, :1]]), LOGITS[:, :2]
    expected = losses.BinaryFocalCrossentropy()(TAGS[:, :1], softmax(logits, 1)[:, 1:], WEIGHTS)
    assert compute_loss(BINARY, loss, targets, logits) == pytest.approx(float(expected), 1e-4)


def test_a_regression_loss_has_the_units_of_the_labels_and_a_standardized_gradient():
    targets, logits = LOGITS[:, :1], tf.constant(LOGITS[:, 1:2])
    expected = 100 * np.mean(np.abs(targets - logits)[:, 0] * WEIGHTS)
    assert compute_loss(REGRESSION, "mae", targets, logits) == pytest.approx(float(expected), 1e-4)
    with tf.GradientTape() as tape:
        tape.watch(logits)
        value = KerasObjective(REGRESSION, KerasOptions(loss="mse")).custom_loss(targets, logits)
    np.testing.assert_allclose(tape.gradient(value, logits), 2 * (logits - targets) / 12, 1e-3)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (MULTILABEL, {"loss": "categorical_crossentropy"}, "does not suit task=multilabel"),
        (REGRESSION, {"loss": losses.BinaryCrossentropy()}, "does not suit task=regression"),
        (MULTICLASS, {"loss": "mape"}, "does not suit task=multiclass"),
        (MULTICLASS, {"loss": "entropy"}, "loss='entropy' is not a Keras loss"),
        (MULTICLASS, {"loss": lambda y, p: tf.reduce_sum(y * tf.round(p), 1)}, "gradient is 0"),
        (MULTICLASS, {"loss": lambda y: y}, "cannot train task=multiclass: TypeError"),
        (REGRESSION, {"metrics": ["accuracy"]}, "does not suit task=regression"),
        (MULTICLASS, {"metrics": ["acuracy"]}, "'acuracy', which is not a Keras metric"),
        (MULTICLASS, {"metrics": [metrics.Recall(class_id=7)]}, "fails on task=multiclass"),
    ],
)
def test_an_unsuitable_loss_or_metric_is_rejected(task, options, message):
    with pytest.raises(FinetuneError, match=message):
        KerasObjective(task, KerasOptions(**options))


@pytest.mark.parametrize(
    ("create_metric", "y_true", "y_pred"),
    [
        (partial(metrics.SparseTopKCategoricalAccuracy, 2), LABELS, LOGITS),
        (partial(metrics.TopKCategoricalAccuracy, 2), ONE_HOT, LOGITS),
        (partial(metrics.CategoricalCrossentropy, from_logits=True), ONE_HOT, LOGITS),
        (metrics.SparseCategoricalCrossentropy, LABELS, softmax(LOGITS, 1)),
        (metrics.AUC, ONE_HOT, softmax(LOGITS, 1)),
        (metrics.F1Score, ONE_HOT, softmax(LOGITS, 1)),
        (partial(metrics.MeanIoU, 3), LABELS, LOGITS.argmax(1)),
        (metrics.Accuracy, LABELS, LOGITS.argmax(1)),
    ],
)
def test_a_metric_scores_the_dominant_class_in_its_own_convention(create_metric, y_true, y_pred):
    value = evaluate_metric(MULTICLASS, create_metric(), MIXED, LOGITS)
    np.testing.assert_allclose(value, create_metric()(y_true, y_pred), 1e-5)


def test_metrics_of_two_classes_tags_and_values():
    targets, is_predicted = np.eye(2, dtype="f4")[LABELS % 2], LOGITS[:, 1] > LOGITS[:, 0]
    precision = evaluate_metric(BINARY, keras.metrics.Precision(), targets, LOGITS[:, :2])
    assert precision == pytest.approx((LABELS % 2)[is_predicted].mean())
    accuracy = evaluate_metric(MULTILABEL, "accuracy", TAGS, LOGITS)
    assert accuracy == pytest.approx(((LOGITS > 0) == TAGS).mean())
    errors = 100 * LOGITS[:, :1] + 500 - REGRESSION.apply_activation(LOGITS[:, 1:2])
    mae = evaluate_metric(REGRESSION, "mae", LOGITS[:, :1], LOGITS[:, 1:2])
    assert mae == pytest.approx(np.abs(errors).mean(), 1e-5)
