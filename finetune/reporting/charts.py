"""The report's charts: the coordinates of its plots, and the confusion matrix as an image."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from finetune.reporting.assets import to_data_url

WIDTH, HEIGHT, SCATTER_SIZE = 400, 160, 320
_MAX_SCATTER_POINTS = 2000
_MAX_HEATMAP_SIZE = 250  # cells
_BLUE, _RED = (37, 99, 175), (200, 50, 40)
Point = tuple[float, float]


class Chart(NamedTuple):
    title: str
    low: float
    high: float
    lines: dict[str, list[Point]]
    ticks: list[tuple[str, float]]
    has_stages: bool = False  # whether each tick starts a training stage


class Scatter(NamedTuple):
    low: float
    high: float
    points: list[Point]


def _create_chart(
    title: str, series: dict[str, list[Point]], ticks: list[tuple[str, float]]
) -> Chart:
    """The points of `series` have x in pixels and y in the metric's units."""
    values = [y for points in series.values() for _, y in points]
    low, high = min(values) - 0.02, max(values) + 0.02
    low, high = low if min(values) < 0 else max(low, 0), high if max(values) > 1 else min(high, 1)
    lines = {
        name: [(round(x, 1), round(HEIGHT * (high - y) / (high - low), 1)) for x, y in points]
        for name, points in series.items()
        if points
    }
    return Chart(title, low, high, lines, ticks)


def plot_history(
    history: Sequence[dict[str, Any]], key: str, name: str, has_validation: bool
) -> Chart:
    step = WIDTH / len(history)
    series = {
        line: [((n + 0.5) * step, row[column]) for n, row in enumerate(history) if column in row]
        for line, column in (("validation", f"val_{key}"), ("training", key))
        if has_validation or line == "training"
    }
    stages = groupby(enumerate(history), lambda item: item[1]["stage"])
    ticks = [(stage, next(rows)[0] * step) for stage, rows in stages]
    return _create_chart(f"{name} by epoch", series, ticks)._replace(has_stages=True)


def plot_learning_curve(curve: Sequence[dict[str, float]], name: str) -> Chart:
    log_sizes = np.log([point["photos"] for point in curve])
    x_values = np.interp(log_sizes, log_sizes[[0, -1]], [24, WIDTH - 24]).tolist()
    points = [(x, point["figure"]) for x, point in zip(x_values, curve, strict=True)]
    ticks = [(f"{point['photos']:,}", x) for x, point in zip(x_values, curve, strict=True)]
    return _create_chart(f"{name} by training set size", {"validation": points}, ticks)


def plot_scatter(values: np.ndarray) -> Scatter:
    low, high = float(values.min()), float(values.max())
    fractions = (values[:: -(-len(values) // _MAX_SCATTER_POINTS)] - low) / (high - low or 1)
    points = [
        (round(x * SCATTER_SIZE, 1), round((1 - y) * SCATTER_SIZE, 1))
        for x, y in fractions.tolist()
    ]
    return Scatter(low, high, points)


def plot_heatmap(matrix: np.ndarray) -> str:
    """Draw a confusion matrix. A large one is max-pooled, so that no error vanishes in scaling."""
    fractions = matrix.astype(np.float32) / matrix.sum(1, keepdims=True).clip(1)
    starts = np.arange(0, len(matrix), -(-len(matrix) // _MAX_HEATMAP_SIZE))
    pooled = np.maximum.reduceat(np.maximum.reduceat(fractions, starts), starts, 1)
    opacity = np.sqrt(pooled)[..., None]
    colors = np.where(np.eye(len(starts), dtype=bool)[..., None], _BLUE, _RED)
    return to_data_url(Image.fromarray((255 - opacity * (255 - colors)).astype(np.uint8)), "png")
