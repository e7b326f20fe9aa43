"""Selecting the images that the report embeds for the cells of its confusion matrix."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from finetune.data.index import Sample

MAX_IMAGE_COUNT, MAX_CELL_COUNT = 320, 5000
_MAX_GUARANTEED_CELLS = 256  # each has an image; a matrix that is drawn as a table has no more
_CORRECT_CELL_WEIGHT = 0.5


class MatrixCell(NamedTuple):
    label: int
    predicted: int
    image_count: int
    samples: list[Sample]  # those to embed, the largest error first


def select_matrix_cells(
    samples: Sequence[Sample], labels: np.ndarray, predicted: np.ndarray, errors: np.ndarray
) -> list[MatrixCell]:
    """Return the non-empty cells: the confusions by descending count, then the diagonal.

    `MAX_IMAGE_COUNT` is apportioned by weight, which for a confusion is the root of its count.
    """
    order = np.lexsort((-errors, predicted, labels))
    pairs, starts, counts = np.unique(
        np.column_stack([labels, predicted])[order], axis=0, return_index=True, return_counts=True
    )
    is_correct = pairs[:, 0] == pairs[:, 1]
    cell_order = np.lexsort((-counts, is_correct))[:MAX_CELL_COUNT]
    weights = np.zeros(len(pairs))
    weights[cell_order] = np.where(is_correct, _CORRECT_CELL_WEIGHT, np.sqrt(counts))[cell_order]
    cell_indices = np.repeat(np.arange(len(pairs)), counts)
    priorities = weights[cell_indices] / (np.arange(len(order)) - starts[cell_indices] + 1)
    priorities[starts[cell_order[:_MAX_GUARANTEED_CELLS]]] = np.inf
    selected = np.argsort(-priorities, kind="stable")[:MAX_IMAGE_COUNT]
    ends = starts + np.bincount(cell_indices[selected], minlength=len(pairs))
    return [
        MatrixCell(
            int(pairs[i, 0]),
            int(pairs[i, 1]),
            int(counts[i]),
            [samples[row] for row in order[starts[i] : ends[i]]],
        )
        for i in cell_order
    ]
