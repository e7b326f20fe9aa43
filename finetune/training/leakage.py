"""Measuring whether a plausible grouping that was not applied would change the metric."""

import shlex
from collections.abc import Sequence

import numpy as np

from finetune.data.index import NO_GROUPS, Index, Sample
from finetune.errors import FinetuneError
from finetune.heads import ridge
from finetune.heads.base import FeatureSet
from finetune.heads.linear import DEFAULT_L2, INTERCEPT_FEATURE, compute_standardization
from finetune.tasks.base import Task

_SUBSET_SIZE, _MAX_GROUP_ROWS = 1000, 100
_MIN_DROP = 0.05  # in the task's first metric
_MIN_T_STATISTIC = 3.0  # of the rise in squared error, over groups


def check_uncertain_groupings(
    task: Task, index: Index, samples: Sequence[Sample], features: FeatureSet
) -> None:
    """Raise FinetuneError for the uncertain grouping that lowers the metric most, if any does."""
    validation = [sample for sample in index.samples if sample.split == "val"]
    drops = []
    for grouping in index.uncertain_groupings:
        keys = [grouping.keys.get(sample.name, sample.name) for sample in samples]
        training = {key for key, s in zip(keys, samples, strict=True) if s.split == "train"}
        if validation and training.isdisjoint(grouping.keys.get(s.name) for s in validation):
            continue  # the predefined validation split respects this grouping
        if metrics := measure_leakage(task, features, keys):
            drops.append((metrics[0] - metrics[1], metrics, grouping))
    if drops:
        _, (ungrouped, grouped), grouping = max(drops, key=lambda drop: drop[0])
        name, key = next(iter(grouping.keys.items()))
        raise FinetuneError(
            f"{grouping.description} may identify groups of dependent images in "
            f'{index.origin}: {name} is in "{key}". Cross-validation '
            f"{task.metric_names[0]} is about {ungrouped:.2f} when they are ignored, and "
            f"{grouped:.2f} on unseen groups.\n"
            f"If new images will come from other groups (subjects, sessions), set "
            f"{shlex.quote(f'data.group={grouping.rule}')}. If they will come from these "
            f"(subclasses), set data.group={NO_GROUPS}."
        )


def measure_leakage(
    task: Task, features: FeatureSet, keys: Sequence[str]
) -> tuple[float, float] | None:
    """Return the metric without and with the groups `keys`, or None if it does not clearly drop.

    Leaving out any large group lowers a metric. So the baseline leaves out random groups of the
    same sizes and strata: the keys, shuffled among the current groups of each stratum.
    """
    random = np.random.default_rng(0)
    _, first_rows, current = np.unique(features.groups, return_index=True, return_inverse=True)
    proposed = np.unique(keys, return_inverse=True)[1][first_rows][current]
    group_rows = ridge.split_by_group(proposed)
    order = random.permutation(len(group_rows))
    subset = np.concatenate([group_rows[n][:_MAX_GROUP_ROWS] for n in order])[:_SUBSET_SIZE]
    _, first_rows, current = np.unique(current[subset], return_index=True, return_inverse=True)
    proposed, labels = proposed[subset], features.labels[subset]
    shuffled, group_rows = proposed[first_rows], ridge.split_by_group(proposed)
    for stratum in ridge.split_by_group(features.strata[subset[first_rows]]):
        shuffled[stratum] = random.permutation(shuffled[stratum])
    if not 2 < len(group_rows) < len(first_rows):
        return None

    x, y = features.read(subset), task.build_label_matrix(labels)
    mean, scale = compute_standardization(x, features.blocks)
    x -= mean
    x *= scale / np.float32(np.sqrt(len(features.blocks) * DEFAULT_L2))
    precision = ridge.invert_regularized(ridge.compute_gram(x).astype("f8") + INTERCEPT_FEATURE**2)
    dual = ridge.matmul(precision, y)

    def cross_validate(groups: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the first metric, and each row's squared error."""
        residuals = ridge.compute_left_out_residuals(precision, dual, ridge.split_by_group(groups))
        metrics = task.compute_metrics(
            task.apply_activation((y - residuals).astype(np.float32)), labels
        )
        return metrics[task.metric_names[0]], np.square(residuals).sum(1)

    ungrouped, ungrouped_errors = cross_validate(shuffled[current])
    grouped, grouped_errors = cross_validate(proposed)
    increases = np.array([(grouped_errors[r] - ungrouped_errors[r]).mean() for r in group_rows])
    standard_error = increases.std(ddof=1) / np.sqrt(len(increases))
    is_significant = increases.mean() > _MIN_T_STATISTIC * standard_error
    return (ungrouped, grouped) if is_significant and ungrouped - grouped > _MIN_DROP else None
