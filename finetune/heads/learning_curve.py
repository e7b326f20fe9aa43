"""The learning curve: the linear probe's first metric as a function of the training set's size."""

import numpy as np

from finetune.heads import ridge
from finetune.heads.base import FeatureSet, Objective

_FOLD_COUNTS = (8, 4, 2)
_MIN_FOLD_SIZE = 10


def compute_learning_curve(
    objective: Objective,
    features: FeatureSet,
    subset: np.ndarray,
    gram: np.ndarray,
    scores: np.ndarray,
) -> list[dict[str, float]]:
    """Return the points, from the Gram matrix of the rows `subset` and all out-of-fold `scores`.

    The subset is divided into folds of whole groups, and each fold's head scores the next fold.
    So every point is measured on the same images, and their differences have little variance.
    """
    strata, labels = features.strata, features.labels[subset]
    # Of very many strata the subset has only a few, and represents the same fraction of them all.
    represented_count = len(subset) * len(strata) / np.isin(strata, strata[subset]).sum()
    y, groups = objective.build_label_matrix(labels), ridge.split_by_group(features.groups[subset])
    groups.sort(key=lambda rows: strata[subset[rows[0]]])
    absent_class_mask = np.where(y.any(0), 0, -np.inf).astype(np.float32)

    def create_point(sample_count: float, logits: np.ndarray) -> dict[str, float]:
        metrics = objective.compute_metrics(
            objective.apply_activation(logits + absent_class_mask), labels
        )
        metric = metrics[objective.metric_names[0]]
        return {"photos": round(sample_count), "figure": round(metric, 4)}

    points = []
    for count in _FOLD_COUNTS:
        if len(groups) < count or len(subset) < _MIN_FOLD_SIZE * count:
            continue
        folds, logits = [np.concatenate(groups[n::count]) for n in range(count)], np.empty_like(y)
        for train, test in zip(folds, [*folds[1:], folds[0]], strict=True):
            precision = ridge.invert_regularized(gram[np.ix_(train, train)].astype(np.float64))
            logits[test] = gram[np.ix_(test, train)] @ (precision @ y[train])
        points.append(create_point(represented_count / count, logits))
    return [*points, create_point(len(scores), scores[subset].astype("f4"))] if points else []
