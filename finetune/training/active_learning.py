"""Selects the unlabeled images whose labels would teach the model most."""

from collections.abc import Sequence

import numpy as np

from finetune.artifacts.label_issues import LabelQuery
from finetune.data.index import Sample
from finetune.heads.base import FeatureBlock
from finetune.heads.linear import compute_standardization
from finetune.heads.ridge import compute_gram
from finetune.tasks import Task
from finetune.training.features import PooledFeatures

QUERY_COUNT = 40
_CANDIDATE_COUNT = 400  # the most uncertain images, among which diversity decides


def select_label_queries(
    task: Task, features: PooledFeatures, samples: Sequence[Sample], logits: np.ndarray
) -> list[LabelQuery]:
    """Return uncertain and diverse `samples`, the most informative first."""
    # A label in a predefined validation or test split would not be trained on.
    rows = np.flatnonzero([sample.split in (None, "train") for sample in samples])
    margins = task.compute_margins(logits[rows])
    order = np.argsort(margins, kind="stable")[:_CANDIDATE_COUNT]
    if not (candidates := [samples[row] for row in rows[order]]):
        return []
    features.extract(candidates)
    x = features.read(candidates)
    widths = [b.backbone.get_feature_width(f) for b in features.branches for f in b.feature_layers]
    mean, scale = compute_standardization(x, [FeatureBlock("all", widths, 1)])
    # By rank, since margins have no common scale. Equal ones, as in regression, weigh the same.
    weights = 1 - np.searchsorted(margins[order], margins[order]) / len(order)
    selected = order[select_diverse_rows((x - mean) * scale, weights, QUERY_COUNT)]
    suggestions = task.format_predicted_labels(task.apply_activation(logits[rows[selected]]))
    return [*map(LabelQuery, (samples[row] for row in rows[selected]), suggestions, strict=True)]


def select_diverse_rows(x: np.ndarray, weights: np.ndarray, count: int) -> list[int]:
    """Greedily return up to `count` rows of x (n, d) with high `weights` (n,) and low similarity.

    Each row's weight is multiplied by 1 - its largest cosine with a row that is selected already.
    """
    cosines = compute_gram(x / np.linalg.norm(x, axis=1, keepdims=True).clip(1e-12))
    novelty, selected = np.ones(len(x)), list[int]()
    while len(selected) < min(count, len(x)):
        scores = weights * novelty
        scores[selected] = -np.inf
        selected.append(row := int(scores.argmax()))
        novelty = np.minimum(novelty, 1 - cosines[row])
    return selected
