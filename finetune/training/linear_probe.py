"""Fitting heads on the cached features of frozen backbones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from finetune._internal.console import log
from finetune.artifacts.network import Branch, Network
from finetune.data.dataset import Dataset
from finetune.data.index import Sample, get_targets
from finetune.heads.base import FeatureBlock, FeatureSet, HeadFit
from finetune.heads.linear import SUBSET_SIZE, LinearHead
from finetune.heads.ood import OODHead
from finetune.heads.ridge import split_by_group
from finetune.planning.plan import Plan, tolerates_int8
from finetune.tasks import Task
from finetune.training.backbones import list_columns, load_previous_head
from finetune.training.features import PooledFeatures
from finetune.training.leakage import check_uncertain_groupings
from finetune.training.prior import Blend, blend_heads, match_logits

_MAX_IN_MEMORY_BYTES = 100e6
_INT8_SAMPLE_COUNT = 16  # training images that also run in float32, to measure the rounding error
_INT8_MARGIN_DEVIATIONS = 5.0  # on eight image sets, no margin moved by over 3.7 deviations
_MAX_INT8_ERROR = 0.3  # of the scores, relative to their out-of-fold error
_OOD_SAMPLE_COUNTS = (1500, 8000)  # between these, the OOD head takes a tenth of the samples
_OOD_MIN_SAMPLES_AFTER_FINE_TUNING = 256  # topped up from the training split, which must run again
_OOD_MIN_UNSEEN_SAMPLES = 40  # to set the threshold on validation samples alone


@dataclass(frozen=True)
class FittedModel:
    """A network that is not yet calibrated, with the samples that it was trained on."""

    network: Network
    features: PooledFeatures  # of the network's branches
    training_samples: Sequence[Sample]
    head_fit: HeadFit[Any] | None = None  # row for row with them; None if Keras trained the head
    is_fine_tuned: bool = False  # whether the backbone's weights changed
    history: dict[str, Any] | None = None  # `kept` and `history` of metrics.json, after stages
    blend: Blend | None = None  # if the head of a previous run is the prior of `head_fit`


def fit_linear_probe(
    plan: Plan,
    task: Task,
    dataset: Dataset,
    features: PooledFeatures,
    frozen_fit: HeadFit[Any] | None = None,
) -> FittedModel:
    """Fit the task's head. Under cross-validation it is fitted on the validation split too.

    After fine-tuning, `frozen_fit` is the first probe's, whose hyperparameters are reused.
    """
    samples = [*dataset.train, *dataset.val] if plan.split.out_of_fold else dataset.train
    # Unless fine-tuning will change the backbone, one pass serves the test split as well.
    test = () if plan.is_fine_tuned or features.predicts_in_float32(task) else dataset.test
    features.extract([*samples, *dataset.val, *test], warm_up_float32=bool(test))
    with features.store.profiler.time_phase("solving"):
        feature_set = create_feature_set(task, dataset, features, samples)
        if not frozen_fit:
            check_uncertain_groupings(task, dataset.index, samples, feature_set)
        head_fit = task.head.fit(replace(feature_set, frozen_fit=frozen_fit), task, plan.l2)
    head_fit, blend = _apply_prior(dataset, features, feature_set, head_fit)
    network = Network(task, features.branches, head_fit.head)
    checked = samples[:: -(-len(samples) // _INT8_SAMPLE_COUNT)]
    if (errors := features.measure_int8_errors(checked)) is not None:
        shifts = head_fit.head.predict(errors) - head_fit.head.predict(0 * errors)
        residual = _measure_residuals(task, frozen_fit or head_fit, feature_set)
        if _compute_rms(shifts) > _MAX_INT8_ERROR * residual:
            log.info("int8 is too imprecise for these images, so they are repeated in float32.")
            features.disable_int8()
            return fit_linear_probe(plan, task, dataset, features, frozen_fit)
        if tolerates_int8(task):
            # A margin is the difference of two of the highest logits, which have the most error.
            top = np.argsort(head_fit.head.predict(features.read(checked)))[:, -3:]
            deviation = math.sqrt(2 * np.take_along_axis(shifts, top, 1).var(1, ddof=1).mean())
            network = replace(network, int8_margin=_INT8_MARGIN_DEVIATIONS * deviation)
    return FittedModel(network, features, samples, head_fit, blend=blend)


def fit_initial_head(
    plan: Plan, task: Task, dataset: Dataset, features: PooledFeatures
) -> LinearHead:
    """Return the head that fine-tuning starts from: on the first backbone's output, calibrated."""
    features.extract(dataset.train)
    with features.store.profiler.time_phase("solving"):
        feature_set = create_feature_set(task, dataset, features, dataset.train, block_count=1)
        head_fit = LinearHead.fit(feature_set, task, plan.l2)
    head_fit, blend = _apply_prior(dataset, features, feature_set, head_fit)
    calibration = task.calibrate(head_fit.scores, feature_set.labels, plan.balanced)
    _, scale, shift = blend.shrink_calibration(calibration) if blend else calibration
    # The new images could not restore what a scaled-down prior loses.
    return head_fit.head.rescale(scale, shift).rescale(1 if blend else task.initial_logit_scale, 0)


