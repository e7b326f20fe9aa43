"""Calibrating the trained network, and evaluating it on images that it was not trained on."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from finetune.artifacts.label_issues import LabelIssue, find_label_issues
from finetune.artifacts.result import TrainingResult
from finetune.artifacts.scores import LabelledOutputs, SplitScores
from finetune.data.dataset import Dataset, find_measurable_samples
from finetune.data.fingerprints import Fingerprints
from finetune.data.index import Sample, get_targets
from finetune.planning.plan import Plan
from finetune.tasks.base import Calibration, Task
from finetune.training.active_learning import select_label_queries
from finetune.training.linear_probe import FittedModel, fit_ood_head
from finetune.training.validation import (
    apply_calibration,
    compute_held_out_logits,
    find_overlap,
    get_groups,
    select_validation,
)


def evaluate_model(
    plan: Plan, dataset: Dataset, model: FittedModel, initial_probe: FittedModel | None
) -> TrainingResult:
    """Calibrate `model`, and compute its scores, metrics and label issues.

    `initial_probe` is the linear probe that the recipe began with. Its out-of-fold scores replace
    those of a fine-tuned model, whose backbone has seen every training image.
    """
    probe = initial_probe if model.is_fine_tuned else model
    logits, is_measured = _get_calibration_logits(dataset, model, probe)
    calibration = _calibrate(model, logits.select_rows(is_measured), plan.balanced)
    network = replace(model.network.calibrate(calibration), ood_head=fit_ood_head(model, dataset))
    task = network.task

    def predict_split(samples: Sequence[Sample]) -> SplitScores:
        return score_split(samples, model.features.compute_logits(network, samples))

    def score_split(samples: Sequence[Sample], split_logits: np.ndarray) -> SplitScores:
        outputs = task.apply_activation(split_logits)
        overlap = find_overlap(dataset, samples, plan.split.out_of_fold)
        groups = get_groups(dataset, samples, probe)
        return SplitScores(samples, outputs, groups, np.ones_like(overlap), overlap)

    val_samples = dataset.select_scorable(dataset.val)
    # Cross-validation also replaces a validation split that wholly overlaps the training split.
    is_cross_validated = model.head_fit is not None and (
        plan.split.out_of_fold or bool(find_overlap(dataset, val_samples).all())
    )
    if is_cross_validated:
        is_scorable = np.array(
            [sample not in dataset.previously_trained for sample in logits.samples]
        )
        logits = logits.select_rows(is_scorable)
        outputs = apply_calibration(calibration, logits.outputs)
        overlap = np.zeros(len(outputs), bool)
        val = SplitScores(logits.samples, outputs, logits.groups, is_measured[is_scorable], overlap)
    else:
        val = predict_split(val_samples)
    scores, out_of_fold = {"val": val}, is_cross_validated and not model.is_fine_tuned
    if test_samples := dataset.select_scorable(dataset.test):
        scores["test"] = predict_split(test_samples)
    metrics: dict[str, Any] = {
        "task": task.name,
        **{split: split_scores.compute_metrics(task) for split, split_scores in scores.items()},
        "out_of_fold": out_of_fold,
        "head": model.head_fit.summary if model.head_fit else {},
        "temperature": float(1 / np.mean(calibration.scale)),
        "collapsed_to": _find_collapsed_prediction(task, scores.values()),
        **describe_dataset(dataset),
    }
    label_queries = []
    if unlabeled := dataset.unlabeled:
        unlabeled_logits = model.features.compute_logits(network, unlabeled)
        scores["unlabelled"] = score_split(unlabeled, unlabeled_logits)
        label_queries = select_label_queries(task, model.features, unlabeled, unlabeled_logits)
    backbone_samples = dataset.train if model.is_fine_tuned else ()
    backbone_images, head_images = dataset.previous_images, Fingerprints()
    if prior := model.features.store.prior:
        if model.blend or not model.head_fit:
            metrics["prior"] = {"run": str(prior.run.path), "images": prior.image_count}
        if not model.is_fine_tuned:  # or else the backbone has learned from the previous head
            backbone_images = prior.run.read_training_images(backbone_only=True)
            head_images = Fingerprints(
                dataset.previous_images.digests - backbone_images.digests,
                dataset.previous_images.thumbnails[len(backbone_images.thumbnails) :],
            )
    head_images |= dataset.get_fingerprints(model.training_samples[len(backbone_samples) :])
    return TrainingResult(
        network,
        scores,
        out_of_fold,
        backbone_images=backbone_images | dataset.get_fingerprints(backbone_samples),
        head_images=head_images,
        metrics=metrics,
        label_issues=_rank_label_issues(
            task, dataset, val.attach_labels(task), probe, plan.balanced
        ),
        learning_curve=probe.head_fit.learning_curve if probe and probe.head_fit else [],
        label_queries=label_queries,
    )


def describe_dataset(dataset: Dataset) -> dict[str, Any]:
    """Return its entries in metrics.json."""
    return {
        "copies": sum(map(len, dataset.duplicates)),
        "near_duplicates": [[sample.name, other.name] for sample, other in dataset.overlap.items()],
        "skipped": dataset.index.skipped,
        "notes": dataset.notes,
    }


def _get_calibration_logits(
    dataset: Dataset, model: FittedModel, probe: FittedModel | None
) -> tuple[LabelledOutputs, np.ndarray]:
    """Return uncalibrated held-out logits, and the mask of those that metrics may count."""
    samples = model.training_samples
    is_measured = find_measurable_samples(dataset, samples)
    if model.head_fit and not model.is_fine_tuned and is_measured.any():
        logits = model.head_fit.scores
    else:
        samples = select_validation(dataset)
        logits, is_measured = compute_held_out_logits(model, samples), np.ones(len(samples), bool)
    labels = model.network.task.encode_targets(get_targets(samples))
    groups = get_groups(dataset, samples, probe)
    return LabelledOutputs(samples, logits, labels, groups), is_measured


def _calibrate(model: FittedModel, logits: LabelledOutputs, is_balanced: bool) -> Calibration:
    task = model.network.task
    calibration = task.calibrate(logits.outputs, logits.labels, is_balanced, logits.groups)
    return model.blend.shrink_calibration(calibration) if model.blend else calibration


def _rank_label_issues(
    task: Task, dataset: Dataset, val: LabelledOutputs, probe: FittedModel | None, is_balanced: bool
) -> list[LabelIssue]:
    """Rank each sample by its out-of-fold score where it has one, or else by its `val` output."""
    issues = {i.sample: i for i in find_label_issues(task, val.samples, val.outputs, val.labels)}
    if probe and probe.head_fit:
        samples = probe.training_samples
        is_measured = find_measurable_samples(dataset, samples)
        if is_measured.any() and {*dataset.select_scorable(samples)} - issues.keys():
            logits, is_measured = _get_calibration_logits(dataset, probe, probe)
            calibration = _calibrate(probe, logits.select_rows(is_measured), is_balanced)
            outputs = apply_calibration(calibration, logits.outputs)
            for issue in find_label_issues(calibration.task, samples, outputs, logits.labels):
                issues[issue.sample] = issue
        if not dataset.is_continuous:  # a class with one group has no out-of-fold evidence
            for sample in issues.keys() & compress(samples, ~is_measured):
                issues[sample] = issues[sample]._replace(
                    odds=0, likely_wrong=False, reason="too few like it"
                )
    return sorted((issues[s] for s in dataset.select_scorable([*issues])), key=lambda i: -i.odds)


def _find_collapsed_prediction(task: Task, splits: Iterable[SplitScores]) -> str | None:
    measured = [split.attach_labels(task) for split in splits]
    predictions = np.concatenate([task.decode_outputs(split.outputs) for split in measured])
    labels = np.concatenate([split.labels for split in measured])
    return task.find_collapsed_prediction(predictions, labels)
