"""The linear probe: ridge regression, with each feature block weighted by cross-validation.

With standardized blocks X_b of shape (n, d_b) and weights w_b, the Gram matrix is
K = sum_b w_b X_b X_b^T + c^2, where c is a constant feature for the intercept. The ridge penalty
is fixed at 1, so the effective penalty on features of unit length is l2 = 1 / sum_b w_b.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TYPE_CHECKING, Self

import numpy as np

from finetune.errors import FinetuneError
from finetune.heads import ridge
from finetune.heads.base import FeatureBlock, FeatureSet, HeadFit, Objective
from finetune.heads.learning_curve import compute_learning_curve
from finetune.heads.sequences import merge_sequences

if TYPE_CHECKING:
    import keras

MAX_DUAL_ROWS = 5000  # beyond this, the primal form streams the features
MAX_PRIMAL_WIDTH = 8000  # the feature columns that the primal form keeps
SUBSET_SIZE = 1200  # the rows that select the standardization and the block weights
DEFAULT_L2 = 0.2
INTERCEPT_FEATURE = 3.0  # large enough that the penalty hardly shrinks the intercept
_SEARCH_STEPS = 6
_PRIOR_STRENGTH = 3.0  # the weight of the blocks' priors, in samples


@dataclass(frozen=True)
class LinearHead:
    """`scores = features @ kernel + bias`, with the standardization folded in."""

    kernel: np.ndarray  # (d, outputs)
    bias: np.ndarray  # (outputs,)

    @classmethod
    def fit(
        cls, features: FeatureSet, objective: Objective, l2: float | None = None
    ) -> HeadFit[Self]:
        """See `Head.fit`. Image sequences that the features reveal are left out whole too."""
        try:
            return cls._fit_ridge(features, objective, l2)
        except np.linalg.LinAlgError as error:
            raise FinetuneError(
                f"the linear probe cannot be fitted: {error}. Set a higher probe.l2."
            ) from error

    @classmethod
    def _fit_ridge(
        cls, features: FeatureSet, objective: Objective, l2: float | None
    ) -> HeadFit[Self]:
        read, blocks, labels = features.read, features.blocks, features.labels
        subset = np.arange(0, len(labels), -(-len(labels) // SUBSET_SIZE))
        mean, scale = compute_standardization(read(subset), blocks)
        if len(subset) < len(labels):
            subset = sample_by_stratum(features.strata, SUBSET_SIZE, 16)[: SUBSET_SIZE * 5 // 4]
        if frozen := features.frozen_fit:
            weights = np.array([*frozen.summary["pools"].values()]) / frozen.summary["l2"]
            groups, in_sequences, gram = frozen.groups, frozen.summary["in_bursts"], None
        else:
            weights, groups, in_sequences, gram = _select_weights(
                features, objective, l2, subset, mean, scale
            )
        scale *= _expand_weights(weights, blocks)
        columns = np.flatnonzero(scale)

        def read_design_matrix(indices: np.ndarray) -> np.ndarray:
            x = np.full((len(indices), len(columns) + 1), INTERCEPT_FEATURE, np.float32)
            for chunk in np.array_split(np.arange(len(indices)), -(-len(indices) // 64)):
                centered = read(indices[chunk]).take(columns, 1) - mean[columns]
                x[chunk, :-1] = centered * scale[columns]
            return x

        solve = ridge.solve_primal if len(labels) > MAX_DUAL_ROWS else ridge.solve_dual
        coefficients, scores = solve(
            read_design_matrix, lambda rows: objective.build_label_matrix(labels[rows]), groups
        )
        curve = []
        if gram is not None:
            features = replace(features, groups=groups)
            curve = compute_learning_curve(objective, features, subset, gram, scores)
        kernel = np.zeros((len(scale), coefficients.shape[1]), np.float32)
        kernel[columns] = coefficients[:-1] * scale[columns, None]
        head = cls(kernel, INTERCEPT_FEATURE * coefficients[-1] - mean @ kernel)
        fractions = (weights / weights.sum()).round(4).tolist()
        summary = {
            "l2": 1 / float(weights.sum()),
            "pools": dict(zip((block.name for block in blocks), fractions, strict=True)),
            "in_bursts": in_sequences,
        }
        return HeadFit(head, scores, groups, summary, curve)

    def predict(self, features: np.ndarray) -> np.ndarray:
        return np.tensordot(features, self.kernel, 1) + self.bias  # also of feature maps

    def build_layers(self, features: keras.KerasTensor) -> keras.KerasTensor:
        return self.build_dense()(features)

    def build_dense(self) -> keras.layers.Dense:
        """Return the head as a layer with new variables, which fine-tuning can train."""
        from keras import layers

        dense = layers.Dense(
            len(self.bias), kernel_initializer="zeros", dtype="float32", name="head"
        )
        dense.build((None, len(self.kernel)))
        dense.set_weights([self.kernel, self.bias])
        return dense

    def rescale(self, scale: np.ndarray | float, shift: np.ndarray | float) -> Self:
        kernel, bias = self.kernel * scale, self.bias * scale + shift
        return type(self)(kernel.astype(np.float32), bias.astype(np.float32))

    @classmethod
    def from_model(cls, model: keras.Model) -> Self:
        return cls(*model.get_layer("head").get_weights())


def compute_standardization(
    rows: np.ndarray, blocks: Sequence[FeatureBlock]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean (d,) and the scale (d,) that give each block of `rows` (n, d) unit length.

    A block's feature layers contribute equally. Within a layer, a column's scale is proportional
    to 1 / (std + mean std) and not to 1 / std, since a nearly constant one holds mostly rounding.
    """
    mean, scales = rows.mean(0), []
    if not np.isfinite(mean).all():
        raise FinetuneError("the backbone's outputs are not finite. Try precision=float32.")
    squares = sum(np.square(rows[n : n + 16] - mean).sum(0) for n in range(0, len(rows), 16))
    deviations = np.sqrt(squares / len(rows))
    layers = [(width, len(block.widths)) for block in blocks for width in block.widths]
    for (width, layer_count), stop in zip(layers, accumulate(w for w, _ in layers), strict=True):
        std = deviations[stop - width : stop].astype(np.float64)
        if std.max() <= 1e-5 * np.abs(mean[stop - width : stop]).max():
            scales.append(np.zeros(width))
        else:
            scale = 1 / (std + std.mean())
            scales.append(scale / np.linalg.norm(std * scale) / np.sqrt(layer_count))
    return mean, np.concatenate(scales).astype(np.float32)


