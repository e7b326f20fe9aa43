"""Detects labels that a horizontal flip changes, such as those of arrows, digits and text."""

import numpy as np

from finetune._internal.console import log
from finetune.data.dataset import Dataset
from finetune.data.index import get_targets
from finetune.heads import ridge
from finetune.heads.base import FeatureBlock
from finetune.heads.linear import DEFAULT_L2, INTERCEPT_FEATURE, compute_standardization
from finetune.tasks import Task
from finetune.training.features import PooledFeatures
from finetune.training.validation import apply_calibration

_FIT_SAMPLE_COUNT = 1200  # their features are cached already
# The number of flipped images, and the ratio and the difference by which their loss must rise.
# Most data sets stop after the first round, which needs a quarter of the forward passes.
_ROUNDS = ((64, 1.2, 0.04), (256, 1.5, 0.1))
_MIN_Z_SCORE = 3.0


def detect_label_changing_flips(task: Task, dataset: Dataset, features: PooledFeatures) -> bool:
    """Return whether flipping training images clearly raises a linear probe's out-of-fold loss."""
    order = np.random.default_rng(0).permutation(len(dataset.train))
    samples = [dataset.train[row] for row in order[:_FIT_SAMPLE_COUNT]]
    labels = task.encode_targets(get_targets(samples))
    targets, groups = task.build_label_matrix(labels), np.array([*map(dataset.groups.get, samples)])
    original = features.read_first_branch(samples)
    flipped = original[:0]
    for count, min_ratio, min_increase in _ROUNDS:
        if remaining := samples[len(flipped) : count]:
            flipped = np.concatenate([flipped, features.compute_flipped(remaining)])
        scores = compute_out_of_fold_scores(original, flipped, targets, groups)
        calibration, expected = task.calibrate(scores[0], labels, False), labels[:count]
        outputs = [apply_calibration(calibration, x[:count]) for x in scores]
        loss, flipped_loss = (
            calibration.task.compute_metrics(x, expected)["loss"] for x in outputs
        )
        if flipped_loss < max(min_ratio * loss, loss + min_increase):
            return False
    errors, flipped_errors = (task.compute_errors(x, expected) for x in outputs)
    increases = flipped_errors - errors
    if increases.mean() <= _MIN_Z_SCORE * increases.std() / np.sqrt(len(increases)):
        return False
    log.info(
        "Horizontal flips are disabled: they appear to change the labels (the linear probe's "
        f"out-of-fold loss rises from {loss:.2f} to {flipped_loss:.2f}). "
        "Set augment.detect_flips=false to keep them."
    )
    return True


def compute_out_of_fold_scores(
    original: np.ndarray, flipped: np.ndarray, targets: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores of both, each row's from a ridge fit on `original` without its group.

    `flipped` (m, d) corresponds to the first m rows of `original` (n, d). In the notation of
    `heads.ridge`, leaving out the group g changes the dual coefficients from A to A - P[:, g] R_g.
    """
    mean, scale = compute_standardization(original, [FeatureBlock("", [original.shape[1]], 1)])
    x, flipped_x = ((rows - mean) * scale / DEFAULT_L2**0.5 for rows in (original, flipped))
    precision = ridge.invert_regularized(ridge.compute_gram(x) + INTERCEPT_FEATURE**2)
    dual = ridge.matmul(precision, targets)
    residuals = ridge.compute_left_out_residuals(precision, dual, ridge.split_by_group(groups))
    gram = ridge.matmul(flipped_x, x.T) + INTERCEPT_FEATURE**2
    within_groups = ridge.matmul(gram, precision) * (groups[: len(flipped), None] == groups)
    return targets - residuals, ridge.matmul(gram, dual) - ridge.matmul(within_groups, residuals)
