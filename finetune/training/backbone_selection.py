"""Adds a costlier backbone to a linear probe only where cross-validation shows a gain.

The gain of an upgrade is e * (1 - r). The current backbones give the error e on many images, whose
features the run needs anyway. The upgrade runs on a small sample, which gives the ratio r of the
losses with and without it. A ratio of losses has far less variance than a difference of metrics.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from finetune._internal.console import log
from finetune.data.dataset import Dataset
from finetune.data.index import Sample
from finetune.heads.linear import cross_validate, sample_by_stratum
from finetune.planning.plan import Upgrade, format_duration
from finetune.tasks import Task
from finetune.training.features import PooledFeatures
from finetune.training.linear_probe import create_feature_set
from finetune.training.validation import apply_calibration

MIN_GAIN = 0.015  # in the task's first metric; an upgrade takes at least twice the time
_ERROR_SAMPLE_COUNT, _UPGRADE_SAMPLE_COUNT, _MIN_SAMPLES_PER_STRATUM = 1200, 200, 10


def select_backbones(task: Task, dataset: Dataset, features: PooledFeatures) -> PooledFeatures:
    """Return the features of the selected backbones. Their store's plan records the reasons."""
    samples = _sample_images(dataset, dataset.train, _ERROR_SAMPLE_COUNT)
    error, _, merged_groups = _evaluate_probe(task, dataset, features, samples)
    groups = dict(zip(samples, merged_groups, strict=True))
    samples, reasons = _sample_images(dataset, samples, _UPGRADE_SAMPLE_COUNT), []
    sample_groups, sampling_seconds = np.array([groups[sample] for sample in samples]), 0.0
    for upgrade in features.store.plan.upgrades:
        title = upgrade.backbone.describe()
        if error * upgrade.max_error_reduction < MIN_GAIN:
            reasons.append(f"an error of about {error:.3f} leaves too little for {title} to gain")
            break
        upgraded = _apply_upgrade(features, upgrade)
        loss, upgraded_loss = (
            _evaluate_probe(task, dataset, option, samples, sample_groups)[1]
            for option in (features, upgraded)
        )
        gain = error * np.clip(1 - upgraded_loss / max(loss, 1e-9), 0, upgrade.max_error_reduction)
        if gain < MIN_GAIN:
            reasons.append(f"{title} would gain only about {gain:.3f}")
            extra_seconds = upgrade.expected_seconds - features.store.plan.expected_seconds
            sampling_seconds = extra_seconds * len(samples) / len(dataset.index.samples)
            break
        reasons.append(f"{title} gains about {gain:.3f}")
        features, error = upgraded, error - gain

    plan, reason = features.store.plan, "; ".join(reasons)
    seconds = round(plan.expected_seconds + sampling_seconds, 1)
    names = ", ".join(backbone.describe() for backbone in plan.backbones)
    log.info(f"Selected {names}, about {format_duration(seconds)} in all: {reason}.")
    updates = {"backbones": f"by cross-validation, {reason}"}
    plan = replace(plan, upgrades=(), expected_seconds=seconds, reasons=plan.reasons | updates)
    return PooledFeatures(features.branches, replace(features.store, plan=plan))


def _apply_upgrade(features: PooledFeatures, upgrade: Upgrade) -> PooledFeatures:
    """The upgrade becomes the first backbone, and replaces the same model at another size."""
    plan, name = features.store.plan, upgrade.backbone.model.name
    backbones = (upgrade.backbone, *(b for b in plan.backbones if b.model.name != name))
    plan = replace(plan, backbones=backbones, expected_seconds=upgrade.expected_seconds)
    store = replace(features.store, plan=plan)
    other_branches = (branch for branch in features.branches if branch.name != name)
    return PooledFeatures((store.load_branch(0), *other_branches), store)


def _sample_images(dataset: Dataset, samples: Sequence[Sample], count: int) -> list[Sample]:
    strata = np.unique(dataset.get_strata(samples), return_inverse=True)[1]
    rows = sample_by_stratum(strata, count, _MIN_SAMPLES_PER_STRATUM)[:count]
    return [samples[row] for row in np.sort(rows)]


def _evaluate_probe(
    task: Task,
    dataset: Dataset,
    features: PooledFeatures,
    samples: Sequence[Sample],
    groups: np.ndarray | None = None,
) -> tuple[float, float, np.ndarray]:
    """Return the cross-validation error, loss and groups. Without `groups`, sequences are found."""
    features.extract(samples)
    with features.store.profiler.time_phase("solving"):
        feature_set = create_feature_set(task, dataset, features, samples)
        if groups is not None:
            feature_set = replace(feature_set, groups=groups)
        scores, groups = cross_validate(feature_set, task, find_sequences=groups is None)
    calibration, labels = task.calibrate(scores, feature_set.labels, False), feature_set.labels
    metrics = calibration.task.compute_metrics(apply_calibration(calibration, scores), labels)
    # A high accuracy may hide the errors on a rare class.
    metric = min(metrics[task.metric_names[0]], metrics.get("balanced_accuracy", 1))
    return 1 - max(0, metric), metrics["loss"], groups