def _combine_grams(weights: np.ndarray, grams: np.ndarray) -> np.ndarray:
    """Return sum_b weights[b] * grams[b], of shape (n, n)."""
    return np.einsum("b,bij->ij", weights.astype(np.float32), grams)


def _expand_weights(weights: np.ndarray, blocks: Sequence[FeatureBlock]) -> np.ndarray:
    """Return the factor (d,) of each column, for the `weights` (blocks,) in the Gram matrix."""
    return np.repeat(np.sqrt(weights), [sum(block.widths) for block in blocks]).astype(np.float32)


def sample_by_stratum(strata: np.ndarray, count: int, min_per_stratum: int) -> np.ndarray:
    """Return about `count` rows in proportion to their strata, or more for `min_per_stratum`.

    They are ordered by stratum, so a prefix keeps enough rows of some strata out of very many.
    """
    subsets = [
        rows[: max(min_per_stratum, len(rows) * count // len(strata))]
        for rows in ridge.split_by_group(strata)
    ]
    return np.concatenate(sorted(subsets, key=lambda rows: rows[0]))


def cross_validate(
    features: FeatureSet, objective: Objective, find_sequences: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores (n, outputs) and the groups (n,) of a quick fit with the prior weights."""
    x = features.read(rows := np.arange(len(features.labels)))
    mean, scale = compute_standardization(x, features.blocks)
    priors = np.array([block.prior for block in features.blocks])
    x -= mean
    x *= scale * _expand_weights(priors / priors.sum() / DEFAULT_L2, features.blocks)
    gram, groups = ridge.compute_gram(x), features.groups
    if find_sequences:
        groups, _ = merge_sequences(replace(features, read=x.__getitem__), rows, gram)
    y = objective.build_label_matrix(features.labels)
    precision = ridge.invert_regularized(gram + INTERCEPT_FEATURE**2)
    dual, group_rows = ridge.matmul(precision, y), ridge.split_by_group(groups)
    return y - ridge.compute_left_out_residuals(precision, dual, group_rows), groups


def _select_weights(
    features: FeatureSet,
    objective: Objective,
    l2: float | None,
    subset: np.ndarray,
    mean: np.ndarray,
    scale: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, int, np.ndarray]:
    """Return the block weights, the two results of `merge_sequences`, and the subset's K."""
    read, blocks = features.read, features.blocks
    widths, rows = np.array([sum(block.widths) for block in blocks]), read(subset)
    rows -= mean
    rows *= scale
    grams = np.stack([ridge.compute_gram(x) for x in np.split(rows, widths.cumsum()[:-1], 1)])
    del rows
    priors = np.array([block.prior for block in blocks])
    prior_scale = scale * _expand_weights(priors, blocks)
    standardized = replace(features, read=lambda indices: (read(indices) - mean) * prior_scale)
    groups, in_sequences = merge_sequences(standardized, subset, _combine_grams(priors, grams))
    weights = _search_weights(objective, grams, priors, features.labels[subset], groups[subset], l2)
    if len(groups) > MAX_DUAL_ROWS:
        weights = _drop_weakest_blocks(weights, widths)
    return weights, groups, in_sequences, _combine_grams(weights, grams) + INTERCEPT_FEATURE**2


def _search_weights(
    objective: Objective,
    grams: np.ndarray,
    priors: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    l2: float | None,
) -> np.ndarray:
    """Return the block weights w (blocks,) that minimize the cross-validation loss L.

    With P = inv(K + I), the dual coefficients A = P Y and B the part of P within groups, the
    leave-group-out residuals are R = inv(B) A. With G = dL/d(Y - R) and U = inv(B) G,

        dL/dK = P (U A^T - (U R^T within groups) P),    dL/d(log w_b) = w_b <K_b, dL/dK>.

    Each step follows only the gradient's sign, and halves when that sign flips (Rprop). An
    explicit `l2` fixes the sum of the weights. `grams` has the shape (blocks, n, n).
    """
    label_matrix, group_rows = objective.build_label_matrix(labels), ridge.split_by_group(groups)
    is_same_group = groups == groups[:, None]
    log_weights = log_priors = np.log(priors / priors.sum() / (l2 or DEFAULT_L2))
    step_sizes, previous_signs = np.full(len(priors), 0.7), np.zeros(len(priors))
    for _ in range(_SEARCH_STEPS):
        # The search needs no extremely small penalty, at which float32 could not invert K + I.
        weights = np.exp(log_weights)
        weights = (weights / max(1, weights.sum() / 1000)).astype(np.float32)
        p = ridge.invert_regularized(_combine_grams(weights, grams) + INTERCEPT_FEATURE**2)
        a = ridge.matmul(p, label_matrix)
        r = ridge.compute_left_out_residuals(p, a, group_rows)
        g = objective.compute_gradients(label_matrix - r, labels).astype(np.float32)
        u = ridge.compute_left_out_residuals(p, g, group_rows)
        within_groups = ridge.matmul(u, r.T) * is_same_group
        gram_gradient = ridge.matmul(p, ridge.matmul(u, a.T) - ridge.matmul(within_groups, p))

        offsets = log_weights - log_priors
        gradient = weights * np.einsum("bij,ij->b", grams, gram_gradient)
        gradient = gradient + _PRIOR_STRENGTH / len(labels) * (offsets - 0.8 * offsets.mean())
        signs = np.sign(gradient - (weights / weights.sum() * gradient.sum() if l2 else 0))
        step_sizes = np.where(signs * previous_signs < 0, step_sizes / 2, step_sizes)
        log_weights, previous_signs = log_weights - signs * step_sizes, signs
        if l2:
            log_weights -= np.log(np.exp(log_weights).sum() * l2)
    return np.exp(log_weights)


def _drop_weakest_blocks(weights: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Zero the lowest weights per column until MAX_PRIMAL_WIDTH remain, and preserve the sum."""
    is_used = np.zeros(len(weights), bool)
    for block in np.argsort(-weights / widths):
        total_width = widths[is_used].sum() + widths[block]
        is_used[block] = not is_used.any() or total_width <= MAX_PRIMAL_WIDTH
    return weights * is_used * weights.sum() / weights[is_used].sum()