def fit_ood_head(model: FittedModel, dataset: Dataset) -> OODHead:
    """Fine-tuning clusters its training images, so validation images then set the threshold."""
    task, val_count = model.network.task, len(dataset.val)
    train_count = max(0, _OOD_MIN_SAMPLES_AFTER_FINE_TUNING - val_count)
    candidates = [*dataset.val, *dataset.train[: train_count if model.is_fine_tuned else None]]
    strata = np.unique(dataset.get_strata(candidates), return_inverse=True)[1]
    rows = _sample_rare_strata(strata, int(np.clip(len(candidates) // 10, *_OOD_SAMPLE_COUNTS)))
    samples, is_val = [candidates[row] for row in rows], rows < val_count
    model.features.extract(samples)
    feature_set = create_feature_set(task, dataset, model.features, samples)
    feature_set = replace(feature_set, strata=strata[rows])
    if model.is_fine_tuned and is_val.sum() >= _OOD_MIN_UNSEEN_SAMPLES:
        feature_set = replace(feature_set, is_unseen=is_val)
    return OODHead.fit(feature_set, task).head


def _compute_rms(values: np.ndarray) -> float:
    return math.sqrt(np.square(values, dtype=float).mean())


def _measure_residuals(task: Task, head_fit: HeadFit[Any], features: FeatureSet) -> float:
    """Return the root mean square of the out-of-fold errors, on at most `SUBSET_SIZE` rows."""
    rows = slice(None, None, -(-len(features.labels) // SUBSET_SIZE))
    return _compute_rms(head_fit.scores[rows] - task.build_label_matrix(features.labels[rows]))


def _apply_prior(
    dataset: Dataset,
    features: PooledFeatures,
    feature_set: FeatureSet,
    head_fit: HeadFit[Any],
) -> tuple[HeadFit[Any], Blend | None]:
    """Blend `head_fit`, which reads the leading columns of `features`, with any prior."""
    if not (prior := features.store.prior):
        return head_fit, None
    previous, previous_columns = load_previous_head(prior.run)
    previous = prior.outputs.convert_head(previous)
    kernel, columns = np.zeros_like(head_fit.head.kernel), list_columns(features.branches)
    copied_count = 0
    for key, rows in previous_columns.items():
        if key in columns and columns[key].stop <= len(kernel):
            kernel[columns[key]] = previous.kernel[rows]
            copied_count += rows.stop - rows.start
    head = LinearHead(kernel, previous.bias)
    if copied_count < len(previous.kernel):  # Fine-tuning's head reads only one feature layer.
        samples = dataset.train[:SUBSET_SIZE]
        with features.store.strategy.scope():
            prior.run.model  # noqa: B018 - its variables are created in this scope
        previous_features = PooledFeatures(prior.run.network.branches, features.store)
        previous_features.extract(samples)
        logits = previous.predict(previous_features.read(samples))
        head = match_logits(head, features.read(samples)[:, : len(kernel)], logits)
    return blend_heads(head_fit, head, prior, feature_set)


def create_feature_set(
    task: Task,
    dataset: Dataset,
    features: PooledFeatures,
    samples: Sequence[Sample],
    block_count: int | None = None,
) -> FeatureSet:
    blocks = [block for branch in features.branches for block in _list_blocks(branch)][:block_count]
    width = sum(sum(block.widths) for block in blocks)

    def read_rows(rows: np.ndarray) -> np.ndarray:
        return features.read([samples[row] for row in rows])[:, :width]

    fits_in_memory = 4 * width * len(samples) <= _MAX_IN_MEMORY_BYTES
    return FeatureSet(
        read_rows(np.arange(len(samples))).__getitem__ if fits_in_memory else read_rows,
        blocks,
        labels=task.encode_targets(get_targets(samples)),
        strata=np.unique(dataset.get_strata(samples), return_inverse=True)[1],
        groups=np.array([dataset.groups[sample] for sample in samples]),
    )


def _list_blocks(branch: Branch) -> list[FeatureBlock]:
    return [
        FeatureBlock(
            f"{branch.name} {group.name}",
            [*map(branch.backbone.get_feature_width, group.feature_layers)],
            group.prior,
        )
        for group in branch.backbone.feature_groups
        if {*group.feature_layers} <= {*branch.feature_layers}
    ]


def _sample_rare_strata(strata: np.ndarray, count: int) -> np.ndarray:
    """Return `count` rows, from each stratum in proportion to the square root of its size."""
    ranks = np.empty(len(strata))
    for rows in split_by_group(strata):
        ranks[rows] = np.arange(len(rows)) / math.sqrt(len(rows))
    return np.sort(np.argsort(ranks, kind="stable")[:count])
