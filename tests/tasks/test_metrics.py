"""Metrics, calibration and diagnostics."""

import numpy as np
import pytest
from sklearn import metrics as reference

from finetune.tasks import Multiclass, Multilabel, Regression
from finetune.tasks.diagnostics import EvaluatedSplit


def evaluate_split(task, outputs, labels, groups=None):
    groups = np.arange(len(labels)) if groups is None else groups
    return EvaluatedSplit(outputs, labels, task.compute_metrics(outputs, labels), groups)


def test_metrics_match_scikit_learn():
    random, task = np.random.default_rng(0), Multiclass(tuple("abcdefghijkl"))
    labels = random.integers(0, 12, 400)
    outputs = task.apply_activation(
        2 * task.build_label_matrix(labels) + random.normal(size=(400, 12))
    )
    metrics, predicted = task.compute_metrics(outputs, labels), outputs.argmax(1)
    np.testing.assert_allclose(
        np.transpose([list(row.values()) for row in metrics["per_class"].values()]),
        reference.precision_recall_fscore_support(labels, predicted),
    )
    balanced = reference.balanced_accuracy_score(labels, predicted)
    assert metrics["balanced_accuracy"] == pytest.approx(balanced)
    assert metrics["top5_accuracy"] == reference.top_k_accuracy_score(labels, outputs, k=5)

    labels = random.random((400, 12)) < 0.2
    outputs = (0.3 * labels + 0.7 * random.random(labels.shape)).round(1)
    metrics = Multilabel(task.classes, (0.55,) * 12).compute_metrics(outputs, labels)
    precision = reference.average_precision_score(labels, outputs)
    assert metrics["mean_average_precision"] == pytest.approx(precision)
    assert metrics["f1"] == pytest.approx(
        reference.f1_score(labels, outputs > 0.55, average="macro")
    )


def test_the_temperature_undoes_overconfidence_and_stays_bounded():
    random, task = np.random.default_rng(0), Multiclass(tuple("abc"))
    logits = random.normal(0, 2, (4000, 3))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
    assert 1 / task.calibrate(2 * logits, labels, False).scale == pytest.approx(2, rel=0.1)
    assert task.calibrate(logits[:20], logits[:20].argmax(1), False).scale < 4
    assert task.calibrate(2 * logits, labels, False).scale == pytest.approx(0.5, rel=0.1)
    perfect = task.build_label_matrix(labels[:20])
    scale = task.calibrate(perfect, labels[:20], False).scale
    assert 0.9 < task.apply_activation(perfect * scale).max() < 0.99


def test_balancing_finds_a_class_that_is_ten_times_rarer():
    random, task = np.random.default_rng(0), Multiclass(("usual", "rare"))
    labels = (random.random(2000) < 0.09).astype(int)
    chance = 0.09 + 0.15 * (labels - 0.09 + random.normal(0, 0.6, 2000))
    scores = np.stack([1 - chance, chance], 1)

    def compute_recalls(balanced):
        _, scale, shift = task.calibrate(scores, labels, balanced)
        metrics = task.compute_metrics(task.apply_activation(scores * scale + shift), labels)
        return [row["recall"] for row in metrics["per_class"].values()]

    assert compute_recalls(False)[1] < 0.2 and min(compute_recalls(True)) > 0.75


def test_each_tag_gets_a_threshold_that_beats_one_half_and_a_singleton_tag_does_no_harm():
    random, task = np.random.default_rng(0), Multilabel(tuple("abcd"), (0.5,) * 4)
    labels = random.random((4000, 4)) < [0.5, 0.1, 0.03, 0]
    labels[0, 3] = True
    scores = 0.1 * (labels + random.normal(0, 0.8, labels.shape))
    tuned, scale, shift = task.calibrate(scores[:2000], labels[:2000], False)
    outputs = task.apply_activation(scores[2000:] * scale + shift)
    assert outputs.mean(0) == pytest.approx(labels.mean(0), abs=0.02)
    assert (
        tuned.compute_metrics(outputs, labels[2000:])["f1"]
        > task.compute_metrics(outputs, labels[2000:])["f1"] + 0.05
    )


