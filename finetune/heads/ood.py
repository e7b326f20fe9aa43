"""Out-of-distribution (OOD) detection: a Mahalanobis distance on the features of the task's head.

The d features are standardized, given random signs and summed into k columns (a count sketch),
which preserves distances. With the sketches S (n, k) centered on c, and W W^T = inv(S^T S + l2 I),
the score of a sketch s is |(s - c) W|^2. W is scaled so that a score above 1 marks an OOD image.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from finetune._internal.files import report_damage, write_atomically
from finetune.heads.base import FeatureBlock, FeatureSet, HeadFit, Objective
from finetune.heads.linear import compute_standardization
from finetune.heads.ridge import invert_cholesky_factor, split_by_group
from finetune.heads.sequences import merge_sequences

if TYPE_CHECKING:
    import keras

TRUE_NEGATIVE_RATE = 0.975  # the fraction of in-distribution images that score at most 1
MAX_SKETCH_WIDTH = 1024
_DEFAULT_L2 = 0.1  # on features of unit length
_BATCH_SIZE, _SUBSET_SIZE = 256, 1500


@dataclass(frozen=True)
class OODHead:
    """Scores of shape (n, 1), which exceed 1 for an image unlike the training images."""

    scale: np.ndarray  # (d,), with the random signs
    center: np.ndarray  # (k,)
    whitening: np.ndarray  # (k, k)
    label_basis: np.ndarray | None = None  # (k, r), orthonormal; older runs have none
    label_counts: np.ndarray | None = None  # (outputs,): the fitted images that have each label

    @classmethod
    def fit(
        cls, features: FeatureSet, objective: Objective, l2: float | None = None
    ) -> HeadFit[Self]:
        """See `Head.fit`. The leave-group-out scores of the unseen rows set the threshold."""
        widths = [width for block in features.blocks for width in block.widths]
        row_count, width = len(features.groups), min(MAX_SKETCH_WIDTH, sum(widths))
        batches = np.array_split(np.arange(row_count), -(-row_count // _BATCH_SIZE))
        _, scale = compute_standardization(
            features.read(np.arange(0, row_count, len(batches))), [FeatureBlock("all", widths, 1)]
        )
        scale *= np.random.default_rng(0).choice(np.array([-1, 1], np.float32), len(scale))
        x = np.vstack([_compute_sketch(features.read(rows), scale, width, np) for rows in batches])
        x -= (center := x.mean(0))
        subset = np.arange(0, row_count, -(-row_count // _SUBSET_SIZE))
        sketches = replace(features, read=x.__getitem__)
        groups, _ = merge_sequences(sketches, subset, x[subset] @ x[subset].T)
        covariance = x.T @ x + (l2 or _DEFAULT_L2) * np.eye(width, dtype=np.float32)
        whitening = invert_cholesky_factor(covariance)
        scores = _compute_left_out_scores(whitened := x @ whitening, groups)
        unseen_scores = scores if features.is_unseen is None else scores[features.is_unseen]
        threshold = max(np.quantile(unseen_scores, TRUE_NEGATIVE_RATE), 1e-3)
        label_matrix = objective.build_label_matrix(features.labels)
        basis, counts = _find_label_basis(whitened, label_matrix), np.count_nonzero(label_matrix, 0)
        head = cls(scale, center, whitening / np.float32(math.sqrt(threshold)), basis, counts)
        return HeadFit(head, scores[:, None] / threshold, groups)

    def predict(self, features: np.ndarray) -> np.ndarray:
        return self._compute_scores(features, np)

    def build_layers(self, features: keras.KerasTensor) -> keras.KerasTensor:
        from keras import ops

        return self._compute_scores(features, ops)

    def compute_residuals(self, features: np.ndarray) -> np.ndarray | None:
        """Return the whitened sketches (n, k), without the directions in which labels differ.

        Their mean is 0 on images like the training images, whatever the mix of labels.
        """
        if self.label_basis is None:
            return None
        whitened = self._whiten_features(features, np)
        return whitened - whitened @ self.label_basis @ self.label_basis.T

    def _compute_scores(self, features: Any, ops: Any) -> Any:
        return ops.sum(ops.square(self._whiten_features(features, ops)), 1, keepdims=True)

    def _whiten_features(self, features: Any, ops: Any) -> Any:
        """`ops` is NumPy or `keras.ops`."""
        sketch = _compute_sketch(features, self.scale, len(self.center), ops)
        return ops.matmul(sketch - self.center, self.whitening)

    def save(self, path: Path) -> None:
        with write_atomically(path) as temporary_path:
            arrays = {"factors": self.scale, "centre": self.center}
            arrays["whitening"] = self.whitening.astype(np.float16)
            if self.label_basis is not None and self.label_counts is not None:
                arrays["label_basis"] = self.label_basis.astype(np.float16)
                arrays["label_counts"] = self.label_counts
            np.savez(temporary_path, allow_pickle=False, **arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        remedy = "Restore it, or remove it to predict without the unfamiliar column."
        with report_damage(path, remedy), np.load(path) as saved:
            keys = ["factors", "centre", "whitening"]
            keys += ["label_basis", "label_counts"] if "label_basis" in saved else []
            return cls(*(saved[key].astype("f4") for key in keys))


def _compute_sketch(features: Any, scale: np.ndarray, width: int, ops: Any) -> Any:
    """Return (n, width), whose column j sums the scaled columns j, j + width and so on."""
    padding = -len(scale) % width
    padded = ops.pad(features * scale, [(0, 0), (0, padding)])
    return ops.sum(ops.reshape(padded, (-1, (len(scale) + padding) // width, width)), 1)


def _find_label_basis(whitened: np.ndarray, label_matrix: np.ndarray) -> np.ndarray:
    """Return the directions (k, r) that correlate with the labels. They span at most half of k."""
    directions = np.linalg.svd(whitened.T @ label_matrix, full_matrices=False)[0]
    return directions[:, : whitened.shape[1] // 2].astype(np.float32)


def _compute_left_out_scores(whitened: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return each row's score (n,) under a fit without its group.

    With the hat matrix H = Z Z^T + 1/n of the whitened rows Z (n, k), where 1/n is the leverage of
    the center, a group's scores are diag(inv(I - H_gg)) - 1 - 1/n.
    """
    center_leverage = 1 / len(groups)
    leverages = np.einsum("ij,ij->i", whitened, whitened).astype(float) + center_leverage
    variances = 1 / (1 - leverages).clip(1e-6)
    for rows in split_by_group(groups):
        if 1 < len(rows) < len(groups):
            hat = whitened[rows] @ whitened[rows].T + center_leverage
            variances[rows] = np.linalg.inv(np.eye(len(rows)) - hat).diagonal()
    return variances - 1 - center_leverage
