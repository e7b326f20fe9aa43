"""Between boxes and the detector's grid.

Each cell has a score for each class, and its center's distances to the left, top, right and bottom
of a box, as fractions of the image. It is trained as in TTFNet (Liu et al., 2020), where all cells
near a box's center regress it, so that a few epochs suffice.
"""

from typing import Any

import numpy as np

from finetune.data.images.geometry import Shape

MAX_DETECTIONS, MIN_CONFIDENCE = 300, 0.001  # of one image, in the metrics
_SIGMA, _MIN_SIGMA = 0.12, 0.6  # of a box's Gaussian: by the box's size, and in cells
_MIN_BOX_HEAT = 0.1
_SIZE_POWER = 0.6  # at 0, a box's weight in the score loss is its area; at 1, all are equal
_TYPICAL_HEAT = 8  # the sum over one box, at which its cells weigh as much as the background's


def compute_overlaps(boxes: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the areas of the intersections and of the unions, each (boxes, others)."""
    width, height = (
        np.minimum.outer(boxes[:, n + 2], others[:, n + 2])
        - np.maximum.outer(boxes[:, n], others[:, n])
        for n in (0, 1)
    )
    intersections = width.clip(0) * height.clip(0)
    areas = [(x[:, 2:4] - x[:, :2]).prod(1) for x in (boxes, others)]
    return intersections, np.add.outer(*areas) - intersections + 1e-12


def decode_boxes(detections: np.ndarray, min_confidence: float, max_count: int) -> np.ndarray:
    """Return rows of (x_min, y_min, x_max, y_max, confidence, class index), the likeliest first.

    The corners are fractions of the image. Weighted non-maximum suppression averages the likeliest
    box with those of its class whose intersection over union with it exceeds 0.4.
    """
    height, width = detections.shape[:2]
    scores = detections[..., 4:]
    cells = np.argwhere(scores >= min(min_confidence, 0.001))
    rows, columns, classes = cells[np.argsort(-scores[*cells.T], kind="stable")[: 10 * max_count]].T
    centers = np.column_stack([(columns + 0.5) / width, (rows + 0.5) / height] * 2)
    corners = (centers + detections[rows, columns, :4] * [-1, -1, 1, 1]).clip(0, 1)
    candidates = np.column_stack([corners, scores[rows, columns, classes], classes])
    kept: list[list[float]] = []
    while len(candidates) and candidates[0, 4] >= min_confidence and len(kept) < max_count:
        intersections, unions = compute_overlaps(candidates[:1], candidates)
        is_duplicate = (intersections[0] > 0.4 * unions[0]) & (candidates[:, 5] == candidates[0, 5])
        is_duplicate[0] = True  # even without an area
        cluster, candidates = candidates[is_duplicate], candidates[~is_duplicate]
        weights = cluster[:, 4] ** 2
        kept.append([*weights @ cluster[:, :4] / weights.sum(), *cluster[0, 4:]])
    return np.reshape(kept, (-1, 6))


def encode_boxes(
    corners: np.ndarray, classes: np.ndarray, is_ignored: np.ndarray, grid: Shape
) -> np.ndarray:
    """Return for each cell its box's four distances, class, heat and regression weight.

    A cell belongs to the box whose Gaussian is highest there. The heat is -1 in an ignored box.
    """
    encoded = np.zeros((*grid, 7), np.float32)
    y, x = ((np.arange(length) + 0.5) / length for length in grid)
    for left, top, right, bottom in corners[is_ignored]:
        encoded[np.outer((top <= y) & (y <= bottom), (left <= x) & (x <= right)), 5] = -1
    for (left, top, right, bottom), index in zip(
        corners[~is_ignored], classes[~is_ignored], strict=True
    ):
        (rows, row_heat), (columns, column_heat) = (
            _sample_gaussian(y, top, bottom),
            _sample_gaussian(x, left, right),
        )
        heat, window = np.outer(row_heat, column_heat), encoded[rows, columns]
        cell_y, cell_x = y[rows, None], x[None, columns]
        distances = cell_x - left, cell_y - top, right - cell_x, bottom - cell_y
        weights = heat / heat.sum() * (heat > _MIN_BOX_HEAT)
        is_owned = heat > np.maximum(window[..., 5], _MIN_BOX_HEAT * (window[..., 5] < 0))
        window[is_owned] = np.stack(np.broadcast_arrays(*distances, index, heat, weights), -1)[
            is_owned
        ]
    return encoded


def _sample_gaussian(centers: np.ndarray, low: float, high: float) -> tuple[slice, np.ndarray]:
    """Return the cells near the middle of `low` and `high`, and their heat, whose peak is 1."""
    sigma = max(_SIGMA * (high - low), _MIN_SIGMA / len(centers))
    heat = np.exp(-np.square((centers - (low + high) / 2) / sigma) / 2)
    start, end = np.flatnonzero(heat > 0.01 * heat.max())[[0, -1]]
    return slice(start, end + 1), heat[start : end + 1] / heat.max()


def compute_loss(grids: Any, logits: Any) -> Any:
    """The quality focal loss (Li et al., 2020) of the scores, plus the boxes' generalized IoU.

    A cell's target score is its heat times the IoU of its box, so that accurate boxes rank first.
    """
    import tensorflow as tf

    grids, logits = (tf.reshape(x, (-1, x.shape[-1])) for x in (grids, logits))
    cells = tf.where(grids[:, 5] > 0)
    positives, predicted = tf.gather_nd(grids, cells), tf.gather_nd(logits, cells)[:, :4]
    expected, heat, weights = positives[:, :4], positives[:, 5], positives[:, 6]
    predicted = tf.sigmoid(predicted)

    def compute_area(distances: Any) -> Any:
        sides = tf.nn.relu(distances[:, :2] + distances[:, 2:])
        return sides[:, 0] * sides[:, 1]

    intersections = compute_area(tf.minimum(predicted, expected))
    unions = compute_area(predicted) + compute_area(expected) - intersections + 1e-9
    hulls = compute_area(tf.maximum(predicted, expected)) + 1e-9
    box_losses = 2 - intersections / unions - unions / hulls
    box_loss = tf.reduce_sum(weights * box_losses) / tf.maximum(tf.reduce_sum(weights), 1.0)

    def scatter_cells(grid: Any, values: Any) -> Any:
        return tf.tensor_scatter_nd_update(grid, cells, values)[:, None]

    scores, is_scored = logits[:, 4:], tf.cast(grids[:, 5] >= 0, tf.float32)
    quality = scatter_cells(
        tf.zeros_like(is_scored), heat * tf.stop_gradient(intersections / unions)
    )
    targets = tf.one_hot(tf.cast(grids[:, 4], tf.int32), scores.shape[-1]) * quality
    size_weights = tf.where(weights > 0, (_TYPICAL_HEAT * weights / heat) ** _SIZE_POWER, 1.0)
    cell_weights = scatter_cells(is_scored, size_weights)
    losses = (tf.nn.softplus(scores) - scores * targets) * tf.square(tf.sigmoid(scores) - targets)
    total_weight = tf.maximum(tf.reduce_sum(quality * cell_weights), 1.0)
    return tf.reduce_sum(losses * cell_weights) / total_weight + box_loss
