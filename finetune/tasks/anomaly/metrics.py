"""The metrics of anomaly detection.

A summary is an image's error, its score, and the histograms of its normal and anomalous pixels.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from finetune._internal.drawing import resize_map
from finetune.data.targets import AnomalyLabel
from finetune.data.views import DenseView
from finetune.tasks.metrics import compute_class_metrics

SCORE = 1  # its index in a summary
_PIXEL_GRID = (256, 256)
_BIN_COUNT, _LOG2_RANGE = 256, (-4, 2)  # of the heat map's values


def summarize_heatmap(heatmap: np.ndarray, target: AnomalyLabel) -> np.ndarray:
    """An anomalous image without a mask has empty histograms."""
    histograms = np.zeros(2 * _BIN_COUNT, int)
    if target.mask or not target.is_anomalous:
        positions = np.interp(np.log2(heatmap.clip(1e-6)), _LOG2_RANGE, (0, _BIN_COUNT - 1))
        bins = resize_map(positions, _PIXEL_GRID).astype(int)
        if target.mask:
            bins += _BIN_COUNT * (
                DenseView().transform_mask(target.mask.read(), _PIXEL_GRID, 0) > 0
            )
        histograms = np.bincount(bins.ravel(), minlength=2 * _BIN_COUNT)
    score = heatmap.max()
    return np.r_[compute_errors(score, target.is_anomalous), score, histograms].astype(np.float32)


def compute_errors(scores: Any, labels: Any) -> np.ndarray:
    """Return values from 0 to 1, which exceed 0.5 for the scores on the wrong side of 1."""
    return np.where(labels, 1, scores) / (1 + scores)


def compute_auroc(negatives: np.ndarray, positives: np.ndarray) -> float | None:
    """From the counts of each kind at increasing scores. A tie counts half."""
    if not (pair_count := negatives.sum() * positives.sum()):
        return None
    return float(positives @ (negatives.cumsum() - negatives / 2) / pair_count)


def compute_metrics(classes: Sequence[str], summaries: np.ndarray, labels: np.ndarray) -> dict:
    scores, predicted = summaries[:, SCORE], (summaries[:, SCORE] > 1).astype(int)
    ranks = np.unique(scores, return_inverse=True)[1]
    counts = (np.bincount(ranks, labels == label) for label in (0, 1))
    true_positives, predicted_counts, support = (
        np.bincount(x, minlength=2) for x in (labels[labels == predicted], predicted, labels)
    )
    recalls = [
        float(hit / total) if total else None
        for hit, total in zip(true_positives, support, strict=True)
    ]
    return {
        "auroc": compute_auroc(*counts),
        "pixel_auroc": compute_auroc(*summaries[:, 2:].sum(0, float).reshape(2, -1)),
        "recall": recalls[1],
        "false_positive_rate": None if recalls[0] is None else 1 - recalls[0],
        "loss": float(summaries[:, 0].mean()),
        "photos": len(labels),
        "per_class": compute_class_metrics(classes, true_positives, predicted_counts, support),
    }
