"""COCO's mean average precision, from each image's matches between detections and boxes.

A summary is an image's error, the confidence of its likeliest detection away from any box, four
values for each of `MAX_DETECTIONS` detections, and its number of boxes of each class.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from finetune.data.targets import CROWD, OBJECT
from finetune.tasks.detection.boxes import MAX_DETECTIONS, compute_overlaps
from finetune.tasks.metrics import compute_class_metrics

UNLABELED_CONFIDENCE = 1  # its index in a summary
_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALL_LEVELS = np.linspace(0, 1, 101)
_BITS = 1 << np.arange(len(_IOU_THRESHOLDS))
_MAX_UNLABELED_IOU = 0.2
_DEFAULT_CONFIDENCE = 0.3  # without a validation box to choose one by


class Matches(NamedTuple):
    """The detections of several images. Bit t of a flag is for the IoU threshold t."""

    images: np.ndarray
    classes: np.ndarray
    confidences: np.ndarray
    is_correct: np.ndarray
    is_ignored: np.ndarray
    box_counts: np.ndarray  # (images, classes)

    @classmethod
    def from_summaries(cls, summaries: np.ndarray) -> Self:
        end = 2 + 4 * MAX_DETECTIONS
        rows = summaries[:, 2:end].reshape(len(summaries), MAX_DETECTIONS, 4)
        images, slots = np.nonzero(rows[..., 0])
        confidences, *integers = rows[images, slots].T
        classes, is_correct, is_ignored = np.array(integers, int)
        return cls(images, classes, confidences, is_correct, is_ignored, summaries[:, end:])

    def count_detections(self, min_confidence: float, only_correct: bool = False) -> np.ndarray:
        """Return (images, classes) at an IoU of 0.5."""
        rows = (self.confidences >= min_confidence) & (self.is_ignored & 1 == 0)
        rows &= self.is_correct & 1 >= only_correct
        counts = np.zeros(self.box_counts.shape)
        np.add.at(counts, (self.images[rows], self.classes[rows]), 1)
        return counts


def match_boxes(
    detections: np.ndarray, corners: np.ndarray, classes: np.ndarray, kinds: np.ndarray
) -> np.ndarray:
    """Return the box that each detection takes at each threshold, or -1: (detections, 10).

    The likeliest detection chooses first, and prefers a box that counts. Any number may take a
    crowd, whose IoU is the fraction of the detection that it covers.
    """
    intersections, unions = compute_overlaps(detections, corners)
    areas = (detections[:, 2:4] - detections[:, :2]).prod(1, keepdims=True) + 1e-12
    ious = intersections / np.where(kinds == CROWD, areas, unions) * (detections[:, 5:] == classes)
    matches = np.full((len(detections), len(_IOU_THRESHOLDS)), -1)
    is_free = np.ones((len(_IOU_THRESHOLDS), len(corners)), bool)
    for row in np.flatnonzero((ious >= _IOU_THRESHOLDS[0]).any(1)):
        is_allowed = is_free & (ious[row] >= _IOU_THRESHOLDS[:, None])
        levels = np.flatnonzero(is_allowed.any(1))
        matches[row, levels] = best = (is_allowed * (ious[row] + (kinds == OBJECT)))[levels].argmax(
            1
        )
        is_free[levels, best] = kinds[best] == CROWD
    return matches


def summarize_detections(
    detections: np.ndarray, corners: np.ndarray, classes: np.ndarray, kinds: np.ndarray, count: int
) -> np.ndarray:
    """`count` is the number of classes. The error is 1 - the image's own average precision."""
    matches = match_boxes(detections, corners, classes, kinds)
    is_correct = np.append(kinds == OBJECT, False)[matches]
    is_ignored = (matches >= 0) & ~is_correct
    rows = np.zeros((MAX_DETECTIONS, 4))
    rows[: len(detections)] = np.column_stack(
        [detections[:, 4:], is_correct @ _BITS, is_ignored @ _BITS]
    )
    intersections, unions = compute_overlaps(detections, corners)
    is_unlabeled = (intersections < _MAX_UNLABELED_IOU * unions).all(1) & ~is_ignored[:, 0]
    unlabeled_confidence = detections[is_unlabeled, 4].max(initial=0)
    box_counts = np.bincount(classes[kinds == OBJECT], minlength=count)
    error = unlabeled_confidence
    if total := int(box_counts.sum()):
        error = 1 - _compute_average_precision(is_correct[~is_ignored[:, 0], 0], total)
    return np.r_[error, unlabeled_confidence, rows.ravel(), box_counts].astype(np.float32)


def _compute_average_precision(is_correct: np.ndarray, box_count: float) -> float:
    """The mean of the interpolated precision at 101 recalls. The likeliest detection is first."""
    hits = is_correct.cumsum()
    precisions = np.maximum.accumulate((hits / np.arange(1, len(hits) + 1))[::-1])[::-1]
    indices = np.searchsorted(hits / max(box_count, 1), _RECALL_LEVELS)
    return float(np.append(precisions, 0)[indices].mean())


def compute_metrics(
    classes: Sequence[str], summaries: np.ndarray, min_confidence: float
) -> dict[str, Any]:
    matches = Matches.from_summaries(summaries)
    totals, precisions = matches.box_counts.sum(0, float), np.zeros((len(classes), len(_BITS)))
    order = np.argsort(-matches.confidences, kind="stable")
    for index in np.flatnonzero(totals):
        rows = order[matches.classes[order] == index]
        is_correct, is_ignored = matches.is_correct[rows], matches.is_ignored[rows]
        precisions[index] = [
            _compute_average_precision(is_correct[is_ignored & bit == 0] & bit > 0, totals[index])
            for bit in _BITS
        ]
    means = precisions.sum(0) / (np.count_nonzero(totals) or 1)
    correct, predicted = (matches.count_detections(min_confidence, only) for only in (True, False))
    per_class = compute_class_metrics(classes, correct.sum(0), predicted.sum(0), totals)
    count_errors = np.abs(predicted - matches.box_counts)
    return {
        "map50": float(means[0]),
        "map50_95": float(means.mean()),
        "precision": float(correct.sum() / predicted.sum().clip(1)),
        "recall": float(correct.sum() / totals.sum().clip(1)),
        "count_error": float(np.abs(predicted.sum(1) - matches.box_counts.sum(1)).mean()),
        "loss": float(summaries[:, 0].mean()),
        "photos": len(summaries),
        "per_class": {
            name: {"ap50": float(precisions[n, 0]), "ap50_95": float(precisions[n].mean()), **row}
            | {"count_error": float(count_errors[:, n].mean()), "boxes": int(totals[n])}
            | {"photos": int(np.count_nonzero(matches.box_counts[:, n]))}
            for n, (name, row) in enumerate(per_class.items())
        },
    }


def select_confidence(summaries: np.ndarray) -> float:
    """Return the threshold with the highest F1 over all boxes, midway between two detections."""
    matches = Matches.from_summaries(summaries)
    rows = np.flatnonzero(matches.is_ignored & 1 == 0)
    rows = rows[np.argsort(-matches.confidences[rows], kind="stable")]
    hits = (matches.is_correct[rows] & 1).cumsum()
    if not hits.any():
        return _DEFAULT_CONFIDENCE
    best = int((hits / (np.arange(1, len(hits) + 1) + matches.box_counts.sum())).argmax())
    return round(float(np.append(matches.confidences[rows], 0)[best : best + 2].mean()), 6)
