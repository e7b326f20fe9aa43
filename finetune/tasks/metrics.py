"""The metrics that tasks have in common. Their keys are those of metrics.json."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

import numpy as np

type Metrics = Mapping[str, Any]  # any task's subclass of BaseMetrics, or its stored form
type Table = list[Sequence[object]]  # the first row is the header


class BaseMetrics(TypedDict):
    loss: float
    photos: int  # the number of images


class ClassMetrics(TypedDict):
    precision: float
    recall: float
    f1: float
    photos: int
    average_precision: NotRequired[float]


def compute_class_metrics(
    classes: Sequence[str],
    true_positives: np.ndarray,
    predicted_positives: np.ndarray,
    support: np.ndarray,
) -> dict[str, ClassMetrics]:
    """Return the metrics of each class, from three counts of shape (classes,)."""
    precision = true_positives / predicted_positives.clip(1)
    recall = true_positives / support.clip(1)
    f1 = 2 * true_positives / (support + predicted_positives).clip(1)
    return {
        name: ClassMetrics(precision=float(p), recall=float(r), f1=float(f), photos=int(count))
        for name, p, r, f, count in zip(classes, precision, recall, f1, support, strict=True)
    }


def format_metrics_table(metrics: Metrics) -> Table:
    """Return one row for each class that has images or, without classes, one row of metrics."""
    if "per_class" not in metrics:
        scalars = (key for key, value in metrics.items() if isinstance(value, float))
        keys = [key for key in scalars if key not in ("loss", "effective_groups")]
        return [keys, [f"{metrics[key]:.4g}" for key in keys]]
    keys = ["precision", "recall", "f1"]
    rows = (
        (name, *(f"{row[key]:.3f}" for key in keys), row["photos"])
        for name, row in metrics["per_class"].items()
        if row["photos"]
    )
    return [("label", *keys, "images"), *rows]