def test_the_temperature_is_built_into_the_saved_model(resnet_run):
    metrics, best = resnet_run.metrics, resnet_run.metrics["kept"]
    [row] = (r for r in metrics["history"] if all(r[k] == best[k] for k in ("stage", "epoch")))
    assert metrics["temperature"] != 1
    rows = [row for row in resnet_run.directory.read_split_rows() if row["split"] == "test"]
    predictions = resnet_run.predict([row["path"] for row in rows], 3, "float32")
    losses = [-np.log(dict(a.top)[row["label"]]) for a, row in zip(predictions, rows, strict=True)]
    assert np.mean(losses) == pytest.approx(metrics["test"]["loss"], abs=0.02)
    assert metrics["val"]["loss"] == pytest.approx(row["val_loss"], abs=0.02)


def test_the_interval_of_r2_has_95_percent_coverage_with_duplicates():
    random, task = np.random.default_rng(0), Regression(("value",), 0, 1, (None, None), 1)
    covered, groups = [], np.arange(600) // 3
    for _ in range(200):
        signal, noise = random.normal(size=(2, 200))[:, groups]
        split = evaluate_split(task, signal[:, None], signal + noise, groups)
        low, high = task.diagnostics.compute_interval(split)
        covered.append(low < 0.5 < high)
    assert 0.91 < np.mean(covered) < 0.99


def test_the_baseline_of_tags_is_the_expected_metric_of_random_scores():
    random, task = np.random.default_rng(0), Multilabel(tuple("abcd"), (0.5,) * 4)
    labels = np.arange(60)[:, None] < [1, 3, 10, 30]
    splits = [evaluate_split(task, random.random(labels.shape), labels) for _ in range(500)]
    expected = np.mean([split.metrics["mean_average_precision"] for split in splits])
    assert task.diagnostics.compute_baseline(splits[0]).metric == pytest.approx(expected, abs=0.006)


def test_duplicates_do_not_lower_the_baseline_of_tags():
    task, groups = Multilabel(tuple("ab"), (0.5,) * 2), np.arange(300) // 15
    labels, outputs = np.arange(20)[:, None] < [2, 5], np.random.default_rng(0).random((20, 2))
    splits = (
        evaluate_split(task, outputs, labels),
        evaluate_split(task, outputs[groups], labels[groups], groups),
    )
    distinct, duplicated = (task.diagnostics.compute_baseline(split).metric for split in splits)
    assert duplicated == pytest.approx(distinct)


def test_duplicates_are_no_evidence_of_a_weak_class_or_of_balanced_accuracy():
    task, groups = Multiclass(("cat", "dog")), np.arange(120) // 20
    labels, predicted = np.array([[0, 0, 0, 0, 1, 1], [0, 0, 0, 0, 1, 0]])[:, groups]
    diagnostics = task.diagnostics
    distinct, grouped = (
        evaluate_split(task, np.eye(2)[predicted], labels, g) for g in (None, groups)
    )
    assert (
        diagnostics.find_weaknesses([distinct]).weak == ["dog"]
        and diagnostics.compute_baseline(distinct).secondary_win
    )
    assert diagnostics.find_weaknesses([grouped])[1:3] == ([], ["dog", "cat"])
    assert not diagnostics.compute_baseline(grouped).secondary_win


def test_weak_classes_are_distinguished_from_those_with_too_few_images():
    task = Multiclass(("cat", "dog", "wolf", "lynx"))
    labels = np.repeat([0, 1, 2, 2, 3], [100, 100, 12, 8, 3])
    predictions = np.repeat([0, 1, 2, 1, 0], [100, 100, 12, 8, 3])
    weaknesses = task.diagnostics.find_weaknesses(
        [evaluate_split(task, np.eye(4)[predictions], labels)]
    )
    assert (weaknesses.weak, weaknesses.too_few, weaknesses.rare_and_weak) == (
        ["wolf"],
        ["lynx"],
        True,
    )
    assert "wolf (12 of 20 correct, most often confused with dog)" in weaknesses.sentences[0]
